"""The strongest connections behind a decision."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bimpala.eigen import Split
from bimpala.envs.base import Frame
from bimpala.errors import check_range
from bimpala.viz.eigenfilters import MAX_PANELS, mark_cell
from bimpala.viz.style import NEGATIVE, POSITIVE, grid, show_frame


def plot_connections(splits: Sequence[Split], frame: Frame, *, count: int = 4) -> Figure:
    """For each split of a `trace`: bars that sum to the number above them, and where in the frame the first peaks.

    Each split takes apart the strongest eigenfilter of the one before it.

    Args:
        splits: What `eigen.trace` gave.
        frame: The one that it was given.
        count: How many eigenfilters of each split get a bar of their own.
    """
    check_range("count", count, 1, MAX_PANELS)
    across = min(len(splits), 2)
    figure, axes = grid(
        -(-len(splits) // across), 2 * across, (2.6, 0.9 + 0.22 * (count + 3)), width_ratios=(5, 2) * across
    )
    for axis in axes.flat[2 * len(splits) :]:
        axis.set_axis_off()
    for place, (split, (axis, picture)) in enumerate(zip(splits, axes.reshape(-1, 2), strict=False)):
        _bars(axis, _parts(split, count), count)
        what = f"The activation of {place}'s first bar" if place else "The output"
        axis.set_title(f"{place + 1}. {what} is {split.total:+.3g},\nfrom {split.site}:", fontsize=10, loc="right")
        title = "" if split.grid == (1, 1) else "where the first\nbar peaks"
        show_frame(picture, np.asarray(frame), title, split.geometry)
        mark_cell(picture, split.peaks[split.strongest(1)[0]].tolist(), split.grid, split.geometry)
    return figure


def _parts(split: Split, count: int) -> dict[str, float]:
    """By name, the numbers that sum to a split's total."""
    kind = "eigenvector" if split.grid == (1, 1) else "eigenfilter"
    parts = {}
    for direction, term in split.strongest(count):
        name = f"{kind} {term} of direction {direction}" if len(split.terms) > 1 else f"{kind} {term}"
        parts[name] = float(split.terms[direction, term])
    if others := split.terms.numel() - len(parts):
        parts[f"{others:,} more"] = float(split.terms.sum()) - sum(parts.values())
    return parts | {name: value for name, value in (("the skip path", split.skip), ("bias", split.offset)) if value}


def _bars(axis: Axes, parts: dict[str, float], count: int) -> None:
    axis.barh(list(parts), list(parts.values()), color=[POSITIVE if x > 0 else NEGATIVE for x in parts.values()])
    for y, value in enumerate(parts.values()):
        axis.annotate(f"{value:+.3g}", (max(value, 0), y), (2, 0), textcoords="offset points", va="center", size=9)
    low, high = min(0, *parts.values()), max(0, *parts.values())
    axis.set(xlim=(low, high + 0.6 * (high - low or 1)), ylim=(count + 2.5, -0.6), xticks=[])
    axis.axvline(0, color="black", linewidth=0.6)
    axis.tick_params(length=0, labelsize=9)
    axis.spines[:].set_visible(False)
