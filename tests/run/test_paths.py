import errno
import os
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image
from training import TINY

import bimpala
from bimpala import dual

pytestmark = pytest.mark.usefixtures("blank_figures")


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
    assert (
        dual.attribute(run, dual.eigenvalue(bimpala.load(run), "fc", "left"), replay=True, steps=(0, 9))[0].drift == 0
    )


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
