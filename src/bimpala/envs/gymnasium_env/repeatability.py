"""The check that a seed and the actions give a Gymnasium episode back, and finding what is to blame if not."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from bimpala.envs.gymnasium_env.copying import random_episode
from bimpala.errors import InputError

_EPISODES = 3
_STEPS = 100


def check_repeatable(make: Callable[[], Any], title: str) -> None:
    """Refuse an environment whose episodes depend on more than their seeds, and name the wrapper that causes it."""
    if (step := _first_difference(make, 0)) is None:
        return
    layer = make()
    depth = 0
    while isinstance(layer, gymnasium.Wrapper):
        depth += 1
        if not isinstance(layer.env.action_space, gymnasium.spaces.Discrete):
            break
        if _first_difference(make, depth) is None:
            raise InputError(
                f"the wrapper {type(layer).__name__} of {title} keeps state between episodes, or has chance of its "
                "own, so a seed and the actions do not give an episode back: leave it out. Training scales "
                "observations and rewards by itself, and a network can hold fixed statistics"
            )
        layer = layer.env
    raise InputError(
        f"{title} is not deterministic: the same seed and actions gave two episodes that differ at step {step}. "
        "It must keep nothing between episodes, and take all its chance from `self.np_random`"
    )


def _first_difference(make: Callable[[], Any], depth: int) -> int | None:
    """One environment, without its outer wrappers, plays episode after episode. Each must equal that of a new one."""

    def inner() -> Any:
        env = make()
        for _ in range(depth):
            env = env.env
        return _always_rewarding(env)

    used = inner()
    for seed in range(_EPISODES):
        both = zip(random_episode(used, seed, _STEPS), random_episode(inner(), seed, _STEPS), strict=False)
        for step, (outcome, of_a_new_one) in enumerate(both):
            if not _same(outcome[:-1], of_a_new_one[:-1]):
                return step
    return None


def _always_rewarding(env: Any) -> Any:
    """Where random play earns nothing, a wrapper that keeps statistics of rewards would not show that it does."""
    step = env.unwrapped.step

    def rewarding_step(action: Any) -> Any:
        observation, reward, *rest = step(action)
        return observation, reward + 1, *rest

    env.unwrapped.step = rewarding_step
    return env


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_same(part, second[key]) for key, part in first.items())
    if isinstance(first, tuple):
        return all(map(_same, first, second))
    one = np.asarray(first)
    return np.array_equal(one, second, equal_nan=one.dtype.kind == "f")
