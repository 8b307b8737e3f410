import json
from pathlib import Path

import pytest

import bimpala
from bimpala import eigen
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
    folder = Path("analyses/maze/ablate-channels-last")
    assert json.loads((folder / "result.json").read_text()) == {"format": 1, **data}
    assert data["weights"] == fingerprint(maze.state_dict()) and (folder / "ablation.png").exists()


@pytest.mark.usefixtures("blank_figures")
def test_a_study_of_actions_says_what_it_kept(cli):
    options = ("--basis", "actions", "--keep", 4, "--rank_by", "signed", "--centred", "--no_control")
    text = cli.text("ablate", "maze", *options, *PLAY)
    assert "each centred action, ranked by signed value" in text and "random k" not in text
    assert json.loads(Path("analyses/maze/ablate-actions-signed-centred/result.json").read_text())["sites"] == ["fc"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("maze_relu", "relu gate"),
        ("maze --keep 1 -1", "k must be"),
        ("maze --sites stem", "unknown site"),
        ("maze --basis actions --sites last", "only fc"),
        ("maze --max_steps 0", "max_steps"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    assert message in cli.refusal("ablate", *arguments.split())
