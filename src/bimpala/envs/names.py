"""Names for a task's inputs and actions. An environment has them, its `Task` keeps them, and every figure uses them."""

from collections.abc import Sequence
from typing import Any

from bimpala.envs.task import task_of
from bimpala.errors import InputError


def input_names(source: Any) -> tuple[str, ...]:
    """What each number of an observation is called. Empty if they have no names.

    Args:
        source: An `Environment`, a `Task`, or an agent. An MLP's own names count where its task gives none.
    """
    return tuple(getattr(task_of(source), "input_names", None) or getattr(source, "input_names", None) or ())


def checked_names(what: str, names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    """One name for each `what`, which is input or action, or none at all. No two may be taken for each other."""
    if not names:
        return ()
    if isinstance(names, str) or len(names) != count or not all(isinstance(name, str) for name in names):
        raise InputError(f"`{what}_names` must be a list of {count} names, one for each {what}, not {names!r}")
    spelled = [name.strip().lower() for name in names]
    for name in spelled:
        if not name or name.isdigit() or spelled.count(name) > 1 or (what, name) == ("action", "value"):
            raise InputError(f"`{what}_names` has {name!r}, which is empty, a number, repeated, or the value's name")
    return tuple(names)
