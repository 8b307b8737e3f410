"""A figure as a PNG file that says where its panels are, so that a narrow page can stack them."""

import io
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from PIL import Image
from PIL.PngImagePlugin import PngInfo

DPI = 130
_KEY = "Panels"


class Picture(Figure):
    """A figure that a notebook shows without pyplot or `%matplotlib inline`."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def png(figure: Figure) -> bytes:
    figure.set_dpi(DPI)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    notes = PngInfo()
    buffer = io.BytesIO()
    notes.add_text(_KEY, json.dumps(_boxes(figure, canvas)))
    Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba()).save(buffer, "PNG", pnginfo=notes)
    return buffer.getvalue()


def write_png(figure: Figure, file: Path) -> None:
    """Save a figure, with a note of where its panels are.

    Args:
        figure: Any Matplotlib figure.
        file: The PNG file to write.
    """
    file.write_bytes(png(figure))


def panels(content: bytes) -> list[list[int]]:
    """The left, top, width and height of each panel of a PNG, in pixels, and its row; in reading order."""
    noted = Image.open(io.BytesIO(content), formats=["PNG"]).info.get(_KEY, "[]")
    return [[int(x) for x in box] for box in json.loads(noted)]


def plot_image(file: Path) -> Figure:
    """A saved figure, at its own size.

    Args:
        file: A PNG file.
    """
    with Image.open(file, formats=["PNG"]) as image:
        figure = Picture(figsize=(image.width / DPI, image.height / DPI), dpi=DPI)
        axis = figure.add_axes((0, 0, 1, 1))
        axis.imshow(image, interpolation="none")
    axis.set_axis_off()
    return figure


def _boxes(figure: Figure, canvas: FigureCanvasAgg) -> list[list[int]]:
    drawn = {axis: axis.get_tightbbox(canvas.get_renderer()) for axis in figure.axes if axis.has_data() or axis.texts}
    boxes: dict[Any, Any] = {axis: box for axis, box in drawn.items() if axis.get_subplotspec()}
    for bar in drawn.keys() - boxes.keys():  # a colour bar joins the panel beside it
        beside = min(boxes, key=lambda axis: math.dist(axis.bbox.max, bar.bbox.max))
        boxes[beside] = Bbox.union([boxes[beside], bar.get_tightbbox() or bar.bbox])
    rows = [(legend.get_window_extent(), -1) for legend in figure.legends]
    rows += [(box, axis.get_subplotspec().rowspan.start) for axis, box in boxes.items()]
    top = figure.bbox.height
    return [[*map(round, (b.x0 - 2, top - b.y1 - 2, b.width + 4, b.height + 4)), row] for b, row in rows]
