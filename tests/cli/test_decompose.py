import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import bimpala
from bimpala import eigen
from bimpala.storage.tensors import fingerprint

SITE = "stage0.block0.gate"


@pytest.mark.slow
def test_an_action_is_decomposed_drawn_and_saved(cli, quickstart_run):
    agent = bimpala.load(quickstart_run)
    drawn = ("--levels", 2, "--top", 1, "--step", 1)
    data = cli.json("decompose", quickstart_run, "--action", "Left", "--centred", *drawn, "--out", "o")
    rows = agent.logits.weight.detach().double()
    expected = eigen.decompose(agent, "fc", rows[0] - rows.mean(dim=0))
    assert data["values"] == pytest.approx(expected.values.tolist())
    assert 0 < data["residual"] < 1e-5 and data["frames"] == "game"
    folder = Path("o")
    assert json.loads((folder / "result.json").read_text()) == {"format": 2, **data}
    assert data["weights"] == fingerprint(agent.state_dict())
    pictures = {"spectra", "filters", "top_frames"}
    assert {file.stem for file in folder.glob("*.png")} == pictures
    torch.testing.assert_close(load_file(folder / "spectrum.safetensors")["filters"], expected.filters)


@pytest.mark.usefixtures("blank_figures")
def test_without_a_game_the_weights_are_still_read_and_the_noise_is_named(cli):
    agent = bimpala.Agent(channels=2, hidden=2, bias=True)
    bimpala.save(agent, "own.safetensors")
    asked = ("decompose", "own.safetensors", "--site", SITE, "--direction", "[b]u.csv", "--top", 1, "--levels", 2)
    for length in (2, 3):
        Path("[b]u.csv").write_text(f"0,{length}\r\n")
        text = cli.text(*asked)
        assert "file [b]u.csv" in text and "frames of noise" in text and "filters.png, spectra.png, result.json" in text
        assert f"{length * eigen.decompose(agent, SITE, channel=1).values[0]:+.4g}" in text
    assert len(list(Path("analyses").glob("*/*/result.json"))) == 2
    for unused in ("--level=3", "--step=0", "--start_level=3"):
        assert "has no ProcGen game" in cli.refusal(*asked, unused)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("maze_relu --channel 0", "relu gate"),
        ("maze", "one of the arguments"),
        (f"maze --site {SITE} --value", "read only fc"),
        (f"maze --site {SITE} --channel 32", "between 0 and 31"),
        (f"maze --site {SITE} --channel 0 --step 400", "has no step 400"),
        ("maze --direction nowhere.npy", "nowhere.npy is missing"),
        ("maze --channel 0 --centred", "only an action"),
        ("maze --channel 0 --top 0", "top must be"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_saved(cli, arguments, message):
    assert message in cli.refusal("decompose", *arguments.split(), "--levels", 1)
    assert not Path("analyses").exists()
