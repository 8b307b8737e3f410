"""An `Environment` behind the `gym.Env` interface."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bimpala.envs.base import Environment, Frame
from bimpala.envs.procgen import import_quietly
from bimpala.errors import check_range

if TYPE_CHECKING:
    import gym
else:
    gym = import_quietly("gym")


class GymView(gym.Env):
    """`truncated` means that `max_episode_steps` was reached; the game's own timeout counts as `terminated`.

    ProcGen never draws an episode's last frame, so a terminal step repeats the frame before it.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012 (gym's own declaration)
    render_mode = "rgb_array"

    def __init__(self, env: Environment, seed: int, max_episode_steps: int | None) -> None:
        if max_episode_steps is not None:
            check_range("max_episode_steps", max_episode_steps, 1, 10**9)
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(env.actions)
        self._env, self._limit, self._game, self._steps = env, max_episode_steps, env.make(seed), 0
        self._frame = self._game.frame.copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._game = self._env.make(seed)
        elif self._steps:
            self._game.reset()
        self._steps, self._frame = 0, self._game.frame.copy()
        return self.render(), {"level": self._game.level}

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        level = self._game.level
        reward, ended, solved = self._game.step(int(action))
        self._steps = 0 if ended else self._steps + 1
        if not ended:
            self._frame = self._game.frame.copy()
        truncated = self._limit is not None and self._steps >= self._limit
        return self.render(), reward, ended, truncated, {"level": level, "solved": solved}

    def render(self) -> Any:
        return self._frame.copy()
