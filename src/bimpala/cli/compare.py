"""Compare runs by game and gate: learning curves, scores with intervals over seeds, and eigenvectors that recur."""

import argparse
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from rich.table import Table

from bimpala.cli.arguments import add_device, add_out, integer
from bimpala.cli.output import Output, save_results, table
from bimpala.compare import Comparison, Group, Match, compare_runs, match_eigenvectors
from bimpala.compare.matching import MAX_AGENTS, MAX_FRAMES, MAX_TOP, MIN_FRAMES, wandering_frames
from bimpala.envs import ProcGen
from bimpala.errors import check_range
from bimpala.intervals import Estimate
from bimpala.nn import load
from bimpala.viz.comparison import plot_curves, plot_matches, plot_scores

_SOURCES = {
    "held_out": "A score is the mean return on held-out levels, under the game's own timeout unless a limit is named.",
    "training": "A score is the training return, averaged over the iterations in the last tenth of the steps.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="run folders")
    parser.add_argument("--score", help="held_out (the default, if the runs logged it) or training")
    parser.add_argument("--steps", type=integer, help="compare at this step, without shorter runs")
    parser.add_argument("--top", type=integer, default=4, help="eigenvectors to match; 0 for none (default: 4)")
    parser.add_argument("--levels", type=integer, default=512, help="levels to match them on (default: 512)")
    parser.add_argument("--seed", type=integer, default=0, help="seed for the bootstrap and the frames (default: 0)")
    add_device(parser)
    add_out(parser, default="analyses/compare")


def run(args: argparse.Namespace) -> Output:
    check_range("top", args.top, 0, MAX_TOP)
    check_range("levels", args.levels, MIN_FRAMES, MAX_FRAMES)
    comparison = compare_runs(args.runs, score=args.score, steps=args.steps, seed=args.seed)
    out = args.out or Path("analyses", "compare")
    out.mkdir(parents=True, exist_ok=True)  # a wrong path fails now, not after the matching
    matches = [_matches(group, args) for group in comparison.groups]
    named = {f"{g.game}, {g.label}": found for g, found in zip(comparison.groups, matches, strict=True) if found}

    data = {
        **vars(comparison),
        "groups": [vars(group) | {"matches": found} for group, found in zip(comparison.groups, matches, strict=True)],
        **{name: getattr(args, name) for name in ("steps", "top", "levels", "seed")},
    }
    figures = {"curves": plot_curves(comparison), "scores": plot_scores(comparison)}
    parts: list[Table | str] = [*_score_tables(comparison), _SOURCES[comparison.score], *comparison.notes, ""]
    if named:
        figures["matches"] = plot_matches(named)
        parts += [_match_table(name, found) for name, found in named.items()]
        parts.append(
            "Each cell: the mean |r| with its partners (what chance reaches), and the pairs in which it recurs."
        )
    else:
        (out / "matches.png").unlink(missing_ok=True)  # an earlier comparison's
        parts += ["Matching eigenvectors needs two seeds of a bilinear agent."] * bool(args.top)
    return Output(data, [*parts, save_results(out, data, figures)])


def _matches(group: Group, args: argparse.Namespace) -> list[Match]:
    if not args.top or len(group.runs) < 2 or group.label.partition(",")[0] != "bilinear":
        return []
    check_range("the number of seeds to match (--top 0 skips that)", len(group.runs), 2, MAX_AGENTS)
    agents = [load(folder).to(args.device) for folder in group.runs]
    frames = wandering_frames(ProcGen.of(agents[0]), args.levels, args.seed)
    return match_eigenvectors(agents, frames, top=args.top, seed=args.seed)


def _shown(estimate: Estimate | None) -> str:
    if estimate is None or math.isnan(estimate.mean):
        return "none"
    return f"{estimate.mean:.2f}" if math.isnan(estimate.low) else f"{estimate:.2f}"


def _score_tables(comparison: Comparison) -> list[Table]:
    rows = [
        (
            group.game,
            group.label,
            len(group.runs),
            f"{group.scored_at:,}",
            *map(_shown, (group.score, group.normalised)),
        )
        for group in comparison.groups
    ]
    columns = ("game", "agent", "seeds", "at step", "score", "normalised")
    tables = [table("Mean scores, with 95% bootstrap intervals over seeds", columns, rows)]
    overall = [(label, _shown(estimate)) for label, estimate in comparison.iqm.items()]
    if comparison.difference is not None:
        overall.append((" − ".join(comparison.iqm), _shown(comparison.difference)))
    title = f"Interquartile mean of normalised scores: {', '.join(comparison.games)}"
    return [*tables, table(title, ("agent", "IQM"), overall)] if overall else tables


def _match_table(name: str, matches: Sequence[Match]) -> Table:
    def cell(found: Sequence[Match]) -> str:
        sizes = f"{mean(match.correlation for match in found):.2f} ({mean(match.chance for match in found):.2f})"
        return f"{sizes} {sum(match.recurs for match in found)}/{len(found)}"

    cells: dict[str, dict[int, list[Match]]] = defaultdict(lambda: defaultdict(list))
    for match in matches:
        cells[match.direction][match.eigenvector].append(match)
    rows = [(direction, *map(cell, found.values())) for direction, found in cells.items()]
    columns = ["", *(f"eigenvector {i}" for i in cells["value"])]
    return table(f"Eigenvectors of fc that recur between seeds: {name}", columns, rows)
