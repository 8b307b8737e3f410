"""The command `compare`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import TYPE_CHECKING

from bimpala.analyses.numbers import Numbers
from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import Option, whole
from bimpala.analyses.results import Analysis, reserve, save
from bimpala.analyses.subject import Device
from bimpala.compare import Group, Match, compare_runs, match_eigenvectors
from bimpala.compare.matching import MAX_AGENTS, MAX_FRAMES, MAX_TOP, MIN_FRAMES, wandering_frames
from bimpala.display import Parts, Table, estimate
from bimpala.envs.origins import can_make, environment_of
from bimpala.errors import check_range, integer
from bimpala.hardware.devices import find_device
from bimpala.nn.file import read_description
from bimpala.results.intervals import Estimate
from bimpala.run import Run, load
from bimpala.storage.paths import PathLike
from bimpala.viz.comparison import plot_curves, plot_matches, plot_scores

if TYPE_CHECKING:
    from pandas import DataFrame

_SCORED_ON = {
    "held_out": "A score is the mean return on held-out levels, under the game's own timeout unless a limit is named.",
    "training": "A score is the training return, averaged over the iterations in the last tenth of the steps.",
}


@dataclass(frozen=True, kw_only=True)
class MatchedGroup(Group):
    """A group of runs, with the eigenvectors that were matched between them."""

    matches: list[Match]

    def recurring(self) -> Table:
        def cell(found: Sequence[Match]) -> str:
            correlation = mean(match.correlation for match in found)
            chance = mean(match.chance for match in found)
            return f"{correlation:.2f} ({chance:.2f}) {sum(match.recurs for match in found)}/{len(found)}"

        cells: dict[str, dict[int, list[Match]]] = defaultdict(lambda: defaultdict(list))
        for match in self.matches:
            cells[match.direction][match.eigenvector].append(match)
        rows = [(direction, *map(cell, found.values())) for direction, found in cells.items()]
        title = f"Eigenvectors of fc that recur between seeds: {self.game}, {self.label}"
        return Table(title, ["", *(f"eigenvector {i}" for i in cells["value"])], rows)


@dataclass(frozen=True, kw_only=True)
class Compared(Numbers):
    """The fields of a `compare.Comparison`, with each group's matches."""

    COMMAND = "compare"
    PICTURES = ("curves", "scores", "matches")

    groups: list[MatchedGroup]
    score: str
    games: tuple[str, ...]
    iqm: dict[str, Estimate]
    difference: Estimate | None
    notes: tuple[str, ...]
    steps: int | None
    top: int
    levels: int
    seed: int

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
        if overall := self.iqm | ({" − ".join(self.iqm): self.difference} if self.difference else {}):
            title = f"Interquartile mean of normalised scores: {', '.join(self.games)}"
            yield Table(title, ("agent", "IQM"), [(label, estimate(each, ".2f")) for label, each in overall.items()])
        yield from (_SCORED_ON[self.score], *self.notes, "")
        if matched := [group.recurring() for group in self.groups if group.matches]:
            yield from matched
            yield "Each cell: the mean |r| with its partners (what chance reaches), and the pairs in which it recurs."
        elif self.top:
            yield "Matching eigenvectors needs two seeds of a bilinear agent."

    def table(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame(
            {"game": group.game, "agent": group.label, "seeds": len(group.runs), "step": group.scored_at}
            | group.score.columns("score")
            | (group.normalised.columns("normalised") if group.normalised else {})
            for group in self.groups
        )


def compare(
    runs: Sequence[PathLike],
    *,
    score: str | None = None,
    steps: int | None = None,
    top: int = 4,
    levels: int = 512,
    seed: int = 0,
    device: Device = None,
    out: PathLike = "analyses/compare",
) -> Analysis[Compared]:
    """Compare runs by game and gate: learning curves, scores with intervals over seeds, and eigenvectors that recur.

    The `result` is a `compare.Comparison`.
    """
    top, levels = integer("top", top, 0, MAX_TOP), integer("levels", levels, MIN_FRAMES, MAX_FRAMES)
    outputs = reserve(Compared, out)
    where, comparison = find_device(device or "cpu"), compare_runs(runs, score=score, steps=steps, seed=seed)

    def matches(group: Group) -> list[Match]:
        if not top or len(group.runs) < 2 or group.label.partition(",")[0] != "bilinear":
            return []
        check_range("the number of seeds to match (--top 0 skips that)", len(group.runs), 2, MAX_AGENTS)
        if not can_make(Run(group.runs[0]).task) or read_description(Run(group.runs[0]).agent_file)["network"] is None:
            return []
        agents = [load(folder).to(where) for folder in group.runs]
        return match_eigenvectors(agents, wandering_frames(environment_of(agents[0]), levels, seed), top=top, seed=seed)

    groups = [MatchedGroup(**vars(group), matches=matches(group)) for group in comparison.groups]
    fields: dict = vars(comparison) | {"groups": groups}
    numbers = Compared(**fields, steps=steps, top=top, levels=levels, seed=seed)
    figures = {"curves": lambda: plot_curves(comparison), "scores": lambda: plot_scores(comparison)}
    if named := {f"{group.game}, {group.label}": group.matches for group in groups if group.matches}:
        figures["matches"] = lambda: plot_matches(named)
    return save(numbers, outputs, comparison, figures)


COMMAND = Command(
    compare,
    Compared,
    {
        "runs": Option("run folders", nargs="+", metavar="RUN"),
        "--score": Option("held_out (the default, if the runs logged it) or training"),
        "--steps": Option("compare at this environment step, without shorter runs", whole),
        "--top": Option("eigenvectors to match; 0 for none", whole),
        "--levels": Option("levels to match them on", whole),
        "--out": Option("folder for figures and data"),
    },
)
