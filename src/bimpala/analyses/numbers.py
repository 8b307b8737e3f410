"""A command's numbers: a dataclass whose fields are the keys of its JSON, and which says them in words."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np
from jaxtyping import AbstractArray, Int

from bimpala.display import Shown
from bimpala.storage.plain import plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

#: As a field's metadata: its key is left out while it is None.
OPTIONAL = {"optional": True}
#: As a dict field's metadata: its keys stand beside the other fields', for keys that are not known beforehand.
OTHERS = {"others": True}


class Finding(NamedTuple):
    """What the report says of a saved analysis. `details` are paragraphs, under their headings."""

    title: str
    sentence: str
    details: Mapping[str, Sequence[str]]


class Numbers(Shown):
    """What one command found. A subclass is a frozen dataclass with `summary` and `table`.

    Stored results lack a field that is added later, so it needs a default. A key that cannot be a field's name, such as
    `table` or `return`, goes in its metadata: `{"key": "return"}`.
    """

    #: The command's name.
    COMMAND: ClassVar[str]
    #: The names of the figures that it may save, the most telling first.
    PICTURES: ClassVar[Sequence[str]] = ()

    def table(self) -> "DataFrame":
        """The main numbers, to compute with."""
        raise NotImplementedError

    def plot(self) -> "Figure | None":
        """For a command that saves no figure, one that these numbers give."""
        return None

    def finding(self) -> Finding | None:
        """What the report says of this, if it shows it."""
        return None


def to_data(value: Any) -> Any:
    """Numbers as JSON holds them, less any field whose metadata says `unsaved`."""
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): to_data(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return plain(value)
    data: dict[str, Any] = {}
    for field in dataclasses.fields(value):
        if "unsaved" in field.metadata:
            continue
        item = getattr(value, field.name)
        if "others" in field.metadata:
            data = to_data(item) | data
        elif item is not None or "optional" not in field.metadata:
            data[_key(field)] = to_data(item)
    return data


def from_data(kind: Any, data: Any) -> Any:
    """The reverse of `to_data`, by the annotations of `kind`. JSON's null is NaN where only a float may stand."""
    container = get_origin(kind)
    inner = [each for each in get_args(kind) if each is not NoneType]
    if container in (Union, UnionType):
        return from_data(inner[0], data) if data is not None and len(inner) == 1 else data
    if container in (list, tuple, Sequence):
        items = [from_data(inner[0], item) for item in data]
        return tuple(items) if container is tuple else items
    if container in (dict, Mapping):
        return {key: from_data(inner[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _instance(kind, data)
    if isinstance(kind, type) and issubclass(kind, AbstractArray):
        return np.array(data, int if kind.dtype is Int else float)
    return math.nan if kind is float and data is None else data


def _instance(kind: type, data: Mapping[str, Any]) -> Any:
    hints = _hints(kind)
    fields = dataclasses.fields(kind)
    names = {_key(field): field.name for field in fields if "others" not in field.metadata}
    rest = {key: item for key, item in data.items() if key not in names}
    given = {names[key]: item for key, item in data.items() if key in names}
    given |= {field.name: rest for field in fields if "others" in field.metadata}
    return kind(**{name: from_data(hints[name], item) for name, item in given.items()})


def _key(field: dataclasses.Field) -> str:
    return field.metadata.get("key", field.name)


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)
