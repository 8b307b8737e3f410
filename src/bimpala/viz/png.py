"""A figure as a PNG file that says where its panels are, so that a narrow page can stack them."""

import io
import json
import math

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from PIL.PngImagePlugin import PngInfo

DPI = 130
_KEY = "Panels"


def png(figure: Figure) -> bytes:
    figure.set_dpi(DPI)
    canvas, notes, buffer = FigureCanvasAgg(figure), PngInfo(), io.BytesIO()
    canvas.draw()
    notes.add_text(_KEY, json.dumps(_boxes(figure, canvas)))
    Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba()).save(buffer, "PNG", pnginfo=notes)
    return buffer.getvalue()


def panels(content: bytes) -> list[list[int]]:
    """The left, top, width and height of each panel of a PNG, in pixels and in reading order."""
    noted = Image.open(io.BytesIO(content), formats=["PNG"]).info.get(_KEY, "[]")
    return [[int(x) for x in box] for box in json.loads(noted)]


def _boxes(figure: Figure, canvas: FigureCanvasAgg) -> list[list[int]]:
    drawn = [axis for axis in figure.axes if axis.has_data() or axis.texts]
    ordered = [axis for axis in drawn if axis.get_subplotspec()]
    for bar in (axis for axis in drawn if not axis.get_subplotspec()):  # a colour bar follows the panel beside it
        beside = min(ordered, key=lambda axis: math.dist(axis.bbox.max, bar.bbox.max))
        ordered.insert(ordered.index(beside) + 1, bar)
    boxes = (each.get_tightbbox(canvas.get_renderer()) for each in (*figure.legends, *ordered))
    height = figure.bbox.height
    return [[round(x) for x in (b.x0 - 2, height - b.y1 - 2, b.width + 4, b.height + 4)] for b in boxes if b]
