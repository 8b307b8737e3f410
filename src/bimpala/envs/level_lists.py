"""Lists of levels, as users give them."""

import os
from typing import Any

import numpy as np

from bimpala.envs.level_files import level_column, read_column
from bimpala.errors import InputError, integer

MAX_LEVELS = 100_000


def read_levels(source: Any, highest: int) -> list[int]:
    """Levels in rising order, from numbers, a table, or a file with a `level` column or one level a line."""
    named = isinstance(source, str | os.PathLike)
    given: set[Any] = set()
    for level in read_column(source) if named else as_ids("level", source).tolist():
        given.add(level)
        if len(given) > MAX_LEVELS:
            raise InputError(f"a list has at most {MAX_LEVELS:,} levels, and {source if named else 'this'} has more")
    if named and not given:
        raise InputError(f"{source} names no level")
    what = f"a level in {source}" if named else "a level"
    return sorted(integer(what, level, 0, highest) for level in given)


def as_ids(kind: str, source: Any) -> np.ndarray:
    """Whole numbers, from one, several, or a table with the column `kind`. A mask or a column of scores is refused."""
    given = level_column(source, f"a table of {kind}s", kind)[kind] if hasattr(source, "columns") else source
    ids = np.array(list(given) if np.iterable(given) else [given])
    if ids.ndim != 1 or ids.dtype.kind not in "iuf" or (ids % 1).any():
        raise InputError(f"{kind}s must be whole numbers, or a table with a `{kind}` column, not {ids[:3].tolist()}…")
    return ids
