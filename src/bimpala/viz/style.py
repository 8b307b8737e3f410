"""The colours and layout that all figures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bimpala.geometry import WHOLE_FRAME, Geometry
from bimpala.viz.observations import picture

POSITIVE, NEGATIVE, NEUTRAL = "#c2410c", "#1d4ed8", "#6b7280"
SIGNED = "RdBu_r"  # red for positive and blue for negative, like the two colours above


def grid(rows: int, columns: int, size: tuple[float, float] = (3.6, 2.8), **options: Any) -> tuple[Figure, np.ndarray]:
    """A figure with a 2-D array of axes, each `size` inches. It bypasses pyplot, so it needs no screen or closing."""
    figure = Figure(figsize=(columns * size[0], rows * size[1]), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def show_frame(axis: Axes, frame: np.ndarray, title: str = "", geometry: Geometry = WHOLE_FRAME) -> None:
    """Draw the part of a frame that an agent sees, with sharp pixels and no axes."""
    axis.imshow(picture(frame), interpolation="nearest")
    if margin := geometry.margin:
        axis.set(xlim=(margin - 0.5, 63.5 - margin), ylim=(63.5 - margin, margin - 0.5))
    axis.set_title(title, fontsize=9, parse_math=False)
    axis.set_axis_off()
