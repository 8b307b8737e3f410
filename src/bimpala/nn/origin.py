"""What an agent was trained on."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from bimpala.envs import GAMES
from bimpala.envs.task import GYMNASIUM, PROCGEN, Task
from bimpala.errors import InputError, choice

if TYPE_CHECKING:
    from bimpala.envs.met import Met

#: Formats 1 to 3 have no task, but some of these options of ProcGen. The values are what those releases meant without.
_EARLY_OPTIONS = {
    "game": None,
    "mode": "easy",
    "backgrounds": True,
    "four_moves": False,
    "max_size": None,
    "random_start": False,
    "corner_share": None,
    "min_size": None,
}


@dataclass(frozen=True)
class Origin:
    """What an agent was trained on.

    Attributes:
        task: None if that is not known.
        steps: The environment steps for which it was trained.
        met: Gives the levels that its training met, if its run kept them. Agent files do not store it.
        max_steps: Likewise, gives the steps that its run's own tests allowed an episode.
    """

    task: Task | None = None
    steps: int = 0
    met: Callable[[], "Met | None"] | None = field(default=None, repr=False, compare=False)
    max_steps: Callable[[], int | None] | None = field(default=None, repr=False, compare=False)

    @property
    def game(self) -> str | None:
        """ProcGen's name for the task, if it is one of those games."""
        return self.task.game if self.task else None

    def in_game(self, game: str | None, mode: str | None) -> "Origin":
        """As if the agent were at home in this game of ProcGen and this mode. What is None stays as it is."""
        if game is None and self.game is None:
            raise InputError("a mode is ProcGen's, and this agent names no game of it: add `game`, or --game")
        game = game and choice("game", game, GAMES)
        mode = mode and choice("mode", mode, ("easy", "hard"))
        task = (self.task or Task(PROCGEN)).in_game(game, mode)
        return self if task == self.task else replace(self, task=task, max_steps=None)

    def stored(self) -> dict[str, Any]:
        return {"task": self.task and self.task.stored(), "steps": self.steps}

    @classmethod
    def from_stored(cls, metadata: Mapping[str, Any]) -> "Origin":
        task = Task.from_stored(metadata["task"]) if metadata.get("task") else _early_task(metadata)
        return cls(task, metadata.get("steps", 0))


def _early_task(metadata: Mapping[str, Any]) -> Task | None:
    """It has no `levels`, since those formats do not say which trained."""
    if metadata.get("game"):
        options = {name: metadata.get(name, default) for name, default in _EARLY_OPTIONS.items()}
        return Task(PROCGEN, options, subclass=metadata.get("subclass"))
    if metadata.get("gymnasium_options"):
        return Task(GYMNASIUM, json.loads(metadata["gymnasium_options"]))
    return None
