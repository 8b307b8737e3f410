"""Every comparison of a table's facts with a constant, and sums over the rows of them all at once.

Each fact is cut into bins, once, so that a comparison is a range of bins. One histogram of some rows then gives the
sum for every comparison, in time that grows with rows × facts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bimpala.envs.kinds import Comparison
from bimpala.errors import check_range

MAX_FACTS = 200
Rows = Int[np.ndarray, " row"]
_LABELS = ("action", "level")  # numbers that have no order
_AT_ONCE = 2**15  # rows, so that their bins stay in the cache
_SAMPLED = 2**17  # rows from which quantiles are taken


class Grain(NamedTuple):
    """How finely a fact is cut.

    Attributes:
        most_values: A fact with no more values than this has a bin for each.
        shares: Otherwise it is cut at these quantiles.
        equalities: Whether whole numbers are also compared by `==`.
    """

    most_values: int
    shares: Float[np.ndarray, " share"]
    equalities: bool


class _Range(NamedTuple):
    comparison: Comparison
    first: int
    stop: int


class _Fact(NamedTuple):
    """Each row's bin, out of `size`. The last is for rows that meet no comparison."""

    bins: Int[np.ndarray, " row"]
    size: int
    ranges: list[_Range]


class Conditions:
    """The comparisons of some columns, in the order of those columns.

    Attributes:
        fact_of: For each comparison, the number of its column.
    """

    def __init__(self, table: pd.DataFrame, names: Sequence[Any], grain: Grain) -> None:
        check_range("the number of facts", len(names), 1, MAX_FACTS)
        bins = np.empty((len(names), len(table)), np.uint16)
        ranges: list[_Range] = []
        sizes = []
        self._bin_count = 0
        for number, name in enumerate(names):
            fact = _cut(str(name), table[name], grain)
            offset = self._bin_count
            bins[number] = fact.bins + offset
            ranges += [_Range(each.comparison, each.first + offset, each.stop + offset) for each in fact.ranges]
            sizes.append(len(fact.ranges))
            self._bin_count += fact.size
        self._bins = np.ascontiguousarray(bins.T)
        self._first = np.array([each.first for each in ranges], int)
        self._stop = np.array([each.stop for each in ranges], int)
        self.comparisons = [each.comparison for each in ranges]
        self.fact_of = np.repeat(np.arange(len(names)), sizes)

    def sums(self, values: Float[np.ndarray, "all k"], rows: Rows) -> Float[np.ndarray, "comparison k"]:
        """For each comparison, the sums of `values` over those of the `rows` that meet it."""
        from scipy import sparse

        histogram = np.zeros((self._bin_count, values.shape[1]))
        facts = self._bins.shape[1]
        ones = np.ones(facts * min(len(rows), _AT_ONCE))
        for start in range(0, len(rows), _AT_ONCE):
            some = rows[start : start + _AT_ONCE]
            bins = self._bins.take(some, axis=0).astype(np.int32).ravel()
            starts = np.arange(0, len(bins) + 1, facts, dtype=np.int32)
            in_bins = sparse.csc_array((ones[: len(bins)], bins, starts), (self._bin_count, len(some)))
            histogram += in_bins @ values.take(some, axis=0)
        below = np.vstack([np.zeros(values.shape[1]), histogram.cumsum(axis=0)])
        return below[self._stop] - below[self._first]

    def holds(self, comparison: int, rows: Rows) -> Bool[np.ndarray, " row"]:
        bins = self._bins[rows, self.fact_of[comparison]]
        return (bins >= self._first[comparison]) & (bins < self._stop[comparison])


def _cut(name: str, column: pd.Series, grain: Grain) -> _Fact:
    known = column.notna().to_numpy()
    given = column[known].infer_objects()
    if given.dtype.kind in "iuf" and name not in _LABELS:
        fact = _by_order(name, given.to_numpy(), grain)
    else:
        fact = _by_value(name, given if given.dtype.kind in "biuf" else given.astype(str), grain)
    bins = np.full(len(column), fact.size - 1)
    bins[known] = fact.bins
    return fact._replace(bins=bins)


def _by_value(name: str, given: pd.Series, grain: Grain) -> _Fact:
    """The commonest values have a bin each."""
    places, values = pd.factorize(given, sort=True)
    commonest = np.argsort(-np.bincount(places), kind="stable")[: grain.most_values]
    bin_of = np.full(len(values), len(commonest))
    bin_of[commonest] = np.arange(len(commonest))
    ranges = [_Range(Comparison(name, "==", value), i, i + 1) for i, value in enumerate(values[commonest].tolist())]
    return _Fact(bin_of[places], len(commonest) + 1, ranges)


def _by_order(name: str, given: np.ndarray, grain: Grain) -> _Fact:
    given = given.astype(np.float32) if given.dtype == np.float16 else given
    values = pd.unique(given[:_SAMPLED])
    values = np.sort(pd.unique(given)) if len(values) <= grain.most_values else values
    has_each = len(values) <= grain.most_values
    if not has_each:
        sample = given if len(given) <= _SAMPLED else np.random.default_rng(0).choice(given, _SAMPLED)
        values = np.unique(np.r_[np.quantile(sample, grain.shares, method="lower"), given.max()].astype(given.dtype))
    is_whole = bool(np.isfinite(values).all() and (values == values.round()).all())
    lows = [low for low in values[:-1] if math.isfinite(low)]
    highs = [values[values > low][0] for low in lows]
    if not has_each:  # there are values between the quantiles, and a limit should pass few of them
        highs = [(low + (high - low) / 8).astype(given.dtype) for low, high in zip(lows, highs, strict=True)]
    limits = [int(low) if is_whole else _shortest(low, high) for low, high in zip(lows, highs, strict=True)]
    ranges = []
    if is_whole and has_each and grain.equalities:
        ranges += [_Range(Comparison(name, "==", int(value)), i, i + 1) for i, value in enumerate(values)]
    for i, limit in enumerate(limits, 1):
        ranges += [
            _Range(Comparison(name, "<=", limit), 0, i),
            _Range(Comparison(name, ">", limit), i, len(limits) + 1),
        ]
    return _Fact(np.searchsorted(np.array(limits, given.dtype), given), len(limits) + 2, ranges)


def _shortest(low: np.floating, high: np.floating) -> float:
    """A number with few digits that is at least `low` and below `high`, also once it is rounded as they are."""
    for digits in range(10):
        rounded = math.ceil(float(low) * 10**digits) / 10**digits
        if float(low) <= rounded and type(low)(rounded) < high:
            return rounded
    return float(low)
