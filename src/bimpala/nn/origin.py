"""What an agent was trained on."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from bimpala.envs.task import GYMNASIUM, ORIGIN_OPTIONS, PROCGEN, Task


@dataclass(frozen=True)
class Origin:
    """What an agent was trained on, and for how many environment steps.

    Attributes:
        task: The whole description, if training wrote one. The other fields repeat parts of it, and an origin that is
            made by hand needs only those. `described` reads either.
        game: None outside ProcGen.
        subclass: The name of a subclass of `ProcGen` that makes its own games, which may play differently.
        gymnasium_options: For a `Gymnasium` environment, its arguments as JSON.
    """

    game: str | None = None
    mode: str = "easy"
    backgrounds: bool = True
    steps: int = 0
    four_moves: bool = False
    max_size: int | None = None
    random_start: bool = False
    subclass: str | None = None
    corner_share: float | None = None
    min_size: int | None = None
    gymnasium_options: str | None = None
    task: Task | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, task: Task, steps: int) -> "Origin":
        return cls(**task.origin_fields(), steps=steps, task=task)

    @property
    def described(self) -> Task | None:
        """The task. It has no `levels` if it comes from the other fields, as an earlier release or a user set them."""
        if self.task is not None and self == self.of(self.task, self.steps):
            return self.task
        if self.game is not None:
            return Task(PROCGEN, {name: getattr(self, name) for name in ORIGIN_OPTIONS}, subclass=self.subclass)
        if self.gymnasium_options is not None:
            return Task(GYMNASIUM, json.loads(self.gymnasium_options))
        return None

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"task": self.task and self.task.stored()}

    @classmethod
    def from_stored(cls, metadata: Mapping[str, Any]) -> "Origin":
        """Formats before 4 have no task, and lack the later fields."""
        known = {each.name: metadata[each.name] for each in fields(cls) if each.name in metadata}
        if known.get("task"):
            known["task"] = Task.from_stored(known["task"])
        return cls(**known)
