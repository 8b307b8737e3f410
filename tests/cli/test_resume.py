import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from plugins import Colours, MeanColour
from training import ROOT, ROUNDING, TINY, accident, events, imbalance, same_weights, start, wait_for

import bimpala
from bimpala import dual
from bimpala.dual.replay.experience import Experience

LONGER = ["--total_steps=512", "--tape.every=3"]  # as `small_run`


def group_is_gone(process):
    for other in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def assert_whole(run, frames):
    """Its curves and both its histories hold each step once."""
    assert [event.step for event in events(run).Scalars("losses/entropy")] == list(range(64, 513, 64))
    question = dual.decision(bimpala.load(run), frames[:1], site="fc")
    for replay in (False, True):
        (answer,) = dual.attribute(run, question, replay=replay, top=2)
        assert imbalance(answer) < ROUNDING and answer.samples == 512 and not answer.drift


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_no_worker_and_resumes_to_the_same_weights(cli, small_run, tmp_path, frames, stop):
    run = tmp_path / "run"
    process = start(run, *TINY, *LONGER, "--data.workers=1", *accident(run, stop.name))
    err = process.communicate(timeout=120)[1]
    assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop), err
    assert "Traceback" not in err and (stop == signal.SIGKILL or f"--resume {run} --allow_import plugins" in err)
    wait_for(lambda: group_is_gone(process), 20)
    assert bimpala.load(run).origin.steps == 256
    assert imbalance(*dual.attribute(run, dual.decision(bimpala.load(run), frames[:1]))) < ROUNDING

    cli.text("fit", "--resume", run, "--data.workers=0", "--allow_import=plugins")
    assert same_weights(run, small_run)
    assert_whole(run, frames)


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def annealed(request, train):
    """Some options, and the unbroken run that they give."""
    options = [*LONGER, f"--data.overlap={request.param}", "--model.anneal=true"]
    return options, train(*options)


@pytest.mark.parametrize(("kind", "cause"), [("nan", "not finite at step 384"), ("full", "No space left on device")])
@pytest.mark.slow
def test_a_failed_run_says_why_and_resumes_from_its_last_good_checkpoint(
    cli, annealed, tmp_path, frames, monkeypatch, kind, cause
):
    run = tmp_path / "run"
    options, unbroken = annealed
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", os.fsync)
        status, _, err = cli.run(
            "fit", *TINY, *options, "--checkpoint_seconds=0", "--run_dir", run, *accident(run, kind)
        )
    assert status == 1 and cause in err.splitlines()[-1]
    assert bimpala.load(run / "checkpoints" / "last.ckpt").origin.steps == 320
    assert not list(run.rglob(".partial*"))

    cli.text("fit", "--resume", run, "--allow_import=plugins")
    assert same_weights(run, unbroken)
    assert_whole(run, frames)


def test_a_run_stopped_before_its_first_checkpoint_starts_over(cli, small_run, tmp_path, frames):
    run = tmp_path / "run"
    assert cli.run("fit", *TINY, *LONGER, "--run_dir", run, *accident(run, "nan", step=2))[0] == 1
    cli.text("fit", "--resume", run, "--allow_import=plugins")
    assert same_weights(run, small_run)
    assert_whole(run, frames)


@pytest.mark.parametrize("limit", ["max_epochs=3", "max_steps=14"])
def test_a_run_that_reached_a_trainer_limit_goes_on_without_it(train, small_run, frames, limit):
    run = train(*LONGER, f"--trainer.{limit}")
    assert imbalance(*dual.attribute(run, dual.decision(bimpala.load(run), frames[:1]), replay=True)) < ROUNDING
    assert same_weights(train(*LONGER, "--resume", folder=run), small_run)
    assert_whole(run, frames)


def test_dropout_and_schedulers_resume_exactly(train):
    options = ["--model.network=plugins.MeanColour", "--model.network.dropout=0.5", "--data.env=plugins.Colours"]
    options += ["--recorder=null", "--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"]
    runs = train(*options), train(*options, "--resume", folder=train(*options, "--trainer.max_epochs=2"))
    assert torch.equal(*(bimpala.load(run, into=MeanColour()).logits.weight for run in runs))


def test_resuming_a_finished_run_changes_nothing(cli, small_run, frames):
    run = shutil.copytree(small_run, "run")
    assert "Finished at step 512, with a recent return" in cli.text("fit", "--resume", run)
    assert same_weights(run, small_run)
    assert_whole(run, frames)


def test_a_time_limit_starts_afresh_on_a_resume(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"base: {ROOT / 'tests' / 'plain.yaml'}\nrun_dir: here")
    command = [
        "fit",
        "--config=mine.yaml",
        *TINY[1:],
        "--total_steps=1e6",
        "--trainer.max_time=00:00:00:01",
        "--resume",
    ]
    steps = []
    for _ in range(2):
        assert "of 1,000,000" in cli.text(*command)
        steps.append(bimpala.load("here").origin.steps)
    assert 0 < steps[0] < steps[1]


@pytest.mark.slow
def test_two_processes_learn_resume_and_attribute_and_two_nodes_make_the_same_run(cli, tmp_path):
    options = [*TINY, "--model.network=plugins.MeanColour", "--data.env=plugins.Colours", "--recorder.layers=[logits]"]
    options += [
        "--total_steps=2048",
        "--optimizer.lr=0.1",
        "--tape.every=5",
        "--held_out.levels=3",
    ]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    killed = start(broken, *options, "--trainer.devices=2", *accident(broken, "SIGKILL", step=42))
    killed.communicate(timeout=600)
    wait_for(lambda: group_is_gone(killed), 60)
    assert killed.returncode == -signal.SIGKILL and bimpala.load(broken, into=MeanColour()).origin.steps == 1024
    options += ["--trainer.num_nodes=2", "--trainer.strategy=ddp"]
    assert "give --run_dir" in cli.refusal("fit", *options)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    for process in (
        start(broken, "--resume", "--allow_import=plugins"),
        *(start(whole, *options, NODE_RANK=rank, **meeting) for rank in "10"),
    ):
        err = process.communicate(timeout=600)[1]
        assert process.returncode == 0, err

    agent = bimpala.load(broken, into=MeanColour())
    assert torch.equal(agent.logits.weight, bimpala.load(whole, into=MeanColour()).logits.weight)
    taped = Experience(bimpala.Run(broken), Colours()).describe(np.arange(2048))["level"]
    assert bimpala.Run(broken).met().levels.tolist() == sorted(set(taped))
    returns = events(broken).Scalars("charts/episodic_return")
    assert [event.step for event in returns] == list(range(128, 2049, 128))
    assert returns[0].value < 0.5 and returns[-1].value > 0.9

    question = dual.decision(agent, Colours().make_level(1).frame, action=1)
    recorded, replayed = (dual.attribute(broken, question, replay=r, env=Colours())[0] for r in (False, True))
    assert imbalance(recorded, replayed) < ROUNDING and recorded.samples == replayed.samples == 2048
    assert recorded.supporting[0].score == pytest.approx(replayed.supporting[0].score, rel=1e-4)
    best = recorded.supporting[0]  # of the same colour, and either rewarded for this action or not for another
    assert best.level % 3 == 1 and (best.action == 1) == (best.advantage > 0)
    (answer,) = dual.attribute(whole, question, env=Colours())
    assert answer.samples == 2048 and imbalance(answer) < ROUNDING and (whole / "history/records/rank1").is_dir()


SECOND_FIT = """
from pathlib import Path

from lightning.pytorch import Trainer
from plugins import Colours, MeanColour

import bimpala
from bimpala.ppo import PPO, Rollouts

trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", default_root_dir="run", logger=False)
try:
    for _ in range(2):
        data = Rollouts(Colours(), num_envs=2, rollout_steps=2, minibatch_size=4, passes=1)
        trainer.fit(PPO(MeanColour(), total_steps=8), data)
except bimpala.InputError as error:
    Path(f"refusal{trainer.global_rank}").write_text(str(error))
"""


@pytest.mark.slow
def test_every_process_hears_that_a_folder_is_refused(tmp_path):
    (tmp_path / "script.py").write_text(SECOND_FIT)
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=variables, check=True, timeout=300)
    for file in (tmp_path / "refusal0", tmp_path / "refusal1"):
        wait_for(lambda file=file: file.exists() and "make a new Trainer" in file.read_text(), 30)
    assert bimpala.load(tmp_path / "run", into=MeanColour()).origin.steps == 8
