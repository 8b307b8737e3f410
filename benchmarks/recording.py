"""What recording costs Stable-Baselines3, in CPU time, and how closely the answers close.

python benchmarks/recording.py [--steps 1024] [--repeats 5] [--cases ppo a2c cnn]
"""

import gc
import tempfile
import time

import gymnasium as gym
import measure
import numpy as np
import torch
from stable_baselines3 import A2C, PPO

from bimpala import dual, envs
from bimpala.dual import sb3


class Maze(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Discrete(15)

    def __init__(self):
        self.game = envs.ProcGen("maze").make(0)

    def reset(self, *, seed=None, options=None):
        return self.game.frame.copy(), {}

    def step(self, action):
        reward, over, *_ = self.game.step(int(action))
        return self.game.frame.copy(), float(reward), bool(over), False, {}


def make(case, seed, steps):
    """With the library's defaults, but for a rollout no longer than the run. The CNN takes an eighth of the steps."""
    if case == "a2c":
        return A2C("MlpPolicy", "CartPole-v1", seed=seed, device="cpu"), steps
    if case == "ppo":
        return PPO("MlpPolicy", "CartPole-v1", n_steps=min(2048, steps), seed=seed, device="cpu"), steps
    return PPO("CnnPolicy", Maze(), n_steps=min(2048, max(2, steps // 8)), seed=seed, device="cpu"), steps // 8


def seconds(case, seed, steps, layers):
    model, steps = make(case, seed, steps)
    with tempfile.TemporaryDirectory() as folder:
        gc.collect()  # or the rare full collection lands in whichever short run comes next
        start = time.process_time()
        model.learn(steps, callback=layers and sb3.Recorder(folder, layers=layers))
        return time.process_time() - start


def residuals(case, seed, steps):
    model, steps = make(case, seed, steps)
    with tempfile.TemporaryDirectory() as folder:
        model.learn(steps, callback=sb3.Recorder(folder))
        agent = sb3.agent_of(model)
        frames = model.rollout_buffer.observations[:64]
        questions = [
            dual.behaviour(agent, frames, lambda logits, value: logits.softmax(1)[:, 1]),
            dual.decision(agent, frames[:1], site="network", action=1, versus=0),
        ]
        return [answer.residual for answer in dual.attribute(folder, questions)]


parser = measure.parser(__doc__)
parser.add_argument("--steps", type=int, default=1024)
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--seeds", type=int, default=3, help="for the residuals")
parser.add_argument("--cases", nargs="+", default=["ppo", "a2c", "cnn"], choices=["ppo", "a2c", "cnn"])
options = parser.parse_args()
if options.tiny:
    options.steps = 32
    options.repeats = options.seeds = 1

torch.set_num_threads(1)
for case in options.cases:
    seconds(case, 0, 16, ["logits"])
    pairs = [
        [seconds(case, 0, options.steps, layers) for layers in (None, ["logits", "value"])]
        for _ in range(options.repeats)
    ]
    if costs := [recorded / bare - 1 for bare, recorded in pairs]:
        print(f"{case}: the heads cost {np.median(costs):.0%} ({min(costs):.0%} to {max(costs):.0%})", flush=True)
    if found := [residuals(case, seed, options.steps) for seed in range(options.seeds)]:
        behaviour, decision = np.max(found, axis=0)
        print(
            f"{case}: the largest residual of a behaviour is {behaviour:.0e}, of a decision {decision:.0e}", flush=True
        )
