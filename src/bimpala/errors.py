"""The two errors that the command line prints as one line, and the checks that raise the first."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Real
from typing import Any


class InputError(ValueError):
    """An argument or a file cannot be used. The command line exits with status 2."""


class RunError(RuntimeError):
    """Work that started well could not go on. The command line exits with status 1."""


def choice(what: str, value: str, choices: Iterable[str]) -> str:
    """Return the one of `choices` that `value` spells, in any letter case.

    >>> choice("game", " Maze", ["maze", "heist"])
    'maze'
    """
    options = list(choices)
    if value in options:
        return value
    spelled = str(value).strip().lower()
    lowered = {option.lower(): option for option in options}
    if spelled in lowered:
        return lowered[spelled]
    hint = "".join(f" (did you mean {lowered[near]!r}?)" for near in get_close_matches(spelled, lowered, n=1))
    raise InputError(f"unknown {what} {value!r}{hint}; choose from {', '.join(options)}")


def check_range(what: str, value: float, low: float, high: float) -> None:
    """Refuse a value outside [low, high], or NaN."""
    if not low <= value <= high:
        raise InputError(f"{what} must be between {low:,} and {high:,}, not {value:,}")


def integer(what: str, value: Any, low: float, high: float) -> int:
    """A whole number within [low, high], given as Python's, NumPy's or torch's, or as a float such as 25e6.

    >>> integer("steps", 25e6, 1, 10**9)
    25000000
    """
    number: Any = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, Real):
        check_range(what, number, low, high)  # type: ignore[arg-type]
    if not isinstance(number, Real) or number % 1:
        raise InputError(f"{what} must be a whole number, not {value!r}")
    return int(number)  # type: ignore[call-overload]


def first_line(error: BaseException) -> str:
    """The start of a library's error, short enough to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
