import errno
import os
import shlex
import shutil
import sqlite3
from pathlib import Path

import pytest
from PIL import Image
from training import TINY

import bimpala
from bimpala import analyses, dual

pytestmark = pytest.mark.usefixtures("blank_figures")

QUICK = {"basis": "actions", "keep": [1], "levels": 1, "max_steps": 1, "control": False}


def test_a_tilde_means_the_home_folder_everywhere(cli, tmp_path, monkeypatch, frames):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    status, _, err = cli.run("fit", *TINY, "--total_steps=64", "--run_dir=~/my v")
    assert status == 0 and shlex.split(err.split("(curves: ")[1].split(")")[0])[-1] == str(tmp_path / "home/my v")
    Path("mine.yaml").write_text("run_dir: ~/my v")
    for naming in ("--run_dir=~/my v", "--config=mine.yaml"):
        assert "already holds a run" in cli.refusal("fit", *TINY, naming, "--recorder=null", "--tape=null")
    Image.fromarray(frames[0].numpy()).save("home/a.png")
    cli.text("attribute", "~/my v", "--image=~/a.png", "--out=~/o", "--top=1")
    bimpala.save(bimpala.load("~/my v"), "~/a.safetensors")
    assert (
        sorted(file.name for file in Path("home").iterdir()) == ["a.png", "a.safetensors", "my v", "o"]
        and not Path("~").exists()
    )


def test_a_replay_writes_nothing_into_a_run_when_its_answer_goes_elsewhere(cli, small_run):
    run = shutil.copytree(small_run, Path("run"), ignore=shutil.ignore_patterns("analyses"))
    (run / "analyses").touch()  # not even root can make a folder here
    assert cli.json("attribute", run, "--replay", "--steps", 0, 9, "--out=o", "--top=1")["drift"] == 0
    assert dual.attribute(run, dual.eigenvalue(bimpala.load(run), "fc", 0), replay=True, steps=(0, 9))[0].drift == 0


def test_two_equal_replays_at_once_both_answer(small_run, frames, monkeypatch, tmp_path):
    question, connect, answers = dual.decision(bimpala.load(small_run), frames[0]), sqlite3.connect, []
    backward, files = dual.replay.history.Replayed.backward, []

    def ask():
        answers.extend(dual.attribute(small_run, question, replay=True, steps=(0, 9), progress_in=tmp_path))

    def meanwhile(self, segment):
        if len(files) == 1:
            ask()
        return backward(self, segment)

    monkeypatch.setattr(sqlite3, "connect", lambda file, **options: files.append(file) or connect(file, **options))
    monkeypatch.setattr(dual.replay.history.Replayed, "backward", meanwhile)
    ask()
    assert files[0] == files[1] != "" and answers[0].totals == answers[1].totals and answers[0].samples == 192


def test_agents_of_one_name_keep_their_analyses_apart(cli, small_run, quickstart_run):
    folders = []
    for name, run in (("a", small_run), ("b", quickstart_run)):
        shutil.copytree(run, name, ignore=shutil.ignore_patterns("analyses", "history"))
        Path(f"loose-{name}").mkdir()
        for file in (f"{name}/checkpoints/last.ckpt", shutil.copy(f"{name}/checkpoints/last.ckpt", f"loose-{name}")):
            saved = analyses.ablate(file, **QUICK)
            assert analyses.load(saved.folder) == saved
            folders.append(str(saved.folder.parent))
    assert folders[:3] == ["a/analyses/last", "analyses/last", "b/analyses/last"]
    assert folders[3] == f"analyses/last-{saved['weights'][:8]}"


def test_a_full_disk_at_the_start_is_one_line(cli, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    status, _, err = cli.run("fit", *TINY, "--run_dir=run")
    assert (status, len(err.splitlines())) == (1, 1) and "No space left" in err and not Path("run").exists()


@pytest.mark.parametrize(
    ("option", "cause"), [("--total_steps=128", "trained for 512"), ("--ckpt_path=no", "no check")]
)
def test_a_resume_that_cannot_be_says_why(cli, small_run, option, cause):
    assert cause in cli.refusal("fit", "--resume", shutil.copytree(small_run, "run"), option)
    assert bimpala.Run("run").config["total_steps"] == 512


def test_a_config_without_a_base_is_told_to_name_one(cli):
    Path("mine.yaml").write_text("model: {network: {channels: 8}}")
    assert "`base: ppo`" in cli.refusal("fit", "--config=mine.yaml")
