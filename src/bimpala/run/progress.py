"""How far a run has come. That belongs to the run: a module or a data module may go on to serve another."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch


@dataclass
class Progress:
    """
    Attributes:
        seed: Of the levels, the actions and the order of minibatches.
        epoch_seed: Of all else that is random in training, such as dropout. Only an old checkpoint's differs.
        iteration: Rollouts handed to the trainer so far.
        per_iteration: Environment steps in one of those, over all ranks.
        games: This rank's state before the next rollout, while its games are not running.
    """

    seed: int = 0
    epoch_seed: int = 0
    iteration: int = 0
    per_iteration: int = 0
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
