"""The figure of the circles example."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int
from matplotlib.figure import Figure

from bimpala.viz.style import SIGNED, grid

_CLASS_COLOURS = np.array(["#0f766e", "#a16207"])
_STAR = {"marker": "*", "s": 220, "color": "#facc15", "edgecolors": "black", "zorder": 3}


def plot_circles(
    points: Float[np.ndarray, "point 2"],
    labels: Int[np.ndarray, " point"],
    side: Float[np.ndarray, " side"],
    chance: Float[np.ndarray, "side side"],
    tests: Float[np.ndarray, "test 2"],
    attention: Mapping[str, Float[np.ndarray, "test point"]],
) -> Figure:
    """A row for each test point: the data and the decision boundary, then each layer's standardised attention.

    Args:
        points: The training points.
        labels: Their classes, 0 or 1.
        side: The coordinates of a square grid, along either axis.
        chance: The probability of class 1 on that grid.
        tests: The points whose attention is drawn.
        attention: By layer, each test point's attention on each training point.
    """
    figure, axes = grid(len(tests), 1 + len(attention), (2.6, 2.5), sharex=True, sharey=True)
    for i, (row, test) in enumerate(zip(axes, tests, strict=True)):
        row[0].scatter(*points.T, c=_CLASS_COLOURS[labels], s=5)
        for axis, values in zip(row[1:], attention.values(), strict=True):
            dots = axis.scatter(*points.T, c=values[i], s=9, cmap=SIGNED, vmin=-2.5, vmax=2.5, edgecolors="0.8", lw=0.2)
        for axis in row:
            axis.contour(side, side, chance, [0.5], colors="black", linewidths=0.8)
            axis.scatter(*test, **_STAR)
            axis.set_aspect("equal")
    for axis, title in zip(
        axes[0], ("data and boundary", *(f"attention at {name}" for name in attention)), strict=True
    ):
        axis.set_title(title, fontsize=10)
    figure.colorbar(dots, ax=axes, shrink=0.6, label="attention of ★ on a training point (σ)")
    return figure
