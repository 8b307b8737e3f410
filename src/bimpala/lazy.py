"""Importing by name: users' classes, and our own at their first use, so that nobody waits for the rest."""

import contextlib
import io
import pkgutil
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from bimpala.errors import InputError, first_line


def import_quietly(name: str) -> ModuleType:
    """Import a module without the notice that `gym` prints, about which users can do nothing."""
    with contextlib.redirect_stderr(io.StringIO()):
        return __import__(name)


def imported(name: str) -> Any:
    """What a user names as `package.Class`, looked for in the working folder too. No stored file ever leads here."""
    sys.path += [""] * ("" not in sys.path)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {name}: {first_line(error)}") from error


def exports(package: str, homes: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`.

    `homes` gives each name's module under bimpala; a subpackage is its own home.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f"bimpala.{homes[name]}")
        return module if module.__name__ == f"{package}.{name}" else getattr(module, name)

    def names() -> list[str]:
        """What tab completion offers: the public names, without the package's own imports and private files."""
        present = vars(sys.modules[package])
        return [*{*homes, *present["__all__"], *(name for name in present if name.startswith("__"))}]

    return find, names
