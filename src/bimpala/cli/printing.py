"""Printing a result."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bimpala.analyses.analysis import Analysis
    from bimpala.report.page import Report


def show(result: "Analysis | Report", as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.data))
        return
    from rich.console import Console  # `bimpala --help` waits for neither

    from bimpala.display import WIDE, print_parts

    console = Console()
    if not console.is_terminal:
        console.width = WIDE
    print_parts(result.summary(), console)
