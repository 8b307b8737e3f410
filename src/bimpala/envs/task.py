"""The description of a task: how to make it again, and which of its levels trained.

It is plain data. Agent files, checkpoints and tapes hold all of it, and a config holds its first two fields.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from bimpala.envs.levels import TrainingLevels
from bimpala.errors import InputError

PROCGEN = "bimpala.envs.ProcGen"
GYMNASIUM = "bimpala.envs.Gymnasium"
_OF_DRAWING = {"start_level", "num_levels", "without_levels", "more_of", "more_share", "vary_start"}


@dataclass(frozen=True)
class Task:
    """An environment as plain data.

    Attributes:
        class_path: `bimpala.envs.ProcGen`, `bimpala.envs.Gymnasium`, or a user's class, which is never imported.
        init_args: The arguments of one of our two classes. ProcGen's `game` or `mode` is None where it is not known.
        levels: None if it is not known which levels trained.
        subclass: The name of a subclass of ours that makes its own games, and so may play differently.
        input_names: As the environment has them. They do not make it another task.
        action_names: Likewise.
    """

    class_path: str
    init_args: dict[str, Any] = field(default_factory=dict)
    levels: TrainingLevels | None = None
    subclass: str | None = None
    input_names: tuple[str, ...] = field(default=(), compare=False, repr=False)
    action_names: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def game(self) -> str | None:
        """ProcGen's name for it, if it is one of those."""
        return self.init_args.get("game", "maze") if self.class_path == PROCGEN else None

    def same_game(self, other: "Task") -> bool:
        return self._name == other._name

    def plays_like(self, other: "Task") -> bool:
        """Whether the two differ at most in which levels they draw."""
        shared = (self.init_args.keys() & other.init_args.keys()) - _OF_DRAWING
        return self.same_game(other) and all(self.init_args[name] == other.init_args[name] for name in shared)

    @property
    def _name(self) -> tuple[str | None, ...]:
        return self.class_path, self.game, self.init_args.get("id"), self.subclass

    def after(self, before: "Task | None") -> "Task":
        """This task, for weights that have already trained on another. In the same game, those levels count too."""
        if before is None or self.levels is None or before._name[:-1] != self._name[:-1]:
            return self
        return replace(self, levels=before.levels and self.levels.after(before.levels))

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Task":
        try:
            levels = stored["levels"] and TrainingLevels(
                stored["levels"]["first"],
                stored["levels"]["count"],
                tuple(stored["levels"]["listed"]),
                tuple((first, count) for first, count in stored["levels"]["earlier"]),
            )
            names = {key: tuple(map(str, stored.get(key, ()))) for key in ("input_names", "action_names")}
            return cls(str(stored["class_path"]), dict(stored["init_args"]), levels, stored["subclass"], **names)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the description of the task is damaged ({error!r})") from error

    def in_game(self, game: str | None = None, mode: str | None = None) -> "Task":
        """The like of this task in another game of ProcGen, or another mode, where nothing is known to have trained."""
        options = dict(self.init_args) if self.class_path == PROCGEN else {}
        options["game"] = game or self.game
        if mode:
            options["mode"] = mode
        if options == self.init_args:
            return self
        return Task(PROCGEN, options, subclass=None if game else self.subclass)


def task_of(agent: object) -> Task | None:
    """What an agent was trained on, if it says."""
    return getattr(getattr(agent, "origin", None), "task", None)
