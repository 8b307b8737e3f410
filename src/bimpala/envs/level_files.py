"""Files that name levels, as people and spreadsheets save them. What could mean two things is refused by its line."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bimpala.errors import InputError, check_range, first_line
from bimpala.storage.paths import PathLike, as_path

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 50_000_000
MAX_ROWS = 2_000_000
_ABOVE_HEADER = 50  # lines
_SEPARATORS = "\t;,|"
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d{1,2})?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]  # with `level` spelled so


def read_column(source: PathLike) -> Iterator[Any]:
    """The levels of a table's `level` column, of a file with one a line, or of one line."""
    path = _checked(source)
    if _is_parquet(path):
        column = _parquet(path)["level"]
        if column.dtype.kind == "b":
            raise InputError(f"the `level` column of {path} must hold whole numbers, not True and False")
        return iter(column.tolist())
    text = _text(path)
    if (header := _header(path, text)) is None:
        return _without_header(path, text)
    place = header.names.index("level")
    return (_level(path, row.line, row.cells[place]) for row in _rows(path, text, header))


def read_table(source: PathLike) -> "pd.DataFrame":
    """A table with a `level` column. Another column holds numbers, or True and False, if all its cells do."""
    import pandas as pd

    path = _checked(source)
    if _is_parquet(path):
        return _parquet(path)
    text = _text(path)
    if (header := _header(path, text)) is None:
        raise InputError(f"{path} has no `level` column")
    if "\ufffd" in text:
        raise InputError(f"{path} is neither UTF-8 nor UTF-16: save it as UTF-8")
    rows = list(_rows(path, text, header))
    names = {name: place for place, name in enumerate(header.names) if name}  # pandas' index has no name
    columns = {name: _typed(path, rows, place) for name, place in names.items() if name != "level"}
    return pd.DataFrame({"level": [_level(path, row.line, row.cells[names["level"]]) for row in rows], **columns})


def level_column(table: "pd.DataFrame", what: object, name: str = "level") -> "pd.DataFrame":
    """A table whose column or index of that name, in any letter case, is a column that is spelled so."""
    table = table.reset_index([each for each in table.index.names if each is not None and each not in table])
    found = [each for each in table if str(each).strip().lower() == name]
    if len(found) != 1:
        raise InputError(f"{what} must have one `{name}` column, but it has {len(found)}")
    return table.rename(columns={found[0]: name})


def _checked(source: PathLike) -> Path:
    path = as_path(source)
    if not path.is_file():
        raise InputError(f"the file of levels {path} is missing")
    check_range(f"the size of {path} in bytes", path.stat().st_size, 0, MAX_BYTES)
    return path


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


def _text(path: Path) -> str:
    """Digits are the same in every one-byte encoding, so letters that are not UTF-8 do no harm to levels."""
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw), errors="replace")


def _split(path: Path, text: str, separator: str, strict: bool = True) -> Iterator[_Row]:
    """The rows that are neither empty nor comments. Unless `strict`, an open quote takes in all the rest."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            if "".join(cells).strip() and not (len(cells) == 1 and cells[0].startswith("#")):
                yield _Row(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num:,} of {path} is no row of a table: {error}") from error


def _header(path: Path, text: str) -> _Header | None:
    """The first row, near the top, with a cell `level`. Whatever is above it is a title."""
    top = "".join(islice(io.StringIO(text, newline=None), _ABOVE_HEADER))[: csv.field_size_limit()]
    found = []
    for separator in _SEPARATORS:
        for row in _split(path, top, separator, strict=False):
            names = ["level" if cell.strip().lower() == "level" else cell.strip() for cell in row.cells]
            if "level" in names:
                found.append(_Header(row.line, separator, names))
                break
    if not found:
        return None
    header = min(found, key=lambda each: each.line)
    if header.names.count("level") > 1:
        raise InputError(f"line {header.line} of {path} has several `level` columns")
    return header


def _rows(path: Path, text: str, header: _Header) -> Iterator[_Row]:
    width = len(header.names)
    for row in _split(path, text, header.separator):
        if row.line <= header.line:
            continue
        if len(row.cells) > width:
            raise InputError(
                f"line {row.line:,} of {path} has {len(row.cells)} cells, but its header has {width}: "
                "name every column, and write numbers without separators"
            )
        yield row if len(row.cells) == width else _Row(row.line, row.cells + [""] * (width - len(row.cells)))


def _without_header(path: Path, text: str) -> Iterator[int]:
    rows = (_Row(row.line, ["\t".join(row.cells).strip()]) for row in _split(path, text, "\t"))
    first = list(islice(rows, 2))
    if len(first) == 1 and not _GROUPED.fullmatch(first[0].cells[0]):
        cells = re.split(r"[\s,;]+", first[0].cells[0].strip("[](), ;"))
        if doubtful := [cell for cell in cells if re.match(r"0\d", cell) and len(cells) > 1]:
            raise InputError(f"line {first[0].line:,} of {path} has {doubtful[0]!r}: write levels without separators")
        yield from (_level(path, first[0].line, cell) for cell in cells)
        return
    if len(first) == 2 and first[0].cells == ["0"]:
        raise InputError(f"{path} begins with 0, which may be a level or pandas' header: make its first line `level`")
    for some in (first, rows):
        yield from (_level(path, row.line, row.cells[0]) for row in some)


def _level(path: Path, line: int, cell: str) -> int:
    cell = cell.strip()
    if cell.isascii() and cell.isdigit() and len(cell) < 20:
        return int(cell)
    where = f"line {line:,} of {path} has {cell[:40]!r}"
    if _GROUPED.fullmatch(cell):
        raise InputError(f"{where}, which can be read in more than one way: write levels without separators")
    if not _NUMBER.fullmatch(cell) or (number := Decimal(cell)) != number.to_integral_value():
        raise InputError(f"{where}, which is no level: give a table with a `level` column, or one level a line")
    if "." in cell and int(number.as_tuple().exponent) > 0:
        raise InputError(f"{where}, which may have been rounded: write all its digits")
    return int(number)


def _typed(path: Path, rows: Sequence[_Row], place: int) -> "pd.Series":
    import pandas as pd

    column = pd.Series([row.cells[place].strip() or None for row in rows], dtype=object)
    commas = [row for row in rows if re.fullmatch(r"[+-]?\d+(,\d+)+", row.cells[place].strip())]
    if commas and all(_GROUPED.fullmatch(row.cells[place].strip(" +-")) for row in commas):  # none shows a decimal
        where = f"line {commas[0].line:,} of {path} has {commas[0].cells[place]!r}"
        raise InputError(f"{where}, whose comma may mark thousands or decimals: write numbers without commas")
    if column.dropna().str.lower().isin(["true", "false"]).all():
        return column.str.lower().map({"true": True, "false": False})
    try:
        return pd.to_numeric(column.str.replace(r"^([+-]?\d+),(\d+)$", r"\1.\2", regex=True))
    except ValueError:
        return column
