"""What a fit does unless it is told otherwise is right, or it is refused with a remedy that works."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from lightning import Trainer
from plugins import Corridor, MeanColour
from training import ROOT, SMALL

import bimpala
from bimpala import InputError, Run
from bimpala.ppo import PPO, Rollouts

STORED = ROOT / "tests" / "stored"
PLAIN = [*SMALL, "--total_steps=128", "--recorder=null", "--tape=null"]
pytestmark = pytest.mark.usefixtures("cli", "blank_figures")


def test_a_run_from_another_meets_new_levels_unless_it_is_given_the_same_seed(cli):
    cli.text("fit", *PLAIN, "--run_dir=parent")
    cli.text("fit", "--from=parent", "--run_dir=child")
    cli.text("fit", "--from=parent", "--run_dir=same", "--seed_everything=1")
    parent, child, same = (len(Run(name).met().levels) for name in ("parent", "child", "same"))
    assert same < 1.5 * parent < child


def test_an_earlier_test_is_never_given_as_the_last(cli, monkeypatch):
    play = bimpala.envs.evaluation.evaluate_on

    def at_first_only(agent, *arguments, **options):
        assert getattr(agent, "origin", None) is None or agent.origin.steps == 64
        return play(agent, *arguments, **options)

    monkeypatch.setattr("bimpala.callbacks.held_out.evaluate_on", at_first_only)
    with pytest.warns(UserWarning, match="HeldOut failed"):
        printed = cli.text("fit", *PLAIN, "--held_out={levels: 2, times: 2, max_steps: 2}", "--run_dir=run")
    assert Run("run").curves["charts/held_out_return"].steps.tolist() == [64]
    assert "random actions" not in printed and "bimpala evaluate" in printed


def test_a_checkpoint_without_its_loss_settings_takes_its_runs_and_alone_is_refused():
    run = Run(shutil.copytree(STORED / "format1", "run"))
    run.config_file.write_text(run.config_file.read_text().replace("entropy_weight: 0.01", "entropy_weight: 0.07"))
    assert PPO.load_from_checkpoint(run.checkpoint).entropy_weight == 0.07
    alone = shutil.copy(run.checkpoint, "alone.ckpt")
    with pytest.raises(InputError, match="entropy_weight"):
        PPO.load_from_checkpoint(alone)
    given = {"clip": 0.1, "value_weight": 1, "entropy_weight": 0.3, "anneal": False}
    assert PPO.load_from_checkpoint(alone, **given).entropy_weight == 0.3


@pytest.mark.parametrize(("options", "to_come"), [({}, 0.9 * 0.5), ({"bootstrap_at_limit": False}, 0)])
def test_the_value_of_the_last_frame_is_still_to_come_at_the_episode_limit(options, to_come):
    class Constant(MeanColour):
        def forward(self, frames):
            logits, value = super().forward(frames)
            return logits, 0 * value + 0.5

    sizes = {"num_envs": 2, "rollout_steps": 1, "minibatch_size": 2, "passes": 1}
    data = Rollouts(Corridor(), **sizes, gamma=0.9, max_episode_steps=1, scale_rewards=False, **options)
    Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).fit(PPO(Constant(), total_steps=2), data)
    np.testing.assert_allclose(data.rollout.columns["advantage"], to_come - 0.5, rtol=1e-6)


def test_a_run_of_an_earlier_release_goes_on_without_bootstrapping():
    assert Run(STORED / "format3").settings["data.bootstrap_at_limit"] is False


def test_an_annealed_run_is_not_lengthened_but_another_can_begin_from_it(cli):
    cli.text("fit", *PLAIN, "--run_dir=run")
    before = Run("run").config_file.read_bytes()
    assert "--from" in cli.refusal("fit", "--resume=run", "--total_steps=1024")
    assert Run("run").config_file.read_bytes() == before
    cli.text("fit", "--from=run", "--total_steps=64", "--run_dir=further")


def test_a_tape_that_could_not_be_replayed_is_refused_before_training(cli):
    options = [*SMALL, "--total_steps=64", "--recorder=null", "--optimizer=RMSprop", "--run_dir=run"]
    assert "--tape null" in cli.refusal("fit", *options)
    assert not Path("run").exists()
    cli.text("fit", *options, "--tape=null")


def test_a_resume_with_another_keyword_argument_of_the_task_is_refused(cli):
    options = ["--config=gymnasium", "--total_steps=256", "--data.rollout_steps=8", "--held_out=null", "--run_dir=run"]
    cli.text("fit", *options, "--data.env.kwargs={max_episode_steps: 9}")
    other = "--data.env.kwargs={max_episode_steps: 9, sutton_barto_reward: true}"
    assert "sutton_barto_reward" in cli.refusal("fit", *options, other, "--resume")


def test_a_stored_config_that_names_callbacks_in_viz_still_trains(cli):
    stored = STORED / "viz_callbacks.yaml"
    assert "bimpala.viz.HeldOut" in stored.read_text()
    cli.text("fit", "--config", stored, "--run_dir=run")
    run = Run("run")
    assert run.settings["spectra.class_path"] == "bimpala.callbacks.SpectraLogger"
    assert run.curves["charts/held_out_return"].steps.tolist() == [32]
