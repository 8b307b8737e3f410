"""YAML as people write it: with numbers like 25e6, in any encoding that YAML allows, and of a bounded size."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from bimpala.errors import InputError, first_line

MAX_BYTES, MAX_VALUES = 4_000_000, 200_000
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}$")


def read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is too large for a config: the limit is {MAX_BYTES:,} bytes")
    try:
        settings = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(
            f"{place} is not valid YAML: {getattr(error, 'problem', None) or first_line(error)}"
        ) from error
    if not isinstance(settings, dict) or not settings:
        raise InputError(f"{path} must hold settings, as `key: value` lines")
    return settings


def number(text: str) -> int | float | str:
    """Scientific notation as a number, whole where it can be, so that integer options take it. Other text is kept.

    >>> number("25e6"), number("5e-4"), number("maze")
    (25000000, 0.0005, 'maze')
    """
    if not _SCIENTIFIC.match(text):
        return text
    value = Decimal(text)
    return int(value) if value == int(value) else float(value)


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 5e-4 as text and 010 as eight, and lets a repeated key silently replace the first."""

    def construct_document(self, node: yaml.Node) -> Any:
        waiting = [node]
        for each in waiting:  # aliases can make a small file stand for an endless one
            if isinstance(each, yaml.CollectionNode):
                waiting += [part for item in each.value for part in (item if isinstance(item, tuple) else [item])]
            if len(waiting) > MAX_VALUES:
                raise ValueError(f"it expands to more than {MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_float(self, node: Any) -> Any:
        return number(node.value) if _SCIENTIFIC.match(node.value) else self.construct_yaml_float(node)

    def construct_int(self, node: Any) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _SCIENTIFIC, list("-+0123456789."))
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_float)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int)
