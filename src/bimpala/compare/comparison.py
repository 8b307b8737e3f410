"""What a comparison of runs finds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from bimpala import viz
from bimpala.compare.matching import Match
from bimpala.display import Parts, Table, estimate, number
from bimpala.results import Estimate, Figures, Files, Result
from bimpala.storage.csv_files import write_csv

if TYPE_CHECKING:
    from pandas import DataFrame

#: The returns that count as 0 and as 1, in easy mode.
RANGES = {"maze": (5, 10), "heist": (3.5, 10), "plunder": (4.5, 30), "dodgeball": (1.5, 19)}
METRICS = ("return", "entropy", "unexplained_variance")
_UNEQUAL = 1.1  # networks whose sizes differ by more than this factor are pointed out


@dataclass(frozen=True)
class Band:
    """A curve's mean over seeds at each step, with its 95% interval. NaN where a seed logged nothing."""

    steps: Float[np.ndarray, " span"]
    mean: Float[np.ndarray, " span"]
    low: Float[np.ndarray, " span"]
    high: Float[np.ndarray, " span"]


@dataclass(frozen=True)
class Group:
    """The runs of one game that differ only in their seed.

    Attributes:
        game: The task, with whatever else decides what its scores mean. Only groups of one game are comparable.
        label: Its arm's name in a sweep. Otherwise the gate, and enough settings to tell the game's groups apart.
        episode_cut: The episode limit in training, which lowers the return curve.
        first_timeout: The step before which no episode can run out of time, so that the return curve is of short ones.
        scored_at: The environment step that `scores` are from.
        scores: Each run's return; `score` is their mean, and `normalised` that on the game's range, if it has one.
        curves: By the names in `METRICS`; and "held_out", the score over training, if that is the kind of score.
        parameters: Of its network. None if that cannot be loaded.
        changes: The settings in which it differs from the control, which is its game's first group.
        levels: Those on which it was scored, in words; and `random`, the return of random actions on them.
        difference: Its `score` minus the control's. It is `paired` if the two have the same seeds and first weights.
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
    parameters: int | None = None
    changes: tuple[str, ...] = ()
    levels: str | None = None
    random: Estimate | None = None
    difference: Estimate | None = None
    paired: bool = False


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    """Groups of runs, and their scores over games. Intervals are 95%, over seeds, and NaN for a single seed.

    Attributes:
        score: "held_out" or "training": what the scores are taken from.
        iqm: For each label, the interquartile mean of normalised scores in `games`, which are those that all have.
        difference: With two labels, the first one's `iqm` minus the second's.
        notes: What a reader of these numbers must know.
        top: How many eigenvectors were to be matched between seeds.
        failed: In a sweep, why each run that is left out failed, by its folder's name.
    """

    COMMAND = "compare"

    groups: tuple[Group, ...]
    score: str
    games: tuple[str, ...] = ()
    iqm: dict[str, Estimate] = field(default_factory=dict)
    difference: Estimate | None = None
    notes: tuple[str, ...]
    top: int = 0
    failed: dict[str, str] = field(default_factory=dict)

    def by_game(self) -> dict[str, list[Group]]:
        """Each game's groups, the control first."""
        games = defaultdict(list)
        for group in self.groups:
            games[group.game].append(group)
        return dict(games)

    def summary(self) -> Parts:
        for groups in self.by_game().values():
            yield self._score_table(groups)
            yield from _against_control(groups)
        if len(self.games) > 1:
            overall = [(label, estimate(each, ".2f")) for label, each in self.iqm.items()]
            if self.difference:
                overall.append((" − ".join(self.iqm), estimate(self.difference, ".2f")))
            yield Table(f"Interquartile mean of normalised scores: {', '.join(self.games)}", ("agent", "IQM"), overall)
        yield "Brackets hold 95% intervals over seeds."
        yield from self.notes
        if matched := self._matches():
            yield ""
            yield from (_match_table(name, matches) for name, matches in matched.items())
            yield "Each cell: the mean |r| with its partners (what chance reaches), and the pairs in which it recurs."
        elif self.top:
            yield "Matching eigenvectors needs two seeds of a bilinear agent."

    def _score_table(self, groups: Sequence[Group]) -> Table:
        control = groups[0]
        columns = {
            "agent": [group.label for group in groups],
            "parameters": [number(group.parameters, ",") for group in groups],
            "seeds": [str(len(group.runs)) for group in groups],
            "steps": [f"{group.scored_at:,}" for group in groups],
            "return": [estimate(group.score, ".2f") for group in groups],
        }
        if control.normalised:
            columns["normalised"] = [estimate(group.normalised, ".2f") for group in groups]
        if any(group.difference for group in groups):
            columns["difference"] = ["control", *(estimate(group.difference, "+.2f") for group in groups[1:])]
        rows = list(zip(*columns.values(), strict=True))
        if control.random:
            cells = {"agent": "random actions", "return": f"{control.random.mean:.2f}"}
            rows.append(tuple(cells.get(name, "") for name in columns))
        where = (
            "in the last tenth of training" if self.score == "training" else f"on {control.levels or 'held-out levels'}"
        )
        return Table(f"{control.game}: mean return {where}", list(columns), rows)

    def table(self) -> "DataFrame":
        """A row for each group: its size, its score, that of random actions, and its difference from the control."""
        from pandas import DataFrame

        return DataFrame(
            {"game": group.game, "agent": group.label, "parameters": group.parameters}
            | {"seeds": len(group.runs), "step": group.scored_at}
            | group.score.columns("score")
            | (group.normalised.columns("normalised") if group.normalised else {})
            | ({"random": group.random.mean} if group.random else {})
            | (group.difference.columns("difference") | {"paired": group.paired} if group.difference else {})
            for group in self.groups
        )

    def curves_table(self) -> "DataFrame":
        """A row for each point of each group's curves."""
        from pandas import DataFrame

        rows = [
            (group.game, group.label, name, *point)
            for group in self.groups
            for name, band in group.curves.items()
            for point in zip(band.steps, band.mean, band.low, band.high, strict=True)
        ]
        return DataFrame(rows, columns=["game", "agent", "curve", "step", "mean", "low", "high"])

    def figures(self) -> Figures:
        figures: Figures = {"scores": lambda: viz.plot_scores(self), "curves": lambda: viz.plot_curves(self)}
        if matched := self._matches():
            figures["matches"] = lambda: viz.plot_matches(matched)
        return figures

    def files(self) -> Files:
        return {
            "scores.pdf": lambda path: viz.write_pdf(self.plot("scores"), path),
            "curves.pdf": lambda path: viz.write_pdf(self.plot("curves"), path),
            "scores.csv": lambda path: write_csv(self.table(), path),
            "curves.csv": lambda path: write_csv(self.curves_table(), path),
        }

    def _matches(self) -> dict[str, tuple[Match, ...]]:
        return {f"{group.game}, {group.label}": group.matches for group in self.groups if group.matches}


def _against_control(groups: Sequence[Group]) -> Iterator[str]:
    """For each other group: what was changed, and whether the network's size changed with it."""
    control, *others = groups
    for group in (group for group in others if group.difference):
        words = f"{group.label} has {', '.join(group.changes) or 'the same settings'}."
        if group.paired:
            words += " Its difference is paired by seed."
        ratio = group.parameters / control.parameters if group.parameters and control.parameters else 1
        if not 1 / _UNEQUAL <= ratio <= _UNEQUAL:
            words += f" It has {ratio:.2f} times the parameters of {control.label}, so their sizes are not matched."
        yield words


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
