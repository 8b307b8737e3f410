"""What training and evaluation need from an environment. Subclass both classes to bring your own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Shaped

if TYPE_CHECKING:
    import gym
    import gymnasium

Frame = Shaped[np.ndarray, "..."]  # one observation; in ProcGen, uint8 [64, 64, 3]
HELD_OUT = 1_000_000  # the first of the levels on which agents are evaluated and explained


class Game(ABC):
    """One running game. When an episode ends, the next one begins at once.

    Attributes:
        frame: What the agent sees now. Callers copy it, so it may be overwritten by the next step.
        level: The seed of the level that `frame` shows.
        cut: If the last step ended an episode only because time ran out, its last frame. Training then counts that
            frame's value as still to come.
    """

    frame: Frame
    level: int
    cut: Frame | None = None

    @abstractmethod
    def step(self, action: int) -> tuple[float, bool, bool]:
        """Act, and return the reward, whether the episode ended, and whether it ended solved."""

    @abstractmethod
    def reset(self) -> None:
        """Abandon this episode and begin the next."""

    @abstractmethod
    def get_state(self) -> bytes:
        """Everything that decides the game's future, its random generator included."""

    @abstractmethod
    def set_state(self, state: bytes) -> None:
        """Return to a state from `get_state`, with its `frame` and `level`."""


class Environment(ABC):
    """The settings of a task, from which games are made. Worker processes receive it by pickle.

    Attributes:
        shape, dtype: Of a frame, which is uint8 or float32.
        timeout, return_limits: The most steps, and the least and most return, that an episode can have.
    """

    actions: int = 15
    shape: tuple[int, ...] = (64, 64, 3)
    dtype: str = "uint8"
    timeout: float = math.inf
    return_limits: tuple[float, float] = (-math.inf, math.inf)

    @abstractmethod
    def make(self, seed: int) -> Game:
        """A game whose sequence of levels is drawn with `seed`."""

    @abstractmethod
    def make_level(self, level: int) -> Game:
        """A game that plays this one level again and again."""

    @property
    def title(self) -> str:
        """The task in words."""
        return type(self).__name__

    def facts(self, levels: Sequence[int]) -> dict[str, list[Any]]:
        """Columns that describe these levels, for tables of scores."""
        return {}

    def gym(self, *, seed: int = 0, max_episode_steps: int | None = None) -> "gym.Env":
        """This environment behind the `gym.Env` interface."""
        from bimpala.envs.gym_view import view_class

        return view_class("gym")(self, seed, max_episode_steps)

    def gymnasium(self, *, seed: int = 0, max_episode_steps: int | None = None) -> "gymnasium.Env":
        """This environment behind the `gymnasium.Env` interface."""
        from bimpala.envs.gym_view import view_class

        return view_class("gymnasium")(self, seed, max_episode_steps)
