"""A PPO run whose weights are averaged as it ends."""

import pytest

import bimpala
from bimpala import dual


def test_the_records_answer_for_the_averaged_agent_and_the_averaging_is_no_samples(tmp_path):
    averaging = {"class_path": "lightning.pytorch.callbacks.EMAWeightAveraging", "init_args": {"decay": 0.5}}
    sizes = {"total_steps": 96, "data.num_envs": 4, "data.rollout_steps": 8, "data.minibatch_size": 16}
    others = {"data.workers": 0, "held_out": None, "trainer.callbacks": [averaging]}
    with pytest.warns(UserWarning):
        run = bimpala.fit("cartpole", sizes | others, run_dir=tmp_path)
        (answer,) = dual.attribute(run, dual.decision(run.agent(), run.env.make_level(7).frame, action=1, versus=0))
    assert answer.unattributed != 0
    assert answer.attributed + answer.unattributed == pytest.approx(answer.output - answer.base, rel=1e-2)
