"""Finding the kinds in a table, whose facts a user may add to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float

from bimpala.dual.kinds.found import Kinds, ScoredKind
from bimpala.dual.kinds.levels import LevelSearch
from bimpala.dual.kinds.steps import StepSearch
from bimpala.envs.steps import OF_TRAINING, OWN_COLUMNS
from bimpala.errors import InputError, choice, integer

#: A table with a `level` column, or a function from a list of levels to columns.
Facts: TypeAlias = pd.DataFrame | Callable[[list[int]], Mapping[str, Sequence[Any]]]
_SIGNS = {"opposing": -1, "supporting": 1}
_LISTED = {"level": 4, "sample": 2}
_LEAST_SHARE = 0.1  # of the first kind of step's total, that a further one must add


def find_kinds(
    table: pd.DataFrame,
    facts: Facts | None = None,
    *,
    by: str = "level",
    signal: str | np.ndarray | pd.Series = "score",
    columns: Sequence[str] | None = None,
    listed: int | None = None,
    ends: Sequence[str] = ("opposing", "supporting"),
) -> Kinds:
    """The kinds of row that have the most and the least of a signal.

    Args:
        table: Such as `answer.table(by)`, or any other with facts in its columns.
        facts: More facts about levels: a table with a `level` column, or a function from a list of levels to a dict
            of columns.
        by: With `level`, each row is a level. Comparisons are joined by `or`, and a kind is listed only if it stands
            out by more than chance. With `sample`, each row is a step. Comparisons are joined by `and`, the best kind
            is listed whether or not it could be chance, and each further kind is sought outside those before it.
        signal: A column, or a number for each row. It is summed as it is, so subtract the mean from one such as
            `reward`, whose usual value is not zero.
        columns: The facts to compare. By default, all but those that describe training.
        listed: The most kinds at each end. By default 4 of level, or 2 of step.
        ends: Which of `opposing` and `supporting` to search for.

    Example:
    >>> scores = np.random.default_rng(0).normal(size=1000) - 3 * (np.arange(1000) < 50)
    >>> table = pd.DataFrame({"level": range(1000), "score": scores, "early": np.arange(1000) < 50})
    >>> find_kinds(table).opposing[0].kind
    'early == True'
    """
    by = choice("kind of row", by, _LISTED)
    listed = integer("listed", _LISTED[by] if listed is None else listed, 1, 100)
    if by == "level" and not ("level" in table and table["level"].is_unique):
        raise InputError('kinds of level are found in a table with one row for each `level`: for steps, by="sample"')
    table = with_facts(table, facts)
    name, values = _signal(table, signal)
    table = table.drop(columns=name, errors="ignore")
    search = _level_search(table, values, columns) if by == "level" else _Steps(StepSearch(table, columns), values)
    wanted = [choice("end", end, _SIGNS) for end in ends]
    found = {end: tuple(islice(search.kinds(sign), listed * (end in wanted))) for end, sign in _SIGNS.items()}
    return Kinds(found["opposing"], found["supporting"], len(table), tuple(map(str, search.facts)), by, name)


def _signal(table: pd.DataFrame, signal: Any) -> tuple[str, Float[np.ndarray, " row"]]:
    """Its name, and its values."""
    name = choice("column", signal, map(str, table)) if isinstance(signal, str) else "signal"
    values = np.asarray(table[name] if isinstance(signal, str) else signal)
    if values.shape != (len(table),) or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise InputError(f"no kinds can be found, since the {name} is not a finite number for each row")
    return name, values.astype(float)


def _level_search(table: pd.DataFrame, scores: np.ndarray, columns: Sequence[str] | None) -> LevelSearch:
    names = fact_names(table) if columns is None else [choice("column", name, table) for name in columns]
    if not names:
        raise InputError("there are no facts about these levels: give some as `facts`")
    return LevelSearch(table, names, scores)


class _Steps:
    """Lists kinds of step, as `LevelSearch` does kinds of level."""

    def __init__(self, search: StepSearch, signal: Float[np.ndarray, " row"]) -> None:
        self.facts = search.facts
        self._search = search
        self._signal = signal

    def kinds(self, sign: int) -> Iterator[ScoredKind]:
        """The best, then the best once its signal is taken away, and so on. Each has the total of all its steps."""
        left = sign * self._signal
        least = 0.0
        while (found := self._search.best(left)) and found.total > least:
            least = least or _LEAST_SHARE * found.total
            left[found.rows] = 0
            count = len(found.rows)
            score = float(self._signal[found.rows].sum())
            half = 2 * self._search.error(self._signal, found.rows)
            others = count * (float(self._signal.sum()) - score) / (len(left) - count)
            if sign * score > 0:
                yield ScoredKind(str(found.kind), count, score, score - half, score + half, others)


def fact_names(table: pd.DataFrame) -> list[str]:
    return [name for name in table if name not in OF_TRAINING]


def with_facts(table: pd.DataFrame, facts: Facts | None) -> pd.DataFrame:
    """A table of scores, with a user's facts about each row's level. A level that they lack has empty cells."""
    if facts is None:
        return table
    if "level" not in table:
        raise InputError("facts are about levels, and these samples have no `level`")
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
