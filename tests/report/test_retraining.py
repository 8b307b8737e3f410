"""What the page says of retrained runs is what was done and measured, and no more."""

import html
import re
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from lightning import Trainer, seed_everything
from training import SMALL

import bimpala
from bimpala import InputError
from bimpala.analyses.subject import Subject
from bimpala.envs import ProcGen, play
from bimpala.nn import Origin
from bimpala.ppo import PPO, Rollouts
from bimpala.report import examination
from bimpala.report.retraining import choice
from bimpala.report.retraining.account import account
from bimpala.report.retraining.runs import Group, Trained, read_groups
from bimpala.report.retraining.study import Measure, retrainings

KIND = "cheese_in_corner == False"
MORE = {"data.env.more_of": KIND, "data.env.more_share": 0.5}
ENV = ProcGen("maze", max_size=7, corner_share=0.9, backgrounds=False)


@pytest.fixture(autouse=True)
def few_levels(monkeypatch):
    monkeypatch.setattr(examination, "COMPARED_LEVELS", 20)
    monkeypatch.setattr(choice, "SAMPLED", 100)


def trained(name, settings=None, steps=100, start=None):
    agent = SimpleNamespace(origin=Origin(steps=steps))
    settings = {"total_steps": 100, "seed_everything": 1, "optimizer.lr": 0.1} | (settings or {})
    return Trained(name, agent, name, bimpala.Run(name, check=False), settings, start)


def told(*trainings, tuned=False):
    """The leading account, beside an agent that solves 30%. A training is its settings and its seeds' shares."""
    own = trained("own")
    shares = {own: 0.3}
    groups = [Group((own,))]
    for i, (settings, each) in enumerate(trainings):
        runs = [trained(f"run{i}-{seed}", settings, start="own" if tuned else None) for seed in range(len(each))]
        shares |= dict(zip(runs, each, strict=True))
        groups.append(Group(tuple(runs), (own,) * len(runs) if tuned else ()))
    levels = np.arange(300)
    outcomes = {run: (levels < 300 * share).astype(float) for run, share in shares.items()}
    measure = Measure("solved", "the share solved", "It solves {}", True, outcomes, levels, (0, 1))
    return account(retrainings(groups, [measure])[0], ENV, [])


def test_one_seed_is_never_called_higher_however_large_the_gap():
    said = told((MORE, [0.9]))
    assert said.outcome == "The retrained agent solves 90%, against 30% for the original."
    assert said.sure.startswith("Only one seed") and "+60.0 points" in said.sure
    assert "takes more seeds" in said.follows
    assert not re.search("higher|raises", f"{said.finding} {said.sure} {said.follows}")


@pytest.mark.parametrize(
    ("shares", "verdict", "follows"),
    [
        ([0.8, 0.82, 0.78], "is higher", "This choice of levels raises the share solved. 20% of those"),
        ([0.1, 0.11, 0.09], "is lower", "This choice of levels lowers"),
        ([0.9, 0.35, 0.55], "is not clearly different", "No effect on the share solved is shown"),
    ],
)
def test_several_seeds_give_a_verdict_only_if_they_agree(shares, verdict, follows):
    said = told((MORE, shares))
    assert said.sure.startswith("3 seeds") and verdict in said.sure
    assert said.follows.startswith(follows)


def test_the_choice_of_levels_is_not_called_the_cause_while_anything_else_differs():
    said = told((MORE | {"optimizer.lr": 0.2, "held_out.levels": 5}, [0.8, 0.82, 0.78]))
    assert "it has another optimizer.lr. No run here is a control" in said.sure
    assert said.follows.startswith("This training raises")
    assert ["optimizer.lr", "0.1", "0.2"] in said.tables[1].rows and "held_out" in said.incidental


@pytest.mark.parametrize(
    ("control", "cause"), [([0.4, 0.42], "This choice of levels"), ([0.79, 0.81], "This training")]
)
def test_further_training_needs_a_control_that_trained_as_long(control, cause):
    assert "it has trained for longer" in told((MORE, [0.8, 0.82, 0.78]), tuned=True).sure
    said = told(({}, control), (MORE, [0.8, 0.82, 0.78]), tuned=True)
    assert "The control (run0-0 and 1 more, 2 seeds)" in said.sure
    assert said.follows.startswith(f"{cause} raises")


def test_nothing_follows_from_an_unfinished_run():
    said = told((MORE | {"total_steps": 61_440}, [0.8, 0.82, 0.78]))
    assert "unfinished, at step 100 of 61,440" in said.done
    assert said.follows.startswith("Nothing follows") and "higher" not in said.sure


def text_of(page):
    text = re.sub(r"(?s)<(script|style).*?</\1>", "", Path(page).read_text())
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", text)).split())


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures", "few_corner_frames")
def test_the_pages_commands_finish_a_run_and_make_its_other_seed_and_its_control(cli):
    short = ["--total_steps=128", "--recorder=null", "--tape=null", "--data.env.corner_share=0.5"]
    cli.text("fit", *SMALL, *short, "--data.env.num_levels=40", "--run_dir=own")
    cli.text("fit", "--from=own", f"--data.env.more_of={KIND}", "--trainer.max_epochs=1", "--run_dir=cured")

    def page(*runs):
        cli.text("report", "own", "--retrained", *runs, "--level=1", "--max_steps=2")
        commands = re.findall(r"<code>bimpala (fit --.*?)</code><button", Path("report.html").read_text())
        return text_of("report.html"), [shlex.split(html.unescape(each)) for each in commands]

    text, (finish,) = page("cured")
    assert "unfinished, at step 64 of 128" in text
    cli.text(*finish)
    text, (seed, control) = page("cured")
    for command in (seed, control):
        cli.text(*command)
    text, commands = page(control[-1], "cured", seed[-1])
    assert [command[-1] for command in commands] == [f"{control[-1]}-seed2"]
    assert "2 seeds stand behind this" in text and f"The control ({control[-1]}, 1 seed)" in text
    assert "weights_from not set own" in " ".join(text.split()) and str(Path.cwd()) not in text

    env = bimpala.Run("own").env
    assert f"Of 40 training levels, {40 - sum(env.facts(range(40))['cheese_in_corner'])} are of that kind" in text
    later = range(1_100_000, 1_100_100)
    levels = [level for level, yes in zip(later, env.facts(later)["cheese_in_corner"], strict=True) if not yes][:20]
    played = [play(bimpala.load(run), levels, max_steps=2) for run in ("cured", seed[-1])]
    share = np.mean([[episode.solved for episode in each] for each in played])
    assert f"The retrained agent solves {share:.0%} of 20 held-out levels where {KIND}" in text

    assert "the same weights as cured" in cli.refusal("report", "own", "--retrained", "cured", "cured")
    alone = replace(Subject.open("own"), run=None)
    assert [len(group.members) for group in read_groups(alone, ["cured", seed[-1]], None)] == [1, 2]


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
