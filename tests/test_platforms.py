"""The main paths on a machine such as a Mac, which has neither ProcGen nor the calls that only Linux has."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from training import SMALL

import bimpala
from bimpala import RunError
from bimpala.envs import ProcGen
from bimpala.envs.maze import Maze, render

MODULES = ("procgen", "procgen_gym", "gym", "gym3")
CALLS = ("memfd_create", "sched_getaffinity", "sched_setaffinity", "posix_fadvise", "posix_fallocate")
IN_WORKERS = f"""
import os, sys
sys.modules.update(dict.fromkeys({MODULES}))
for name in {CALLS}:
    vars(os).pop(name, None)
"""


def take_away(patch, folder):
    for name in MODULES:
        patch.setitem(sys.modules, name, None)
    for name in CALLS:
        patch.delattr(os, name, raising=False)
    (folder / "sitecustomize.py").write_text(IN_WORKERS)
    patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def without_proc(method):
        def call(path, *args, **options):
            return method(folder / "absent" if path.is_relative_to("/proc") else path, *args, **options)

        return call

    for name in ("open", "exists", "read_text", "iterdir"):
        patch.setattr(Path, name, without_proc(getattr(Path, name)))


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    take_away(monkeypatch, tmp_path)


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        take_away(patch, tmp_path_factory.mktemp("site"))
        return train("--data.workers=1", base=SMALL)


@pytest.mark.usefixtures("elsewhere", "blank_figures", "few_corner_frames")
@pytest.mark.parametrize(
    "command",
    [
        "evaluate --levels 2 --max_steps 4",
        "attribute --top 1",
        "attribute --top 1 --replay",
        "decompose --action left --levels 2 --top 1",
        "circuit",
        "diagnose --levels 20 --max_steps 4",
        "probe --pairs 30 --sites fc",
        pytest.param("explain --pairs 30 --levels 2 --max_steps 4", marks=pytest.mark.slow),
        pytest.param("report --level 3 --max_steps 4", marks=pytest.mark.slow),
    ],
)
def test_the_quickstart_is_trained_with_a_worker_and_analysed(cli, run, command):
    name, *options = command.split()
    assert cli.json(name, run, *options)


@pytest.mark.usefixtures("elsewhere")
def test_the_bundled_small_agent_solves_mazes_of_every_size():
    agent = bimpala.load("maze_small")
    assert bimpala.envs.evaluate(agent, levels=40, max_steps=60).solved.mean > 0.75
    assert agent.origin.task.init_args["max_size"] == 15


@pytest.mark.usefixtures("elsewhere")
def test_a_gymnasium_task_trains(train):
    small = ["--data.num_envs=4", "--data.rollout_steps=8", "--data.minibatch_size=32", "--total_steps=64"]
    run = train(*small, "--data.workers=0", "--held_out=null", base=["--config=gymnasium", "--data.env.id=CartPole-v1"])
    assert bimpala.load(run).origin.steps == 64


@pytest.mark.parametrize("options", [{}, {"max_size": 7, "random_start": True}], ids=str)
def test_a_state_that_procgen_saved_opens_without_it(request, options):
    class Real(ProcGen):
        tiled = False

    real = Real(backgrounds=False, **options).make(3)
    real.step(5)
    request.getfixturevalue("elsewhere")
    game = ProcGen(backgrounds=False, **options).make(0)
    game.set_state(real.get_state())
    for _ in range(2):
        assert game.level == real.level and np.array_equal(game.frame, real.frame)
        game.reset()
        real.reset()


@pytest.mark.usefixtures("elsewhere")
def test_what_needs_procgen_says_so_and_names_what_works():
    with pytest.raises(RunError, match=r"^heist needs ProcGen.*backgrounds=False"):
        ProcGen("heist").make(0)
    with pytest.raises(RunError, match=r"^the maze with backgrounds needs ProcGen"):
        render([Maze.from_text("M.C")])
    game = Maze.from_text("M.C", backgrounds=False).game(four_moves=True)
    assert [game.step(3), game.step(3)] == [(0, False, False), (10, True, True)]


def test_windows_is_sent_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL"):
        runpy.run_path(bimpala.__file__)
