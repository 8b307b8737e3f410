"""Dataclasses to JSON and back, by their annotations. JSON has no NaN, so null stands for it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override
from cattrs.preconf.json import make_converter
from jaxtyping import AbstractArray

from bimpala.storage.plain import plain

#: As a field's metadata: it is not saved, as frames and networks are not. In a loaded result it has its default.
UNSAVED = {"unsaved": True}

_converter = make_converter(detailed_validation=False)


def fields_to_json(value: Any) -> dict[str, Any]:
    return plain(_writer(type(value))(value))


def fields_from_json(kind: type, data: Any) -> Any:
    """Keys that are not fields of `kind` are passed over."""
    return _reader(kind)(data, kind)


def _unsaved(kind: type) -> dict[str, Any]:
    return {field.name: override(omit=True) for field in dataclasses.fields(kind) if "unsaved" in field.metadata}


def _writer(kind: type) -> Callable[[Any], Any]:
    return make_dict_unstructure_fn(kind, _converter, **_unsaved(kind))


def _reader(kind: type) -> Callable[[Any, Any], Any]:
    return make_dict_structure_fn(kind, _converter, **_unsaved(kind))


def _is_array(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, AbstractArray)


def _array(data: Any, kind: Any) -> Any:
    array = np.array(data, float if "float32" in kind.dtypes else None)
    if kind.array_type is np.ndarray:
        return array
    import torch  # only a result that holds tensors needs it

    return torch.from_numpy(array)


def _has_own_json(kind: Any) -> bool:
    return hasattr(kind, "from_json")


_converter.register_unstructure_hook_factory(dataclasses.is_dataclass, _writer)
_converter.register_structure_hook_factory(dataclasses.is_dataclass, _reader)
_converter.register_unstructure_hook_func(_has_own_json, lambda value: value.to_json())
_converter.register_structure_hook_func(_has_own_json, lambda data, kind: kind.from_json(data))
_converter.register_structure_hook_func(_is_array, _array)
_converter.register_structure_hook(float, lambda data, _: math.nan if data is None else float(data))
