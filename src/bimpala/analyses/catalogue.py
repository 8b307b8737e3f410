"""The commands that there are: the files in `commands/`. Listing them imports none, since torch takes seconds."""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).with_name("commands")


def names() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("[!_.]*.py"))


def function(name: str) -> Callable[..., Any]:
    return getattr(import_module(f"bimpala.analyses.commands.{name}"), name)


def summary(name: str) -> str:
    """The first line of the function's docstring."""
    statements = ast.parse((_FOLDER / f"{name}.py").read_bytes()).body
    (definition,) = (each for each in statements if isinstance(each, ast.FunctionDef) and each.name == name)
    return (ast.get_docstring(definition) or "").partition("\n")[0]
