"""Fixtures for every test folder."""

import gc
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from figures import BlankFigures
from training import SMALL, TINY

import bimpala
from bimpala.cli import main
from bimpala.envs import ProcGen
from bimpala.envs.behaviours import Corner
from bimpala.hardware.allocator import keep_freed_memory

torch.set_num_threads(1)  # the test processes already fill the cores
os.fsync = lambda _: None  # no test cuts the power, so none need wait for the disk
keep_freed_memory()


def pytest_collection_finish():
    gc.freeze()  # so that no collection searches the imported libraries again


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(False)  # a trainer leaves this on


@pytest.fixture
def blank_figures():
    """For a test that reads no picture, and whose kinds of figure another test paints."""
    with BlankFigures.context() as figures:
        figures.begin()
        yield figures


@pytest.fixture
def few_corner_frames(monkeypatch):
    """The commands measure `corner` on 40 frames."""
    monkeypatch.setitem(Corner.__init__.__kwdefaults__, "frames", 40)


@pytest.fixture
def maze():
    return bimpala.load("maze")


@pytest.fixture(scope="session")
def frames():
    """The first frames of easy maze levels 0 to 7."""
    return torch.from_numpy(np.stack([ProcGen("maze").make_level(level).frame for level in range(8)]))


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """Train a tiny agent in this process, with these options, and return its run folder."""

    def train(*options, folder=None, base=TINY):
        folder = folder or tmp_path_factory.mktemp("run")
        assert main(["fit", *base, *map(str, options), "--run_dir", str(folder)]) == 0
        return folder

    return train


@pytest.fixture(scope="session")
def small_run(train):
    """A run of 8 iterations of 64 steps, with `logits`, `value` and `fc` recorded. Copy it before changing it."""
    return train("--total_steps=512", "--tape.every=3")


@pytest.fixture(scope="session")
def quickstart_run(train):
    """The like of `small_run`, with the quickstart's shape of agent and its small mazes."""
    return train("--total_steps=512", "--tape.every=3", base=SMALL)


class Command:
    """Runs `bimpala` in this process."""

    def __init__(self, capsys):
        self.capsys, self.folder = capsys, Path.cwd()

    def run(self, *argv):
        self.capsys.readouterr()
        status = main([str(arg) for arg in argv])
        return status, *self.capsys.readouterr()

    def text(self, *argv):
        status, out, err = self.run(*argv)
        assert status == 0, err
        return out

    def json(self, *argv):
        return json.loads(self.text(*argv, "--json"))

    def refusal(self, *argv):
        """The one line with which bad input is refused."""
        status, out, err = self.run(*argv)
        assert (status, out, len(err.splitlines())) == (2, "", 1), err
        return err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
