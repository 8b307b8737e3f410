"""The options `without_levels`, `more_of` and `more_share`, which mean the same in every environment."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, islice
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
            next(self._training_levels_of(self.more_of))

    @property
    def levels_in_training(self) -> TrainingLevels | None:
        """A subclass that makes its own games may draw any levels."""
        listed = tuple(self.more_of) if isinstance(self.more_of, list) else ()
        return None if self._draws_own_levels else TrainingLevels(self.start_level, self.num_levels, listed)

    @property
    def _draws_own_levels(self) -> bool:
        raise NotImplementedError

    @property
    def level_mix(self) -> Mix:
        """Finding the levels of a rare kind takes seconds, so it waits until a game needs them."""
        favoured = self.more_of or []
        if isinstance(favoured, str):
            if self._found is None or self._found[0] != self.options:
                self._found = self.options, list(islice(self._training_levels_of(favoured), MOST_OF_A_KIND))
            favoured = self._found[1]
        return Mix(frozenset(self.without_levels or ()), favoured, self.more_share)

    def _training_levels_of(self, kind: str) -> Iterator[int]:
        """Where training draws from all levels, they lie below the held-out ones."""
        searched = self.start_level + np.arange(min(self.num_levels or HELD_OUT, SEARCHED))
        return levels_of_kind(kind, np.setdiff1d(searched, self.without_levels or []).tolist(), self.facts)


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


def levels_of_kind(kind: str, searched: Sequence[int], facts: Facts) -> Iterator[int]:
    """Those of some levels that are of a kind, found as they are needed."""
    wanted = parse_kind(kind)
    found = 0
    for start in progress(range(0, len(searched), _AT_ONCE), "finding levels of the kind", unit="k levels"):
        some = searched[start : start + _AT_ONCE]
        columns = facts(some)
        if not columns:
            raise InputError("this environment has no facts about its levels, so give a list of levels, and no kind")
        of_the_kind = list(compress(some, wanted.holds(columns)))
        found += len(of_the_kind)
        yield from of_the_kind
    if not found:
        raise InputError(f"none of the {len(searched):,} levels that were searched is of the kind {kind!r}")
