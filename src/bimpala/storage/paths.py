"""The one kind of path."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Every path that a user gives passes through here, since neither `--out=~/o` nor a config expands a `~`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for a name such as ~draft)
