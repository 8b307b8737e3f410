"""The colours and layout that all figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bimpala.envs.geometry import WHOLE_FRAME, Geometry, Landmarks
from bimpala.viz.observations import named_numbers, picture
from bimpala.viz.png import Picture

POSITIVE, NEGATIVE, SIGNED = "#c2410c", "#1d4ed8", "RdBu_r"  # red and blue mean a number's sign, and nothing else
MAIN, CONTROL, NEUTRAL = "#0f766e", "#c084fc", "#6b7280"  # what is tested, what it is set against, and the rest
PALETTE = (MAIN, "#7e22ce", "#ca8a04", "#65a30d", "black", "#ec8fd0", "#78350f", "#22d3ee", NEUTRAL)
CHEESE = "#facc15"
_LONGEST_NAME = 18  # letters that fit beside a number


def grid(rows: int, columns: int, size: tuple[float, float] = (3.6, 2.8), **options: Any) -> tuple[Figure, np.ndarray]:
    """A figure with a 2-D array of axes, each `size` inches. It bypasses pyplot, so it needs no screen or closing."""
    figure = Picture(figsize=(columns * size[0], rows * size[1]), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for axis in axes.flat:
        axis.set_prop_cycle(color=PALETTE)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def show_frame(
    axis: Axes, frame: np.ndarray, title: str = "", geometry: Geometry = WHOLE_FRAME, names: Sequence[str] = ()
) -> None:
    """Draw the part of a frame that an agent sees, with sharp pixels. A short vector is a list, under its `names`."""
    if numbers := named_numbers(np.asarray(frame), names):
        _list_numbers(axis, numbers)
    else:
        axis.imshow(picture(frame), interpolation="nearest")
    if margin := geometry.margin:
        axis.set(xlim=(margin - 0.5, 63.5 - margin), ylim=(63.5 - margin, margin - 0.5))
    axis.set_title(title, fontsize=9, parse_math=False)
    axis.set_axis_off()


def _list_numbers(axis: Axes, numbers: Sequence[tuple[str, float]]) -> None:
    style: dict[str, Any] = {"va": "center", "fontsize": min(8, 80 / len(numbers)), "parse_math": False}
    for row, (name, value) in enumerate(numbers):
        axis.axhspan(row - 0.45, row + 0.45, color="#f3f2ef", lw=0)
        axis.text(0.02, row, name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…", **style)
        axis.text(0.98, row, f"{value:+.3g}", ha="right", color=NEGATIVE if value < 0 else POSITIVE, **style)
    axis.set(xlim=(0, 1), ylim=(max(len(numbers), 6) - 0.5, -0.5), box_aspect=1)


def pale(frame: np.ndarray) -> np.ndarray:
    return (picture(frame).mean(axis=2, keepdims=True).repeat(3, axis=2) / 2 + 127).astype(np.uint8)


def mark(axis: Axes, landmarks: Landmarks | None) -> None:
    """A ring for the mouse and a star for the cheese."""
    styles = {"mouse": ("o", "none", 8), "cheese": ("*", CHEESE, 10)}
    for name, (x, y) in (landmarks or {}).items():
        shape, fill, size = styles[name]
        axis.plot(x, y, shape, markerfacecolor=fill, color="black", markersize=size, scalex=False, scaley=False)
