"""What a command hands back, and how it is printed and saved."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bimpala.files import RESULT_FORMAT, atomic, write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Output:
    """A command's result twice over: `data` for `--json`, and tables and sentences for people."""

    data: Mapping[str, Any]
    parts: Sequence[Table | str]

    def print(self, as_json: bool) -> None:
        if as_json:
            print(to_json(self.data))
            return
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 200  # a narrow table would cut digits off
        for part in self.parts:
            console.print(part, soft_wrap=isinstance(part, str))


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table of plain text, its first column to the left and the others to the right."""
    result = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for i, column in enumerate(columns):
        result.add_column(Text(column), justify="right" if i else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    return result


def save_results(folder: Path, data: Mapping[str, Any], figures: Mapping[str, "Figure"]) -> str:
    """Write `<name>.png` for each figure and then `result.json`, and return a sentence that says so."""
    for name, figure in figures.items():
        with atomic(folder / f"{name}.png") as scratch:
            figure.savefig(scratch, dpi=130)
    write_bytes(folder / "result.json", to_json({"format": RESULT_FORMAT, **data}).encode())
    return f"Saved in {folder}: {', '.join([*(f'{name}.png' for name in figures), 'result.json'])}"


def to_json(data: Any) -> str:
    """Strict JSON: arrays become lists, dataclasses objects, and numbers that are not finite null."""
    return json.dumps(_plain(data), allow_nan=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
