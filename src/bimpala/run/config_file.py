"""YAML 1.2, in which 5e-4 is a number and a repeated key is an error."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from bimpala.errors import InputError, first_line

MAX_VALUES = 200_000
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,2}")


def read(path: Path) -> dict[str, Any]:
    try:
        settings = _load(path.read_bytes())
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"{place} is not valid YAML: {cause}") from error
    if not isinstance(settings, dict) or not settings:
        raise InputError(f"{path} must hold settings, as `key: value` lines")
    return settings


def number(text: str) -> int | float | str:
    """Scientific notation as a number, whole where it can be, so that integer options take it. Other text is kept.

    >>> number("25e6"), number("5e-4"), number("maze")
    (25000000, 0.0005, 'maze')
    """
    if not _SCIENTIFIC.fullmatch(text):
        return text
    return int(float(text)) if float(text).is_integer() else float(text)


def _nodes(document: Any) -> list[Any]:
    nodes = [document]
    for node in nodes:
        if node.id == "sequence":
            nodes += node.value
        elif node.id == "mapping":
            nodes += [part for pair in node.value for part in pair]
        if len(nodes) > MAX_VALUES:  # aliases can make a small file stand for an endless one
            raise ValueError(f"it expands to more than {MAX_VALUES:,} values")
    return nodes


def _load(content: bytes) -> Any:
    yaml = YAML(typ="safe", pure=True)
    document = yaml.compose(content)
    if document is None:
        return None
    for node in _nodes(document):
        if node.tag == "tag:yaml.org,2002:float" and isinstance(whole := number(node.value), int):
            node.tag = "tag:yaml.org,2002:int"
            node.value = str(whole)
    return yaml.constructor.construct_document(document)
