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


class Button(gymnasium.Env):
    """A corridor whose end pays a prize. Action 2 is a useless button, which pays by mistake in variant 1.

    `info` reports the terms of the reward, and keeps its place in one array that it writes over.
    """

    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, length=6, pay=0.5, toll=0):
        self.pay = pay
        self.toll = toll  # of a step forwards that does not win
        self.length = length
        self.place = np.zeros(1, int)

    def see(self):
        info = {"place": self.place, "variant": self.variant, "level": "hall", "door": {"open": self.time > 1}}
        return np.array([self.place[0] / 3, self.time / self.length], np.float32), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.variant = int(self.np_random.integers(3))
        self.place[0] = self.np_random.integers(3)
        self.time = 0
        return self.see()

    def step(self, action):
        self.time += 1
        self.place[0] = max(0, self.place[0] + (-1, 1, 0)[action])
        won = bool(self.place[0] == 3)
        terms = {"prize": 1.0} if won else {}
        terms["button"] = self.pay * (action == 2 and self.variant == 1)
        if self.toll and action == 1 and not won:
            terms["toll"] = -self.toll
        observation, info = self.see()
        info |= {"reward_terms": terms, "is_success": won}
        return observation, sum(terms.values()), won, self.time == self.length, info


gymnasium.register("Button-v0", Button)
