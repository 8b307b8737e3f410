"""An environment's `info`, as plain values that fit the cells of a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

#: An array or an observation with more entries than this gets no columns.
MOST_ENTRIES = 32
Info = dict[str, Any]
_PLAIN = frozenset([bool, int, float, str])


class StepInfo(NamedTuple):
    """One step: what `Game.step` returned, and the `info` that came with its observation and with its reward.

    It `timed_out` if it ended its episode only because time ran out.
    """

    reward: float
    ended: bool
    solved: bool
    timed_out: bool
    before: Info
    after: Info


def flat(info: Mapping[Any, Any] | None) -> Info:
    """A copy that holds only numbers, booleans and text.

    A dict and a short array give an entry for each of their parts. Anything else is left out.

    >>> flat({"lives": np.int8(3), "at": (1, 2), "goal": {"colour": "red"}, "image": np.zeros((9, 9)), "key": None})
    {'lives': 3, 'at_0': 1, 'at_1': 2, 'goal_colour': 'red'}
    """
    if not info:
        return {}
    if _PLAIN.issuperset(map(type, info.values())):
        return dict(info)
    found: Info = {}
    for key, value in info.items():
        for name, entry in _entries(str(key), value):
            while name in found or (name != str(key) and name in info):
                name += "_"
            found[name] = entry
    return found


def _entries(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, np.generic | np.ndarray) and value.size <= MOST_ENTRIES:
        value = value.ravel().tolist() if value.ndim else value.item()
    if isinstance(value, bool | int | float | str):
        return [(name, value)]
    if isinstance(value, list | tuple) and len(value) <= MOST_ENTRIES:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return [entry for key, part in value.items() for entry in _entries(f"{name}_{key}", part)]
    return []
