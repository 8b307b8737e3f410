import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from training import SMALL

from bimpala import Run, analyses, eigen
from bimpala.viz.pixel_maps import lay_over


@pytest.mark.slow
def test_the_bundled_agent_solves_nearly_every_level(cli):
    result = cli.json("evaluate", "maze", "--levels=200", "--start_level=1e6", "--max_steps=200", "--out=here")
    assert result["solved"] == pytest.approx(0.99, abs=0.015) and result["mean_steps"] == pytest.approx(15, abs=3)
    assert result["mean_return"] == pytest.approx(10 * result["solved"])
    assert result["intervals"]["solved"][0] < result["solved"] < result["intervals"]["solved"][1]
    assert len(json.loads(Path("here/result.json").read_text())["episodes"]) == 200
    assert result["random"]["solved"] == pytest.approx(0.31, abs=0.07)


def test_one_level_has_no_interval(cli, small_run):
    result = cli.json("evaluate", small_run, "--at=100", "--levels=1", "--max_steps=3")
    assert (result["intervals"]["mean_steps"], result["trained_steps"]) == ([None, None], 64)


def test_the_failed_levels_are_named_and_fail_again_when_listed(cli, quickstart_run):
    played = analyses.evaluate(quickstart_run, levels=12, max_steps=40)
    failed = [episode.level for episode in played.result.episodes if not episode.solved]
    assert played["failed"] == failed and 0 < len(failed) < 12 and " ".join(map(str, failed)) in str(played)
    again = cli.json("evaluate", quickstart_run, "--max_steps=40", "--level", *failed[::-1])
    assert (again["failed"], again["solved"], again["levels"]) == (failed[::-1], 0, len(failed))


def test_a_run_is_evaluated_within_the_step_limit_of_its_own_tests(train):
    run = train("--total_steps=64", "--held_out.levels=1", "--held_out.times=1", "--held_out.max_steps=3", base=SMALL)
    for agent in (run, run / "checkpoints" / "last.ckpt"):
        assert max(analyses.evaluate(agent, levels=9).table()["steps"]) == 3


def test_a_kind_takes_the_first_held_out_levels_of_it(quickstart_run):
    played = analyses.evaluate(quickstart_run, levels=3, kind="size == 7", max_steps=1)
    sizes = Run(quickstart_run).env.facts(range(1_000_000, 1_000_040))["size"]
    assert played.result.table()["level"].tolist() == (1_000_000 + np.flatnonzero(np.equal(sizes, 7))[:3]).tolist()


def test_the_video_shows_each_step_and_replaces_no_file(cli, quickstart_run):
    played = analyses.evaluate(quickstart_run, level=[5, 9], max_steps=3, video="films/two.gif")
    with Image.open("films/two.gif") as video:
        assert video.n_frames == 1 + max(len(episode.actions) for episode in played.result.episodes)
        shown = np.asarray(video.convert("RGB"), float)[42 : 42 + 196 : 7, 6 : 6 + 196 : 7]
    assert np.abs(shown - Run(quickstart_run).env.make_level(5).frame[18:46, 18:46]).mean() < 6
    Path("mine.gif").write_text("mine")
    assert "never replaced" in cli.refusal("evaluate", quickstart_run, "--video=mine.gif")


def test_the_video_can_show_the_pixel_map_of_the_action_taken(cli, quickstart_run):
    played = analyses.evaluate(quickstart_run, level=5, max_steps=1, video="map.gif", pixel_map=True)
    run = Run(quickstart_run)
    frame = run.env.make_level(5).frame
    found = eigen.circuit(run.agent(), frame, action=int(played.result.episodes[0].actions[0]), centred=True)
    with Image.open("map.gif") as video:
        shown = np.asarray(video.convert("RGB"), float)[42 : 42 + 196 : 7, 6 : 6 + 196 : 7]
    assert np.abs(shown - lay_over(frame, found.pixels.numpy())[18:46, 18:46]).mean() < 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mase"], "maze, maze_relu"),
        (["."], "not a run folder"),
        (["maze", "--levels=0"], "levels must be between"),
        (["maze", "--levels=many"], "not a whole number"),
        (["maze", "--start_level=3e9"], "start_level"),
        (["maze", "--level=5", "--levels=3"], "either --level"),
        (["maze", "--level=-1"], "level must be between"),
        (["maze", "--kind=size"], "no kind of level"),
        (["maze", "--video=a.mp4"], "ends in .gif"),
        (["maze", "--pixel_map"], "only with --video"),
        (["maze", "--game=pong"], "unknown game"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, cause):
    assert cause in cli.refusal("evaluate", *arguments)
