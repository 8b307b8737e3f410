"""The kinds of level whose scores differ from the others' by more than chance.

Most levels are met once, so one level's score is mostly noise. Sums over a kind carry the signal. Each comparison of a
fact with a constant is a candidate, and its effect is its levels' mean score less that of the others. It holds up if

    |effect| / standard error  >  the largest such ratio of any candidate, in all but 2% of shuffles of the scores.

So shuffled scores name a kind in at most 2% of trials at each end, however heavy their tails.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bimpala.dual.kinds.conditions import Conditions, Grain
from bimpala.dual.kinds.found import ScoredKind
from bimpala.envs.kinds import Joined, Kind

_GRAIN = Grain(24, np.r_[0.01, 0.02, np.linspace(0.05, 0.95, 19), 0.98, 0.99], equalities=False)
_FEWEST = 5  # levels of a kind, and outside it
_SHUFFLES = 199
_ALLOWED = 4  # a ratio must beat the 4th largest of the shuffles', which 4 in 200 do by chance
_AT_ONCE = 2**21  # shuffled scores
_PRIOR = 10  # a few levels can agree by chance, so a kind's variance counts that of all levels as this many more
# A kind is joined by another if the levels that this adds have an effect of their own, of this many standard errors,
# and lie beyond the mean of all levels by this share of what the first kind does.
_ADDED_ERRORS = 2.0
_ADDED_SHARE = 0.25
_MOST_JOINED = 3
_MOST_LEVELS_JOINED = 0.5  # past this share, a join would only say which levels it lacks
_ALIKE = 0.9  # two kinds say the same if they share this much of their levels


class _Group(NamedTuple):
    kind: Kind
    levels: Bool[np.ndarray, " level"]


class LevelSearch:
    """Tests every comparison of some facts against shuffles of the scores."""

    def __init__(self, table: pd.DataFrame, facts: Sequence[Any], scores: Float[np.ndarray, " level"]) -> None:
        self.facts = facts
        self._scores = scores
        self._levels = np.arange(len(table))
        self._conditions = Conditions(table, facts, _GRAIN)
        counts = self._conditions.sums(np.ones((len(table), 1)), self._levels)[:, 0]
        self._candidates = np.flatnonzero((counts >= _FEWEST) & (counts <= len(table) - _FEWEST))
        self._counts = counts[self._candidates]
        self._shuffled = self._shuffled_ratios() if len(self._candidates) and np.ptp(scores) else None

    def kinds(self, sign: int) -> Iterator[ScoredKind]:
        """The supporting kinds, or with the sign −1 the opposing ones."""
        if self._shuffled is None:
            return
        # The true ratios are summed in another order than the shuffled ones, and rounding must not break a tie.
        errors = float(np.sort((sign * self._shuffled).max(axis=0))[-_ALLOWED]) * (1 + 1e-9)
        effect = self._effects(sign * (self._scores - self._scores.mean())[:, None])
        # By how much a kind's mean surely beats that of all levels, which is what more of it would gain.
        least = (effect.size - errors * effect.error)[:, 0] * (1 - self._counts / len(self._scores))
        ranked = [self._candidates[i] for i in np.argsort(-least.astype(np.float32), kind="stable") if least[i] > 0]
        groups = [_Group(self._conditions.comparisons[i], self._conditions.holds(i, self._levels)) for i in ranked]
        yield from _End(sign, self._scores, errors).strongest(groups)

    def _effects(self, centred: Float[np.ndarray, "level trial"]) -> "_Effect":
        total, squares = (self._conditions.sums(x, self._levels)[self._candidates] for x in (centred, centred**2))
        return _Effect.from_sums(self._counts[:, None], total, squares, centred[:, 0])

    def _shuffled_ratios(self) -> Float[np.ndarray, "candidate shuffle"]:
        random = np.random.default_rng(0)
        centred = self._scores - self._scores.mean()
        at_once = max(1, _AT_ONCE // len(centred))
        ratios = []
        for start in range(0, _SHUFFLES, at_once):
            shuffles = [random.permutation(centred) for _ in range(min(at_once, _SHUFFLES - start))]
            effect = self._effects(np.stack(shuffles, axis=1))
            ratios.append(effect.size / effect.error)
        return np.hstack(ratios)


class _Effect(NamedTuple):
    """Some levels' mean score less that of the others, and its standard error."""

    size: Any
    error: Any

    @staticmethod
    def from_sums(count: Any, total: Any, squares: Any, centred: Float[np.ndarray, " level"]) -> "_Effect":
        """`total` and `squares` are sums over some of the `centred` scores, whose mean is 0."""
        all_squares = centred @ centred
        prior = _PRIOR * all_squares / len(centred)
        rest = len(centred) - count
        inside = (squares - total**2 / count + prior) / (count - 1 + _PRIOR)
        outside = (all_squares - squares - total**2 / rest + prior) / (rest - 1 + _PRIOR)
        return _Effect(total / count + total / rest, np.sqrt(inside / count + outside / rest))

    @staticmethod
    def of(chosen: Bool[np.ndarray, " level"], scores: Float[np.ndarray, " level"]) -> "_Effect":
        centred = scores - scores.mean()
        own = centred[chosen]
        return _Effect.from_sums(len(own), own.sum(), own @ own, centred)


class _End:
    """The kinds at one end, whose effects must be over this many standard `errors`."""

    def __init__(self, sign: int, scores: Float[np.ndarray, " level"], errors: float) -> None:
        self._sign = sign
        self._scores = sign * scores
        self._errors = errors

    def strongest(self, ranked: Sequence[_Group]) -> Iterator[ScoredKind]:
        """The join of the kinds that hold up, and then the strongest of those that say something else."""
        held = [group for group in ranked if self._holds_up(group.levels)]
        listed: list[_Group] = []
        for group in [self._joined(held), *held] if held else ():
            if not any(_alike(group.levels, other.levels) for other in listed):
                listed.append(group)
                yield self._scored(group)

    def _holds_up(self, levels: Bool[np.ndarray, " level"]) -> bool:
        """Levels that merely raised an answer less than others did are not said to have lowered it."""
        if levels.sum() > len(levels) - _FEWEST or self._scores[levels].sum() <= 0:
            return False
        effect = _Effect.of(levels, self._scores)
        return bool(effect.size > self._errors * effect.error)

    def _joined(self, held: Sequence[_Group]) -> _Group:
        """The strongest kind is often only a part of the cause, so it grows by the kinds that add more of it."""
        parts = [held[0]]
        usual = self._scores.mean()
        floor = usual + _ADDED_SHARE * (self._scores[held[0].levels].mean() - usual)
        while len(parts) < _MOST_JOINED:
            additions = list(self._additions(_union(parts), held, floor))
            if not additions:
                break
            parts = _without_needless([*parts, max(additions, key=lambda each: each[0])[1]])
        levels = _union(parts)
        if simpler := [group for group in held if _alike(group.levels, levels)]:
            return max(simpler, key=lambda group: _overlap(group.levels, levels))
        return _Group(Joined("or", tuple(part.kind for part in parts)), levels)

    def _additions(
        self, taken: Bool[np.ndarray, " level"], held: Sequence[_Group], floor: float
    ) -> Iterator[tuple[float, _Group]]:
        """The kinds that may join, each with how clearly the levels that it adds differ from those left out."""
        rest = self._scores[~taken]
        for group in held:
            added = group.levels[~taken]
            joined = taken | group.levels
            if joined.mean() > _MOST_LEVELS_JOINED:
                continue
            if added.sum() >= _FEWEST and np.ptp(rest) > 0 and self._holds_up(joined):
                effect = _Effect.of(added, rest)
                if rest[added].mean() > floor and effect.size > _ADDED_ERRORS * effect.error:
                    yield effect.size / effect.error, group

    def _scored(self, group: _Group) -> ScoredKind:
        count = int(group.levels.sum())
        score = self._sign * float(self._scores[group.levels].sum())
        half = count * self._errors * float(_Effect.of(group.levels, self._scores).error)
        others = self._sign * count * float(self._scores[~group.levels].mean())
        return ScoredKind(str(group.kind), count, score, score - half, score + half, others)


def _union(groups: Sequence[_Group]) -> Bool[np.ndarray, " level"]:
    return np.logical_or.reduce([group.levels for group in groups])


def _without_needless(parts: list[_Group]) -> list[_Group]:
    """Less any part whose levels the others have too."""
    for i, part in enumerate(parts if len(parts) > 1 else ()):
        others = parts[:i] + parts[i + 1 :]
        if _union(others)[part.levels].all():
            return _without_needless(others)
    return parts


def _overlap(a: Bool[np.ndarray, " level"], b: Bool[np.ndarray, " level"]) -> float:
    """The share of their levels that two kinds have in common or, if that is less, of the levels that they lack."""
    return min((a & b).sum() / (a | b).sum(), (~a & ~b).sum() / (~a | ~b).sum())


def _alike(a: Bool[np.ndarray, " level"], b: Bool[np.ndarray, " level"]) -> bool:
    return _overlap(a, b) >= _ALIKE
