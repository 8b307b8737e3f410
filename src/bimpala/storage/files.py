"""Writing a file whole or not at all, and checking the version of one that is read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bimpala.errors import InputError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which replaces it only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a whole file or none of it."""
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def check_format(path: Path, kind: str, found: object, newest: int) -> None:
    """Refuse a file whose format version this release does not read."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} is not a bimpala {kind}: it has no format version")
    if found > newest:
        raise InputError(f"{path} has {kind} format {found}, but this release reads up to {newest}: upgrade bimpala")


def check_writable(folder: Path, option: str) -> None:
    """Refuse a folder that could not be made or written to. `option` is the one with which a user chooses another."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise InputError(f"cannot save in {folder}: {nearest} is not a folder; choose another {option}")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot save in {folder}: {nearest} is read-only; choose another {option}")


def check_new(file: Path, option: str) -> None:
    """Refuse, before the long work, a file that is there already or that could not be written."""
    if os.path.lexists(file):
        raise InputError(f"{file} is there already, and is never replaced: move it, or choose another {option}")
    check_writable(file.parent, option)
