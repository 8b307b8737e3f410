"""An `Environment` behind the interface of `gym.Env` or `gymnasium.Env`, which are alike."""

import functools
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from bimpala.errors import InputError, check_range


@functools.cache
def view_class(library: str) -> type:
    if find_spec(library) is None:  # Gym has no wheel, and comes only with some of ProcGen's packages
        raise InputError("Gym is not installed: use `env.gymnasium()`, or pip install gym==0.26.2 gym-notices==0.0.8")
    module = import_module(library)
    return type("GymView", (View, module.Env), {"_spaces": module.spaces})


class View:
    """`truncated` means that `max_episode_steps` was reached; the game's own timeout counts as `terminated`.

    ProcGen never draws an episode's last frame, so a terminal step repeats the frame before it.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012 (gym's own declaration)
    render_mode = "rgb_array"
    _spaces: Any

    def __init__(self, env: Any, seed: int, max_episode_steps: int | None) -> None:
        if max_episode_steps is not None:
            check_range("max_episode_steps", max_episode_steps, 1, 10**9)
        low, high = (0, 255) if env.dtype == "uint8" else (-np.inf, np.inf)
        self.observation_space = self._spaces.Box(low, high, env.shape, env.dtype)
        self.action_space = self._spaces.Discrete(env.actions)
        self._env = env
        self._limit = max_episode_steps
        self._game = env.make(seed)
        self._steps = 0
        self._frame = self._game.frame.copy()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)  # type: ignore[misc]
        if seed is not None:
            self._game = self._env.make(seed % 2**31)
        elif self._steps:
            self._game.reset()
        self._steps = 0
        self._frame = self._game.frame.copy()
        return self.render(), {"level": self._game.level}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        level = self._game.level
        reward, ended, solved = self._game.step(int(action))
        self._steps = 0 if ended else self._steps + 1
        if (cut := self._game.cut) is not None or not ended:
            self._frame = (self._game.frame if cut is None else cut).copy()
        truncated = cut is not None or (self._limit is not None and self._steps >= self._limit)
        return self.render(), reward, ended and cut is None, truncated, {"level": level, "solved": solved}

    def render(self) -> Any:
        return self._frame.copy()
