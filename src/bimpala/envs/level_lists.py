"""Lists of levels, as users give them."""

import csv
import io
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from bimpala.errors import InputError, check_range, integer
from bimpala.paths import as_path

MAX_LEVELS, _MAX_BYTES = 100_000, 50_000_000


def read_levels(source: Any, highest: int) -> list[int]:
    """Levels in rising order, from numbers or from a file with a `level` column or one level a line."""
    named = isinstance(source, str | os.PathLike)
    what = f"a level in {source}" if named else "a level"
    levels = {integer(what, level, 0, highest) for level in (_column(source) if named else as_ids("level", source))}
    if named and not levels:
        raise InputError(f"{source} names no level")
    check_range("the number of levels in a list", len(levels), 0, MAX_LEVELS)
    return sorted(levels)


def as_ids(kind: str, source: Any) -> np.ndarray:
    """Whole numbers, from one, several, or a table with the column `kind`. A mask or a column of scores is refused."""
    given = source[kind] if kind in getattr(source, "columns", ()) else source
    ids = np.array(list(given) if np.iterable(given) else [given])
    if ids.ndim != 1 or ids.dtype.kind not in "iuf" or (ids % 1).any():
        raise InputError(f"{kind}s must be whole numbers, or a table with a `{kind}` column, not {ids[:3].tolist()}…")
    return ids


def _column(source: str | os.PathLike) -> Iterable[Any]:
    path = as_path(source)
    if not path.is_file():
        raise InputError(f"the file of levels {path} is missing")
    check_range(f"the size of {path} in bytes", path.stat().st_size, 0, _MAX_BYTES)
    try:
        if path.suffix.lower() == ".parquet":
            import pandas

            return pandas.read_parquet(path, columns=["level"])["level"]
        text = path.read_text("utf-8-sig").strip()
        separator = next((mark for mark in ",;\t" if mark in text.partition("\n")[0]), ",")
        rows = [row for row in csv.reader(io.StringIO(text), delimiter=separator) if "".join(row).strip()]
        names = [cell.strip().lower() for cell in rows[0]] if rows else []
        if "level" in names:
            return [float(row[names.index("level")]) for row in rows[1:]]
        levels = [float(cell) for (cell,) in rows]
    except (ValueError, IndexError, csv.Error) as error:
        raise InputError(f"{path} must be UTF-8 with a `level` column, or one level a line ({error})") from error
    if names == ["0"] and len(levels) > 1:
        raise InputError(f"{path} begins with 0, which may be a level or pandas' header: make its first line `level`")
    return levels
