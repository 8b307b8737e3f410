"""From failed levels to the kinds behind them, and to the command that trains on more of one."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from training import SMALL

from bimpala import Run, analyses, dual
from bimpala.analyses.behaviours import ask_behaviour
from bimpala.analyses.subject import Subject
from bimpala.dual.tables import Scores
from bimpala.envs import ProcGen
from bimpala.envs.behaviours import Return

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
def test_the_printed_command_trains_on_the_kind_that_cures(cli, run):
    testing = ["--levels=6", "--kind=cheese_in_corner == False", "--max_steps=3"]
    asked = cli.json("attribute", run, "--behaviour=shortest_path", "--failed", *testing, *QUICK)
    assert asked["kinds"]["supporting"][0]["kind"] == "cheese_in_corner == False"
    (saved,) = (analyses.load(folder) for folder in run.analyses.glob("attribute-*"))
    (cure,) = asked["cures"]
    assert cure["command"] in str(saved) and "kinds" in saved.pictures
    assert "through the layer logits alone" in saved.numbers.finding().sentence
    cli.text(*shlex.split(cure["command"])[1:], "--total_steps=64", "--run_dir=cured")
    assert Run("cured").env.more_of == "cheese_in_corner == False"

    (cure,) = cli.json("attribute", run, "--behaviour=corner", *QUICK)["cures"]
    assert (cure["aim"], cure["kind"]) == ("lower", "cheese_in_corner == True")


def test_a_kind_of_own_facts_is_cured_with_a_list_of_its_levels(cli, run, monkeypatch):
    real = Scores.with_facts
    monkeypatch.setattr(Scores, "with_facts", lambda s: real(s).eval("score = level % 2 - 0.5"))

    def value(logits, value):
        return value

    def facts(levels):
        return {"odd one": np.array(levels) % 2 == 1}

    asked = analyses.attribute(run, behaviour=value, visited=True, level=[5, 9], site="value", top=1, facts=facts)
    levels = asked.result[0].table()["level"]
    for cure, remainder in zip(asked.numbers.cures, (1, 0), strict=True):
        listed = ProcGen(more_of=shlex.split(cure.command)[-1]).more_of
        assert listed == levels[levels % 2 == remainder].tolist()


def test_the_estimate_of_the_return_is_set_beside_earlier_agents_play(cli, run):
    asked = analyses.attribute(run, behaviour="return", level=range(8), max_steps=6, site="logits", top=1)
    own = Return(ProcGen.of(run.agent()), run.agent(), levels=range(8), max_steps=6)
    first = asked.numbers.reach[-1]
    assert asked["output"] == pytest.approx(own.of(run.agent()).mean)
    assert (first.step, first.played) == (0, own.of(run.agent(0)))
    assert first.estimate == pytest.approx(own.estimate(run.agent(0))) and "The estimate is" in str(asked)


def test_a_part_of_training_is_not_told_as_all_of_it(cli, run):
    options = {"behaviour": "shortest_path", "level": 5, "top": 1, "replay": True}
    sentence = analyses.attribute(run, steps=(0, 9), **options).numbers.finding().sentence
    assert sentence.startswith("Training over environment steps 0 to ") and "alone" not in sentence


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


def test_unlike_tables_are_not_averaged_in_silence():
    table = pd.DataFrame({"level": [1], "score": [1.0]})
    for other, cause in ((table.assign(size=3), "column `size`"), (table.assign(level=2), "no level is in two")):
        with pytest.warns(UserWarning, match=cause):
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
    assert words == f"frames from {len(set(behaviour.levels))} of 200 levels from 1,000,000"
