"""What recording and the tape cost in training, and how fast a recorded history is scanned.

python benchmarks/history.py
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from measure import PLAIN, TINY_FIT, TURN_SECONDS, Job, fit, folder_bytes, parser, race

import bimpala
from bimpala import dual
from bimpala.cli.allocator import keep_freed_memory
from bimpala.envs import Environment, Game

QUERY = np.full((1, 64, 64, 3), 99, np.uint8)
PASSES = 3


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


def scan(run, direction=0):
    """Returns the number of records."""
    question = dual.layer_output(bimpala.load(run, into=Heads()), "logits", QUERY, direction)
    (answer,) = dual.attribute(run, question, frames=False)
    assert answer.residual < 1e-2
    return PASSES * answer.samples


def shards(run):
    return sorted(run.glob("history/records/rank0/0*"))


def read(run):
    """The least that a scan can do: look at every byte once."""
    for file in shards(run):
        np.memmap(file, np.uint64, "r", shape=file.stat().st_size // 8).sum()


def uncache(run):
    for path in shards(run):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def overhead(scratch, sizes):
    common = [PLAIN, "--trainer.max_epochs=64", "--held_out=null", "--attention_maps=null", *sizes]
    variants = {
        "neither": ["--recorder=null", "--tape=null"],
        "the tape": ["--recorder=null"],
        "recording the heads": ["--recorder.layers=[logits,value]", "--tape=null"],
    }
    jobs = race(*(fit(scratch / name, *common, *options) for name, options in variants.items()))
    for name, job in zip(variants, jobs, strict=True):
        print(f"{name:20} {job.seconds:6.1f} s  {job.seconds / jobs[0].seconds - 1:+.1%}")


def tape_size(scratch, sizes):
    """A real snapshot of the main config, and the pieces of the run that `scanning` made, scaled to 25M steps."""
    options = ["--data.rollout_steps=1", "--data.minibatch_size=256", "--data.passes=1", "--tape.every=1"]
    options += ["--held_out=null", "--recorder=null", *sizes, "--total_steps=1"]
    race(fit(scratch / "main", "--config=bimpala_maze", *options))
    snapshot = max(file.stat().st_size for file in scratch.glob("main/history/tape/rank0/snapshot*"))
    steps = bimpala.load(scratch / "long", into=Heads()).origin.steps
    step = sum(file.stat().st_size for file in scratch.glob("long/history/tape/rank0/piece*")) / steps
    total = 25e6 * step + snapshot * (1 + 25e6 // (24 * 16_384))
    print(
        f"the tape: {step:.1f} bytes a step and {snapshot / 1e6:.1f} MB a snapshot: {total / 1e9:.2f} GB for 25M steps"
    )


def scanning(scratch, sizes, iterations, rounds):
    options = ["--config=bimpala_maze", "--model.network=history.Heads", "--data.env=history.Noise"]
    options += ["--held_out=null", "--attention_maps=null", "--trainer.accelerator=cpu", *sizes, "--total_steps=25e6"]
    short = scratch / "short"
    long = scratch / "long"
    race(fit(short, *options, f"--trainer.max_epochs={iterations}"))
    race(fit(long, *options, f"--trainer.max_epochs={10 * iterations}"))
    peaks = [job.peak_gb for job in race(Job(__file__, "--scan", short), Job(__file__, "--scan", long))]
    records = scan(long)
    trials = {  # what comes before the clock starts, and what is timed; each covers the same number of records
        "one logit": (lambda: read(long), lambda: scan(long)),
        "a tenth of the history, ten times": (lambda: read(short), lambda: [scan(short) for _ in range(10)]),
        "a mix of all 15 logits": (lambda: read(long), lambda: scan(long, torch.linspace(1, 2, 15))),
        "only reading": (lambda: read(long), lambda: read(long)),
        "one logit, from disk": (lambda: uncache(long), lambda: scan(long)),
        "only reading, from disk": (lambda: uncache(long), lambda: read(long)),
    }
    seconds = {name: [] for name in trials}
    for _ in range(rounds):  # in turn, so that a machine whose speed wanders treats them alike
        for name, (prepare, work) in trials.items():
            prepare()
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)

    print(f"{records:,} records, {folder_bytes(long / 'history' / 'records') / 1e9:.2f} GB; millions a second:")
    for name, taken in seconds.items():
        least, median, most = np.percentile(records / np.array(taken) / 1e6, [0, 50, 100])
        ratio = np.median(np.divide(taken, seconds["only reading" + ", from disk" * name.endswith("disk")]))
        print(f"{name:34} median {median:5.2f}, from {least:5.2f} to {most:5.2f}; {ratio:.1f}× the time of reading")
    growth = 10 * np.median(np.divide(seconds["one logit"], seconds["a tenth of the history, ten times"]))
    print(f"ten times the history: {growth:.1f}× the time, {peaks[1] / peaks[0]:.2f}× the memory ({peaks[1]:.2f} GB)")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--scan", type=Path, help=argparse.SUPPRESS)
    args = options.parse_args()
    sizes = TINY_FIT if args.tiny else []
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        if args.scan:
            scan(args.scan)
            time.sleep(4 * TURN_SECONDS)  # so that the parent sees the peak
        else:
            overhead(Path(folder), sizes)
            scanning(Path(folder), sizes, iterations=1 if args.tiny else 8, rounds=1 if args.tiny else 9)
            tape_size(Path(folder), sizes)
