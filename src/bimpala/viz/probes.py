"""Figures of probes: scores by site, the protocol's steps, and the causal tests."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bimpala import eigen
from bimpala.display.words import CONTROL_NAMES, SCORES
from bimpala.errors import InputError
from bimpala.probes import Decomposition, Effect, Explanation, ProbeTable
from bimpala.probes.table import CONTROLS
from bimpala.viz.eigenfilters import show_map
from bimpala.viz.style import CONTROL, MAIN, NEGATIVE, NEUTRAL, POSITIVE, SIGNED, grid, mark, show_frame

_LOADED = "a loaded explanation cannot draw this figure: use `plot(name)` of what `analyses.load` returned"


def plot_probes(table: ProbeTable) -> Figure:
    """F1, or R², at each site, with the controls.

    Args:
        table: As `probe_sites` returns it.
    """
    sites = list(table.sites)
    figure, ((axis,),) = grid(1, 1, (4.6, 1.7 + 0.2 * len(sites)))
    score = table.score_names[0]
    axis.plot([site.scores[score] for site in table.sites.values()], sites, "o-", color=MAIN, label="the agent")
    for control, style, colour in zip(CONTROLS, (".:", ".-", "|--"), (NEUTRAL, CONTROL, "black"), strict=True):
        scores = [site.controls[control][score] for site in table.sites.values()]
        axis.plot(scores, sites, style, color=colour, label=CONTROL_NAMES[control])
    axis.set_yticks(sites, sites, fontsize=9, parse_math=False)
    axis.set(xlabel=f"{SCORES[score]} on levels that the probe has not seen", xlim=(min(0, axis.get_xlim()[0]), 1.04))
    axis.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_singular_values(found: Decomposition) -> Figure:
    """The probe's singular values, and the variance that they explain (the paper's Figure 5).

    Args:
        found: As `decompose_probe` returns it.
    """
    figure, ((left, right),) = grid(1, 2)
    count = np.arange(1, len(found.singular_values) + 1)
    left.bar(count - 1, found.singular_values, color=MAIN)
    left.set(xlabel="component j", ylabel="singular value")
    right.plot(count, found.explained_variance.cumsum(dim=0), ".-", color=MAIN)
    right.axhline(0.9, color=NEUTRAL, linestyle=":")
    right.set(xlabel=f"components ({found.components_for_90} hold 90%)", ylabel="variance explained", ylim=(0, 1.03))
    for axis in (left, right):
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def plot_singular_spectra(result: Explanation) -> Figure:
    """The gate's eigenvalues along the first singular channel, along each, and along single channels (Figure 6).

    Args:
        result: As `explain` returns it. A loaded one cannot draw this, but its folder holds the picture.
    """
    if result.channel_values is None:
        raise InputError(_LOADED)
    figure, ((first, each, single),) = grid(1, 3)
    values = np.array(result.spectra)
    first.bar(range(values.shape[1]), values[0], color=np.where(values[0] > 0, POSITIVE, NEGATIVE))
    first.set(title="first singular channel", xlabel="eigenfilter, numbered by |λ|", ylabel="λ")
    limit = np.abs(values).max()
    image = each.imshow(values, cmap=SIGNED, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    figure.colorbar(image, ax=each)
    each.set(title="every singular channel", xlabel="eigenfilter, numbered by |λ|", ylabel="component j")
    each.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for column in result.channel_values.T.numpy():
        single.bar(range(len(column)), column, color=np.where(column > 0, POSITIVE, NEGATIVE))
    single.set(title="single channels", xlabel="channel", ylabel="λ")
    return figure


def plot_ranking(found: Decomposition, *, k: int = 16, by: str = "contribution") -> Figure:
    """Importance against measured contribution, and the overlap of the top k eigenfilters.

    Args:
        found: As `decompose_probe` returns it.
        k: How many eigenfilters to mark.
        by: Their ranking: contribution or importance.
    """
    figure, ((scatter, matrix),) = grid(1, 2, (4.4, 3.7))
    j, i = found.ranking(by)[:k].T
    scatter.plot(found.importance.flatten(), found.contributions.flatten(), ".", color=NEUTRAL, markersize=3)
    scatter.plot(found.importance[j, i], found.contributions[j, i], "o", color=MAIN, markersize=4)
    scatter.set(xlabel="importance sλ", ylabel="contribution to the gap", title=f"top {len(j)} by {by}")
    top = found.top(k, by=by)
    figure.colorbar(matrix.imshow(eigen.overlap(top, top), cmap="Greys", vmin=0, vmax=1), ax=matrix)
    names = [f"{component}, {term}" for component, term in zip(j.tolist(), i.tolist(), strict=True)]
    matrix.set_xticks(range(len(j)), names, rotation=90, fontsize=8)
    matrix.set_yticks(range(len(j)), names, fontsize=8)
    matrix.set(title="their overlap, |cosine|", ylabel="component, eigenfilter")
    return figure


def plot_activations(result: Explanation) -> Figure:
    """λ (f∗X)² of the top positive and negative eigenfilter, with the concept, without, and between (Figure 3).

    Args:
        result: As `explain` returns it. A loaded one cannot draw this, but its folder holds the picture.
    """
    pair = result.illustration
    if pair is None:
        raise InputError(_LOADED)
    figure, axes = grid(3, 1 + len(pair.maps), (2.7, 2.3))
    present, absent = pair.frames
    rows = ("with the concept", "without", "difference")
    difference = np.maximum(present, absent) - np.minimum(present, absent)
    for axis, frame, row in zip(axes[:, 0], (present, absent, difference), rows, strict=True):
        show_frame(axis, frame, row, pair.geometry)
    marks = (*pair.landmarks, pair.landmarks[0])
    for column, (sign, maps) in zip(axes.T[1:], pair.maps.items(), strict=True):
        shown = [*maps, maps[0] - maps[1]]
        for axis, values, scale, row, own in zip(column, shown, (maps, maps, shown[2]), rows, marks, strict=True):
            image = show_map(axis, values, float(scale.abs().max()), pair.geometry)
            mark(axis, own)
            figure.colorbar(image, ax=axis).ax.tick_params(labelsize=8)
            if values.numel() == 1:  # fc has no map, only a number
                axis.text(32, 32, f"{values.item():.3g}", ha="center", va="center", backgroundcolor="white")
            axis.set(xticks=[], yticks=[])
            axis.spines[:].set_visible(True)
            axis.set_title(f"top {sign}, {row}", fontsize=9)
    return figure


def plot_interventions(effects: Sequence[Effect]) -> Figure:
    """Each measure before the intervention, after it, and after a random one, with 95% intervals.

    Args:
        effects: The causal tests, such as an explanation's `interventions`.
    """
    columns = min(len(effects), 4)
    figure, axes = grid(-(-len(effects) // columns), columns, (3.2, 3.0))
    for axis, effect in zip(axes.flat, effects, strict=False):
        estimates = (effect.baseline, effect.treated, effect.control)
        axis.bar(
            ["before", "after", "after a\nrandom one"], [e.mean for e in estimates], color=[NEUTRAL, MAIN, CONTROL]
        )
        axis.vlines(range(3), [e.low for e in estimates], [e.high for e in estimates], color="black")
        axis.set_title(effect.title.replace(": ", ":\n"), fontsize=9)
        axis.text(0.5, 0.93, effect.verdict, fontweight="bold", fontsize=10, ha="center", transform=axis.transAxes)
        axis.margins(y=0.2)
    for axis in axes.flat[len(effects) :]:
        axis.set_axis_off()
    return figure
