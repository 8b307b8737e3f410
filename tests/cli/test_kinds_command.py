"""From failed levels to the kinds behind them."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from training import SMALL

from bimpala import InputError, Run, analyses, dual
from bimpala.analyses.behaviours import ask_behaviour
from bimpala.analyses.subject import Subject
from bimpala.dual.tables import Scores
from bimpala.envs import ProcGen
from bimpala.envs.behaviours import Behaviour, Return, ShortestPath

pytestmark = pytest.mark.usefixtures("blank_figures")
QUICK = ["--site=logits", "--top=1"]


@pytest.fixture(scope="module")
def trained(train):
    return train(
        "--total_steps=512", "--tape.every=2", "--data.max_episode_steps=2", "--data.env.corner_share=0.7", base=SMALL
    )


@pytest.fixture
def run(cli, trained):
    return Run(shutil.copytree(trained, "my run"))


@pytest.fixture
def planted(monkeypatch):
    """So short a run has no kinds of its own: the levels with the cheese elsewhere are made to raise the answer."""
    real = Scores.with_facts

    def with_facts(scores):
        table = real(scores)
        return table.assign(score=np.where(table["cheese_in_corner"], -1, 3) + np.sin(table["level"]) / 10)

    monkeypatch.setattr(Scores, "with_facts", with_facts)


@pytest.mark.usefixtures("planted", "few_corner_frames")
def test_the_kind_that_is_printed_is_one_that_fit_takes(cli, run):
    testing = ["--levels=6", "--kind=cheese_in_corner == False", "--max_steps=3"]
    asked = cli.json("attribute", run, "--behaviour=shortest_path", "--failed", *testing, *QUICK)
    kind = asked["kinds"]["supporting"][0]["kind"]
    (saved,) = (analyses.load(folder) for folder in run.analyses.glob("attribute-*"))
    assert kind == "cheese_in_corner == False" and kind in str(saved) and "kinds" in saved.pictures
    cli.text("fit", "--from", run, "--data.env.more_of", kind, "--total_steps=64", "--run_dir=more")
    assert Run("more").env.more_of == kind


def test_a_behaviour_gets_kinds_of_step_and_its_sources_in_one_screen(cli, run):
    asked = ["attribute", run, "--behaviour=shortest_path", "--levels=4", "--table=steps.csv", "--by=sample"]
    text = cli.text(*asked)
    (folder,) = run.analyses.glob("attribute-*")
    (answer,) = analyses.load(folder).result
    steps = pd.read_csv("steps.csv")
    kind = (answer.step_kinds.supporting or answer.step_kinds.opposing)[0]
    assert len(text.splitlines()) <= 24 and kind.kind in " ".join(text.split())
    assert steps.query(kind.kind)["credit"].sum() == pytest.approx(kind.score)
    assert steps["credit"].sum() == pytest.approx(answer.sources["rewards"])
    assert "By layer" in cli.text(*asked[:4], "--details") and "By layer" not in text


def test_own_facts_give_kinds(cli, run, monkeypatch):
    real = Scores.with_facts
    monkeypatch.setattr(Scores, "with_facts", lambda s: real(s).eval("score = level % 2 - 0.5"))

    def value(logits, value):
        return value

    def facts(levels):
        return {"odd one": np.array(levels) % 2 == 1}

    asked = analyses.attribute(run, behaviour=value, visited=True, level=[5, 9], site="value", top=1, facts=facts)
    assert asked.result[0].saved_kinds.supporting[0].kind == "`odd one` == True"


def test_the_estimate_of_the_return_is_set_beside_earlier_agents_play(cli, run):
    asked = analyses.attribute(run, behaviour="return", level=range(8), max_steps=6, site="logits", top=1)
    own = Return(ProcGen.of(run.agent()), run.agent(), levels=range(8), max_steps=6)
    first = asked.result.reach[-1]
    assert asked["output"] == pytest.approx(own.of(run.agent()).mean)
    assert (first.step, first.played) == (0, own.of(run.agent(0)))
    assert first.estimate == pytest.approx(own.estimate(run.agent(0))) and "The estimate is" in str(asked)


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        (pd.DataFrame({"level": [-1], "width": [1]}), "none of the levels"),
        (pd.DataFrame({"level": [1, 1], "width": [1, 2]}), "one row for each"),
        (pd.DataFrame([[1, 2, 3]], columns=["level", "width", "width"]), "two facts are called `width`"),
        (lambda levels: {"size": levels}, "cannot be called `size`"),
        (lambda levels: {"action": levels}, "cannot be called `action`"),
        (lambda levels: {"width": [1]}, "one value for each"),
    ],
)
def test_bad_facts_are_refused_before_a_replay(trained, facts, cause, monkeypatch):
    monkeypatch.setattr(dual, "attribute", None)
    with pytest.raises(InputError, match=cause):
        analyses.attribute(trained, level=1, replay=True, facts=facts)


def test_a_behaviour_takes_no_level_that_trained(run):
    subject = Subject.open(run)
    task = ProcGen(**run.env.options | {"start_level": 1_000_000, "num_levels": 50}).as_task()
    subject.agent.origin = replace(subject.agent.origin, task=task)

    class Own(Behaviour):
        def __init__(self, env, levels=None):
            super().__init__(env, levels=levels, frames=8)

        def measure(self, logits, value):
            return value

    assert ShortestPath(run.env, subject.agent, frames=8).levels.min() >= 1_000_050
    assert ask_behaviour(Own, subject)[1].levels.min() >= 1_000_050


def test_facts_are_found_once_and_never_replace_a_column(run):
    calls = []

    class Clashing(ProcGen):
        def facts(self, levels):
            calls.append(len(levels))
            return {"score": [1.0] * len(levels)}

    question = dual.decision(run.agent(), np.stack([run.env.make_level(level).frame for level in (0, 1)]))
    for answer in dual.attribute(run, question, env=Clashing(**run.env.options), frames=False):
        table = answer.table("episode")
        assert table["score"].sum() == pytest.approx(answer.attributed) and set(table["level_score"]) == {1}
        assert answer.kinds().empty
    assert len(calls) == 1


def test_unlike_tables_are_not_averaged():
    table = pd.DataFrame({"level": [1], "score": [1.0]})
    for other, cause in ((table.assign(size=3), "column `size`"), (table.assign(level=2), "no level is in two")):
        with pytest.raises(InputError, match=cause):
            dual.average([table, other])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--failed"], "only with --behaviour"),
        (["--behaviour=return", "--level=1", "--kind=size > 3"], "either --level"),
        (["--behaviour=return", "--kind=sise > 3"], "did you mean 'size'"),
        (["--behaviour=corner", "--visited"], "chooses its own frames"),
        (["--behaviour=return", "--failed", "--levels=1", "--kind=size == 3", "--max_steps=499"], "solved all"),
        (["--facts=none.csv"], "is missing"),
    ],
)
def test_bad_input_gets_one_line(cli, trained, arguments, cause):
    assert cause in cli.refusal("attribute", trained, *arguments)


def test_a_behaviour_says_how_many_of_the_levels_gave_its_frames(run, few_corner_frames):
    _, behaviour, words = ask_behaviour("corner", Subject.open(run), levels=200)
    assert words.startswith(f"frames from {len(set(behaviour.levels))} of 200 ")
