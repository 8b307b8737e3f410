"""The curves of an ablation study."""

from matplotlib.figure import Figure

from bimpala.eigen import Ablation
from bimpala.viz.style import CONTROL, MAIN, NEUTRAL, grid


def plot_ablation(study: Ablation) -> Figure:
    """Share solved and mean steps against k, with 95% intervals, beside the control, the intact agent and chance."""
    figure, axes = grid(1, 2, (4.2, 3.5))
    curves = [(f"top k, by {study.rank_by}", study.top, MAIN, -0.03), ("k random", study.control, CONTROL, 0.03)]
    terms = "eigenvectors" if study.sites == ("fc",) else "eigenfilters"
    for axis, measure, label in zip(axes[0], ("solved", "mean_steps"), ("share solved", "mean steps"), strict=True):
        intact = getattr(study.intact, measure)
        axis.axhspan(intact.low, intact.high, color=NEUTRAL, alpha=0.2, linewidth=0)
        axis.axhline(intact.mean, color=NEUTRAL, linewidth=1, label="intact")
        if study.random:
            axis.axhline(getattr(study.random, measure).mean, color="black", lw=1, ls="--", label="random actions")
        for name, evaluations, colour, nudge in curves:
            points = {x + nudge: getattr(e, measure) for x, e in enumerate(evaluations) if e is not None}
            if points:
                means = [point.mean for point in points.values()]
                axis.plot(list(points), means, "o-", color=colour, markersize=4, label=name)
                axis.vlines(list(points), [p.low for p in points.values()], [p.high for p in points.values()], colour)
            for x in (x for x, evaluation in enumerate(evaluations) if evaluation is None):
                place = axis.get_xaxis_transform()
                axis.text(x + 3 * nudge, 0.5, "overflows", color=colour, rotation=90, ha="center", transform=place)
        axis.set_xticks(range(len(study.keep)), [str(k) for k in study.keep])
        each = f"{'centred ' * study.centred}{study.basis.removesuffix('s')}"
        axis.set(xlabel=f"k, {terms} kept for each {each}", ylabel=label, xlim=(-0.3, len(study.keep) - 0.7))
        axis.set_ylim(0, 1.03 if measure == "solved" else None)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    where = ", ".join(study.sites) if len(study.sites) < 4 else f"{len(study.sites)} layers"
    figure.suptitle(f"{where}; {len(study.intact.episodes):,} levels", fontsize=10, parse_math=False)
    return figure
