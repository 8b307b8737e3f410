"""Making a `gymnasium.Env` from an id and wrappers, and which of those a stored file may name."""

import os
import re
from collections.abc import Mapping
from typing import Any

import gymnasium

from bimpala.envs.gymnasium_env.copying import copy_env
from bimpala.errors import InputError, first_line, imported

Wrapper = str | dict[str, Any]
_MINIGRID_IDS = ("MiniGrid-", "BabyAI-")
#: These only compute. Others write files, open windows or call what they are given.
_HARMLESS_WRAPPERS = re.compile(
    r"gymnasium\.wrappers(\.(transform_observation|stateful_observation|common))?\.(TimeLimit|"
    r"(AddRender|Delay|Discretize|Dtype|Filter|Flatten|FrameStack|Grayscale|MaxAndSkip|Rescale|Reshape|Resize|TimeAware)"
    r"Observation)|minigrid\.wrappers\.(DictObservationSpace|DirectionObs|FlatObs|FullyObs|ImgObs|OneHotPartialObs|"
    r"RGBImgObs|RGBImgPartialObs|SymbolicObs|ViewSize)Wrapper"
)
#: Pygame, which draws many tasks, would greet on standard output, open the sound card and swallow SIGTERM.
_PYGAME = {"PYGAME_HIDE_SUPPORT_PROMPT": "1", "SDL_AUDIODRIVER": "dummy", "SDL_NO_SIGNAL_HANDLERS": "1"}


def needs_import(id: object) -> bool:
    """Whether it takes more than Gymnasium and MiniGrid to make an environment of this id."""
    return not isinstance(id, str) or ":" in id.removeprefix("minigrid:")


def own_wrappers(options: Mapping[str, Any]) -> list[Any]:
    """The wrappers among an environment's options that only its user may name."""
    paths = [each.get("class_path") if isinstance(each, dict) else each for each in options.get("wrappers") or ()]
    return [path for path in paths if not _HARMLESS_WRAPPERS.fullmatch(str(path))]


def make_env(id: Any, kwargs: Mapping[str, Any] | None, wrappers: list[Wrapper] | None) -> Any:
    """A new environment from its id, or a copy of one that is given in its place."""
    for name, value in _PYGAME.items():
        os.environ.setdefault(name, value)
    if not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:  # or Pygame prints an error as it looks for a screen
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    env = _registered(id, kwargs or {}) if isinstance(id, str) else copy_env(id)
    for wrapper in wrappers or ():
        env = _wrapped(env, wrapper)
    return env


def portable(wrappers: list[Wrapper] | None) -> list[Wrapper] | None:
    """With the classes of the running script in place of their paths, which mean nothing in another process."""

    def own(wrapper: Wrapper) -> Wrapper:
        given = wrapper if isinstance(wrapper, dict) else {"class_path": wrapper}
        path = given["class_path"]
        return given | {"class_path": imported(path)} if str(path).startswith("__main__.") else wrapper

    return wrappers and [own(wrapper) for wrapper in wrappers]


def _registered(id: str, kwargs: Mapping[str, Any]) -> Any:
    try:
        # Gymnasium's checker would only warn, once for every game, of what `Observations` refuses.
        named = f"minigrid:{id}" if id.startswith(_MINIGRID_IDS) else id
        return gymnasium.make(named, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise InputError(f"Gymnasium cannot make {id}: {first_line(error)}") from error


def _wrapped(env: Any, wrapper: Wrapper) -> Any:
    given = wrapper if isinstance(wrapper, dict) else {"class_path": wrapper}
    path = given.get("class_path")
    arguments = given.get("init_args") or {}
    if (
        not isinstance(path, str | type)
        or not isinstance(arguments, dict)
        or given.keys() - {"class_path", "init_args"}
    ):
        raise InputError(f"a wrapper is a class path, or a dict of `class_path` and `init_args`, not {wrapper!r}")
    kind = imported(path) if isinstance(path, str) else path
    # YAML and JSON have no tuples, on which Gymnasium insists for shapes.
    arguments = {name: tuple(x) if isinstance(x, list) else x for name, x in arguments.items()}
    try:
        return kind(env, **arguments)
    except (gymnasium.error.Error, AssertionError, NotImplementedError, TypeError, ValueError, KeyError) as error:
        advice = ""
        if "mission" in getattr(env.observation_space, "spaces", ()):
            advice = "; MiniGrid's mission is text, so put minigrid.wrappers.ImgObsWrapper first"
        raise InputError(f"the wrapper {path} fails: {first_line(error)}{advice}") from error
