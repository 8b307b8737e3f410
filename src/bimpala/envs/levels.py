"""Which levels train, which are held out, and the order in which a game meets them."""

import hashlib
import itertools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from bimpala.errors import InputError

HELD_OUT = 1_000_000  # where held-out levels begin, unless training was there
MAX_SEED = 2**31 - 1  # one past the last level


@dataclass(frozen=True)
class TrainingLevels:
    """The levels that training draws from.

    >>> TrainingLevels(first=1_000_000, count=200).held_out(100)
    range(1000200, 1000300)

    Attributes:
        count: 0 stands for all 2³¹ levels. Training meets so few of those that any other counts as held out.
        listed: Levels that it was also given by their numbers.
        earlier: The `first` and `count` of each other training that the same weights had before.
    """

    first: int = 0
    count: int = 0
    listed: tuple[int, ...] = ()
    earlier: tuple[tuple[int, int], ...] = ()

    def after(self, before: "TrainingLevels") -> "TrainingLevels":
        """These, for weights that have already trained on others."""
        spans = {(before.first, before.count), *before.earlier, *self.earlier} - {(self.first, self.count)}
        listed = dict.fromkeys([*self.listed, *before.listed])
        return replace(self, listed=tuple(listed), earlier=tuple(sorted(spans)))

    @property
    def _spans(self) -> list[range]:
        return [range(first, first + count) for first, count in [(self.first, self.count), *self.earlier]]

    def among(self, levels: Iterable[int]) -> list[int]:
        """Those of these levels that are not held out."""
        spans = self._spans
        listed = set(self.listed)
        return [level for level in levels if level in listed or any(level in span for span in spans)]

    def held_out(self, count: int, start: int = HELD_OUT) -> range:
        """The first `count` consecutive levels from `start` on that are held out."""
        taken = [*self._spans, *(range(level, level + 1) for level in self.listed)]
        for span in sorted(filter(None, taken), key=lambda span: span.start):
            if span.start < start + count and start < span.stop:
                start = span.stop
        if start + count > MAX_SEED:
            raise InputError(f"the training range leaves no {count:,} levels to hold out")
        return range(start, start + count)


def draw(purpose: bytes, *numbers: int) -> int:
    """A random number of 64 bits that depends on nothing else, not even on NumPy's version."""
    digest = hashlib.blake2b(struct.pack(f"<{len(numbers)}q", *numbers), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest, "little")


@dataclass(frozen=True)
class Mix:
    """What sets training apart from even draws: levels that it never meets, and levels with a `share` of their own."""

    without: frozenset[int] = frozenset()
    favoured: Sequence[int] = ()
    share: float = 0.0

    def favourite(self, seed: int, episode: int) -> int | None:
        """This episode's level, if the episode belongs to the favoured ones' share."""
        if not self.favoured or draw(b"more", seed, episode) / 2**64 >= self.share:
            return None
        return self.favoured[draw(b"favourite", seed, episode) % len(self.favoured)]


EVEN = Mix()


@dataclass(frozen=True)
class Draws:
    """The levels of one game, each decided by the game's seed and the number of its episode."""

    seed: int
    first: int
    count: int  # 0 for all
    mix: Mix = EVEN

    def level(self, episode: int) -> int:
        if (favourite := self.mix.favourite(self.seed, episode)) is not None:
            return favourite
        # A level that is left out is drawn again, and every other episode keeps the level that it would have had.
        for tries in itertools.count():
            number = draw(b"level", self.seed, episode, tries) if tries else draw(b"level", self.seed, episode)
            level = self.first + number % (self.count or MAX_SEED)
            if level not in self.mix.without:
                break
        return level
