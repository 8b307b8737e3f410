"""The strongest connections behind a decision."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch

from bimpala.eigen import Split
from bimpala.envs.base import Frame
from bimpala.errors import check_range
from bimpala.viz.eigenfilters import MAX_PANELS, mark_cell
from bimpala.viz.style import NEGATIVE, NEUTRAL, POSITIVE, grid, show_frame


def plot_connections(splits: Sequence[Split], frame: Frame, *, count: int = 4) -> Figure:
    """A column for each split of a `trace`, whose bars sum to the number above them.

    "j:i" is eigenfilter i of direction j. An arrow leads from the strongest term to the split of its
    pre-activation, and the frame below shows where that term peaks.
    """
    check_range("count", count, 1, MAX_PANELS)
    figure, axes = grid(2, len(splits), (2.05, 1.9), height_ratios=(1.3, 1))
    for column, split in enumerate(splits):
        axis, strongest = axes[0, column], split.strongest(count)
        parts = {f"{j}:{i}": float(split.terms[j, i]) for j, i in strongest}
        if others := split.terms.numel() - len(parts):
            parts[f"{others:,} more"] = float(split.terms.sum()) - sum(parts.values())
        parts |= {name: value for name, value in (("skip", split.skip), ("offset", split.offset)) if value}
        colours = [POSITIVE if value > 0 else NEGATIVE for value in parts.values()][: len(strongest)]
        axis.barh(list(parts), list(parts.values()), color=colours + [NEUTRAL] * (len(parts) - len(colours)))
        for y, value in enumerate(parts.values()):
            axis.annotate(f"{value:+.3g}", (max(value, 0), y), (2, 0), textcoords="offset points", va="center", size=7)
        low, high = min(0, *parts.values()), max(0, *parts.values())
        axis.set(xlim=(low, high + 0.55 * (high - low or 1)), ylim=(count + 2.5, -0.6), xticks=[])
        axis.axvline(0, color="black", linewidth=0.6)
        axis.tick_params(length=0, labelsize=8)
        axis.spines[:].set_visible(False)
        what = "activation of {}:{}".format(*splits[column - 1].strongest(1)[0]) if column else "output"
        axis.set_title(f"{what} = {split.total:+.3g}\nfrom {split.site}", fontsize=8)
        if column:
            before = axes[0, column - 1]
            ends = ((1, 0), (-0.2, 1.1), before.get_yaxis_transform(), axis.transAxes)
            figure.add_artist(ConnectionPatch(*ends, arrowstyle="->", color=NEUTRAL, in_layout=False))
        show_frame(axes[1, column], np.asarray(frame))
        mark_cell(axes[1, column], split.peaks[strongest[0]].tolist(), split.grid, split.geometry)
    return figure
