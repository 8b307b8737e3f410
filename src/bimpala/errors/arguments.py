"""Turning what a user typed into a value, or into an `InputError`."""

import pkgutil
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Real
from typing import Any

from bimpala.errors.kinds import InputError, first_line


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
    if value is None:
        raise InputError(f"{what} must be a number, and cannot be turned off")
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


def imported(name: str) -> Any:
    """What a user names as `package.Class`, looked for in the working folder too. No stored file ever leads here."""
    sys.path += [""] * ("" not in sys.path)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {name}: {first_line(error)}") from error


def instance(given: Any) -> Any:
    """An object, or the import path of a class or a function that makes one without arguments."""
    if not isinstance(given, str):
        return given
    maker = imported(given)
    try:
        return maker()
    except TypeError as error:
        raise InputError(f"cannot make {given}(): {first_line(error)}") from error
