"""The environment that an agent was trained in."""

from typing import Any

from bimpala.envs.base import Environment
from bimpala.envs.gymnasium_env import Gymnasium
from bimpala.envs.procgen import ProcGen
from bimpala.errors import InputError


def names_environment(origin: Any) -> bool:
    """Whether `environment_of` can make it."""
    return bool(origin.game or Gymnasium.can_store(origin.gymnasium_options))


def environment_of(agent: Any) -> Environment:
    origin = getattr(agent, "origin", None)
    if origin is None or origin.game or not origin.gymnasium_options:
        return ProcGen.of(agent)
    if (env := Gymnasium.stored(origin.gymnasium_options)) is None:
        raise InputError("this agent's environment needs imports, which no file may ask for: pass `env`, or --env")
    return env
