"""What training and evaluation need from an environment. Subclass both classes to bring your own."""

import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Shaped, UInt8

from bimpala.envs.gym_view import view_class
from bimpala.envs.infos import StepInfo, flat
from bimpala.envs.levels import HELD_OUT as HELD_OUT
from bimpala.envs.levels import TrainingLevels
from bimpala.envs.names import checked_names
from bimpala.envs.task import Task
from bimpala.errors import InputError

if TYPE_CHECKING:
    import gym
    import gymnasium

Frame = Shaped[np.ndarray, "..."]  # one observation; in ProcGen, uint8 [64, 64, 3]
Picture = UInt8[np.ndarray, "height width 3"]
MAX_ACTIONS = 256  # training keeps an action in one byte


class Game(ABC):
    """One running game. When an episode ends, the next one begins at once.

    Attributes:
        frame: What the agent sees now. Callers copy it, so it may be overwritten by the next step.
        level: The seed of the level that `frame` shows.
        cut: If the last step ended an episode only because time ran out, its last frame. Training then counts that
            frame's value as still to come.
        info: Facts that go with `frame`, for tables of steps. None in a game that never has any.
        next_info: Those that came with the last reward. They differ from `info` only once an episode has ended.
    """

    frame: Frame
    level: int
    cut: Frame | None = None
    info: Mapping[str, Any] | None = None
    next_info: Mapping[str, Any] | None = None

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

    def begin(self, level: int) -> None:
        """Play this level in place of the episode that has just begun. Only level replay needs it."""
        raise InputError(f"level replay needs a game that can begin any level: give {type(self).__name__} a `begin`")

    def frame_key(self) -> Hashable:
        """Something short that is equal wherever the frame is."""
        return hashlib.sha256(self.frame.tobytes()).digest()


class Environment(ABC):
    """The settings of a task, from which games are made. Worker processes receive it by pickle.

    Attributes:
        shape: Of a frame.
        dtype: Of a frame: uint8 or float32.
        timeout: The most steps that an episode can have.
        return_limits: The least and the most return that it can have.
        input_names: Optional: what tables and figures call each number of a frame.
        action_names: Optional: what they call each action.
    """

    actions: int = 15
    shape: tuple[int, ...] = (64, 64, 3)
    dtype: str = "uint8"
    timeout: float = math.inf
    return_limits: tuple[float, float] = (-math.inf, math.inf)
    input_names: Sequence[str] = ()
    action_names: Sequence[str] = ()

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

    @property
    def solved_means(self) -> str | None:
        """What it means that `Game.step` calls an episode solved. None if the task has no such thing as solving it."""
        return "the game says that the level is complete"

    @property
    def levels_in_training(self) -> TrainingLevels | None:
        """The levels that `make` draws from. Unless they are known, no level is called held out."""
        return None

    def as_task(self) -> Task:
        """This environment as the plain data that runs and agents keep."""
        return Task(
            f"{type(self).__module__}.{type(self).__qualname__}",
            levels=self.levels_in_training,
            input_names=checked_names("input", self.input_names, math.prod(self.shape)),
            action_names=checked_names("action", self.action_names, self.actions),
        )

    def check_in_view(self, agent: object) -> None:  # noqa: B027 (most tasks hide nothing)
        """Refuse an agent that cannot see all of the task."""

    def painter(self, frames: Shaped[np.ndarray, "game ..."]) -> Callable[[Sequence[Game]], None]:
        """A function that makes these frames show what the games see now."""

        def paint(games: Sequence[Game]) -> None:
            for frame, game in zip(frames, games, strict=True):
                frame[:] = game.frame

        return paint

    def rendered(self, level: int, actions: Sequence[int], steps: Sequence[int]) -> list[Picture] | None:
        """Pictures of an episode after these numbers of its actions. None if its frames are all that it can show."""
        return None

    def random_frames(self, count: int = 1000) -> Shaped[np.ndarray, "step ..."]:
        """What random play sees, the same at every call. There are fewer if they would hold over 2²⁴ numbers."""
        games = map(self.make_level, itertools.count())  # not `make`, whose levels depend on the mix
        game = next(games)
        frames = []
        for action in np.random.default_rng(0).integers(self.actions, size=min(count, 2**24 // math.prod(self.shape))):
            frames.append(game.frame.copy())
            if game.step(int(action))[1]:
                game = next(games)
        return np.stack(frames)

    def input_sizes(self) -> Frame:
        """About how large each number of a frame gets, or 0 where that is not known."""
        met = np.abs(self.random_frames().astype(float)).max(axis=0)
        return np.full(self.shape, met.max()) if self.dtype == "uint8" else met

    def facts(self, levels: Sequence[int]) -> dict[str, list[Any]]:
        """Columns that describe these levels, for tables of scores."""
        return {}

    def gives_info(self) -> bool:
        """Whether `step_with_info` ever has anything to say."""
        return self.make_level(0).info is not None

    def step_with_info(self, game: Game, action: int) -> StepInfo:
        """Take a step, and return its facts.

        Args:
            game: One of this environment's.
            action: The action to take.
        """
        before = flat(game.info)
        reward, ended, solved = game.step(action)
        return StepInfo(reward, ended, solved, game.cut is not None, before, flat(game.next_info))

    def contents(self, levels: Sequence[int]) -> list[int] | None:
        """A hash of what each level holds, equal for levels that are the same. None if levels cannot be compared."""
        return None

    def gym(self, *, seed: int = 0, max_episode_steps: int | None = None) -> "gym.Env":
        """This environment behind the `gym.Env` interface. On ARM or Python 3.13 that needs the extra `gym`.

        Args:
            seed: Draws the sequence of levels.
            max_episode_steps: Truncate episodes after this many steps.
        """
        return view_class("gym")(self, seed, max_episode_steps)

    def gymnasium(self, *, seed: int = 0, max_episode_steps: int | None = None) -> "gymnasium.Env":
        """This environment behind the `gymnasium.Env` interface.

        Args:
            seed: Draws the sequence of levels.
            max_episode_steps: Truncate episodes after this many steps.
        """
        return view_class("gymnasium")(self, seed, max_episode_steps)
