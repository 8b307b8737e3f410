"""The names of the inputs and actions of Gymnasium's and MiniGrid's own tasks."""

from collections.abc import Sequence
from typing import Any

from bimpala.envs.gymnasium_env.copying import layers
from bimpala.envs.names import checked_names

AUTO = "auto"
#: By the class of a task of Gymnasium's. MiniGrid's tasks list their own actions.
_KNOWN: dict[str, dict[str, tuple[str, ...]]] = {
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
