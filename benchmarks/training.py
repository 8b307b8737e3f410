"""Steps a second and peak memory of `bimpala fit`, beside Stable-Baselines3's PPO with the same network and settings.

    pip install ".[benchmarks]"
    python benchmarks/training.py                                        # two cores
    python benchmarks/training.py --busy                                 # beside one busy process, against one thread
    python benchmarks/training.py --config bimpala_maze --iterations 40  # a GPU

Stable-Baselines3 runs as it comes: one process, float32, and frames with their channels first. It steps ProcGen's own
games, and then, where they apply, our mazes from tiles. On a CPU, the network's bare forward and backward passes show
the most that any trainer could do.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from measure import Job, fit, race, scalars

from bimpala import Run
from bimpala.envs import ProcGen
from bimpala.hardware.allocator import keep_freed_memory
from bimpala.ppo.weights import channels_last

UNWATCHED = ["--held_out=null", "--attention_maps=null"]  # a fixed cost a run, not a cost a step
BASELINE_STEPS = 40_000  # enough to time it, where it is ten times slower


class ProcGensOwn(ProcGen):
    tiled = False


def stable_baselines3(run, iterations, tiles):
    from sb3_ppo import like
    from stable_baselines3.common.callbacks import BaseCallback

    starts = []

    class Clock(BaseCallback):
        def _on_rollout_start(self):
            starts.append(time.perf_counter())

        def _on_step(self):
            return True

    size = run.settings["data.num_envs"] * run.settings["data.rollout_steps"]
    iterations = min(iterations, 2 + math.ceil(BASELINE_STEPS / size))
    model, _ = like(run, run.env if tiles else ProcGensOwn(**run.env.options))
    model.learn(iterations * size, callback=Clock())
    print((iterations - 2) * size / (time.perf_counter() - starts[2]))


def bare_passes(run, repeats):
    """Frames a second through the run's network, forward and backward, with nothing else to do."""
    keep_freed_memory()
    torch.set_num_threads(run.settings["threads"] or torch.get_num_threads())
    agent = run.agent().train()
    channels_last(agent)
    frames = torch.from_numpy(run.env.random_frames(run.settings["data.minibatch_size"]))
    times = []
    for _ in range(repeats + 2):
        agent.zero_grad()
        logits, value = agent(frames)
        (logits.sum() + value.sum()).backward()
        times.append(time.perf_counter())
    return repeats * len(frames) / (times[-1] - times[1]) / run.settings["data.passes"]


def steps_per_second(run):
    """From a run's curves, leaving out the first two iterations, which start workers and compile."""
    events = scalars(run, "charts/SPS")[1:]
    return (events[-1].step - events[0].step) / (events[-1].wall_time - events[0].wall_time)


@contextmanager
def beside_a_busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="quickstart")
    parser.add_argument("--iterations", type=int, default=120)
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="only check that this script runs")
    parser.add_argument("--tiles", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--like", type=Path, help=argparse.SUPPRESS)
    args, overrides = parser.parse_known_args()
    if args.like:
        return stable_baselines3(Run(args.like), args.iterations, args.tiles)
    if args.tiny:
        args.iterations = 4
        overrides += ["--data.num_envs=4", "--data.minibatch_size=32", "--spectra=null"]

    variants = {"bimpala": []}
    if args.busy:
        variants["one thread"] = ["--threads=1", "--data.overlap=false", "--data.workers=0"]
    elif torch.cuda.is_available():
        variants["bimpala, overlapped"] = ["--data.overlap=true"]
    rows = {}
    with tempfile.TemporaryDirectory() as scratch, beside_a_busy_process() if args.busy else nullcontext():
        common = ["--config", args.config, "--trainer.max_epochs", args.iterations, *UNWATCHED, *overrides]
        for name, options in variants.items():
            (job,) = race(fit(Path(scratch, name), *common, *options))
            rows[name] = steps_per_second(Path(scratch, name)), job.peak_gb
        bare = None if torch.cuda.is_available() else bare_passes(Run(Path(scratch, "bimpala")), args.iterations)
        baselines = (
            {"Stable-Baselines3, tiles": ["--tiles"]} if Run(Path(scratch, "bimpala")).task.game == "maze" else {}
        )
        for name, options in ({} if args.busy else baselines | {"Stable-Baselines3": []}).items():
            (job,) = race(Job(__file__, "--like", Path(scratch, "bimpala"), "--iterations", args.iterations, *options))
            rows[name] = float(job.stdout), job.peak_gb
    baseline = list(rows.values())[-1][0]
    for name, (speed, peak) in rows.items():
        print(f"{name:25} {speed:8,.0f} steps/s  {speed / baseline:5.2f}×  {peak:5.2f} GB in the main process")
    if bare:
        print(f"{'The bare passes':25} {bare:8,.0f} steps/s, of which bimpala has {rows['bimpala'][0] / bare:.2f}")


if __name__ == "__main__":
    main()
