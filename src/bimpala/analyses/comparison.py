"""The command `compare`."""

from collections.abc import Sequence

from bimpala.analyses.results import Analysis, save
from bimpala.analyses.subject import Device
from bimpala.compare import Group, Match, compare_runs, match_eigenvectors
from bimpala.compare.matching import MAX_AGENTS, MAX_FRAMES, MAX_TOP, MIN_FRAMES, wandering_frames
from bimpala.devices import find_device
from bimpala.envs import ProcGen
from bimpala.errors import check_range, integer
from bimpala.paths import PathLike, as_path
from bimpala.run import load
from bimpala.viz.comparison import plot_curves, plot_matches, plot_scores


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
) -> Analysis:
    """Compare runs by game and gate: learning curves, scores with intervals over seeds, and eigenvectors that recur.

    The `result` is a `compare.Comparison`.
    """
    top, levels = integer("top", top, 0, MAX_TOP), integer("levels", levels, MIN_FRAMES, MAX_FRAMES)
    where, comparison = find_device(device or "cpu"), compare_runs(runs, score=score, steps=steps, seed=seed)
    as_path(out).mkdir(parents=True, exist_ok=True)  # a wrong path fails now, not after the matching

    def matches(group: Group) -> list[Match]:
        if not top or len(group.runs) < 2 or group.label.partition(",")[0] != "bilinear":
            return []
        check_range("the number of seeds to match (--top 0 skips that)", len(group.runs), 2, MAX_AGENTS)
        agents = [load(folder).to(where) for folder in group.runs]
        return match_eigenvectors(agents, wandering_frames(ProcGen.of(agents[0]), levels, seed), top=top, seed=seed)

    groups = [vars(group) | {"matches": matches(group)} for group in comparison.groups]
    data = vars(comparison) | {"groups": groups, "steps": steps, "top": top, "levels": levels, "seed": seed}
    figures = {"curves": lambda: plot_curves(comparison), "scores": lambda: plot_scores(comparison)}
    if named := {f"{group['game']}, {group['label']}": group["matches"] for group in groups if group["matches"]}:
        figures["matches"] = lambda: plot_matches(named)
    return save("compare", as_path(out), data, comparison, figures)
