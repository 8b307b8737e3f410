"""The two errors that the command line prints as one line."""

from typing import Any


class InputError(ValueError):
    """An argument or a file cannot be used. The command line exits with status 2."""


class RunError(RuntimeError):
    """Work that started well could not go on. The command line exits with status 1."""

    #: What was found all the same, if anything. The command line prints it before the error.
    result: Any = None


def first_line(error: BaseException) -> str:
    """The start of a library's error, short enough to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
