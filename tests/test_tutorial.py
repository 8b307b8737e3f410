"""The notebook and the studies, at tiny sizes."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from training import ROOT, same_weights

from bimpala import Run, load

CELLS = [cell for cell in json.loads((ROOT / "docs/cure.ipynb").read_bytes())["cells"] if cell["cell_type"] == "code"]


def test_the_notebook_is_kept_without_its_outputs():
    assert CELLS and not any(cell["outputs"] for cell in CELLS)


@pytest.mark.slow
@pytest.mark.usefixtures("cli", "blank_figures", "few_corner_frames")
def test_the_notebook_runs():
    names = {}
    for i, cell in enumerate(CELLS):
        exec("".join(cell["source"]), names)
        if i == 0:
            tiny = {
                "total_steps": 256,
                "data.num_envs": 64,
                "data.env.num_levels": 300,
                "held_out": None,
                "spectra": None,
            }
            names |= {"SETTINGS": tiny, "LEVELS": 20}
    assert same_weights(names["cured"].saved_agents()[0], names["run"]) and names["found"]["verdict"]


@pytest.mark.slow
@pytest.mark.usefixtures("cli", "few_corner_frames")
def test_the_study_compares_every_cure(monkeypatch):
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(str(ROOT / "scripts" / "cure.py"))
    assert script["main"](["--quick", "--out=o"]) == 0
    assert all(f"| {arm} | 0." in Path("o/results.md").read_text() for arm in script["ARMS"].values())


@pytest.mark.slow
def test_each_stage_of_the_growing_mazes_begins_with_the_weights_of_the_one_before(cli):
    assert runpy.run_path(str(ROOT / "scripts" / "grow_maze.py"))["main"](["--tiny", "--out=o"]) == 0
    small, middle, large = (Run(f"o/up_to_{size}/up_to_{size}-{seed}") for size, seed in ((7, 3), (11, 4), (15, 5)))
    assert same_weights(middle.saved_agents()[0], small) and same_weights(large.saved_agents()[0], middle)
    assert large.agent().options == load("maze_small").options
