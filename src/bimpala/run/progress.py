"""How far a run has come. That belongs to the run: a module or a data module may go on to serve another."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Int

from bimpala.envs import Environment
from bimpala.envs.met import Met

_FRESH = 2_000  # levels; an environment still remembers so many, and can give their contents without making them again


class LevelsMet:
    """The levels that a run's weights have trained on so far. Call it for them, or None if they are not all known."""

    def __init__(self, env: Environment | None = None, before: Met | None = None) -> None:
        self._env = env
        self._met = before
        self._new: list[np.ndarray] = []

    def add(self, levels: Int[np.ndarray, " level"]) -> None:
        if self._met is not None:
            self._new.append(levels)
        if sum(map(len, self._new)) > _FRESH:
            self()

    def __call__(self) -> Met | None:
        if self._new and self._met is not None and self._env is not None:
            self._met = self._met.plus(self._env, np.concatenate(self._new))
            self._new = []
        return self._met

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the network, or a pickle of it, keeps the levels so far and not the environment."""
        return LevelsMet, (None, self())


@dataclass
class Progress:
    """
    Attributes:
        seed: Of the levels, the actions and the order of minibatches.
        epoch_seed: Of all else that is random in training, such as dropout. Only an old checkpoint's differs.
        iteration: Rollouts handed to the trainer so far.
        per_iteration: Environment steps in one of those, over all ranks.
        rate_left: The share of the first learning rate to which annealing has lowered it.
        met: Over all ranks.
        games: This rank's state before the next rollout, while its games are not running.
    """

    seed: int = 0
    epoch_seed: int = 0
    iteration: int = 0
    per_iteration: int = 0
    rate_left: float = 1.0
    met: LevelsMet = field(default_factory=LevelsMet)
    games: dict[str, Any] | None = None

    @property
    def env_steps(self) -> int:
        return self.iteration * self.per_iteration


_BY_TRAINER: WeakKeyDictionary[object, Progress] = WeakKeyDictionary()


def progress_of(trainer: object) -> Progress:
    """That of a trainer's run. A run takes its seed as it starts, from `seed_everything`."""
    if trainer not in _BY_TRAINER:
        _BY_TRAINER[trainer] = Progress(torch.initial_seed(), torch.initial_seed())
    return _BY_TRAINER[trainer]
