"""What earlier releases wrote still opens. Never regenerate the folders in `stored/`: add one for a new format.

Each is a quickstart run with a tiny network, stopped at step 64 of 96. format1 is in the plain maze, and its shards
store no gains. format2 has agent files and a tape of format 2: a small agent, in small mazes with random starts.
format3 has agent files and a tape of format 3, shards of format 2 and curves.jsonl, from the config `corner`.
format4 has agent files and a tape of format 4 and a checkpoint of format 2, with `more_of` and level replay.
format5 has agent files of format 5, shards of format 3, a config of format 2 and the levels that it met.
viz_callbacks.yaml is a config from when the callbacks were in `bimpala.viz`.
"""

import shutil
from pathlib import Path

import pytest
from training import ROUNDING, imbalance

import bimpala
from bimpala import compare, dual
from bimpala.envs import ProcGen

pytestmark = pytest.mark.pinned


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / "format1", tmp_path / "run")


@pytest.mark.parametrize("replay", [False, True])
def test_a_stored_history_gives_the_answer_that_its_own_release_gave(run, frames, replay):
    question = dual.decision(bimpala.load(run), frames[0], action="left")
    (answer,) = dual.attribute(run, question, replay=replay, top=2)
    assert answer.output == pytest.approx(-2.40078e-4, abs=1e-7) and answer.supporting[0].id == 13
    assert [sample.score for sample in answer.supporting] == pytest.approx([0.179097, 0.177257], rel=1e-3)


def test_a_stored_run_resumes_and_its_old_and_new_shards_make_one_history(cli, run, frames):
    assert bimpala.load(run / "checkpoints" / "last.ckpt").origin.steps == 64
    cli.text("fit", "--resume", run, "--trainer.max_epochs=3")
    questions = [dual.decision(bimpala.load(run), frames[0], site=site) for site in ("value", "fc")]
    for answer in dual.attribute(run, questions, frames=False):
        assert answer.samples == 96 and imbalance(answer) < ROUNDING
    assert compare.compare_runs([run]).groups[0].scored_at == 96


def test_a_stored_config_has_the_values_of_its_release_for_later_options(cli, run):
    assert "model.network.normalise = True: the run has False" in cli.refusal(
        "fit", "--resume", run, "--model.network.normalise=true"
    )
    cli.text("fit", "--config", run / "config.yaml", "--seed_everything=2", "--trainer.max_epochs=2", "--run_dir=new")
    (group,) = compare.compare_runs([run, "new"]).groups
    assert (group.label, len(group.runs)) == ("bilinear", 2)


def test_a_stored_run_in_small_mazes_keeps_its_levels_and_its_answer_and_resumes(cli):
    run = shutil.copytree(Path(__file__).parent / "stored" / "format2", Path("run"))
    frame = ProcGen.of(bimpala.load(run)).make_level(4).frame
    for replay in (False, True):
        (answer,) = dual.attribute(run, dual.decision(bimpala.load(run), frame, action="left"), replay=replay, top=2)
        assert answer.output == pytest.approx(0.00269674, abs=1e-7)
        assert [(sample.id, sample.level) for sample in answer.supporting] == [(8, 329502027), (52, 477659905)]
        assert [sample.score for sample in answer.supporting] == pytest.approx([0.00459576, 0.00153939], rel=1e-3)
    cli.text("fit", "--resume", run, "--trainer.max_epochs=3")
    (answer,) = dual.attribute(run, dual.decision(bimpala.load(run), frame), replay=True)
    assert answer.samples == 96 and imbalance(answer) < 100 * ROUNDING  # the first part was trained on another CPU


def test_a_stored_run_on_fixed_levels_keeps_its_answer_its_returns_and_its_curves_and_resumes(cli):
    run = bimpala.Run(shutil.copytree(Path(__file__).parent / "stored" / "format3", Path("run")))
    assert (run.env.without_levels, run.env.corner_share) == ([3, 5], 0.93)
    for replay in (False, True):
        question = dual.decision(run.agent(), run.env.make_level(4).frame, action="left")
        (answer,) = dual.attribute(run, question, replay=replay, top=2)
        assert answer.output == pytest.approx(-0.01589884, abs=1e-6) and answer.table()["return"].sum() == 20
        assert [(sample.id, sample.level) for sample in answer.supporting] == [(52, 61), (9, 54)]
        assert [sample.score for sample in answer.supporting] == pytest.approx([0.00298272, 0.00102222], rel=1e-3)
    cli.text("fit", "--resume", run, "--trainer.max_epochs=3")
    assert list(run.curves["losses/entropy"][0]) == [32, 64, 96]


def test_a_stored_run_that_chooses_its_levels_keeps_its_task_and_its_answer_and_resumes(cli):
    run = bimpala.Run(shutil.copytree(Path(__file__).parent / "stored" / "format4", Path("run")))
    assert (run.env.more_of, run.task.levels.count) == ("cheese_in_corner == False", 400)
    for replay in (False, True):
        question = dual.decision(run.agent(), run.env.make_level(4).frame, action="left")
        (answer,) = dual.attribute(run, question, replay=replay, top=2)
        assert answer.output == pytest.approx(-0.00517282, abs=1e-6)
        assert [(sample.id, sample.level) for sample in answer.supporting] == [(10, 126), (8, 312)]
        assert [sample.score for sample in answer.supporting] == pytest.approx([0.00384662, 0.00235822], rel=1e-3)
    cli.text("fit", "--resume", run, "--trainer.max_epochs=3")
    assert list(run.curves["losses/entropy"][0]) == [32, 64, 96]


def test_a_stored_run_of_a_symmetric_agent_keeps_the_levels_that_it_met_and_its_answer_and_resumes(cli):
    run = bimpala.Run(shutil.copytree(Path(__file__).parent / "stored" / "format5", Path("run")))
    assert run.met().levels.tolist() == [50, 61, 209, 244, 245, 254, 257, 270, 341, 386, 389]
    for replay in (False, True):
        question = dual.decision(run.agent(), run.env.make_level(4).frame, action="left")
        (answer,) = dual.attribute(run, question, replay=replay, top=2)
        assert answer.output == pytest.approx(-0.00504353, abs=1e-6)
        assert [(sample.id, sample.level) for sample in answer.supporting] == [(3, 209), (13, 257)]
        assert [sample.score for sample in answer.supporting] == pytest.approx([8.90195e-05, 5.97946e-05], rel=1e-2)
    cli.text("fit", "--resume", run, "--trainer.max_epochs=3")
    assert list(run.curves["losses/entropy"][0]) == [32, 64, 96]
