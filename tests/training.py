"""What the tests of training share."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from forked import Forked
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bimpala

# TINY is an agent with all 15 actions in the plain maze, and SMALL the quickstart's agent in its small mazes. Both
# train at once. DEFAULT_SHAPE takes away TINY's stride, at four times the cost.
DEFAULT_SHAPE = "--model.network.stride=1"
_SHRUNK = [
    "--total_steps=256",
    "--data.num_envs=8",
    "--data.rollout_steps=8",
    "--data.minibatch_size=32",
    "--model.network.channels=4",
    "--model.network.hidden=16",
    "--model.network.stride=4",
    "--held_out=null",
    "--attention_maps=null",
    "--spectra=null",
    "--trainer.accelerator=cpu",
]
ROUNDING = 1e-6  # the imbalance that float32 training can leave
ROOT = Path(__file__).parent.parent
TINY = [f"--config={ROOT / 'tests' / 'plain.yaml'}", *_SHRUNK]
SMALL = ["--config=quickstart", *_SHRUNK, "--data.workers=0"]


def start(folder, *options, **variables):
    """Start `scripts/fit.py` as a user would, in a process group of its own."""
    command = [sys.executable, ROOT / "scripts" / "fit.py", *map(str, options), "--run_dir", folder]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it, and a child would too
    return Forked(command, env=environment, text=True, start_new_session=True, **pipes)


def starting_from(agent, folder, base):
    """The options of `base`, for a short run that starts from a saved agent."""
    file = folder / "further.yaml"
    file.write_text(f"model: {{network: {{class_path: bimpala.load, init_args: {{source: {agent}}}}}}}")
    return [*(option for option in base if "network" not in option), f"--config={file}", "--total_steps=64"]


def accident(folder, kind, step=22):
    (folder.parent / "FUSE").touch()
    return [f"--trainer.callbacks=[{{class_path: plugins.Accident, init_args: {{kind: '{kind}', step: {step}}}}}]"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()


def same_weights(first, second):
    a, b = (bimpala.load(run).state_dict() for run in (first, second))
    return all(torch.equal(a[name], b[name]) for name in a)


def imbalance(*answers):
    """The most that an answer's terms miss its output by, as a share of their total size, |base| + Σ|score|.

    Each step rounds the weights to float32, which moves a quantity by about 1e-7 of its size. The residual divides
    that by the net change, which can be a thousandth of the size, so no bound on the residual holds on every CPU.
    """
    return max(
        abs(a.output - a.base - a.attributed) / (abs(a.base) + abs(a.cancellation * a.attributed)) for a in answers
    )
