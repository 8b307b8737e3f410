"""The kinds of level, or of step, that raised and lowered an answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bimpala.display import Parts, Shown, Table


@dataclass(frozen=True)
class ScoredKind:
    """A kind of level or of step, and its part of an answer.

    Attributes:
        kind: A condition on the columns of the table, as `more_of` or `without_rewards` takes it.
        count: How many levels or steps are of it.
        score: Their total, with an interval from `low` to `high`. For levels, the interval allows for all the kinds
            that were tried. For steps it is two standard errors over episodes, and does not.
        others: What as many of the other levels or steps scored, on average.
    """

    kind: str
    count: int
    score: float
    low: float
    high: float
    others: float


@dataclass(frozen=True)
class Kinds(Shown):
    """The kinds that lowered and raised an answer, each list with its strongest first.

    Attributes:
        count: How many levels or steps were searched, and `facts` by which columns.
        by: `level`, or `sample` for kinds of step.
        signal: What was summed, such as `score` or `credit`.
    """

    opposing: tuple[ScoredKind, ...]
    supporting: tuple[ScoredKind, ...]
    count: int
    facts: tuple[str, ...]
    by: str = "level"
    signal: str = "score"

    @property
    def stand_out(self) -> bool:
        return bool(self.opposing or self.supporting)

    @property
    def noun(self) -> str:
        return "level" if self.by == "level" else "step"

    def table(self) -> pd.DataFrame:
        """A row for each kind, the most opposing first and the most supporting last."""
        rows = [vars(each) for each in (*self.opposing, *self.supporting[::-1])]
        table = pd.DataFrame(rows, columns=["kind", "count", "score", "low", "high", "others"])
        return table.rename(columns={"count": f"{self.by}s"})

    def sentence(self) -> str:
        """Of the first kind at each end. The one with the larger total leads."""
        ends = {verb: found[0] for verb, found in self._ends().items()}
        whose = "the rewards of the" if self.signal == "credit" else "the"
        clauses = [
            f"{verb} by {whose} {kind.count:,} {self.noun}s where {kind.kind} "
            f"({kind.score:+.3g}, against {kind.others:+.3g} for as many others)"
            for verb, kind in sorted(ends.items(), key=lambda end: -abs(end[1].score))
        ]
        if not clauses:
            searched = f"{self.count:,} {self.noun}s and {len(self.facts)} facts about them"
            return f"No kind of {self.noun} stands out, among {searched}."
        return f"It was {', and '.join(clauses)}."

    def summary(self) -> Parts:
        yield self.sentence()
        yield from self.tables()

    def tables(self) -> Parts:
        for verb, found in self._ends().items():
            rows = [(each.kind, f"{each.count:,}", _total(each), f"{each.others:+.3g}") for each in found]
            columns = ("kind", f"{self.noun}s", f"{self.signal} [interval]", "as many others")
            yield Table(f"The kinds of {self.noun} that {verb} it, of {self.count:,} {self.noun}s", columns, rows)

    def to_json(self) -> dict[str, Any]:
        """As in the table, a count is called `levels` or `samples`."""
        rows = self.table().to_dict("records")
        ends = {"opposing": rows[: len(self.opposing)], "supporting": rows[len(self.opposing) :][::-1]}
        signal = {} if self.signal == "score" else {"signal": self.signal}
        return ends | {f"{self.by}s": self.count, "facts": list(self.facts)} | signal

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Kinds":
        by = "level" if "levels" in data else "sample"

        def kinds(end: str) -> tuple[ScoredKind, ...]:
            keys = ("kind", f"{by}s", "score", "low", "high", "others")
            return tuple(ScoredKind(*(row[key] for key in keys)) for row in data[end])

        signal = data.get("signal", "score")
        return cls(kinds("opposing"), kinds("supporting"), data[f"{by}s"], tuple(data["facts"]), by, signal)

    def _ends(self) -> dict[str, tuple[ScoredKind, ...]]:
        return {verb: found for verb, found in (("raised", self.supporting), ("lowered", self.opposing)) if found}


def _total(kind: ScoredKind) -> str:
    return f"{kind.score:+.3g} [{kind.low:+.3g}, {kind.high:+.3g}]"
