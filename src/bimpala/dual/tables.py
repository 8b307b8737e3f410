"""All of an answer's scores as one table, which is summed by any of its columns; and what to do with tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bimpala.dual.kinds import Facts, fact_names, with_facts
from bimpala.dual.kinds.conditions import MAX_FACTS
from bimpala.dual.recording.shards import Index
from bimpala.dual.replay.experience import Experience
from bimpala.dual.samples import RecordedSamples, Samples, TapedSamples
from bimpala.dual.spool import Spool
from bimpala.dual.terms import term_credits
from bimpala.envs import Environment
from bimpala.envs.steps import OF_TRAINING, with_level_facts
from bimpala.errors import InputError, check_range, choice
from bimpala.run import Run
from bimpala.storage.csv_files import write_csv
from bimpala.storage.files import atomic
from bimpala.storage.paths import PathLike, as_path

ROWS = ("level", "episode", "sample")
_TRIED = 20  # levels, to see which facts there are
_SPANS = 20  # of time
#: Columns that a row for a level or an episode does not take over from its samples.
_NOT_CARRIED = ("sample", "samples", "score", "attention", "episode", "episode_step", "action", "advantage", "reward")


@dataclass(frozen=True)
class Scores:
    """One query's scores.

    Attributes:
        spool: Under PPO its rows have their `level`, their `episode` and a count of `samples`.
        credits: Each sample's `credit_per_reward`, if the answer has credit.
        by_sample: Whether each of those rows is one sample. Otherwise it is the sum of a part of an episode.
        question: The fingerprint of the question, of whose queries this has the number `query`.
    """

    spool: Spool
    credits: Spool | None
    samples: Samples
    by_sample: bool
    question: str
    query: int

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a temporary file cannot go with a pickled answer

    def table(self, by: str | Sequence[str], facts: bool) -> pd.DataFrame:
        names = [by] if isinstance(by, str) else list(by)
        rows = names[0].strip().lower() if len(names) == 1 else None
        if rows not in ROWS:
            return self._summed(names)
        if rows == "sample":
            return self._with_step_facts(self._of_samples()) if facts else self._of_samples()
        table = _grouped(self._parts(), rows, self.samples.returns)
        if facts and isinstance(self.samples, TapedSamples):
            return with_level_facts(table, self.samples.facts(np.unique(table["level"]).tolist()))
        return table

    def with_facts(self) -> pd.DataFrame | None:
        """The table by level, less the means of what varies within a level. None if samples have no level."""
        if isinstance(self.samples, TapedSamples):
            return self.table("level", facts=True)
        if "level" not in self.samples.columns:
            return None
        table = self.table("level", facts=True).dropna(subset="level")
        return table[[name for name in table if name in OF_TRAINING or name in self.samples.columns]]

    def totals(self, top: int) -> dict[str, dict[Any, float]]:
        """By action and by the sign of the advantage, where rows have those; and the `top` levels and episodes."""
        parts = self._parts()
        totals = {}
        if "action" in parts:
            totals["action"] = parts.groupby("action")["score"].sum().to_dict()
        if "advantage" in parts and parts["advantage"].dtype.kind in "iuf":
            by_sign = parts["score"].groupby(np.sign(parts["advantage"])).sum()
            signs = {"negative": -1, "zero": 0, "positive": 1}
            totals["advantage"] = {word: float(by_sign.get(sign, 0)) for word, sign in signs.items()}
        for name in ("level", "episode"):
            if name in parts:
                ranked = parts.groupby(name)["score"].sum().sort_values(ascending=False)
                totals[name] = ranked.head(top).to_dict() | ranked.tail(top).to_dict()
        return totals

    def _of_samples(self) -> pd.DataFrame:
        if not self.by_sample:
            raise InputError("there are too many scores to keep for each sample: ask fewer queries at once")
        if not self.spool:
            return pd.DataFrame({"sample": np.zeros(0, int), "score": np.zeros(0)})
        blocks = [pd.DataFrame(block)[["sample", "score", "attention"]] for block in self.spool.blocks(self.query)]
        table = pd.concat(blocks).sort_values("sample", ignore_index=True)
        if table["attention"].isna().all():
            del table["attention"]
        if self.credits:  # a run that was stopped partway through a pass has rewards of samples that it never scored
            credits = pd.concat(map(pd.DataFrame, self.credits.blocks(self.query)))
            table = table.merge(credits, "outer", "sample", sort=True).fillna({"score": 0.0})
        table = table.join(self.samples.describe(table["sample"].to_numpy()))
        if self.credits:
            per_reward = table.pop("credit_per_reward")
            table = table.assign(credit=table["reward"] * per_reward, credit_per_reward=per_reward)
        return table

    def _with_step_facts(self, table: pd.DataFrame) -> pd.DataFrame:
        table = self.samples.with_facts(table)
        return table.assign(**term_credits(table)) if self.credits else table

    def _summed(self, by: Sequence[str]) -> pd.DataFrame:
        """The samples' scores and credits, summed by some of their columns."""
        table = self._of_samples()
        if isinstance(self.samples, TapedSamples):
            table["time"] = self.samples.spans(table["sample"].to_numpy(), _SPANS)
        if self.credits or not set(by) <= set(table):
            table = self._with_step_facts(table)
        if not by:
            raise InputError("`by` must name at least one column")
        groups = table.groupby([choice("column", name, table) for name in by], dropna=False)
        sums = ["score", *(name for name in table if self.credits and name.partition("_")[0] == "credit")]
        summed = groups[[name for name in sums if name not in ("credit_per_reward", *by)]].sum()
        summed["samples"] = groups.size()
        if "reward" in table and table["reward"].dtype.kind in "iuf":
            summed["mean_reward"] = groups["reward"].mean()
        return summed.reset_index()

    def _parts(self) -> pd.DataFrame:
        """Rows that lie within one episode each, with how many `samples` they stand for.

        A PPO run may have more samples than fit in memory, so its rows are summed by episode as they are read.
        """
        if isinstance(self.samples, RecordedSamples):
            return self._of_samples().assign(samples=1)
        blocks = (pd.DataFrame(block).groupby(["episode", "level"]) for block in self.spool.blocks(self.query))
        return pd.concat([block[["score", "samples"]].sum() for block in blocks]).reset_index()


def _grouped(parts: pd.DataFrame, by: str, returns: pd.Series | None) -> pd.DataFrame:
    """Sum by `level` or by `episode`. Another column stays if it has one value in each group, or becomes a mean."""
    if by not in parts:
        raise InputError(
            f"the samples have no `{by}`: ask for a table by sample, or record with history.batch(ids, {by}=…)"
        )
    groups = parts.groupby(by, dropna=False)
    table = groups["score"].sum().to_frame()
    if by == "level" and "episode" in parts:
        table["episodes"] = groups["episode"].nunique()
    table["samples"] = groups["samples"].sum().astype(int)
    if returns is not None and "return" not in parts:
        episodes = parts.drop_duplicates(list({by, "episode"}))
        table["return"] = episodes["episode"].map(returns).astype(float).groupby(episodes[by]).mean()
    for name in parts.columns.difference([by, *_NOT_CARRIED], sort=False):
        if groups[name].nunique().max() <= 1:
            table[name] = groups[name].first()
        elif parts[name].dtype.kind in "biuf" and name != "level":
            table[f"mean_{name}"] = groups[name].mean()
    return table.reset_index()


def training_steps(run: PathLike, *, env: Environment | None = None) -> pd.DataFrame:
    """A row for each step that a run trained on, with its facts. It is `answer.table(by="sample")` without an answer.

    A PPO run's games are played again for it, but nothing is trained.

    Args:
        run: A run of PPO, or a folder into which a loop was recorded with columns.
        env: The run's environment, if it cannot be made again from the run's files.
    """
    run = Run(run, check=False)
    if not run.history.is_dir():
        raise InputError(f"{run} has no history, so its steps are not known")
    is_taped = run.tape().is_dir()
    samples = TapedSamples(Experience(run, env)) if is_taped else RecordedSamples(Index.read(run.records()))
    ids = samples.ids()
    if not len(ids):
        raise InputError(f"nothing is known of the samples in {run}: record them with history.batch(ids, action=…)")
    return samples.with_facts(pd.DataFrame({"sample": ids}).join(samples.describe(ids)))


def check_facts(facts: Facts, run: Run, env: Environment | None) -> None:
    """Refuse, before a replay, facts that would be refused after it. A run without a tape is never replayed."""
    if not run.tape().is_dir():
        return
    samples = TapedSamples(Experience(run, env))
    levels = samples.levels()
    if callable(facts):
        levels = levels[:_TRIED]
    table = pd.DataFrame({"level": levels}).join(samples.facts(levels[:_TRIED].tolist()), on="level")
    check_range("the number of facts", len(fact_names(with_facts(table, facts))), 1, MAX_FACTS)


def average(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """The mean of several runs' tables by level. In a run that never met a level, its score is zero.

    It adds `runs`, how many met each level, and `spread`, the standard deviation of its score over all the runs.

    Args:
        tables: Each run's `answer.table(by="level")`. They need the same columns, and some levels in common.
    """
    tables = list(tables)
    if not tables or not all(_is_by_level(table) for table in tables):
        raise InputError("only tables by level can be averaged, since runs share no episodes or samples")
    _check_alike(tables)
    stacked = pd.concat(tables, keys=range(len(tables)), names=["run"]).reset_index("run")
    met = stacked.groupby("level")
    result = met.first().drop(columns="run")
    reals = stacked.select_dtypes(float).columns.drop("level", errors="ignore")
    result[reals] = met[reals].mean()
    for name in result.columns.difference([*reals, "episodes", "samples"]):
        if met[name].nunique().max() > 1:
            raise InputError(f"the tables disagree on a level's `{name}`, so they are not of the same levels")
    for name in [*stacked.columns.intersection(["episodes", "samples"]), "score"]:
        each = stacked.pivot(index="level", columns="run", values=name).fillna(0)
        result[name] = each.mean(axis=1)
    return result.assign(spread=each.std(axis=1), runs=met.size()).reset_index()


def _check_alike(tables: list[pd.DataFrame]) -> None:
    columns = [set(table) for table in tables]
    levels = np.concatenate([table["level"] for table in tables])
    if differing := sorted(set.union(*columns) - set.intersection(*columns), key=str):
        raise InputError(
            f"only some of the tables have the column `{differing[0]}`, so their levels may be of different games: "
            "if they are not, drop that column"
        )
    if len(tables) > 1 and len(np.unique(levels)) == len(levels):
        raise InputError("no level is in two of the tables, so there is nothing to average: join them with pd.concat")


def _is_by_level(table: pd.DataFrame) -> bool:
    return "level" in table and not {"episode", "sample"} & set(table) and table["level"].is_unique


def check_table_path(path: PathLike) -> None:
    if as_path(path).suffix.lower() not in (".csv", ".parquet") or as_path(path).is_dir():
        raise InputError(f"a table is a file that ends in .csv or .parquet, not {path}")


def write_table(table: pd.DataFrame, path: PathLike) -> None:
    """Write CSV or Parquet, by the file's ending. In CSV, text that a spreadsheet would run gets a ' before it.

    Args:
        table: Any DataFrame. A named index becomes a column.
        path: A file that ends in .csv or .parquet.
    """
    check_table_path(path)
    table = table.reset_index([name for name in table.index.names if name is not None and name not in table])
    with atomic(as_path(path)) as scratch:
        if scratch.suffix.lower() == ".parquet":
            table.to_parquet(scratch, index=False)
        else:
            write_csv(table, scratch)
