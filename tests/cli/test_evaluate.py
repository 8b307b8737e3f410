import json
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_bundled_agent_solves_nearly_every_level(cli):
    result = cli.json("evaluate", "maze", "--levels=200", "--start_level=1e6", "--max_steps=200", "--out=here")
    assert result["solved"] == pytest.approx(0.99, abs=0.015) and result["mean_steps"] == pytest.approx(15, abs=3)
    assert result["mean_return"] == pytest.approx(10 * result["solved"])
    assert result["intervals"]["solved"][0] < result["solved"] < result["intervals"]["solved"][1]
    assert len(json.loads(Path("here/result.json").read_text())["episodes"]) == 200
    random = result.pop("random")
    assert random.keys() == result.keys() - {"episodes", "command"} and random["solved"] == pytest.approx(
        0.31, abs=0.07
    )


def test_one_level_has_no_interval(cli, small_run):
    result = cli.json("evaluate", small_run, "--at=100", "--levels=1", "--max_steps=3")
    assert (result["intervals"]["mean_steps"], result["trained_steps"]) == ([None, None], 64)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mase"], "maze, maze_relu"),
        (["."], "not a run folder"),
        (["maze", "--levels=0"], "levels must be between"),
        (["maze", "--levels=many"], "not a whole number"),
        (["maze", "--start_level=3e9"], "start_level"),
        (["maze", "--game=pong"], "unknown game"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, cause):
    assert cause in cli.refusal("evaluate", *arguments)
