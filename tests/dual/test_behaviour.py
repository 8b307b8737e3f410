"""Behaviours, tables of scores, and acting on them."""

import pickle
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from training import ROOT, ROUNDING, SMALL, imbalance

import bimpala
from bimpala import InputError, Run, dual, eigen
from bimpala.dual.core import behaviour as behaviour_module
from bimpala.eigen.logit_terms import LogitTerms
from bimpala.envs import ProcGen
from bimpala.envs.behaviours import Corner
from bimpala.envs.maze import Maze, render
from bimpala.results.intervals import clustered_mean, mean

pytestmark = pytest.mark.usefixtures("blank_figures")

MAZES = {"backgrounds": False, "four_moves": True, "max_size": 7, "random_start": True}
CORNER = ["--config=corner", *SMALL[1:], "--data.env.num_levels=12", "--data.env.corner_share=0.5"]


@pytest.fixture(scope="module")
def run(train):
    return Run(train("--total_steps=512", "--tape.every=3", base=CORNER))


@pytest.fixture(scope="module")
def corner(run):
    return Corner(run.env, frames=40)


@pytest.fixture(scope="module")
def answer(run, corner):
    return dual.attribute(run, dual.behaviour(run.agent(), corner.frames, corner.measure), top=2)[0]


def test_a_behaviour_goes_from_the_first_agents_to_the_lasts(run, corner, answer):
    assert (answer.base, answer.output) == pytest.approx(
        [corner.of(run.agent(step)).mean for step in (0, 512)], abs=1e-6
    )
    assert answer.residual < 1e-2 and len(answer.totals["layer"]) == 10
    assert answer.timeline.score.sum() == pytest.approx(sum(answer.totals["layer"].values()))
    assert answer.supporting[0].frame.shape == (64, 64, 3)  # checked against the tape, though starts vary


@pytest.mark.parametrize("site", ["logits", "network"])
def test_a_contrast_of_mean_logits_is_that_of_its_frames_answers(run, corner, site, monkeypatch):
    monkeypatch.setattr(behaviour_module, "_BATCH", 2)
    agent, frames, signs = run.agent(), corner.frames[:4], np.array([1 / 3, 1 / 3, 1 / 3, -1])
    whole = dual.behaviour(agent, frames[:3], lambda logits, _: logits[:, 2], versus=frames[3:], site=site)
    questions = [whole, dual.decision(agent, frames, site=site, action=2)]
    for question in questions:
        question.halvings = 0  # each would halve other lines
    found, *each = (a.table("sample")["score"] for a in dual.attribute(run, questions, steps=(0, 9), replay=True))
    np.testing.assert_allclose(found, signs @ np.array(each), atol=1e-3 * found.abs().max())


def test_one_recorded_layer_answers_with_the_others_held_at_their_last_weights(run, corner):
    agent, reset = run.agent(), run.agent()
    reset.fc = run.agent(0).fc
    (found,) = dual.attribute(run, dual.behaviour(agent, corner.frames, corner.measure, site="fc"))
    assert found.drift is None and found.residual < 1e-2
    assert (found.base, found.output) == pytest.approx([corner.of(each).mean for each in (reset, agent)], abs=1e-6)


@pytest.mark.parametrize(
    ("measure", "cause"),
    [
        (lambda logits, _: logits.mean(), "one number a frame"),
        (lambda logits, _: logits.argmax(1), "no gradient"),
        (lambda _, value: (-value.abs()).log(), "not finite on 40 of 40"),
    ],
)
def test_a_measure_that_cannot_be_attributed_is_refused(run, corner, measure, cause):
    with pytest.raises(InputError, match=cause):
        dual.behaviour(run.agent(), corner.frames, measure)


def test_a_measure_that_relates_frames_has_autograds_gradient(run, corner, monkeypatch):
    def spread(logits, value):
        return (value - value.mean()) ** 2

    monkeypatch.setattr(behaviour_module, "_BATCH", 7)
    agent = run.agent().double()
    question = dual.behaviour(agent, corner.frames, spread, site="value")
    for _ in range(2):  # at the question's own weights, then far from them
        (expected,) = torch.autograd.grad(spread(*agent(corner.frames)).mean(), agent.value.weight)
        found = question.point(agent.state_dict()).gradient["value.weight"][0]
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
        torch.nn.init.normal_(agent.value.weight)


def test_a_measure_of_each_frame_alone_takes_one_pass_for_a_gradient(run, corner, monkeypatch):
    monkeypatch.setattr(behaviour_module, "_BATCH", 7)
    question, passed = dual.behaviour(run.agent(), corner.frames, corner.measure), []
    question._network.register_forward_hook(lambda _, inputs, __: passed.append(len(inputs[0])))
    question.point({name: weight * 0.9 for name, weight in question.weights.items()})
    assert sum(passed) == len(corner.frames)


def test_a_measure_that_knows_its_own_frames_is_not_lent_to_others(run, corner):
    agent, other = run.agent(), Corner(run.env, start_level=5, frames=40)
    ask = partial(dual.behaviour, agent, measure=corner.measure, site="logits")
    with pytest.raises(InputError, match="their measure"):
        ask(corner.frames, versus=other.frames)
    with pytest.raises(InputError, match="own 40 frames"):
        ask(corner.frames[:9])
    question = ask(corner.frames, versus=(other.frames, other.measure))
    assert question.value(question.weights).item() == pytest.approx(
        corner.of(agent).mean - other.of(agent).mean, abs=1e-7
    )


def test_tables_hold_every_score_with_its_counts_and_facts(run, answer):
    samples, episodes, levels = (answer.table(by) for by in ("sample", "episode", "level"))
    assert samples["sample"].tolist() == list(range(512)) and samples["score"].sum() == pytest.approx(answer.attributed)
    assert samples["score"].idxmax() == answer.supporting[0].id
    for table, by in ((episodes, "episode"), (levels, "level")):
        groups = samples.groupby(by)
        np.testing.assert_allclose(table["score"], groups["score"].sum())
        assert table["samples"].tolist() == groups.size().tolist()
    assert levels["episodes"].tolist() == episodes.groupby("level").size().tolist()
    np.testing.assert_allclose(levels["return"], episodes.groupby("level")["return"].mean())
    assert set(episodes["return"]) == {0, 10} and set(levels["cheese_in_corner"]) == {True, False}
    for row in levels.itertuples():
        maze = Maze.of(run.env.make_level(row.level))
        assert row.cheese_in_corner == (maze.cheese == max(maze.floor))
    assert not {"distance", "mouse_x"} & set(episodes)  # here each episode has a start of its own
    with pytest.raises(InputError, match="pickled"):
        pickle.loads(pickle.dumps(answer)).table()


def test_runs_are_averaged_with_zero_for_a_level_that_one_never_met(answer):
    levels = answer.table("level")
    found = dual.average([levels, levels[1:].assign(score=3 * levels["score"])])
    np.testing.assert_allclose(found["score"], levels["score"] * np.r_[0.5, [2] * (len(levels) - 1)])
    assert found["runs"][:2].tolist() == [1, 2] and found["size"].equals(levels["size"])
    assert set(dual.average([levels.assign(own=1.0), levels.assign(own=3.0)])["own"]) == {2}
    with pytest.raises(InputError, match="disagree on a level's `cheese_in_corner`"):
        dual.average([levels, levels.assign(cheese_in_corner=True)])


def test_text_stays_text_in_a_csv_and_unchanged_in_parquet(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "-x", "a,b"], "score": [-1.5, 0.1 + 0.2, 2]})
    for name in ("t.csv", "t.PARQUET"):
        dual.write_table(table, tmp_path / name)
    assert (tmp_path / "t.csv").read_text() == "'=name,score\n'=1+1,-1.5\n'-x,0.30000000000000004\n\"a,b\",2.0\n"
    assert pd.read_parquet(tmp_path / "t.PARQUET").equals(table)
    dual.write_table(table.set_index("=name"), tmp_path / "indexed.csv")
    assert (tmp_path / "indexed.csv").read_text() == (tmp_path / "t.csv").read_text()


def test_the_controls_of_whole_levels_are_whole_levels(run, corner, monkeypatch):
    question = dual.behaviour(run.agent(), corner.frames, corner.measure, site="logits")
    (found,) = dual.attribute(run, question)
    dropped = []

    def without(history, question, sets, first):
        dropped.extend(sets[1:])
        return [torch.zeros(1)] * len(sets)

    monkeypatch.setattr("bimpala.dual.retraining.without", without)
    dual.verify(run, question, answers=found, levels=found.table("level")["level"][:2].tolist())
    level_of = found.table("sample")["level"]
    assert len(dropped) > 2
    for samples in dropped:
        levels = set(level_of[list(samples)])
        assert len(levels) == 2 and level_of.isin(levels).sum() == len(samples)


def test_verify_drops_what_is_named_and_scores_nothing_again(run, corner, monkeypatch):
    question = dual.behaviour(run.agent(), corner.frames, corner.measure, site="logits")
    (found,) = dual.attribute(run, question)
    monkeypatch.setattr("bimpala.dual.retraining.attribute", None)
    (check,) = dual.verify(run, question, answers=found, levels=found.table(), trials=1)
    assert check.dropped == 512 and check.predicted == pytest.approx(-found.attributed)
    assert check.top == pytest.approx(corner.of(run.agent(0)).mean - found.output, abs=1e-6)
    with pytest.raises(InputError, match="the level 99 is not among"):
        dual.verify(run, question, answers=[found], levels=99)
    for column in ("cheese_in_corner", "score"):
        with pytest.raises(InputError, match="whole numbers"):
            dual.verify(run, question, answers=[found], levels=found.table()[column])
    other = dual.behaviour(run.agent(), corner.frames, lambda logits, _: logits[:, 0], site="logits")
    with pytest.raises(InputError, match="those of this question"):
        dual.verify(run, other, answers=[found])


@pytest.mark.usefixtures("few_corner_frames")
@pytest.mark.slow
def test_the_commands_lead_from_a_behaviour_to_a_table_and_to_a_run_without_its_levels(cli, run, train, blank_figures):
    shutil.copytree(run, "run")
    Path("own.py").write_text("def value(logits, value):\n    return value\n")
    played = cli.json("evaluate", "run", "--behaviour=Corner", "--levels=1")
    assert played["random"]["behaviour"] == 0 != played["behaviour"]
    with blank_figures.painted():
        asked = cli.json(
            "attribute", "run", "--behaviour=corner", "--site=logits", "--by=level", "--table=t.csv", "--top=1"
        )
    assert asked["output"] == pytest.approx(played["behaviour"], abs=1e-6)
    early = cli.json("attribute", "run", "--behaviour=corner", "--site=logits", "--replay", "--steps", 0, 9, "--top=1")
    assert early["eigenvectors"] is None
    assert "--step does not go with" in cli.refusal("attribute", "run", "--behaviour=own.value", "--step=1")
    (five := pd.read_csv("t.csv")[:5]).to_csv("five.csv")
    anew = Run(train("--data.env.without_levels=five.csv", base=CORNER))
    Path("five.csv").unlink()
    (again,) = dual.attribute(anew, dual.decision(anew.agent(), anew.env.make_level(0).frame), replay=True)
    assert anew.env.without_levels == five["level"].tolist()
    met, kept = set(again.table()["level"]), set(range(12)) - set(five["level"])
    assert met <= kept and len(met) > 4
    assert imbalance(again) < ROUNDING


@pytest.mark.parametrize("game", ["maze", "heist"])
@pytest.mark.parametrize("text", ["3\r\n1\r\n", "﻿score;Level\n0.5;1\n2;3.0\n"])
def test_levels_that_are_left_out_are_never_drawn(tmp_path, game, text):
    (tmp_path / "l.csv").write_text(text)
    playing, seen = ProcGen(game, num_levels=5, without_levels=str(tmp_path / "l.csv")).make(0), set()
    for _ in range(40):
        seen.add(playing.level)
        playing.reset()
    assert seen == {0, 2, 4}
    with pytest.raises(InputError, match="names all"):
        ProcGen(game, start_level=1, num_levels=1, without_levels=[1, 3])
    for written, cause in (("level,score\n", "names no level"), (pd.Series([5, 7]).to_csv(index=False), "header")):
        (tmp_path / "l.csv").write_text(written)
        with pytest.raises(InputError, match=cause):
            ProcGen(game, without_levels=str(tmp_path / "l.csv"))
    with pytest.raises(InputError, match="whole numbers"):
        ProcGen(game, without_levels=np.arange(5) > 2)


def test_the_share_of_corner_levels_is_as_asked_and_fixed_for_each_level():
    env = ProcGen(**MAZES, min_size=5, corner_share=0.8, num_levels=300)
    facts, game = env.facts(range(300)), env.make(1)
    assert np.mean(facts["cheese_in_corner"]) == pytest.approx(0.8, abs=0.07) and set(facts["size"]) == {5, 7}
    for _ in range(20):
        maze, names = Maze.of(game), ("cheese_x", "cheese_y", "mouse_x", "mouse_y", "distance")
        assert [*maze.cheese, *maze.mouse, maze.distance()] == [facts[name][game.level] for name in names]
        game.reset()
    assert [set(ProcGen(corner_share=share).facts(range(30))["cheese_in_corner"]) for share in (0, 1)] == [
        {False},
        {True},
    ]


def test_corner_is_one_for_a_mouse_that_runs_there_and_minus_one_for_one_that_seeks_the_cheese():
    env = ProcGen(**MAZES, corner_share=0)
    corner, moves = Corner(env, frames=12), {}
    for level in set(corner.levels.tolist()):
        maze = Maze.of(env.make_level(level))
        placed = [maze.with_mouse(cell) for cell in maze.free]
        moves |= {frame.tobytes(): each for frame, each in zip(render(placed), placed, strict=True)}
    for goal, expected in ((lambda maze: max(maze.floor), 1), (lambda maze: maze.cheese, -1)):
        chosen = [
            ["left", "down", "up", "right"].index((m := moves[x.tobytes()]).next_move(goal(m))) for x in corner.frames
        ]
        assert corner.measure(99 * torch.eye(4)[chosen], None).tolist() == [expected] * 12


def test_frames_of_one_level_count_once_in_an_interval():
    values = np.random.default_rng(0).normal(size=9)
    assert vars(clustered_mean(values.repeat(4), np.arange(9).repeat(4))) == pytest.approx(vars(mean(values)))


@pytest.mark.slow
def test_the_study_runs_and_a_second_call_trains_nothing(cli, monkeypatch, blank_figures):
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.syspath_prepend(ROOT / "scripts")
    study = runpy.run_path(str(ROOT / "scripts" / "misgeneralisation.py"))["main"]
    monkeypatch.setitem(study.__globals__, "METHODS", {"score": "dual form"})
    with blank_figures.painted():
        assert study(["--quick", "--out=o", "--subsets=2"]) == 0
    first = Path("o/results.md").read_text()
    monkeypatch.setattr(bimpala, "fit", None, raising=False)
    assert study(["--quick", "--out=o", "--subsets=2"]) == 0
    assert Path("o/results.md").read_text() == first and "ceiling" in first and Path("o/story.png").exists()
    assert study(["--out=o"]) == 2  # the tiny runs must not pass for real ones


def test_taking_a_term_out_of_a_logit_is_a_plain_subtraction(run):
    agent = run.agent()
    corner = Corner(run.env, frames=16)
    spectrum = eigen.decompose(agent, "fc", eigen.as_direction(agent, "fc", "up", centred=True))
    x = eigen.layer_input(agent, "fc", corner.frames).double()
    logits, value = (each.detach().double() for each in agent(corner.frames))
    logits[:, 2] -= spectrum.values[1] * (x @ spectrum.filters[1]) ** 2
    terms = LogitTerms(agent, corner)
    assert terms.without([("up", 1)]) == pytest.approx(float(corner.measure(logits, value).mean()), abs=1e-8)
    assert terms.without(terms.ranked()[:1]) < terms.without([]) < terms.without(terms.ranked()[-1:])
