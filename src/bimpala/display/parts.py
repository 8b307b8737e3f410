"""How a result shows itself: as sentences and tables, which a terminal, a notebook and the report all print alike."""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.console import Console

    from bimpala.results import Estimate

WIDE = 200  # characters in a line that no screen limits; a narrow table would cut digits off


class Table(NamedTuple):
    """A few rows to read. A result's `table()` has the numbers to compute with."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


Parts = Iterator[Table | str]


class Shown:
    """A result that `print` and a notebook show as its `summary()`."""

    def summary(self) -> Parts:
        """The main numbers, as sentences and short tables."""
        raise NotImplementedError

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        print_parts(self.summary(), Console(file=text, width=WIDE, force_jupyter=False, color_system=None))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": "".join(_html(part) for part in self.summary() if part)}


def number(value: float | None, spec: str) -> str:
    """
    >>> number(0.5, ".0%"), number(None, ".0%"), number(math.nan, ".0%")
    ('50%', '–', '–')
    """
    return "–" if value is None or math.isnan(value) else format(value, spec)


def estimate(value: "Estimate | None", spec: str) -> str:
    """A mean, and its interval if it has one."""
    if value is None:
        return number(None, spec)
    if any(math.isnan(x) for x in (value.mean, value.low, value.high)):
        return number(value.mean, spec)
    return format(value, spec)


def print_parts(parts: Iterable[Table | str], console: "Console") -> None:
    """Print plain text. A table's first column is set to the left, and the others to the right."""
    import rich.table
    from rich import box
    from rich.text import Text

    for part in parts:
        if isinstance(part, str):
            console.print(Text(part), soft_wrap=True)
            continue
        console.print(Text(part.title, "bold"), soft_wrap=True)  # as the table's own, it would fold to its width
        table = rich.table.Table(box=box.SIMPLE_HEAD)
        for i, column in enumerate(part.columns):
            table.add_column(Text(column), justify="right" if i else "left", overflow="fold")
        for row in part.rows:
            table.add_row(*(Text(str(cell)) for cell in row))
        console.print(table)


def _html(part: Table | str) -> str:
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    rows = "".join(_row("td", cells) for cells in part.rows)
    head = _row("th", part.columns)
    return f"<p><b>{escape(part.title)}</b></p><table><thead>{head}</thead><tbody>{rows}</tbody></table>"


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
