import json
import shutil
from pathlib import Path

import pytest

import bimpala
from bimpala import analyses, eigen
from bimpala.storage.tensors import fingerprint

PLAY = ("--levels", 4, "--max_steps", 12)


def test_a_row_is_what_evaluate_gives_for_the_saved_edit(cli, maze):
    data = cli.json("ablate", "maze", "--sites", "Last", *PLAY)
    assert [row["keep"] for row in data["rows"]] == [0, 1, 2] and data["sites"] == ["stage2.block1.gate"]
    bimpala.save(eigen.truncate(maze, 0, sites="stage2.block1.gate"), "edited.safetensors")
    for scores, agent in ((data["rows"][0]["control"], "edited.safetensors"), (data["intact"], "maze")):
        played = cli.json("evaluate", agent, *PLAY)
        assert (scores["solved"], scores["mean_steps"]) == (played["solved"], played["mean_steps"])
        assert scores["intervals"]["solved"] == played["intervals"]["solved"]
    assert data["random"]["mean_steps"] == played["random"]["mean_steps"] != played["mean_steps"]
    (folder,) = Path("analyses").glob("*/ablate-channels-*")
    assert json.loads((folder / "result.json").read_text()) == {"format": 2, **data}
    assert data["weights"] == fingerprint(maze.state_dict()) and (folder / "ablation.png").exists()


@pytest.mark.usefixtures("blank_figures")
def test_a_study_takes_its_runs_limit_and_replaces_no_other(cli, quickstart_run):
    run = bimpala.Run(shutil.copytree(quickstart_run, "run", ignore=shutil.ignore_patterns("analyses")))
    options = {"basis": "actions", "keep": [4], "rank_by": "signed", "centred": True, "control": False}
    full, quick = (analyses.ablate(run.path, levels=levels, **options) for levels in (2, 1))
    assert full["max_steps"] == analyses.evaluate(run.path, levels=1)["max_steps"]
    assert "each centred action, ranked by signed value" in str(full) and "random k" not in str(full)
    assert [analyses.load(study.folder).result.intact.levels for study in (full, quick)] == [2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("maze_relu", "relu gate"),
        ("maze --keep 1 -1", "k must be"),
        ("maze --sites stem", "unknown gated layer"),
        ("maze --basis actions --sites last", "only fc"),
        ("maze --centred", "only the basis of actions"),
        ("maze --max_steps 0", "max_steps"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    assert message in cli.refusal("ablate", *arguments.split())
