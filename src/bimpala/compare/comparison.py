"""What a comparison of runs finds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from bimpala import viz
from bimpala.compare.matching import Match
from bimpala.display import Parts, Table, estimate
from bimpala.results import Estimate, Figures, Result

if TYPE_CHECKING:
    from pandas import DataFrame

#: The returns that count as 0 and as 1, in easy mode.
RANGES = {"maze": (5, 10), "heist": (3.5, 10), "plunder": (4.5, 30), "dodgeball": (1.5, 19)}
METRICS = ("return", "entropy", "unexplained_variance")
_SCORED_ON = {
    "held_out": "A score is the mean return on held-out levels, under the game's own timeout unless a limit is named.",
    "training": "A score is the training return, averaged over the iterations in the last tenth of the steps.",
}


@dataclass(frozen=True)
class Band:
    """A curve's mean over seeds in each span of training, with its 95% interval. NaN where a seed logged nothing."""

    steps: Float[np.ndarray, " span"]
    mean: Float[np.ndarray, " span"]
    low: Float[np.ndarray, " span"]
    high: Float[np.ndarray, " span"]


@dataclass(frozen=True)
class Group:
    """The runs of one game that differ only in their seed.

    Attributes:
        game: The task, with whatever else decides what its scores mean. Only groups of one game are comparable.
        label: The gate, and any setting in which this game's groups differ.
        episode_cut: The episode limit in training, which lowers the return curve.
        first_timeout: The step before which no episode can run out of time, so that the return curve is of short ones.
        scored_at: The environment step that `scores` are from.
        scores: Each run's return; `score` is their mean, and `normalised` that on the game's range, if it has one.
        matches: The eigenvectors that were matched between its runs, if any were.
    """

    game: str
    label: str
    runs: tuple[Path, ...]
    episode_cut: int | None
    first_timeout: int
    scored_at: int
    scores: tuple[float, ...]
    score: Estimate
    normalised: Estimate | None
    curves: dict[str, Band] = field(repr=False)
    matches: tuple[Match, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    """Groups of runs, and their scores over games. Intervals are 95%, over seeds, and NaN for a single seed.

    Attributes:
        score: "held_out" or "training": what the scores are taken from.
        iqm: For each label, the interquartile mean of normalised scores in `games`, which are those that all have.
        difference: With two labels, the first one's `iqm` minus the second's.
        notes: What a reader of these numbers must know.
        top: How many eigenvectors were to be matched between seeds.
    """

    COMMAND = "compare"

    groups: tuple[Group, ...]
    score: str
    games: tuple[str, ...]
    iqm: dict[str, Estimate]
    difference: Estimate | None
    notes: tuple[str, ...]
    top: int = 0

    def summary(self) -> Parts:
        rows = [
            (
                group.game,
                group.label,
                len(group.runs),
                f"{group.scored_at:,}",
                estimate(group.score, ".2f"),
                estimate(group.normalised, ".2f"),
            )
            for group in self.groups
        ]
        columns = ("game", "agent", "seeds", "at step", "score", "normalised")
        yield Table("Mean scores, with 95% bootstrap intervals over seeds", columns, rows)
        if self.iqm:
            overall = [(label, estimate(each, ".2f")) for label, each in self.iqm.items()]
            if self.difference:
                overall.append((" − ".join(self.iqm), estimate(self.difference, ".2f")))
            yield Table(f"Interquartile mean of normalised scores: {', '.join(self.games)}", ("agent", "IQM"), overall)
        yield from (_SCORED_ON[self.score], *self.notes, "")
        if matched := self._matches():
            yield from (_match_table(name, matches) for name, matches in matched.items())
            yield "Each cell: the mean |r| with its partners (what chance reaches), and the pairs in which it recurs."
        elif self.top:
            yield "Matching eigenvectors needs two seeds of a bilinear agent."

    def table(self) -> "DataFrame":
        """A row for each group, with its score."""
        from pandas import DataFrame

        return DataFrame(
            {"game": group.game, "agent": group.label, "seeds": len(group.runs), "step": group.scored_at}
            | group.score.columns("score")
            | (group.normalised.columns("normalised") if group.normalised else {})
            for group in self.groups
        )

    def figures(self) -> Figures:
        figures: Figures = {"curves": lambda: viz.plot_curves(self), "scores": lambda: viz.plot_scores(self)}
        if matched := self._matches():
            figures["matches"] = lambda: viz.plot_matches(matched)
        return figures

    def _matches(self) -> dict[str, tuple[Match, ...]]:
        return {f"{group.game}, {group.label}": group.matches for group in self.groups if group.matches}


def _match_table(name: str, matches: Sequence[Match]) -> Table:
    def cell(found: Sequence[Match]) -> str:
        correlation = mean(match.correlation for match in found)
        chance = mean(match.chance for match in found)
        return f"{correlation:.2f} ({chance:.2f}) {sum(match.recurs for match in found)}/{len(found)}"

    cells: dict[str, dict[int, list[Match]]] = defaultdict(lambda: defaultdict(list))
    for match in matches:
        cells[match.direction][match.eigenvector].append(match)
    rows = [(direction, *map(cell, found.values())) for direction, found in cells.items()]
    columns = ["", *(f"eigenvector {i}" for i in cells["value"])]
    return Table(f"Eigenvectors of fc that recur between seeds: {name}", columns, rows)
