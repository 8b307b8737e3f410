"""Progress of long work, on stderr."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(iterable: Iterable[Any] | None, description: str, **options: Any) -> Any:
    """A tqdm bar that stays silent for short work, and is sparing when stderr is a log file."""
    pause = 0.2 if sys.stderr.isatty() else 10
    defaults = {"delay": max(pause, 2), "mininterval": pause, "leave": False, "dynamic_ncols": True}
    return tqdm(iterable, description, **defaults | options)


def duration(seconds: float) -> str:
    """A length of time in words.

    >>> duration(30), duration(7000), duration(1e6)
    ('30 seconds', '117 minutes', '12 days')
    """
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    unit, length = next((pair for pair in units if seconds >= 2 * pair[1]), ("seconds", 1))
    return f"{seconds / length:.0f} {unit}"
