"""The kinds of level that raised and lowered an answer.

Most levels are met once, so one level's score is mostly noise. Sums over a kind carry the signal. Each comparison of a
fact with a constant is a candidate, and its effect is its levels' mean score less that of the others. It holds up if

    |effect| / standard error  >  the largest such ratio of any candidate, in all but 2% of shuffles of the scores.

So shuffled scores name a kind in at most 2% of trials at each end, however heavy their tails.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bimpala.display import Parts, Shown, Table
from bimpala.envs.kinds import Comparison, Joined, Kind
from bimpala.errors import InputError, check_range
from bimpala.results import UNSAVED

#: A table with a `level` column, or a function from a list of levels to columns.
Facts: TypeAlias = pd.DataFrame | Callable[[list[int]], Mapping[str, Sequence[Any]]]
#: A table by level has these whatever the environment. They describe training on a level, and not the level.
NOT_FACTS = ("level", "score", "episodes", "samples", "return", "spread", "runs")
#: No fact may have one of these names.
OWN_COLUMNS = (*NOT_FACTS, "episode", "sample", "query", "attention", "episode_step", "action", "advantage", "reward")
NO_FACTS = "there are no facts about these levels: give some as `facts`"
MAX_FACTS = 200
LISTED = 4  # kinds at each end
_FEWEST = 5  # levels of a kind, and outside it
_MOST_VALUES = 24  # of one fact that are compared with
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


@dataclass(frozen=True)
class ScoredKind:
    """A kind of level whose scores differ from the others' by more than chance.

    Attributes:
        kind: As `more_of` takes it.
        score: The total of its `levels`, with an interval from `low` to `high` that allows for all the kinds tried.
        others: What as many of the other levels scored, on average. The interval excludes it.
        members: The numbers of its levels. A saved answer has none.
    """

    kind: str
    levels: int
    score: float
    low: float
    high: float
    others: float
    members: tuple[int, ...] = field(default=(), repr=False, compare=False, metadata=UNSAVED)


@dataclass(frozen=True)
class Kinds(Shown):
    """The kinds that lowered and raised an answer, each list with its strongest first, out of `levels` levels."""

    opposing: tuple[ScoredKind, ...]
    supporting: tuple[ScoredKind, ...]
    levels: int
    facts: tuple[str, ...]

    @property
    def stand_out(self) -> bool:
        return bool(self.opposing or self.supporting)

    def table(self) -> pd.DataFrame:
        """A row for each kind, the most opposing first and the most supporting last."""
        rows = [vars(each) for each in (*self.opposing, *self.supporting[::-1])]
        return pd.DataFrame(rows, columns=["kind", "levels", "score", "low", "high", "others"])

    def sentence(self) -> str:
        """Of the first kind at each end. The one whose levels score further from zero leads."""
        ends = {verb: found[0] for verb, found in (("raised", self.supporting), ("lowered", self.opposing)) if found}
        clauses = [
            f"{verb} most clearly by the {kind.levels:,} levels where {kind.kind} ({_total(kind)} in all)"
            for verb, kind in sorted(ends.items(), key=lambda end: -abs(end[1].score) / end[1].levels)
        ]
        if not clauses:
            return f"No kind of level stands out, among {self.levels:,} levels and {len(self.facts)} facts about them."
        return f"It was {', and '.join(clauses)}."

    def summary(self) -> Parts:
        for verb, found in (("raised", self.supporting), ("lowered", self.opposing)):
            if found:
                rows = [(each.kind, f"{each.levels:,}", _total(each), f"{each.others:+.3g}") for each in found]
                columns = ("kind", "levels", "score [interval]", "as many others")
                yield Table(f"The kinds of level that {verb} it, of {self.levels:,} levels", columns, rows)
        yield self.sentence()


def _total(kind: ScoredKind) -> str:
    return f"{kind.score:+.3g} [{kind.low:+.3g}, {kind.high:+.3g}]"


def fact_names(table: pd.DataFrame) -> list[str]:
    return [name for name in table if name not in NOT_FACTS]


def with_facts(table: pd.DataFrame, facts: Facts | None) -> pd.DataFrame:
    """A table of scores, with a user's facts about each row's level. A level that they lack has empty cells."""
    if facts is None:
        return table
    if callable(facts):
        levels = table["level"].unique().tolist()
        columns = dict(facts(levels))
        if wrong := [name for name, column in columns.items() if np.shape(column) != (len(levels),)]:
            raise InputError(f"the fact `{wrong[0]}` must have one value for each of the {len(levels):,} levels")
        own = pd.DataFrame({name: list(column) for name, column in columns.items()}, index=levels)
    elif isinstance(facts, pd.DataFrame) and not facts.columns.is_unique:
        raise InputError(f"two facts are called `{facts.columns[facts.columns.duplicated()][0]}`")
    elif isinstance(facts, pd.DataFrame) and "level" in facts and facts["level"].is_unique:
        own = facts.set_index("level")
    else:
        raise InputError("facts must be a function of a list of levels, or a table with one row for each `level`")
    if taken := [name for name in own if name in table or name in OWN_COLUMNS]:
        raise InputError(f"a fact cannot be called `{taken[0]}`, which means something else in the table of scores")
    if not own.index.isin(table["level"]).any():
        raise InputError("the table of facts has none of the levels that were scored")
    if own.columns.empty:
        raise InputError("the facts have no column besides `level`")
    return table.join(own, on="level")


def find_kinds(table: pd.DataFrame, facts: Facts | None = None) -> Kinds:
    """The kinds that stand out in any table with a row for each `level`, its `score`, and facts about it.

    Args:
        table: Such as `answer.table(by="level")`. Every column but those that describe training is a fact.
        facts: More of them: a table with a `level` column, or a function from a list of levels to a dict of columns.

    Example:
    >>> scores = np.random.default_rng(0).normal(size=1000) - 3 * (np.arange(1000) < 50)
    >>> table = pd.DataFrame({"level": range(1000), "score": scores, "early": np.arange(1000) < 50})
    >>> find_kinds(table).opposing[0].kind
    'early == True'
    """
    if not {"level", "score"} <= set(table) or not table["level"].is_unique:
        raise InputError("kinds are found in a table with a `score` and one row for each `level`")
    table = with_facts(table, facts)
    scores = table["score"].to_numpy(float)
    if not np.isfinite(scores).all():
        raise InputError("some levels' scores are not finite, so no kinds can be found")
    names = fact_names(table)
    if not names:
        raise InputError(NO_FACTS)
    check_range("the number of facts", len(names), 1, MAX_FACTS)
    candidates = _Candidates([_Fact.of(str(name), table[name]) for name in names])
    if not candidates.kinds or np.ptp(scores) == 0:
        return Kinds((), (), len(table), tuple(map(str, names)))
    shuffled = _shuffled_ratios(candidates, scores)
    numbers = table["level"].to_numpy()
    opposing, supporting = (_End(sign, scores, shuffled).strongest(candidates, numbers) for sign in (-1, 1))
    return Kinds(opposing, supporting, len(table), tuple(map(str, names)))


class _Fact(NamedTuple):
    """A fact's levels, in bins that none of its comparisons divides. The last bin has the levels without a value."""

    bins: Int[np.ndarray, " level"]
    comparisons: list[Comparison]
    members: Bool[np.ndarray, "comparison bin"]

    @staticmethod
    def of(name: str, column: pd.Series) -> "_Fact":
        known = column.notna().to_numpy()
        given = np.asarray(column[known].tolist())
        if given.dtype.kind in "iuf":
            values = np.unique(given)
            if len(values) > _MOST_VALUES:
                shares = np.r_[0.01, 0.02, np.linspace(0.05, 0.95, 19), 0.98, 0.99, 1]
                values = np.unique(np.quantile(given, shares, method="lower"))
            places = np.searchsorted(values, given)
            limits = [limit for limit in values[:-1].tolist() if math.isfinite(limit)]
            comparisons = [Comparison(name, sign, limit) for limit in limits for sign in ("<=", ">")]
        else:
            given = given if given.dtype.kind == "b" else given.astype(str)
            values, places, counts = np.unique(given, return_inverse=True, return_counts=True)
            commonest = values[np.argsort(-counts, kind="stable")[:_MOST_VALUES]]
            comparisons = [Comparison(name, "==", value) for value in commonest.tolist()]
        bins = np.full(len(column), len(values))
        bins[known] = places
        members = np.array([[*each.holds({name: values}), False] for each in comparisons], bool)
        return _Fact(bins, comparisons, members.reshape(len(comparisons), len(values) + 1))


class _Candidates:
    """The comparisons of all the facts that leave enough levels on both sides."""

    def __init__(self, facts: Sequence[_Fact]) -> None:
        from scipy import sparse

        levels = np.arange(len(facts[0].bins))
        ones = np.ones(len(levels))
        in_bins = [sparse.csr_array((ones, (f.bins, levels)), (f.members.shape[1], len(levels))) for f in facts]
        self._in_bins = sparse.vstack(in_bins, format="csc")
        members = sparse.block_diag([each.members for each in facts], format="csr", dtype=float)
        counts = members @ (self._in_bins @ ones)
        kept = np.flatnonzero((counts >= _FEWEST) & (counts <= len(levels) - _FEWEST))
        every = [(fact, row) for fact in facts for row in range(len(fact.comparisons))]
        self._places = [every[i] for i in kept]
        self._members = members[kept]
        self.counts = counts[kept]
        self.kinds = [fact.comparisons[row] for fact, row in self._places]

    def sums(self, values: Float[np.ndarray, "level trial"]) -> Float[np.ndarray, "candidate trial"]:
        return self._members @ (self._in_bins @ values)

    def levels(self, index: int) -> Bool[np.ndarray, " level"]:
        fact, row = self._places[index]
        return fact.members[row][fact.bins]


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


def _shuffled_ratios(
    candidates: _Candidates, scores: Float[np.ndarray, " level"]
) -> Float[np.ndarray, "candidate shuffle"]:
    random = np.random.default_rng(0)
    centred = scores - scores.mean()
    at_once = max(1, _AT_ONCE // len(scores))
    ratios = []
    for start in range(0, _SHUFFLES, at_once):
        some = np.stack([random.permutation(centred) for _ in range(min(at_once, _SHUFFLES - start))], axis=1)
        effect = _Effect.from_sums(candidates.counts[:, None], candidates.sums(some), candidates.sums(some**2), centred)
        ratios.append(effect.size / effect.error)
    return np.hstack(ratios)


class _Group(NamedTuple):
    kind: Kind
    levels: Bool[np.ndarray, " level"]


class _End:
    """The search for the supporting kinds, or with the sign −1 for the opposing ones."""

    def __init__(
        self, sign: int, scores: Float[np.ndarray, " level"], shuffled: Float[np.ndarray, "candidate shuffle"]
    ) -> None:
        self._sign = sign
        self._scores = sign * scores
        # The true ratios are summed in another order than the shuffled ones, and rounding must not break a tie.
        self._errors = float(np.sort((sign * shuffled).max(axis=0))[-_ALLOWED]) * (1 + 1e-9)

    def strongest(self, candidates: _Candidates, numbers: Int[np.ndarray, " level"]) -> tuple[ScoredKind, ...]:
        """The join of the kinds that hold up, and then the strongest of those that say something else."""
        centred = (self._scores - self._scores.mean())[:, None]
        sums = candidates.sums(centred), candidates.sums(centred**2)
        effect = _Effect.from_sums(candidates.counts[:, None], *sums, centred[:, 0])
        # By how much a kind's mean surely beats that of all levels, which is what more of it would gain.
        least = (effect.size - self._errors * effect.error)[:, 0] * (1 - candidates.counts / len(centred))
        ranked = [i for i in np.argsort(-least, kind="stable") if least[i] > 0]
        groups = (_Group(candidates.kinds[i], candidates.levels(i)) for i in ranked)
        held = [group for group in groups if self._holds_up(group.levels)]
        if not held:
            return ()
        listed: list[_Group] = []
        for group in [self._joined(held), *held]:
            if len(listed) < LISTED and not any(_alike(group.levels, other.levels) for other in listed):
                listed.append(group)
        return tuple(self._scored(group, numbers) for group in listed)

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

    def _scored(self, group: _Group, numbers: Int[np.ndarray, " level"]) -> ScoredKind:
        count = int(group.levels.sum())
        score = self._sign * float(self._scores[group.levels].sum())
        half = count * self._errors * float(_Effect.of(group.levels, self._scores).error)
        others = self._sign * count * float(self._scores[~group.levels].mean())
        members = tuple(numbers[group.levels].tolist())
        return ScoredKind(str(group.kind), count, score, score - half, score + half, others, members)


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
