"""The behaviour that `--behaviour` names."""

import inspect
from typing import Any

from bimpala.envs import Environment
from bimpala.envs.behaviours import Behaviour, Corner
from bimpala.errors import InputError, choice
from bimpala.lazy import imported

BUILT_IN = {"corner": Corner}


def find_behaviour(given: Any, env: Environment, **options: int) -> tuple[str, Behaviour]:
    """A name and a behaviour, from a built-in name, a `Behaviour`, its class, a measure, or the import path of one."""
    if isinstance(given, str):
        given = imported(given) if "." in given else BUILT_IN[choice("behaviour", given, BUILT_IN)]
    name = getattr(given, "__name__", type(given).__name__).lower()
    if inspect.isfunction(given):
        given = type(name, (Behaviour,), {"measure": staticmethod(given)})
    if isinstance(given, type) and issubclass(given, Behaviour):
        known = inspect.signature(given).parameters
        given = given(env, **{key: value for key, value in options.items() if key in known})
    if not isinstance(given, Behaviour):
        raise InputError(f"{name} is neither a bimpala.envs.behaviours.Behaviour nor a function of logits and value")
    return name, given
