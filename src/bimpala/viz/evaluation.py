"""How well players did, measure by measure."""

import math
from collections.abc import Mapping

from matplotlib.figure import Figure

from bimpala.display import estimate
from bimpala.results.intervals import Estimate
from bimpala.viz.style import CONTROL, MAIN, grid


def plot_evaluation(players: Mapping[str, Mapping[str, Estimate]], title: str = "") -> Figure:
    """A panel for each measure, with each player's mean and 95% interval.

    Args:
        players: By each player's name, its estimate of each measure. The first is set against the others.
        title: The figure's.
    """
    measures = list(next(iter(players.values())))
    figure, (axes,) = grid(1, len(measures), (3.0, 1.2 + 0.6 * len(players)), sharey=True)
    for axis, measure in zip(axes, measures, strict=True):
        for row, estimates in enumerate(players.values()):
            found = estimates[measure]
            colour = CONTROL if row else MAIN
            axis.barh(row, found.mean, 0.4, color=colour)
            if not math.isnan(found.low):
                axis.hlines(row, found.low, found.high, "black")
            axis.text(0.02, row - 0.27, estimate(found, ".2f"), fontsize=9, transform=axis.get_yaxis_transform())
        axis.set_xlabel(measure, parse_math=False)
    axes[0].set_yticks(range(len(players)), list(players))
    axes[0].set_ylim(len(players) - 0.6, -0.6)
    figure.suptitle(title, fontsize=10, parse_math=False, wrap=True)
    return figure
