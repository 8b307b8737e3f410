"""What the page says of retrained runs is what was done and measured, and no more."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from lightning import Trainer, seed_everything
from pages import macros, text_of, words_of
from training import SMALL

import bimpala
from bimpala import InputError
from bimpala.analyses.subject import Subject
from bimpala.envs import ProcGen, play
from bimpala.envs.testing import choose_levels
from bimpala.nn import Origin
from bimpala.ppo import PPO, Rollouts
from bimpala.report import examination
from bimpala.report.retraining import Group, Measure, Trained, read_groups

KIND = "cheese_in_corner == False"
ENV = ProcGen("maze", max_size=7, corner_share=0.9, backgrounds=False)


def outcome(shares, planned=100):
    """What is said of seeds that solve these shares, beside an agent that solves 30%."""
    agent = SimpleNamespace(origin=Origin(steps=100))
    own, *seeds = (Trained(f"run{i}", agent, "", {"total_steps": planned}, None) for i in range(1 + len(shares)))
    levels = np.arange(300)
    outcomes = {run: 1.0 * (levels < 300 * share) for run, share in zip([own, *seeds], [0.3, *shares], strict=True)}
    test = examination.Test(SimpleNamespace(kind=None), None, None)
    measure = Measure("solved", test, outcomes, levels, (0, 1))
    return words_of(macros("scores.html").outcome(measure, Group(tuple(seeds)), Group((own,))))


@pytest.mark.parametrize(
    ("shares", "verdicts"),
    [([0.9], []), ([0.8, 0.82, 0.78], ["higher"]), ([0.1, 0.11, 0.09], ["lower"]), ([0.9, 0.35, 0.55], [])],
)
def test_only_several_seeds_that_agree_give_a_verdict(shares, verdicts):
    said = outcome(shares)
    assert f"{np.mean(shares):.0%}" in said and "30%" in said
    assert [word for word in ("higher", "lower") if word in said] == verdicts


def test_nothing_follows_from_an_unfinished_run():
    said = outcome([0.8, 0.82, 0.78], planned=200)
    assert "unfinished" in said and "higher" not in said


@pytest.mark.usefixtures("blank_figures", "few_corner_frames")
def test_retrained_runs_are_grouped_by_their_settings_and_play_levels_that_none_of_them_met(cli, monkeypatch):
    monkeypatch.setattr(examination, "COMPARED_LEVELS", 20)
    cli.text("fit", *SMALL, "--total_steps=64", "--recorder=null", "--tape=null", "--run_dir=own")
    cured = ["cured1", "cured2"]
    for seed, name in enumerate(cured, 1):
        cli.text("fit", "--from=own", f"--data.env.more_of={KIND}", f"--seed_everything={seed}", f"--run_dir={name}")
    cli.text("report", "own", "--retrained", *cured, "--level=1", "--max_steps=4")

    subject = Subject.open("own")
    agents = [bimpala.load(name) for name in cured]
    levels = examination.run_test(subject, 4, 0, KIND, agents).levels.levels
    assert [choose_levels(each, subject.env, 20, listed=levels).trained_on for each in agents] == [0, 0]
    share = np.mean([episode.solved for each in agents for episode in play(each, levels, max_steps=4)])
    assert f"where {KIND} is {share:.0%}" in text_of("report.html")

    assert "the same weights" in cli.refusal("report", "own", "--retrained", "cured1", "cured1")
    assert [len(group.members) for group in read_groups(replace(subject, run=None), cured)] == [1, 2]


def test_a_run_of_another_game_is_refused(cli, small_run, train):
    heist = train("--total_steps=64", "--recorder=null", "--data.env.game=heist")
    assert "another game" in cli.refusal("report", small_run, "--retrained", heist)


def test_a_run_that_went_on_in_python_is_no_seed_of_its_parent_and_a_seed_counts_once(cli):
    def fit(folder, network, seed):
        seed_everything(seed)
        data = Rollouts(ENV, num_envs=2, rollout_steps=2, minibatch_size=4, passes=1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        Trainer(accelerator="cpu", default_root_dir=folder, **quiet).fit(PPO(network, total_steps=4), data)

    fit("parent", bimpala.Agent(channels=2, hidden=4, stride=4), 1)
    fit("child", bimpala.load("parent"), 2)
    own, tuned = read_groups(Subject.open("parent"), ["child"], None)
    assert tuned.parents == own.members
    fit("twin", bimpala.Agent(channels=2, hidden=4, stride=4), 1)
    with pytest.raises(InputError, match="twin has the seed and the settings of parent"):
        read_groups(Subject.open("parent"), ["twin"], None)
