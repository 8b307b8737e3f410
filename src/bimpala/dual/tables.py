"""All of an answer's scores as a table, read from the database in which attribution left them."""

import sqlite3
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bimpala.dual.described import grouped
from bimpala.dual.kinds import NOT_FACTS
from bimpala.dual.replay.experience import Experience
from bimpala.envs import Environment
from bimpala.errors import InputError, choice
from bimpala.storage.files import atomic
from bimpala.storage.paths import PathLike, as_path

if TYPE_CHECKING:
    import pandas as pd

ROWS = ("level", "episode", "sample")
_OWN_COLUMNS = (*NOT_FACTS, *ROWS, "query", "attention", "episode_step", "action", "advantage", "reward")


@dataclass(frozen=True)
class Scores:
    """Where one query's scores are. `first` is the number of its question's first query, which has the counts."""

    database: sqlite3.Connection
    experience: Experience | None
    query: int
    first: int
    has_samples: bool
    question: str  # its fingerprint
    columns: "pd.DataFrame | None" = None  # the user's, by sample
    _facts: dict[str, np.ndarray] = field(default_factory=dict)  # a question's queries share them

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a temporary file cannot go with a pickled answer

    def table(self, by: str, facts: bool) -> "pd.DataFrame":
        by = choice("kind of row", by, ROWS)
        if by != "sample" and self.experience is None:
            return grouped(self._samples(), by)
        table = self._samples() if by == "sample" else self._groups(by)
        if facts and self.experience and self.experience.env:
            levels, places = np.unique(table["level"], return_inverse=True)
            if not self._facts:
                self._facts.update(_facts_of(self.experience.env, levels.tolist()))
            table = table.assign(**{name: column[places] for name, column in self._facts.items()})
        return table

    def with_facts(self) -> "pd.DataFrame | None":
        """The table by level, less the means of what varies within a level. None if samples have no level."""
        if self.experience is not None:
            return self.table("level", facts=True)
        if self.columns is None or "level" not in self.columns:
            return None
        table = self.table("level", facts=True).dropna(subset="level")
        return table[[name for name in table if name in NOT_FACTS or name in self.columns]]

    def _samples(self) -> "pd.DataFrame":
        import pandas as pd

        if not self.has_samples:
            raise InputError("there are too many scores to keep for each sample: ask fewer queries at once")
        stored = self.database.execute("SELECT ids, scores, attention FROM samples WHERE query = ?", [self.query])
        ids, scores, attention = (b"".join(column) for column in [*zip(*stored, strict=True)] or [()] * 3)
        table = pd.DataFrame({"sample": np.frombuffer(ids, np.int64), "score": np.frombuffer(scores)})
        if attention:
            table["attention"] = np.frombuffer(attention, np.float32)
        table = table.sort_values("sample", ignore_index=True)
        if self.columns is not None:
            table = table.join(self.columns, on="sample")
        if self.experience is not None:
            about = self.experience.describe(table["sample"].to_numpy(), rewards=True)
            table = table.assign(
                **{k: about[k] for k in ("level", "episode", "episode_step", "action", "advantage", "reward")}
            )
        return table

    def _groups(self, by: str) -> "pd.DataFrame":
        import pandas as pd

        scores = f"SELECT {by}, sum(score) AS score FROM totals WHERE query = ? GROUP BY {by}"
        # An episode that runs over a snapshot or a shard has several rows.
        columns = "level" if by == "episode" else "count(DISTINCT episode) AS episodes"
        counts = (
            f'SELECT {by}, {columns}, sum(samples) AS samples, sum(reward) / count(DISTINCT episode) AS "return" '
            f"FROM episodes WHERE query = ? GROUP BY {by}"
        )
        tables = [
            pd.read_sql(text, self.database, params=[n]) for text, n in ((scores, self.query), (counts, self.first))
        ]
        return tables[0].merge(tables[1], on=by).astype({"return": float}).sort_values(by, ignore_index=True)


def _facts_of(env: Environment, levels: list[int]) -> dict[str, np.ndarray]:
    """A fact that is named like a column of ours, such as `score`, becomes `level_score`."""
    facts = {}
    for name, column in env.facts(levels).items():
        if np.shape(column) != (len(levels),):
            raise InputError(f"the fact `{name}` of {env.title} must have one value for each of {len(levels):,} levels")
        while name in _OWN_COLUMNS or name in facts:
            name = f"level_{name}"
        facts[name] = np.asarray(column)
    return facts


def average(tables: Iterable["pd.DataFrame"]) -> "pd.DataFrame":
    """The mean of several runs' tables by level. In a run that never met a level, its score is zero.

    It adds `runs`, how many met each level, and `spread`, the standard deviation of its score over all the runs.
    """
    import pandas as pd

    tables = list(tables)
    if not tables or not all(_is_by_level(table) for table in tables):
        raise InputError("only tables by level can be averaged, since runs share no episodes or samples")
    _warn_if_unlike(tables)
    stacked = pd.concat(tables, keys=range(len(tables)), names=["run"]).reset_index("run")
    met = stacked.groupby("level")
    result, reals = met.first().drop(columns="run"), stacked.select_dtypes(float).columns.drop("level", errors="ignore")
    result[reals] = met[reals].mean()
    for name in result.columns.difference([*reals, "episodes", "samples"]):
        if met[name].nunique().max() > 1:
            raise InputError(f"the tables disagree on a level's `{name}`, so they are not of the same levels")
    for name in [*stacked.columns.intersection(["episodes", "samples"]), "score"]:
        each = stacked.pivot(index="level", columns="run", values=name).fillna(0)
        result[name] = each.mean(axis=1)
    return result.assign(spread=each.std(axis=1), runs=met.size()).reset_index()


def _warn_if_unlike(tables: list["pd.DataFrame"]) -> None:
    columns = [set(table) for table in tables]
    levels = np.concatenate([table["level"] for table in tables])
    if differing := sorted(set.union(*columns) - set.intersection(*columns), key=str):
        words = f"only some of the tables have the column `{differing[0]}`, so their levels may be of different games"
        warnings.warn(words, stacklevel=3)
    elif len(tables) > 1 and len(np.unique(levels)) == len(levels):
        warnings.warn("no level is in two of the tables, so each level's score rests on one run", stacklevel=3)


def _is_by_level(table: "pd.DataFrame") -> bool:
    return "level" in table and not {"episode", "sample"} & set(table) and table["level"].is_unique


def check_table_path(path: PathLike) -> None:
    if as_path(path).suffix.lower() not in (".csv", ".parquet") or as_path(path).is_dir():
        raise InputError(f"a table is a file that ends in .csv or .parquet, not {path}")
    as_path(path).parent.mkdir(parents=True, exist_ok=True)


def write_table(table: "pd.DataFrame", path: PathLike) -> None:
    """Write CSV or Parquet, by the file's ending. In CSV, text that a spreadsheet would run gets a ' before it."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ")[:1] in tuple("=+-@\t\r") else cell

    check_table_path(path)
    table = table.reset_index([name for name in table.index.names if name is not None and name not in table])
    with atomic(as_path(path)) as scratch:
        if scratch.suffix.lower() == ".parquet":
            table.to_parquet(scratch, index=False)
        else:
            texts = {name: table[name].map(as_text) for name in table.select_dtypes(exclude=["number", "bool"])}
            table.assign(**texts).rename(columns=as_text).to_csv(scratch, index=False)
