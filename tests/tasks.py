"""A tiny Gymnasium task."""

import gymnasium
import numpy as np


class Cue(gymnasium.Env):
    """The sign of the first number says which of two actions pays 1. It ends after `length` steps."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, length=10):
        self.length = length

    def see(self):
        return np.array([2 * self.side - 1, self.time % 10 / 10], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.time = 0
        return self.see(), {}

    def step(self, action):
        self.time += 1
        return self.see(), float(action == self.side), self.time == self.length, False, {}
