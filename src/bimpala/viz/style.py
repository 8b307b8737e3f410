"""The colours and layout that all figures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bimpala.envs.geometry import WHOLE_FRAME, Geometry, Landmarks
from bimpala.viz.observations import picture
from bimpala.viz.png import Picture

POSITIVE, NEGATIVE, SIGNED = "#c2410c", "#1d4ed8", "RdBu_r"  # red and blue mean a number's sign, and nothing else
MAIN, CONTROL, NEUTRAL = "#0f766e", "#c084fc", "#6b7280"  # what is tested, what it is set against, and the rest
PALETTE = (MAIN, "#7e22ce", "#ca8a04", "#65a30d", "black", "#ec8fd0", "#78350f", "#22d3ee", NEUTRAL)
CHEESE = "#facc15"


def grid(rows: int, columns: int, size: tuple[float, float] = (3.6, 2.8), **options: Any) -> tuple[Figure, np.ndarray]:
    """A figure with a 2-D array of axes, each `size` inches. It bypasses pyplot, so it needs no screen or closing."""
    figure = Picture(figsize=(columns * size[0], rows * size[1]), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for axis in axes.flat:
        axis.set_prop_cycle(color=PALETTE)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def show_frame(axis: Axes, frame: np.ndarray, title: str = "", geometry: Geometry = WHOLE_FRAME) -> None:
    """Draw the part of a frame that an agent sees, with sharp pixels and no axes."""
    axis.imshow(picture(frame), interpolation="nearest")
    if margin := geometry.margin:
        axis.set(xlim=(margin - 0.5, 63.5 - margin), ylim=(63.5 - margin, margin - 0.5))
    axis.set_title(title, fontsize=9, parse_math=False)
    axis.set_axis_off()


def pale(frame: np.ndarray) -> np.ndarray:
    return (picture(frame).mean(axis=2, keepdims=True).repeat(3, axis=2) / 2 + 127).astype(np.uint8)


def mark(axis: Axes, landmarks: Landmarks | None) -> None:
    """A ring for the mouse and a star for the cheese."""
    styles = {"mouse": ("o", "none", 8), "cheese": ("*", CHEESE, 10)}
    for name, (x, y) in (landmarks or {}).items():
        shape, fill, size = styles[name]
        axis.plot(x, y, shape, markerfacecolor=fill, color="black", markersize=size, scalex=False, scaley=False)
