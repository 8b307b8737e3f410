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
