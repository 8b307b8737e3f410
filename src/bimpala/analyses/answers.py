"""What the command `attribute` returns: an answer for each query."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import pandas as pd

from bimpala import viz
from bimpala.analyses.behaviours import Reach
from bimpala.display import Parts, Table, estimate
from bimpala.dual import Attribution
from bimpala.envs import Environment
from bimpala.results import UNSAVED, Figures, Result

DRAWN_QUERIES = 4
_PRINTED_QUERIES = 16


@dataclass(frozen=True)
class Attributions(Result):
    """A `dual.Attribution` for each query. Unpack it or index it, as you would a list.

    Attributes:
        site: The layer that was asked about, or `network`.
        listed: How many samples or levels are kept at each end.
        behaviour: Its name, if one was asked about. `tested` says on which levels.
        reach: For the return, how its estimate fares on earlier agents.
        table_file: Where all the scores were written, with a row for each of what `by` names.
        env: Draws the levels behind a behaviour.
        details: Whether it prints all that it holds.
    """

    COMMAND = "attribute"

    queries: tuple[Attribution, ...]
    site: str
    listed: int
    behaviour: str | None = None
    tested: str | None = None
    reach: tuple[Reach, ...] | None = None
    table_file: str | None = None
    by: str = "level"
    env: Environment | None = field(default=None, repr=False, compare=False, metadata=UNSAVED)
    details: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)

    def __len__(self) -> int:
        return len(self.queries)

    def __iter__(self) -> Iterator[Attribution]:
        return iter(self.queries)

    def __getitem__(self, index: int) -> Attribution:
        return self.queries[index]

    def summary(self) -> Parts:
        by_level = self.behaviour is not None
        if len(self) > 1 and not self.details:
            yield from self._overview()
        else:
            for answer in self.queries:
                yield from answer.account(answer.saved_kinds, by_level)
                yield from answer.details(self.listed, by_level) if self.details else ()
        if self.tested:
            yield f"It was asked of {self.tested}."
        yield from self._reach()
        covered = self[0].coverage
        if self[0].drift is None and covered.unit == "environment steps" and (covered.first or covered.first_update):
            yield "Earlier steps were not scored. To score them too, ask with --replay."
        if self.table_file:
            yield f"All the scores, by {self.by}, are in {self.table_file}"
        if not self.details:
            cause = " To find why an agent fails, and to test a remedy, use `bimpala diagnose`." if by_level else ""
            yield f"--details prints the rest.{cause}"

    def _overview(self) -> Parts:
        """A row for each query."""
        columns = ["query", "from", "to", "residual", "top sample", "its score"]
        rows = []
        for answer in self.queries[:_PRINTED_QUERIES]:
            top = (
                [f"{answer.supporting[0].id:,}", f"{answer.supporting[0].score:+.3g}"]
                if answer.supporting
                else ["", ""]
            )
            rows.append([answer.title, f"{answer.base:+.4g}", f"{answer.output:+.4g}", f"{answer.residual:.1e}", *top])
        some = f"the first {len(rows)} of " if len(rows) < len(self) else ""
        yield Table(f"How training moved {some}{len(self)} queries", columns, rows)
        yield self[0].coverage.in_words()

    def table(self) -> pd.DataFrame:
        """The samples at both ends of each query. All the scores are in `result[i].table()`, or in --table."""
        return pd.DataFrame(
            {
                "query": answer.title,
                "end": end,
                "sample": sample.id,
                "score": sample.score,
                "attention": sample.attention,
                "level": sample.level,
                "episode_step": sample.step,
                "action": sample.action,
                "advantage": sample.advantage,
            }
            for answer in self.queries
            for end, samples in (("supporting", answer.supporting), ("opposing", answer.opposing))
            for sample in samples
        )

    def figures(self) -> Figures:
        """Those of the first four queries. If there are several, each name ends in the query's number."""
        figures: Figures = {}
        if (env := self.env) is not None and "level" in self[0].totals:
            figures["levels"] = lambda: viz.plot_levels(self[0], env)
        for number, answer in enumerate(self.queries[:DRAWN_QUERIES]):
            suffix = f"-{number}" if len(self) > 1 else ""
            figures |= {name + suffix: draw for name, draw in answer.figures().items()}
        return figures

    def to_json(self) -> dict[str, Any]:
        """The first query's keys are repeated at the top, since there is mostly just one."""
        data = super().to_json()
        return data["queries"][0] | data

    def reach_in_words(self) -> str:
        reach = self.reach or ()
        held = list(takewhile(lambda each: each.played.low <= each.estimate <= each.played.high, reach))
        words = "The estimate is the final agent's return, and has its gradient. "
        if not held:
            return (
                words + "It misses the return of the latest earlier agent tried, so only late scores are in its units."
            )
        words += f"It is within the interval of the played return back to step {held[-1].step:,}"
        return words + ("." if len(held) == len(reach) else "; scores of earlier steps are an extrapolation.")

    def _reach(self) -> Parts:
        if self.reach and self.details:
            rows = [(f"{each.step:,}", f"{each.estimate:.3f}", estimate(each.played, ".3f")) for each in self.reach]
            yield Table("The return of earlier agents", ("environment step", "estimate", "played [95% interval]"), rows)
        if self.reach:
            yield self.reach_in_words()
