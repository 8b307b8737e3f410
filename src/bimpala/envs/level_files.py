"""Levels, and facts about them, as users give them: numbers, tables and files."""

import io
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bimpala.errors import InputError, check_range, first_line, integer
from bimpala.storage.paths import PathLike, as_path

if TYPE_CHECKING:
    import pandas as pd

MAX_LEVELS = 100_000
MAX_BYTES = 50_000_000
MAX_ROWS = 2_000_000
#: A line with a cell `level`. The mark on either side of that cell is the table's separator.
_HEADER = re.compile(r'(?im)(?:^|([\t;,|])) *"?level"? *(?:([\t;,|])|$)')
_THOUSANDS = r"[+-]?[1-9]\d{0,2}(?:[,.]\d{3})+"
#: Digits, as they are or as NumPy saves them. Excel's 1.23457E+08 has lost some.
_LEVEL = r"-?\d{1,15}(?:\.0{1,2})?|\d\.\d{15,}e\+\d\d|\de\d"


def read_levels(source: Any, highest: int) -> list[int]:
    """Levels in rising order, from numbers, a table, or a file with a `level` column or one level a line."""
    what = "a level"
    if isinstance(source, str | os.PathLike):
        what = f"a level in {source}"
        source = _read(as_path(source), needs_header=False)
    levels = np.unique(as_ids("level", source))
    check_range("the number of levels in a list", len(levels), 0, MAX_LEVELS)
    return [integer(what, level, 0, highest) for level in levels.tolist()]


def read_table(source: PathLike) -> "pd.DataFrame":
    """A table with a `level` column. Another column holds numbers, or True and False, if all its cells do."""
    path = as_path(source)
    table = _read(path, needs_header=True)
    if len(repeated := table.columns[table.columns.duplicated()]):
        raise InputError(f"{path} has several columns that are called {repeated[0]!r}: give each its own name")
    return table if _is_parquet(path) else table.apply(lambda column: _typed(path, column))


def as_ids(kind: str, source: Any) -> np.ndarray:
    """Whole numbers, from one, several, or a table with the column `kind`. A mask or a column of scores is refused."""
    given = level_column(source, f"a table of {kind}s", kind)[kind] if hasattr(source, "columns") else source
    ids = np.array(list(given) if np.iterable(given) else [given])
    if ids.ndim != 1 or ids.dtype.kind not in "iuf" or (ids % 1).any():
        raise InputError(f"{kind}s must be whole numbers, or a table with a `{kind}` column, not {ids[:3].tolist()}…")
    return ids


def level_column(table: "pd.DataFrame", what: object, name: str = "level") -> "pd.DataFrame":
    """A table whose column or index of that name, in any letter case, is a column that is spelled so."""
    table = table.reset_index([each for each in table.index.names if each is not None and each not in table])
    found = [each for each in table if str(each).strip().lower() == name]
    if len(found) != 1:
        raise InputError(f"{what} must have one `{name}` column, but it has {len(found)}")
    return table.rename(columns={found[0]: name})


def _read(path: Path, needs_header: bool) -> "pd.DataFrame":
    """A table whose `level` column is numbers. Unless it is Parquet, the other columns are text."""
    if not path.is_file():
        raise InputError(f"the file of levels {path} is missing")
    check_range(f"the size of {path} in bytes", path.stat().st_size, 0, MAX_BYTES)
    table = _parquet(path) if _is_parquet(path) else _text_table(path, needs_header)
    if table.empty:
        raise InputError(f"{path} names no level")
    return table


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _parquet(path: Path) -> "pd.DataFrame":
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        check_range(f"the number of rows in {path}", file.metadata.num_rows, 0, MAX_ROWS)
        return level_column(file.read().to_pandas(), path)
    except (ArrowException, OSError) as error:
        raise InputError(f"{path} is no Parquet file: {first_line(error)}") from error


def _text_table(path: Path, needs_header: bool) -> "pd.DataFrame":
    """Whatever stands above the header is a title."""
    import pandas as pd
    from charset_normalizer import from_path

    decoded = from_path(path, threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    text = io.StringIO(str(decoded or ""), newline=None).read()
    header = _HEADER.search(text)
    if header is None and needs_header:
        raise InputError(f"{path} has no `level` column")
    if header is None:
        return pd.DataFrame({"level": _levels(path, pd.Series(_listed(path, text), dtype=str))})

    below_title = "\n" * text.count("\n", 0, header.start()) + text[text.rfind("\n", 0, header.start()) + 1 :]
    separator = header[1] or header[2] or ","
    try:
        cells = pd.read_csv(io.StringIO(below_title), sep=separator, header=None, dtype=str, skipinitialspace=True)
    except pd.errors.ParserError as error:
        advice = "Name every column, and write numbers without separators"
        raise InputError(f"{path} is not a table ({first_line(error)}). {advice}") from error
    names = cells.iloc[0].dropna().str.strip()  # pandas' index has no name
    table = level_column(cells.iloc[1:][names.index].set_axis(names.tolist(), axis=1).dropna(how="all"), path)
    return table.assign(level=_levels(path, table["level"])).reset_index(drop=True)


def _listed(path: Path, text: str) -> list[str]:
    """The words of a file without a header, which has one level a line, or all on one line."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    if len(lines) == 1:
        return re.findall(rf"{_THOUSANDS}\b|[^\s,;\[\]()]+", lines[0])
    if lines[:1] == ["0"] and lines[1] != "1":
        raise InputError(f"{path} begins with 0, which may be a level or pandas' header: make its first line `level`")
    return lines


def _levels(path: Path, cells: "pd.Series") -> "pd.Series":
    cells = cells.fillna("").str.strip()
    is_level = cells.str.fullmatch(_LEVEL)
    is_level &= cells.where(is_level).astype(float) % 1 == 0
    if len(wrong := cells[~is_level]):
        raise InputError(
            f"{path} has {wrong.iloc[0][:40]!r} where a level should be: write each as plain digits, without "
            "separators, in a column `level` or one a line"
        )
    return cells.astype(float).astype(int)


def _typed(path: Path, column: "pd.Series") -> "pd.Series":
    import pandas as pd

    if column.name == "level":
        return column
    column = column.str.strip()
    filled = column.dropna()
    if filled.str.lower().isin(["true", "false"]).all():
        return column.str.lower().map({"true": True, "false": False})
    with_comma = filled[filled.str.fullmatch(r"[+-]?\d+(,\d+)+")]
    if len(with_comma) and with_comma.str.fullmatch(_THOUSANDS).all():
        raise InputError(
            f"`{column.name}` in {path} has {with_comma.iloc[0]!r}, whose comma may mark thousands or decimals: "
            "write numbers without commas"
        )
    numbers = pd.to_numeric(column.str.replace(",", "."), errors="coerce")
    return numbers if numbers.count() == len(filled) else column
