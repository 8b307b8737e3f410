"""Steps a second and peak memory of `bimpala fit`, beside Stable-Baselines3's PPO with the same network and settings.

    pip install ".[benchmarks]"
    python benchmarks/training.py                                        # two cores
    python benchmarks/training.py --busy                                 # beside one busy process, against one thread
    python benchmarks/training.py --config bimpala_maze --iterations 40  # a GPU

Stable-Baselines3 runs as it comes: one process, float32, and frames as [B, 3, 64, 64]. It steps ProcGen's own games,
and then, where they apply, our mazes from tiles.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
import yaml
from measure import Job, fit, race, scalars

from bimpala import Run

UNWATCHED = ["--held_out=null", "--attention_maps=null"]  # a fixed cost a run, not a cost a step
BASELINE_STEPS = 40_000  # enough to time it, where it is ten times slower


def stable_baselines3(run, iterations, tiles):
    from gymnasium import spaces
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

    from bimpala import load
    from bimpala.envs import ProcGen
    from bimpala.envs.vector import VectorEnv

    class ProcGensOwn(ProcGen):
        def fastest(self):
            return self

    config = yaml.safe_load((run / "config.yaml").read_bytes())
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    agent = load(run, step=0)
    env = (ProcGen if tiles else ProcGensOwn)(**data["env"]["init_args"])
    count = data["num_envs"]

    class Games(VecEnv):
        def __init__(self):
            self.games = VectorEnv(env, range(count), data["max_episode_steps"])
            super().__init__(count, spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(env.actions))

        def reset(self):
            return self.games.frames.copy()

        def step_async(self, actions):
            self.games.step(actions)

        def step_wait(self):
            table = self.games.table
            return self.reset(), table["reward"].copy(), table["ended"].copy(), [{} for _ in range(count)]

        def get_attr(self, name, indices=None):
            return [None] * count

        close = set_attr = env_method = env_is_wrapped = lambda *_: None

    class Trunk(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, agent.options["hidden"])
            self.agent = agent

        def forward(self, pixels):
            seen, whitening = slice(agent.geometry.margin, 64 - agent.geometry.margin), agent.whitening
            x = pixels[..., seen, seen] - (0.5 if whitening is None else whitening.mean[:, None, None])
            x = x if whitening is None else torch.nn.functional.conv2d(x, whitening.mix[..., None, None])
            return agent.fc(agent.readout(agent.stage2(agent.stage1(agent.stage0(agent.stem(x))))))

    starts = []

    class Clock(BaseCallback):
        def _on_rollout_start(self):
            starts.append(time.perf_counter())

        def _on_step(self):
            return True

    size = count * data["rollout_steps"]
    iterations = min(iterations, 2 + math.ceil(BASELINE_STEPS / size))
    PPO(
        "CnnPolicy",
        VecNormalize(Games(), norm_obs=False, gamma=data["gamma"]),
        learning_rate=config["optimizer"]["init_args"]["lr"],
        n_steps=data["rollout_steps"],
        batch_size=data["minibatch_size"],
        n_epochs=data["passes"],
        gamma=data["gamma"],
        gae_lambda=data["gae_lambda"],
        clip_range=model["clip"],
        clip_range_vf=model["clip"],
        ent_coef=model["entropy_weight"],
        vf_coef=model["value_weight"] / 2,  # its value loss has no factor ½
        max_grad_norm=config["trainer"]["gradient_clip_val"],
        policy_kwargs={"features_extractor_class": Trunk, "net_arch": [], "ortho_init": False},
    ).learn(iterations * size, callback=Clock())
    print((iterations - 2) * size / (time.perf_counter() - starts[2]))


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
        return stable_baselines3(args.like, args.iterations, args.tiles)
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
        baselines = (
            {"Stable-Baselines3, tiles": ["--tiles"]} if Run(Path(scratch, "bimpala")).task.game == "maze" else {}
        )
        for name, options in ({} if args.busy else baselines | {"Stable-Baselines3": []}).items():
            (job,) = race(Job(__file__, "--like", Path(scratch, "bimpala"), "--iterations", args.iterations, *options))
            rows[name] = float(job.stdout), job.peak_gb
    baseline = list(rows.values())[-1][0]
    for name, (speed, peak) in rows.items():
        print(f"{name:25} {speed:8,.0f} steps/s  {speed / baseline:5.2f}×  {peak:5.2f} GB in the main process")


if __name__ == "__main__":
    main()
