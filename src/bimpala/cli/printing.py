"""Printing a result."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bimpala.files import plain
from bimpala.report import summaries


def show(result: Any, as_json: bool) -> None:
    """Print an `Analysis`, or the `Report` of a page."""
    analysis = hasattr(result, "command")
    if as_json:
        print(json.dumps(result.data if analysis else plain(result) | {"bytes": result.path.stat().st_size}))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # a narrow table would cut digits off
    for part in _analysis(result) if analysis else _page(result):
        console.print(part if isinstance(part, str) else _table(part), soft_wrap=isinstance(part, str))


def _analysis(analysis: Any) -> summaries.Parts:
    yield from summaries.summarise(analysis)
    if analysis.folder:
        yield f"Saved in {analysis.folder}: {', '.join([*(f.name for f in analysis.pictures.values()), 'result.json'])}"


def _page(report: Any) -> summaries.Parts:
    yield from (f"Left out {name}: {reason}." for name, reason in report.skipped.items())
    if report.missing:
        yield from ("Not in the page yet (--complete runs them all):", *(f"  {line}" for line in report.missing))
    training = f", {report.training_frames:,} training frames" if report.training_frames else ""
    counts = f"{report.frames:,} steps of play{training}, saved analyses: {len(report.analyses)}"
    yield f"Wrote {report.path} ({report.path.stat().st_size / 1e6:.1f} MB): {counts}."


def _table(table: summaries.Table) -> Table:
    """Plain text, the first column to the left and the others to the right."""
    shown = Table(
        title=Text(table.title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(table.title)
    )
    for i, column in enumerate(table.columns):
        shown.add_column(Text(column), justify="right" if i else "left", overflow="fold")
    for row in table.rows:
        shown.add_row(*(Text(str(cell)) for cell in row))
    return shown
