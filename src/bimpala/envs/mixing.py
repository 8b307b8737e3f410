"""The options `without_levels`, `more_of` and `more_share`, which mean the same in every environment."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bimpala.display.progress import progress
from bimpala.envs.kinds import parse_kind
from bimpala.envs.level_files import read_levels
from bimpala.envs.levels import HELD_OUT, MAX_SEED, Mix, TrainingLevels
from bimpala.errors import InputError, check_range

#: A kind's levels are the first `MOST_OF_A_KIND` that have it, among the first `SEARCHED` training levels.
#: Stored runs depend on both numbers.
SEARCHED = 100_000
MOST_OF_A_KIND = 10_000
_AT_ONCE = 1_000
Facts = Callable[[Sequence[int]], Mapping[str, Sequence[Any]]]


def names_a_kind(more_of: object) -> bool:
    """Any other text names a file."""
    return isinstance(more_of, str) and bool(re.search("[<>=]", more_of)) and not os.path.isfile(more_of)  # noqa: PTH113


class Mixing:
    """What an environment with these options shares. Its constructor calls `read_mixing` last."""

    without_levels: list[int] | None
    more_of: str | list[int] | None  # a kind as its text, or levels
    more_share: float
    start_level = 0
    num_levels: int
    options: Any
    facts: Any
    _found: tuple[dict[str, Any], list[int]] | None = None  # the levels of the kind, and the options then

    def read_mixing(self, without_levels: Any, more_of: Any, more_share: float, own_class: type) -> None:
        check_range("more_share", more_share, 0, 1)
        self.more_share = float(more_share)
        self.without_levels = _read_without(without_levels, self.start_level, self.num_levels)
        self.more_of = _read_more(more_of, self.without_levels)
        if isinstance(self.more_of, str) and type(self) is own_class:  # a subclass's facts may need its constructor
            levels_of_kind(self.more_of, self._pool, self.without_levels, self.facts, most=1)

    @property
    def levels_in_training(self) -> TrainingLevels | None:
        """A subclass that makes its own games may draw any levels."""
        return None if self._draws_own_levels else self._pool

    @property
    def _draws_own_levels(self) -> bool:
        raise NotImplementedError

    @property
    def _pool(self) -> TrainingLevels:
        listed = tuple(self.more_of) if isinstance(self.more_of, list) else ()
        return TrainingLevels(self.start_level, self.num_levels, listed)

    @property
    def level_mix(self) -> Mix:
        """Finding the levels of a rare kind takes seconds, so it waits until a game needs them."""
        favoured = self.more_of or []
        if isinstance(favoured, str):
            if self._found is None or self._found[0] != self.options:
                levels = levels_of_kind(favoured, self._pool, self.without_levels, self.facts)
                self._found = self.options, levels
            favoured = self._found[1]
        return Mix(frozenset(self.without_levels or ()), favoured, self.more_share)


def _read_without(source: Any, first: int, count: int) -> list[int] | None:
    if source is None:
        return None
    levels = read_levels(source, MAX_SEED - 1)
    inside = sum(first <= level < first + count for level in levels)
    if levels and count and inside in (0, count):
        span = f"levels {first:,} to {first + count - 1:,}"
        raise InputError(f"without_levels must name some of the {span}, but it names {'all' if inside else 'none'}")
    return levels


def _read_more(source: Any, without: list[int] | None) -> str | list[int] | None:
    if source is None:
        return None
    if names_a_kind(source):
        return str(parse_kind(source))
    levels = read_levels(source, MAX_SEED - 1)
    if not levels:
        raise InputError("more_of names no level")
    if both := set(levels) & set(without or ()):
        raise InputError(f"level {min(both)} is in both more_of and without_levels")
    return levels


def levels_of_kind(
    text: str, levels: TrainingLevels, without: list[int] | None, facts: Facts, most: int = MOST_OF_A_KIND
) -> list[int]:
    """Training levels of a kind. Where training draws from all levels, they lie below the held-out ones."""
    kind = parse_kind(text)
    searched = np.setdiff1d(levels.first + np.arange(min(levels.count or HELD_OUT, SEARCHED)), without or [])
    found: list[int] = []
    for start in progress(range(0, len(searched), _AT_ONCE), "finding levels of the kind", unit="k levels"):
        some = searched[start : start + _AT_ONCE]
        columns = facts(some.tolist())
        if not columns:
            raise InputError("this environment has no facts about its levels, so more_of must be a list of levels")
        found += some[kind.holds(columns)].tolist()
        if len(found) >= most:
            break
    if not found:
        raise InputError(f"none of the {len(searched):,} training levels that were searched is of the kind {text!r}")
    return found[:most]
