"""A circuit's graph: a column for each layer, a tile for each node, and a line for each strong edge."""

import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.bezier import BezierSegment
from matplotlib.patches import FancyBboxPatch, PathPatch, Rectangle
from matplotlib.path import Path

from bimpala.eigen import Circuit
from bimpala.eigen.circuits.graph import BIASES, OUTPUT, PIXELS, REMAINDER, Edge, Node
from bimpala.viz.pixel_maps import lay_over
from bimpala.viz.style import NEGATIVE, NEUTRAL, POSITIVE

Point = tuple[float, float]
_ACROSS, _DOWN = 1.85, 1.5  # from one tile to the next, where a tile's side is 1
_HALF = 0.58  # from a tile's centre to where its lines end
_LEAST_SHARE = 0.2  # of its target's inflow, for a line to be drawn
_WIDEST = 8  # points
_LEAST_WINDOW = 20  # pixels
_PLACE = "#ff2bd6"
_MARKS = {"mouse": "o", "cheese": "D"}
_TEXT: dict[str, Any] = {"ha": "center", "parse_math": False, "zorder": 5}
_BACKING = {"facecolor": "white", "linewidth": 0, "alpha": 0.8, "pad": 0.6}


def graph_size(found: Circuit) -> tuple[float, float]:
    """Its width and height, in tiles' sides."""
    columns = _columns(found)
    return (len(columns) + 2) * _ACROSS, max([2, *map(len, columns.values())]) * _DOWN + 0.3


def draw_graph(axis: Axes, found: Circuit) -> None:
    columns = _columns(found)
    width, height = graph_size(found)
    middle = (height + 0.3) / 2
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
    for i, nodes in enumerate(columns.values(), 1):
        axis.text((i + 0.5) * _ACROSS, 0.12, nodes[0].filter.layer, size=11, weight="bold", va="center", **_TEXT)
        for node in nodes:
            _node(axis, found, node, places[node.name], maps[node.name].numpy())
    others = found.all_nodes - len(found.kept)
    words = {
        PIXELS: "pixels" if found.pixels.ndim == 2 else "the inputs",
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
    placed = " at one place (the pink box)" if any(node.place for node in found.kept) else ""
    read = "pixels" if found.is_picture else "inputs"
    marks = "\nThe ring is the mouse, the diamond the cheese, and places are in cells." if found.maze else ""
    if any(node.filter.kind == "filter" for node in found.kept):
        marks += " Filter 7.1 is eigenfilter 1 of channel 7."
    return (
        f"Which filters carried it. A tile is a node: one filter{placed}, with what it carries and the {read} it reads."
        f"\nA wider line carries more, and a pale one comes from biases or the remainder. Only the strongest are drawn."
        f"{marks}"
    )


def _columns(found: Circuit) -> dict[str, list[Node]]:
    columns = defaultdict(list)
    for node in found.kept:
        columns[node.site].append(node)
    return {site: columns[site] for site in found.counts if site in columns}


def _edges(axis: Axes, found: Circuit, places: dict[str, Point]) -> None:
    """The strongest few into each target, and the strongest out of each node. A dot marks each end."""
    drawn: dict[Edge, float] = {}
    for name in places:
        inflow = {edge: flow for edge, flow in found.flows.items() if edge[1] == name}
        outflow = {edge: flow for edge, flow in found.flows.items() if edge[0] == name}
        total = sum(map(abs, inflow.values()))
        drawn |= {edge: flow for edge, flow in inflow.items() if abs(flow) > _LEAST_SHARE * total}
        if outflow:
            edge = max(outflow, key=lambda edge: abs(outflow[edge]))
            drawn[edge] = outflow[edge]
    strongest = max(map(abs, drawn.values()), default=1)
    for (source, target), flow in drawn.items():
        start = (places[source][0] + _HALF, places[source][1])
        end = (places[target][0] - _HALF, places[target][1])
        curve = _curve(start, end, list(places.values()))
        colour = POSITIVE if flow > 0 else NEGATIVE
        alpha = 0.15 if source in (BIASES, REMAINDER) else 0.6
        width = max(_WIDEST * abs(flow / strongest) ** 0.5, 0.6)
        axis.add_patch(PathPatch(curve, fill=False, color=colour, alpha=alpha, linewidth=width))
        axis.plot(*zip(start, end, strict=True), "o", color=NEUTRAL, markersize=4, zorder=6)


def _curve(start: Point, end: Point, tiles: list[Point]) -> Path:
    """Of several curves, the one that stays furthest from other tiles' dots, which it would seem to join."""
    bend = min((end[0] - start[0]) / 2, _ACROSS / 2)
    dots = np.array([(x + side, y) for x, y in tiles if start[0] < x < end[0] for side in (-_HALF, _HALF)])
    lifts = (0, -0.3, 0.3, -0.6, 0.6, -0.9, 0.9)
    curves = [[start, (start[0] + bend, start[1] + up), (end[0] - bend, end[1] + up), end] for up in lifts]

    def clearance(points: list[Point]) -> float:
        along = BezierSegment(points)(np.linspace(0, 1, 200))
        return min(np.linalg.norm(along[:, None] - dots, axis=2).min(), 0.2) if len(dots) else 0

    return Path(max(curves, key=clearance), [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4])


def _box(axis: Axes, place: Point, words: str, bold: bool) -> None:
    x, y = place
    height = 0.17 * (words.count("\n") + 1) + 0.1
    style: dict = {"boxstyle": "round,pad=0.05", "facecolor": "#f3f4f6", "edgecolor": NEUTRAL, "zorder": 3}
    axis.add_patch(FancyBboxPatch((x - 0.53, y - height / 2), 1.06, height, **style))
    axis.text(x, y, words, size=9.5, va="center", weight="bold" if bold else "normal", **_TEXT)


def _node(axis: Axes, found: Circuit, node: Node, place: Point, pixels: np.ndarray) -> None:
    x, y = place
    colour = POSITIVE if node.score > 0 else NEGATIVE
    axis.add_patch(Rectangle((x - _HALF - 0.04, y - 0.5), 2 * _HALF + 0.08, 1, color="white", alpha=0.9, zorder=2))
    if found.is_picture:
        _tile(axis, found, node, place, pixels)
    else:
        parts = "\n".join(f"{name[:14]} {part:+.2g}" for name, part in found.inputs(3, pixels).items())
        axis.text(x, y, parts, size=8, va="center", **_TEXT)
    face = "none" if found.is_picture else "white"
    axis.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=face, edgecolor=colour, linewidth=1.5, zorder=4))
    title = f"{node.filter.kind} {node.filter.number}:  {node.score:+.3g}"
    axis.text(x, y - 0.55, title, size=10, va="bottom", color=colour, weight="bold", bbox=_BACKING, **_TEXT)
    if node.place_in_words:
        axis.text(x, y + 0.55, node.place_in_words, size=8.5, va="top", bbox=_BACKING, **_TEXT)


def _tile(axis: Axes, found: Circuit, node: Node, place: Point, pixels: np.ndarray) -> None:
    """The node's own pixel map, close up, with its place and any landmarks."""
    row, column, side = _window(found, pixels)
    picture = lay_over(found.mean_frame, pixels)[row : row + side, column : column + side]
    left, top = place[0] - 0.5, place[1] - 0.5
    axis.imshow(picture, extent=(left, left + 1, top + 1, top), interpolation="nearest", zorder=3)

    def inside(point: Point) -> np.ndarray:
        return (np.add(point, 0.5) - (column, row)) / side

    if node.place is not None:
        half = found.spacing(node.site) / side / 2
        centre = inside(found.centre(node.site, node.place))
        low, high = np.clip([centre - half, centre + half], 0, 1)
        box = Rectangle((left + low[0], top + low[1]), *(high - low), fill=False, edgecolor=_PLACE, zorder=5)
        axis.add_patch(box)
    for name, point in (found.maze.landmarks if found.maze else {}).items():
        x, y = inside(point)
        if 0 < x < 1 and 0 < y < 1:
            size = np.clip(330 / side, 7, 17)
            axis.plot(left + x, top + y, _MARKS[name], color="black", fillstyle="none", ms=size, mew=0.6, zorder=5)


def _window(found: Circuit, pixels: np.ndarray) -> tuple[int, int, int]:
    """The top, the left and the side of a square of what the agent sees that holds all of a map's pixels."""
    margin, crop = found.geometry.margin, found.geometry.crop
    used = np.argwhere(pixels)
    if crop <= 32 or not len(used):
        return margin, margin, crop
    low, high = used.min(axis=0), used.max(axis=0) + 1
    side = int(np.clip((high - low).max(), _LEAST_WINDOW, crop))
    top, left = np.clip((low + high - side) // 2, margin, margin + crop - side).tolist()
    return top, left, side
