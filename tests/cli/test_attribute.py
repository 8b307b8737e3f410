import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from training import ROOT, ROUNDING

import bimpala
from bimpala import analyses
from bimpala.analyses.frames import read_image
from bimpala.envs import play

pytestmark = pytest.mark.usefixtures("blank_figures")


def test_the_answer_is_about_the_frame_that_play_reaches(cli, small_run, blank_figures):
    agent = bimpala.load(small_run)
    frame = play(agent, [3], max_steps=3, seed=5)[0].frames[2]
    asked = ["attribute", small_run, "--action=Left", "--versus=up", "--top=3"]
    with blank_figures.painted():
        answer = cli.json(*asked, "--level=3", "--step=2", "--seed=5", "--out=out")
    logits = agent(frame[None])[0][0]
    assert answer["output"] == pytest.approx((logits[:3].mean() - logits[5]).item(), abs=1e-6)
    missed = abs(answer["output"] - answer["base"] - answer["attributed"])
    assert missed < ROUNDING * (abs(answer["base"]) + answer["cancellation"] * abs(answer["attributed"]))
    assert answer["residual"] == pytest.approx(missed / abs(answer["output"] - answer["base"]))
    assert len(answer["top"]) == 3 and {"level", "step", "score"} <= set(answer["top"][0])
    assert {path.name for path in Path("out").glob("[!.]*")} == {
        "frames.png",
        "kinds.png",
        "timeline.png",
        "result.json",
    }

    Image.fromarray(frame).convert("RGBA").save("frame.png")
    assert cli.json(*asked, "--image=frame.png")["top"] == answer["top"]


def test_a_batch_a_channel_a_direction_file_and_an_eigenvalue(cli, small_run, blank_figures):
    asked = ["attribute", small_run, "--top=1"]
    batch = cli.json(*asked, "--site=value", "--level", 1, 2)["queries"]
    assert [query["query"] for query in batch] == ["at level 1, step 0", "at level 2, step 0"]
    Path("u.txt").write_text("0 0 2" + 13 * " 0")
    by_channel, by_file = (cli.json(*asked, "--site=fc", which) for which in ("--channel=2", "--direction=u.txt"))
    assert by_file["attributed"] == pytest.approx(2 * by_channel["attributed"])
    answer = cli.json(*asked, "--eigenvalue=0", "--action=left", "--replay")
    assert answer["output"] == pytest.approx(
        float(bimpala.eigen.decompose(bimpala.load(small_run), "fc", "left").values[0])
    )
    assert "random, trial 3" in cli.text(*asked, "--verify=0.02")


def test_a_different_question_never_replaces_a_saved_answer(cli, small_run):
    shutil.copytree(small_run, "run", ignore=shutil.ignore_patterns("analyses"))
    for option in ("--seed=0", "--seed=0", "--at=64"):
        cli.text("attribute", "run", "--action=up", "--top=1", option)
    assert len(list(Path("run/analyses").iterdir())) == 2


def test_a_run_whose_early_records_are_gone_is_replayed_after_saying_what_that_costs(cli, train, tmp_path, monkeypatch):
    run = train("--recorder.budget=300e3", folder=tmp_path / "my [bold]run")
    asked = ["attribute", run, "--level=4", "--action=up", "--top=1"]
    status, out, err = cli.run(*asked, "--json")
    whole = json.loads(out)
    assert (status, whole["coverage"]["first"], whole["samples"], whole["drift"]) == (0, 0, 256, 0)
    assert re.search(r"so it is replayed, .* as training took \(\d+ (seconds|minutes)\)", err)

    text = cli.text(*asked, "--no_replay")
    assert "steps 0 to" not in text and "ask with --replay" in text

    monkeypatch.setattr("bimpala.dual.histories.replay_device", lambda *_: torch.device("cuda"))
    assert "--no_replay" in cli.refusal(*asked)  # where a replay would be on another kind of device


def test_a_saved_answer_loads_as_it_was(cli, small_run):
    found = analyses.attribute(small_run, site="fc", level=[1, 2], top=2, out="out")
    loaded = analyses.load("out")
    assert str(loaded) == str(found) and loaded.table().equals(found.table())
    first, second = loaded.result
    assert second.totals == found.result[1].totals and first.kinds().equals(found.result[0].kinds())
    assert loaded["top"] == loaded["queries"][0]["top"] and loaded["output"] == first.output


@pytest.mark.parametrize("name", ["unnamed/attribute", "named/attribute", "named/behaviour", "format2/attribute"])
def test_a_stored_answer_keeps_its_numbers(name):
    folder = ROOT / "tests" / "stored" / "analyses" / name
    (stored,) = json.loads((folder / "result.json").read_text())["queries"]
    (answer,) = analyses.load(folder).result
    again = answer.to_json()
    assert all(stored.pop(part, {}).items() <= again[part].items() for part in ("coverage", "geometry"))
    assert stored.items() <= again.items()
    assert list(answer.totals["level"]) == [int(level) for level in stored["totals"]["level"]]
    assert f"{answer.output:+.4g}" in str(analyses.load(folder))


def test_an_answer_is_kept_if_training_again_is_interrupted(cli, small_run, monkeypatch):
    monkeypatch.setattr("bimpala.dual.verify", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        analyses.attribute(small_run, verify=True, top=1, out="out")
    assert analyses.load("out")["verify"] == 0.005 and analyses.load("out").result[0].samples == 512


@pytest.mark.parametrize(
    ("pixels", "name", "cause"),
    [
        (np.zeros((128, 128, 3), np.uint8), "large.png", "128 × 128"),
        (np.zeros((64, 64, 3), np.uint8), "lossy.jpg", "exact colours"),
        (np.full((64, 64), 4000, np.uint16), "deep.png", "exact colours"),
        (np.zeros((64, 64, 4), np.uint8), "clear.png", "transparent"),
    ],
)
def test_an_image_that_is_not_exactly_a_frame_is_refused(tmp_path, pixels, name, cause):
    Image.fromarray(pixels).save(tmp_path / name)
    with pytest.raises(bimpala.InputError, match=cause):
        read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--site=stage0.block0.gate"], "--replay"),
        (["--site=network"], "--replay"),
        (["--site=stage0.pool"], "unknown layer with weights"),
        (["--site=value", "--action=left"], "does not pass through"),
        (["--action=sideways"], "unknown action"),
        (["--action=up", "--versus=5"], "must differ"),
        (["--step=600"], "has no step 600"),
        (["--image=nothing.png"], "nothing.png"),
        (["--steps", 0, 100], "needs --replay"),
        (["--replay", "--steps", 900, 999], "rising range"),
        (["--eigenvalue=0", "--replay"], "one of --action"),
        (["--device=cuda:99"], "there is no device cuda:99"),
        (["--by=episode"], "only with --table"),
        (["--behaviour=shortest_path", "--level=1", "--max_steps=3"], "plays no episodes"),
        (["--behaviour=corner", "--step=0"], "--step does not go with --behaviour"),
        (["--device=tpu"], "choose cpu, cuda"),
        (["--site=fc", "--channel=16"], "between 0 and 15"),
    ],
)
def test_bad_input_gets_one_line(cli, small_run, options, cause):
    assert cause in cli.refusal("attribute", small_run, *options)
