"""CSV that a spreadsheet opens as it is."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame


def write_csv(table: "DataFrame", path: Path) -> None:
    """Text that a spreadsheet would take for a formula gets a quote before it."""
    texts = {name: table[name].map(_as_text) for name in table.select_dtypes(exclude=["number", "bool"])}
    table.assign(**texts).rename(columns=_as_text).to_csv(path, index=False)


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ")[:1] in tuple("=+-@\t\r") else cell
