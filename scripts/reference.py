"""A hook for MkDocs, which fills the manual's reference pages from the docstrings. `make docs` runs it."""

import re
from importlib import import_module
from inspect import ismodule
from typing import Any

from bimpala import report
from bimpala.analyses import catalogue
from bimpala.cli.arguments import parser_for

_PACKAGE = re.compile(r"<!-- the public names of ([\w.]+) -->")
_COMMANDS = "<!-- the commands -->"


def on_page_markdown(markdown: str, **_: Any) -> str:
    if _COMMANDS in markdown:
        functions = {name: catalogue.function(name) for name in catalogue.names()} | {"report": report.report}
        return markdown.replace(_COMMANDS, "\n\n".join(_command(*each) for each in functions.items()))
    return _PACKAGE.sub(lambda found: _public_names(found[1]), markdown)


def _public_names(package: str) -> str:
    """Each line tells mkdocstrings to show one function or class."""
    module = import_module(package)
    names = [name for name in sorted(module.__all__, key=str.lower) if not ismodule(getattr(module, name))]
    return "\n\n".join(f"::: {package}.{name}" for name in names)


def _command(name: str, function: Any) -> str:
    parser = parser_for(name, function)
    lines = [f"## bimpala {name}", "", parser.description or "", "", "| Option | Meaning |", "| --- | --- |"]
    for action in parser._actions:
        if action.dest != "help":
            typed = action.option_strings[0] if action.option_strings else action.dest.upper()
            meaning = " ".join((action.help or "").replace("%%", "%").replace("<", "&lt;").split())
            lines.append(f"| `{typed}` | {meaning} |")
    return "\n".join(lines)
