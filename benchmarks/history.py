"""What recording and the tape cost in training, and how fast a recorded history is scanned.

python benchmarks/history.py
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from measure import Job, fit, folder_bytes, race

import bimpala
from bimpala import dual
from bimpala.cli.allocator import keep_freed_memory
from bimpala.envs import Environment, Game


class Noise(Environment):
    """With `Heads`, this fills a history of the main config's shapes in seconds, where real training takes days."""

    def make(self, seed):
        return NoiseGame(seed)

    make_level = make


class NoiseGame(Game):
    def __init__(self, level):
        self.level, self.time, self.frame = level, 0, np.zeros((64, 64, 3), np.uint8)

    def step(self, action):
        self.time += 1
        self.frame[0, self.time % 64] = (self.level + action) % 251
        if ended := self.time % 15 == 0:  # as long as a trained agent's episodes
            self.reset()
        return float(action == 1), ended, False

    def reset(self):
        self.level = (self.level * 48271 + 1) % (2**31 - 1)

    def get_state(self):
        return bytes(1)

    def set_state(self, state):
        raise NotImplementedError("this benchmark neither resumes nor replays")


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logits, self.value = torch.nn.Linear(256, 15), torch.nn.Linear(256, 1)

    def forward(self, frames):
        hidden = frames.flatten(1)[:, :256] / 255
        return self.logits(hidden), self.value(hidden)[:, 0]


def scan(run):
    keep_freed_memory()
    question = dual.decision(bimpala.load(run, into=Heads()), np.full((64, 64, 3), 99, np.uint8))
    scans = []
    for _ in range(6):
        before, start = disk_gb(), time.perf_counter()
        (answer,) = dual.attribute(run, question, frames=False)
        scans.append((time.perf_counter() - start, disk_gb() - before))
    print(json.dumps([3 * answer.samples, scans, answer.residual]))


def disk_gb():
    """What this process has read from the disk itself, and not from the page cache."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"]) / 1e9


def overhead(scratch):
    common = ["--config=quickstart", "--trainer.max_epochs=32", "--held_out=null", "--attention_maps=null"]
    variants = {
        "neither": ["--recorder=null", "--tape=null"],
        "the tape": ["--recorder=null"],
        "recording the heads": ["--recorder.layers=[logits,value]", "--tape=null"],
    }
    jobs = race(*(fit(scratch / name, *common, *options) for name, options in variants.items()))
    for name, job in zip(variants, jobs, strict=True):
        print(f"{name:20} {job.seconds:6.1f} s  {job.seconds / jobs[0].seconds - 1:+.1%}")


def tape_size(scratch):
    """A real snapshot of the main config, and the pieces of the run that `scanning` made, scaled to 25M steps."""
    options = ["--data.rollout_steps=1", "--data.minibatch_size=256", "--data.passes=1", "--tape.every=1"]
    race(
        fit(
            scratch / "main", "--config=bimpala_maze", "--total_steps=1", "--held_out=null", "--recorder=null", *options
        )
    )
    snapshot = max(file.stat().st_size for file in scratch.glob("main/history/tape/rank0/snapshot*"))
    step = sum(file.stat().st_size for file in scratch.glob("80/history/tape/rank0/piece*")) / (80 * 16_384)
    total = 25e6 * step + snapshot * (1 + 25e6 // (24 * 16_384))
    print(
        f"the tape: {step:.1f} bytes a step and {snapshot / 1e6:.1f} MB a snapshot: {total / 1e9:.2f} GB for 25M steps"
    )


def scanning(scratch):
    options = ["--config=bimpala_maze", "--model.network=history.Heads", "--data.env=history.Noise"]
    options += ["--held_out=null", "--attention_maps=null", "--trainer.accelerator=cpu"]
    results = []
    for iterations in (8, 80):
        run = scratch / str(iterations)
        race(fit(run, *options, f"--trainer.max_epochs={iterations}"))
        (job,) = race(Job(__file__, run))
        records, scans, residual = json.loads(job.stdout)
        print("scans:", ", ".join(f"{records / took:,.0f} a second ({disk:.2f} GB from disk)" for took, disk in scans))
        seconds = np.median([took for took, disk in scans if disk < 0.01] or [np.nan])
        results.append((seconds, job.peak_gb))
        print(
            f"{records:10,} records, {folder_bytes(run / 'history' / 'records') / 1e9:.2f} GB: {seconds:.2f} s, "
            f"{records / seconds:,.0f} a second cached, peak {job.peak_gb:.2f} GB, residual {residual:.0e}"
        )
    print("ten times the history: {:.1f}× the time, {:.2f}× the memory".format(*np.divide(results[1], results[0])))


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1:]:
            scan(Path(sys.argv[1]))
        else:
            overhead(Path(folder))
            scanning(Path(folder))
            tape_size(Path(folder))
