"""The commands that there are: the files in `commands/`. Listing them imports none, since torch takes seconds."""

import ast
import pkgutil
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from bimpala.analyses import commands


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(commands.__path__)]


def function(name: str) -> Callable[..., Any]:
    return getattr(import_module(f"bimpala.analyses.commands.{name}"), name)


def summary(name: str) -> str:
    """The first line of the function's docstring."""
    statements = ast.parse(Path(commands.__path__[0], f"{name}.py").read_bytes()).body
    (definition,) = (each for each in statements if isinstance(each, ast.FunctionDef) and each.name == name)
    return (ast.get_docstring(definition) or "").partition("\n")[0]
