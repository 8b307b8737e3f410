"""A stored run's settings, as the start of another fit. A stored run never chooses what is imported."""

import re
import sys
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from typing import Any

from bimpala.errors import InputError
from bimpala.run import Run
from bimpala.training import configs

_TRUSTED = {"bimpala", "gymnasium", "lightning", "torch", "__main__"}  # all imported already
_MODULE = re.compile(r"(?<![\w./-])([^\W\d][\w-]*)[.:]\w")  # as in mine.Network and mine:Task-v0
_PATHS = ("weights_from", "default_root_dir", "dirpath", "save_dir", "source")


def settings_of(run: Run, allowed: Collection[str]) -> dict[str, Any]:
    """A run's config, if the user has allowed each module that it would import."""
    if not run.config_file.is_file():
        raise InputError(f"{run} has no config.yaml: to begin with its weights alone, use --config and --weights_from")
    settings = run.config
    if others := settings.keys() & {"base", "config", "only_if"}:
        raise InputError(f"{run.config_file} has `{min(others)}`, which no run writes: name that file with --config")
    allowed = {name.partition(".")[0] for name in allowed}
    if foreign := [name for name in imports(settings) if name not in allowed]:
        raise InputError(
            f"{run} names classes or tasks in {', '.join(foreign)}, and importing those runs their code. "
            f"To allow that, add {' '.join(permission(foreign))}"
        )
    (layer,) = configs.layers(run.config_file)
    return layer


def imports(settings: dict[str, Any]) -> list[str]:
    """The top-level modules that these settings may import, other than bimpala and the libraries that it runs on.

    The parser takes a class's name in many forms, so every text that begins like one counts if its module exists.
    """
    named = {name for text in _texts(settings) for name in _MODULE.findall(text)} - _TRUSTED
    return sorted(name for name in named if name in sys.modules or find_spec(name))


def permission(modules: Collection[str]) -> list[str]:
    """The words with which a command allows these imports."""
    return [word for name in modules for word in ("--allow_import", name)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not (key in _PATHS and isinstance(item, str)):
                yield from _texts(item)
