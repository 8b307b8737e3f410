"""Names for a task's inputs and actions. An environment has them, its `Task` keeps them, and every figure uses them."""

from collections.abc import Sequence
from typing import Any

from bimpala.envs.copying import layers
from bimpala.envs.task import task_of
from bimpala.errors import InputError

AUTO = "auto"
#: By the class of a task of Gymnasium's. MiniGrid's tasks list their own actions.
_KNOWN = {
    "CartPoleEnv": {
        "input": ("cart position", "cart velocity", "pole angle", "pole velocity"),
        "action": ("push left", "push right"),
    },
    "AcrobotEnv": {
        "input": ("shoulder cos", "shoulder sin", "elbow cos", "elbow sin", "shoulder velocity", "elbow velocity"),
        "action": ("negative torque", "no torque", "positive torque"),
    },
    "MountainCarEnv": {"input": ("position", "velocity"), "action": ("push left", "no push", "push right")},
    "LunarLander": {
        "input": ("x", "y", "x velocity", "y velocity", "angle", "angular velocity", "left leg", "right leg"),
        "action": ("no engine", "left engine", "main engine", "right engine"),
    },
    "FrozenLakeEnv": {"action": ("left", "down", "right", "up")},
    "CliffWalkingEnv": {"action": ("up", "right", "down", "left")},
    "TaxiEnv": {"action": ("south", "north", "east", "west", "pick up", "drop off")},
    "BlackjackEnv": {"action": ("stick", "hit")},
}
#: These wrappers leave the meaning of every input and action as it is.
_NEUTRAL = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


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


def gymnasium_names(what: str, given: Sequence[str] | None, count: int, raw: Any) -> tuple[str, ...]:
    """Those that were given or, for `auto`, those that are known of a `gymnasium.Env` that no wrapper has changed."""
    if given != AUTO:
        return checked_names(what, given, count)
    inner = raw.unwrapped
    package = type(inner).__module__.partition(".")[0]
    if any(type(layer).__name__ not in _NEUTRAL for layer in layers(raw) if layer is not inner):
        return ()
    if package == "minigrid" and what == "action":
        return tuple(action.name for action in inner.actions)[:count]
    known = _KNOWN.get(type(inner).__name__, {}).get(what, ())
    return known if package == "gymnasium" and len(known) == count else ()
