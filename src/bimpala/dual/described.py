"""The samples of a recorded history as the user described them, and scores summed by those columns."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bimpala.dual.recording.columns import OBSERVATION
from bimpala.dual.recording.history import Recorded
from bimpala.dual.results import Attribution, Sample
from bimpala.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_RANKINGS = ("supporting", "opposing", "attended")
_FIELDS = {"level": "level", "step": "episode_step", "action": "action", "advantage": "advantage"}  # of a Sample
_OF_ONE_SAMPLE = ("sample", "score", "attention", "episode", "episode_step", "action", "advantage", "reward")


class Columns:
    """A row for each sample of the covered steps. Observations stay on disk."""

    def __init__(self, history: Recorded) -> None:
        self._index = history.indexes[0]
        self._shards = [(entry, words) for entry in history.shards[0] if (words := self._index.column_words(entry))]

    def __bool__(self) -> bool:
        return bool(self._shards)

    def read(self) -> "pd.DataFrame":
        """By sample id. Where a resumed run changed the columns, some cells are empty."""
        import pandas as pd

        parts: list[pd.DataFrame] = []
        for number, (entry, words) in enumerate(self._shards, 1):
            batch = self._index.columns(entry, {name: own for name, own in words.items() if name != OBSERVATION})
            parts.append(pd.DataFrame(batch.columns, index=batch.ids))
            # A sample is in the shard of each of its passes. Merging whenever the rows double bounds the memory.
            if number == len(self._shards) or sum(map(len, parts)) > 2 * len(parts[0]):
                merged = pd.concat(parts)
                parts = [merged[~merged.index.duplicated()]]
        return parts[0]

    def observations(self, ids: set[int]) -> dict[int, np.ndarray]:
        """Of those samples that have one."""
        found: dict[int, np.ndarray] = {}
        for entry, words in self._shards:
            if OBSERVATION not in words:
                continue
            rows = np.flatnonzero(np.isin(self._index.columns(entry, {}).ids, list(ids - found.keys())))
            if len(rows):
                batch = self._index.columns(entry, {OBSERVATION: words[OBSERVATION]})
                found |= zip(batch.ids[rows].tolist(), batch.columns[OBSERVATION][rows], strict=True)
        return found


def grouped(samples: "pd.DataFrame", by: str) -> "pd.DataFrame":
    """A table by sample, summed by `level` or by `episode`.

    A user's column stays if it has one value in each group. Other numbers become `mean_<name>`.
    """
    if by not in samples:
        raise InputError(
            f"the samples have no `{by}`: ask for a table by sample, or record with history.batch(ids, {by}=…)"
        )
    groups = samples.groupby(by, dropna=False)
    table = groups["score"].sum().to_frame()
    episodes = 1
    if by == "level" and "episode" in samples:
        episodes = table["episodes"] = groups["episode"].nunique()
    table["samples"] = groups.size()
    if "reward" in samples and "episode" in samples and "return" not in samples:
        table["return"] = groups["reward"].sum() / episodes
    for name in samples.columns.difference([by, *_OF_ONE_SAMPLE], sort=False):
        if groups[name].nunique().max() <= 1:
            table[name] = groups[name].first()
        elif samples[name].dtype.kind in "biuf" and name != "level":
            table[f"mean_{name}"] = groups[name].mean()
    return table.reset_index()


def described(answer: Attribution, samples: "pd.DataFrame", top: int) -> Attribution:
    """An answer with the totals and the details of its top samples that the columns of its table give."""
    totals = dict(answer.totals)
    if "action" in samples:
        totals["action"] = samples.groupby("action")["score"].sum().to_dict()
    if "advantage" in samples and samples["advantage"].dtype.kind in "iuf":
        by_sign = samples["score"].groupby(np.sign(samples["advantage"])).sum()
        signs = {"negative": -1, "zero": 0, "positive": 1}
        totals["advantage"] = {word: float(by_sign.get(sign, 0)) for word, sign in signs.items()}
    for name in ("level", "episode"):
        if name in samples:
            ranked = samples.groupby(name)["score"].sum().sort_values(ascending=False)
            totals[name] = ranked.head(top).to_dict() | ranked.tail(top).to_dict()

    fields = {field: column for field, column in _FIELDS.items() if column in samples}
    rows = samples[samples["sample"].isin(shown_ids([answer]))].set_index("sample").to_dict("index")

    def detailed(sample: Sample) -> Sample:
        return replace(sample, **{field: rows[sample.id][column] for field, column in fields.items()})

    return replace(with_samples(answer, detailed), totals=totals)


def shown_ids(answers: list[Attribution]) -> set[int]:
    return {sample.id for answer in answers for name in _RANKINGS for sample in getattr(answer, name)}


def with_samples(answer: Attribution, change: Callable[[Sample], Sample]) -> Attribution:
    """An answer with each of its top samples changed."""
    changed: dict[str, Any] = {name: tuple(map(change, getattr(answer, name))) for name in _RANKINGS}
    return replace(answer, **changed)
