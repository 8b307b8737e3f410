import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from pages import text_of

import bimpala
from bimpala.analyses import ablate
from bimpala.report import page

pytestmark = pytest.mark.usefixtures("blank_figures")

SHORT = ("--level", 0, "--max_steps", 2)


def test_complete_runs_what_is_missing_and_the_page_then_holds_it(cli, small_run, monkeypatch):
    shutil.copy(small_run / "agent.safetensors", "mine.safetensors")
    asked = []

    def only_a_small_ablation(command, agent, **options):
        asked.append(command)
        if options.get("basis") == "actions":
            ablate(agent, levels=2, max_steps=2, keep=[1], **options)

    monkeypatch.setattr(page, "catalogue", SimpleNamespace(function=lambda name: partial(only_a_small_ablation, name)))
    result = cli.json("report", "mine.safetensors", *SHORT, "--complete")
    assert asked == ["probe", "decompose", "ablate", "ablate", "explain"]
    (shown,) = result["analyses"]
    assert shown.startswith("ablate-actions") and shown in text_of("report.html")
    assert "bimpala ablate mine.safetensors --basis channels" in result["missing"]
    assert result["bytes"] == Path("report.html").stat().st_size


def test_a_run_with_only_a_tape_gets_its_training_frames_by_replay(cli, train):
    run = train("--total_steps=64", "--recorder=null", "--model.network.gate=relu", "--data.env.game=heist")
    result = cli.json("report", run, *SHORT)
    assert result["training_frames"] == 0
    assert "--replay" in result["skipped"]["training frames"]
    assert cli.json("report", run, *SHORT, "--replay")["training_frames"] >= 6


def test_records_that_leave_out_the_start_are_neither_replayed_nor_shown_unasked(cli, train):
    run = train("--recorder.budget=300e3")
    result = cli.json("report", run, *SHORT)
    assert result["training_frames"] == 0 and "--replay" in result["skipped"]["training frames"]
    assert cli.json("report", run, *SHORT, "--no_replay")["training_frames"] > 0
    assert "only the last part" in text_of("report.html")


def test_bad_input_is_refused_and_writes_nothing(cli):
    bimpala.save(bimpala.Agent(channels=4), "new.safetensors")
    assert "--game" in cli.refusal("report", "new.safetensors")
    assert ".html" in cli.refusal("report", "maze", "--out", "new.safetensors")
    assert "2,048" in cli.refusal("report", "maze", "--max_steps", "1e6", "--complete")
    assert "level" in cli.refusal("report", "maze", "--level", -1)
    assert "no history" in cli.refusal("report", "maze", "--replay")
    assert "no folder of analyses" in cli.refusal("report", "maze", "--analyses", "nowhere")
    assert [file.name for file in Path().iterdir()] == ["new.safetensors"]
