"""The headline: a bilinear agent learns mazes from the game's own reward."""

import pytest

import bimpala
from bimpala.envs import evaluate, random_policy

# The quickstart's agent and method, on mazes of 5×5 alone, which it learns in a small part of the steps.
SETTINGS = {"total_steps": 30_720, "data.env.min_size": 5, "data.env.max_size": 5}
SETTINGS |= {"data.num_envs": 64, "data.minibatch_size": 128, "data.workers": 0}
SETTINGS |= dict.fromkeys(["recorder", "tape", "held_out", "attention_maps", "spectra"])


@pytest.mark.slow
def test_a_bilinear_agent_solves_far_more_unseen_mazes_than_random_actions_do(tmp_path):
    run = bimpala.fit("quickstart", SETTINGS, run_dir=tmp_path / "run")
    assert run.agent().options["gate"] == "bilinear"
    trained, untrained, random = (
        evaluate(policy, levels=300, max_steps=12, env=run.env).solved
        for policy in (run.agent(), run.agent(step=0), random_policy(run.env))
    )
    print(f"solved: trained {trained:.2f}, untrained {untrained:.2f}, random {random:.2f}")
    assert trained.low > max(untrained.high, random.high) + 0.15
