"""A circuit's graph: a column for each layer, a tile for each node, and a line for each strong edge."""

import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch, PathPatch, Rectangle
from matplotlib.path import Path

from bimpala.eigen import Circuit
from bimpala.eigen.circuits.graph import BIASES, OUTPUT, PIXELS, REMAINDER, Node
from bimpala.eigen.circuits.regions import place_in_words
from bimpala.envs.maze import Maze
from bimpala.viz.pixel_maps import lay_over
from bimpala.viz.style import NEGATIVE, NEUTRAL, POSITIVE

Point = tuple[float, float]
_ACROSS, _DOWN = 2.1, 1.62  # from one tile to the next, where a tile's side is 1
_FAINTEST, _WIDEST = 0.03, 9  # an edge's least share of the strongest, and the strongest's width in points
_PLACE = "#ff2bd6"
_TEXT: dict[str, Any] = {"ha": "center", "parse_math": False, "zorder": 5}
_BACKING = {"facecolor": "white", "linewidth": 0, "alpha": 0.8, "pad": 0.6}


def graph_size(found: Circuit) -> tuple[float, float]:
    """Its width and height, in tiles' sides."""
    columns = _columns(found)
    return (len(columns) + 2) * _ACROSS, max([2, *map(len, columns.values())]) * _DOWN + 0.55


def draw_graph(axis: Axes, found: Circuit, maze: Maze | None) -> None:
    columns = _columns(found)
    width, height = graph_size(found)
    middle = (height + 0.4) / 2
    sources = [name for name in (PIXELS, BIASES, REMAINDER) if any(source == name for source, _ in found.flows)]
    names = [sources, *([node.name for node in nodes] for nodes in columns.values()), [OUTPUT]]
    places: dict[str, Point] = {}
    for i, column in enumerate(names):
        step = _DOWN if i else min(_DOWN, (height - 1.5) / max(len(column) - 1, 1))
        places |= {
            name: ((i + 0.5) * _ACROSS, middle + (j - (len(column) - 1) / 2) * step) for j, name in enumerate(column)
        }

    _edges(axis, found, places)
    maps = found.pixels_of([node.name for node in found.kept])
    for i, (site, nodes) in enumerate(columns.items(), 1):
        axis.text((i + 0.5) * _ACROSS, 0.12, site.removesuffix(".gate"), size=11, color=NEUTRAL, va="center", **_TEXT)
        for node in nodes:
            _node(axis, found, node, places[node.name], maps[node.name].numpy(), maze)
    others = sum(found.counts.values()) - len(found.kept)
    words = {
        PIXELS: "the pixels,\nby the skip path" if found.pixels.ndim == 2 else "the inputs",
        BIASES: "biases",
        REMAINDER: f"remainder:\nthe other\n{others:,} nodes",
        OUTPUT: f"{textwrap.fill(found.decision.label, 13)}\n{found.output:+.3g}",
    }
    for name in (*sources, OUTPUT):
        _box(axis, places[name], words[name], bold=name == OUTPUT)
    axis.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    axis.set_axis_off()
    axis.set_title(_caption(found), fontsize=11)


def _caption(found: Circuit) -> str:
    placed = any(node.place for node in found.kept)
    node = "one filter at one place (pink box)" if placed else "one filter"
    return (
        f"The nodes that carry most. Each is {node}, with what it reads and what it adds.\n"
        "A wider line carries more: red for, blue against. Faint lines are left out."
    )


def _columns(found: Circuit) -> dict[str, list[Node]]:
    columns = defaultdict(list)
    for node in found.kept:
        columns[node.site].append(node)
    return {site: columns[site] for site in found.counts if site in columns}


def _edges(axis: Axes, found: Circuit, places: dict[str, Point]) -> None:
    strongest = max(map(abs, found.flows.values()), default=0)
    for (source, target), flow in sorted(found.flows.items(), key=lambda edge: -abs(edge[1])):
        share = abs(flow) / (strongest or 1)
        if share < _FAINTEST:
            break
        (x0, y0), (x1, y1) = places[source], places[target]
        bend = _ACROSS / 2
        points = [(x0 + 0.5, y0), (x0 + 0.5 + bend, y0), (x1 - 0.5 - bend, y1), (x1 - 0.5, y1)]
        curve = Path(points, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4])
        colour = POSITIVE if flow > 0 else NEGATIVE
        alpha = 0.18 if source == REMAINDER else 0.6
        axis.add_patch(PathPatch(curve, fill=False, color=colour, alpha=alpha, linewidth=max(_WIDEST * share, 0.5)))


def _box(axis: Axes, place: Point, words: str, bold: bool) -> None:
    x, y = place
    height = 0.19 * (words.count("\n") + 1) + 0.1
    style = {"boxstyle": "round,pad=0.05", "facecolor": "#f3f4f6", "edgecolor": NEUTRAL, "zorder": 3}
    axis.add_patch(FancyBboxPatch((x - 0.6, y - height / 2), 1.2, height, **style))
    axis.text(x, y, words, size=10, va="center", weight="bold" if bold else "normal", **_TEXT)


def _node(axis: Axes, found: Circuit, node: Node, place: Point, pixels: np.ndarray, maze: Maze | None) -> None:
    x, y = place
    colour = POSITIVE if node.score > 0 else NEGATIVE
    if found.is_picture:
        _tile(axis, found, node, place, pixels)
    else:
        parts = "\n".join(f"{name[:14]} {part:+.2g}" for name, part in found.inputs(3, pixels).items())
        axis.text(x, y, parts, size=8, va="center", **_TEXT)
    face = "none" if found.is_picture else "white"
    axis.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=face, edgecolor=colour, linewidth=1.5, zorder=4))
    title = f"{node.filter.name}  {node.score:+.2f}"
    axis.text(x, y - 0.55, title, size=9.5, va="bottom", color=colour, weight="bold", bbox=_BACKING, **_TEXT)
    if maze is not None and node.place is not None:
        where = place_in_words(found.centre(node.site, node.place), maze)
        axis.text(x, y + 0.55, where, size=8.5, va="top", bbox=_BACKING, **_TEXT)


def _tile(axis: Axes, found: Circuit, node: Node, place: Point, pixels: np.ndarray) -> None:
    """The part of the frame that the agent sees, with the node's own pixel map and its place."""
    margin, crop = found.geometry.margin, found.geometry.crop
    left, top = place[0] - 0.5, place[1] - 0.5
    picture = lay_over(found.mean_frame, pixels)[margin : margin + crop, margin : margin + crop]
    axis.imshow(picture, extent=(left, left + 1, top + 1, top), interpolation="nearest", zorder=3)
    if node.place is not None:
        side = found.geometry.centres(found.tracer.shapes[node.site][2])[1] / crop
        x, y = ((line + 0.5 - margin) / crop for line in found.centre(node.site, node.place))
        low = np.clip([x - side / 2, y - side / 2], 0, 1)
        across, down = np.clip([x + side / 2, y + side / 2], 0, 1) - low
        corner = (left + low[0], top + low[1])
        axis.add_patch(Rectangle(corner, across, down, fill=False, edgecolor=_PLACE, linewidth=1.2, zorder=5))
