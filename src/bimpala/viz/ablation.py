"""The curves of an ablation study."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bimpala.eigen import Ablation
from bimpala.viz.style import CONTROL, MAIN, NEUTRAL, grid

_LABELS = {"solved": "share solved", "mean_return": "mean return", "mean_steps": "mean steps"}


def plot_ablation(study: Ablation) -> Figure:
    """The share solved, or else the return, and the steps against k, beside the control, the intact agent and chance.

    Args:
        study: What `eigen.ablate` gave. Bars and the band are its 95% intervals.
    """
    figure, axes = grid(1, 2, (4.2, 3.5))
    for axis, measure in zip(axes[0], study.measures, strict=True):
        _panel(axis, study, measure)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    where = ", ".join(study.sites) if len(study.sites) < 4 else f"{len(study.sites)} layers"
    limit = f", at most {study.intact.max_steps:,} steps" if study.intact.max_steps else ""
    figure.suptitle(f"{where}; {study.intact.levels:,} levels{limit}", fontsize=10, parse_math=False)
    return figure


def _panel(axis: Axes, study: Ablation, measure: str) -> None:
    intact = getattr(study.intact, measure)
    axis.axhspan(intact.low, intact.high, color=NEUTRAL, alpha=0.2, linewidth=0)
    axis.axhline(intact.mean, color=NEUTRAL, linewidth=1, label="intact")
    if study.random:
        axis.axhline(getattr(study.random, measure).mean, color="black", lw=1, ls="--", label="random actions")
    curves = [(f"top k, by {study.rank_by}", study.top, MAIN, -0.03), ("k random", study.control, CONTROL, 0.03)]
    for name, evaluations, colour, nudge in curves:
        points = {x + nudge: getattr(each, measure) for x, each in enumerate(evaluations) if each is not None}
        if points:
            means = [point.mean for point in points.values()]
            axis.plot(list(points), means, "o-", color=colour, markersize=4, label=name)
            axis.vlines(list(points), [p.low for p in points.values()], [p.high for p in points.values()], colour)
        for x, evaluation in enumerate(evaluations):
            if evaluation is None:
                place = axis.get_xaxis_transform()
                axis.text(x + 3 * nudge, 0.5, "overflows", color=colour, rotation=90, ha="center", transform=place)
    axis.set_xticks(range(len(study.keep)), [str(k) for k in study.keep])
    axis.set(xlabel=f"k, {study.kept_terms}", ylabel=_LABELS[measure], xlim=(-0.3, len(study.keep) - 0.7))
    if measure != "mean_return":  # a return may be negative
        axis.set_ylim(0, 1.03 if measure == "solved" else None)
