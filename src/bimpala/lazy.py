"""Public names that are imported at their first use, so that nobody waits for a library that they do not need."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. `homes` gives each name's module under bimpala; a subpackage is its own home."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f"bimpala.{homes[name]}")
        return module if module.__name__ == f"{package}.{name}" else getattr(module, name)

    return find
