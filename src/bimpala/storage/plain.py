"""Plain data: what JSON, a config and a checkpoint can hold."""

import dataclasses
import enum
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """As strict JSON has it: arrays become lists, dataclasses objects, and numbers that are not finite null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return (
        os.fspath(value) if isinstance(value, os.PathLike) else value.value if isinstance(value, enum.Enum) else value
    )


def is_plain(value: Any) -> bool:
    """Whether a config or a checkpoint can hold a setting, and give it back as it was."""
    if isinstance(value, list | tuple | dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float | numbers.Real)
