"""The kind of step that holds the most of a signal: a few comparisons, joined by `and`.

    merit = (total − error) / steps^¼,    error = √Σ (an episode's total)²

The error discounts a kind whose total comes from few episodes. The root asks that steps be left out unless they bring
a share of the signal. A beam of the best kinds grows by one comparison at a time. Then each comparison of the winner is
chosen again, given the others.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bimpala.dual.kinds.conditions import Conditions, Grain, Rows
from bimpala.envs.kinds import Joined, Kind
from bimpala.envs.steps import OUTCOMES, OWN_COLUMNS
from bimpala.errors import InputError, choice

_GRAIN = Grain(250, np.r_[0.001, 0.002, 0.005, np.linspace(0.01, 0.99, 99), 0.995, 0.998, 0.999], equalities=True)
_BEAM = 6
_FEWEST = 10  # steps of a kind
#: Every habit forms early, and is always helped by a high reward or advantage. So these would explain nothing.
_NO_FACTS = {*OWN_COLUMNS, *OUTCOMES, "time", "step", "iteration", "value", "log_prob"} - {"action", "level"}
_OF_REWARDS = re.compile(r"credit(_|$)|(next_|info_|level_)?((reward|episode)(_|$)|is_success$)")


def step_facts(table: pd.DataFrame) -> list[Any]:
    """The columns by which steps are told apart, in the order in which they are preferred.

    They are all but ids, time, scores, rewards, advantages and how an episode ended.

    Args:
        table: With a row for each step.
    """
    names = [name for name in table if name not in _NO_FACTS and not _OF_REWARDS.match(str(name))]
    return sorted(names, key=lambda name: (name == "level", str(name).startswith("next_"), name != "action"))


class Found(NamedTuple):
    """A kind, the places of its rows in the table, and the signal's total over them."""

    kind: Kind
    rows: Rows
    total: float
    error: float
    merit: float


class _Group(NamedTuple):
    comparisons: tuple[int, ...]
    rows: Rows
    total: float
    error: float
    merit: float


class StepSearch:
    """Cuts a table's facts into bins once, and then searches it for any number of signals.

    Args:
        table: A row for each step, or for anything else. Rows of one `episode` do not count as independent.
        columns: The facts to compare. Of two that say the same, the earlier is used. By default, `step_facts`.
    """

    def __init__(self, table: pd.DataFrame, columns: Sequence[str] | None = None) -> None:
        self.facts = step_facts(table) if columns is None else [choice("column", name, table) for name in columns]
        if not self.facts:
            raise InputError("these steps have no facts to tell them apart: record some columns with them")
        self._conditions = Conditions(table, self.facts, _GRAIN)
        self._episodes = np.arange(len(table))
        if "episode" in table:
            self._episodes = pd.factorize(table["episode"], use_na_sentinel=False)[0]

    def best(
        self,
        signal: Float[np.ndarray, " row"],
        rows: Bool[np.ndarray, " row"] | None = None,
        *,
        depth: int = 4,
        power: float = 0.25,
        errors: float = 1.0,
        gain: float = 1.05,
    ) -> Found | None:
        """The kind of the highest merit, (total − errors × error) / steps ** power. None if no merit is above zero.

        Args:
            signal: A number for each row. For the kind that has the least of it, give its negative.
            rows: Search only where this is true. The kind's rows are then among those.
            depth: The most comparisons in a kind.
            power: With 0.5 and no errors, the best kind is the one whose mean fits the signal by least squares.
            errors: How many times the error is subtracted.
            gain: The factor by which each further comparison must raise the merit.
        """
        signal = np.asarray(signal, float)
        if signal.shape != self._episodes.shape or not np.isfinite(signal).all():
            raise InputError(f"the signal must be a finite number for each of the {len(self._episodes):,} rows")
        among = np.arange(len(signal)) if rows is None else np.flatnonzero(rows)
        values = np.stack([np.ones_like(signal), signal, signal**2], axis=1)
        group = _Climb(self._conditions, self._episodes, values, among, power, errors, gain).best(depth)
        if group is None:
            return None
        parts = tuple(self._conditions.comparisons[each] for each in sorted(group.comparisons))
        kind = parts[0] if len(parts) == 1 else Joined("and", parts)
        return Found(kind, group.rows, group.total, group.error, group.merit)

    def error(self, signal: Float[np.ndarray, " row"], rows: Rows) -> float:
        """Of the signal's total over some rows, if episodes are independent.

        Args:
            signal: A number for each row of the table.
            rows: The places of some of them.
        """
        return float(np.linalg.norm(np.bincount(self._episodes[rows], signal[rows])))


@dataclass(frozen=True)
class _Climb:
    """One search. `values` has 1, the signal and its square for each row."""

    conditions: Conditions
    episodes: np.ndarray
    values: Float[np.ndarray, "row 3"]
    among: Rows
    power: float
    errors: float
    gain: float

    def best(self, depth: int) -> _Group | None:
        beam = [self._group(())]
        found: list[_Group] = []
        for _ in range(depth):
            beam = self._narrowed(beam)
            if not beam or (len(found) > 1 and beam[0].merit <= found[-1].merit):
                break
            found.append(beam[0])
        best = max(found, key=self._worth, default=None)
        return self._polished(best) if best and best.merit > 0 else None

    def _polished(self, best: _Group) -> _Group:
        """A comparison that was chosen first may be needless by now, or have a better limit."""
        for comparison in best.comparisons if len(best.comparisons) > 1 else ():
            rest = self._group(tuple(each for each in best.comparisons if each != comparison))
            rival = max([rest, *self._narrowed([rest])], key=self._worth)
            if self._worth(rival) > self._worth(best) * (1 + 1e-9):
                return self._polished(rival)
        return best

    def _narrowed(self, parents: Sequence[_Group]) -> list[_Group]:
        """The best kinds that have one more comparison than one of these, and are not the same steps twice."""
        guesses = [(*guess, parent) for parent in parents for guess in self._guesses(parent)]
        distinct: dict[float, tuple[int, _Group]] = {}
        for merit, comparison, parent in sorted(guesses, key=lambda guess: (-guess[0], guess[1])):
            distinct.setdefault(merit, (comparison, parent))
        groups = [self._group((comparison,), parent) for comparison, parent in list(distinct.values())[: 2 * _BEAM]]
        return sorted(groups, key=lambda group: -group.merit)[:_BEAM]

    def _guesses(self, parent: _Group) -> Iterable[tuple[float, int]]:
        """Each fact's best comparison, with its merit if steps were independent. Equal sets of steps tie exactly."""
        count, total, squares = self.conditions.sums(self.values, parent.rows).T
        allowed = np.flatnonzero((count >= _FEWEST) & (count < len(parent.rows)))
        merit = self._merit(count[allowed], total[allowed], np.sqrt(squares[allowed].clip(0)))
        merit = merit.astype(np.float32)  # so that the order of a sum breaks no tie
        ranked = np.argsort(-merit, kind="stable")
        firsts = ranked[np.unique(self.conditions.fact_of[allowed[ranked]], return_index=True)[1]]
        return zip(merit[firsts].tolist(), allowed[firsts].tolist(), strict=True)

    def _group(self, comparisons: tuple[int, ...], parent: _Group | None = None) -> _Group:
        rows = self.among if parent is None else parent.rows
        for comparison in comparisons:
            rows = rows[self.conditions.holds(comparison, rows)]
        by_episode = np.bincount(self.episodes[rows], self.values[rows, 1])
        total = float(by_episode.sum())
        error = float(np.linalg.norm(by_episode))
        earlier = () if parent is None else parent.comparisons
        return _Group((*earlier, *comparisons), rows, total, error, self._merit(max(len(rows), 1), total, error))

    def _merit(self, count: Any, total: Any, error: Any) -> Any:
        return (total - self.errors * error) / count**self.power

    def _worth(self, group: _Group) -> float:
        return group.merit / self.gain ** len(group.comparisons)
