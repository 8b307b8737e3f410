"""A circuit in one figure, and a gallery of its filters."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from jaxtyping import UInt8
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bimpala.eigen import Circuit
from bimpala.eigen.circuits.decision import VALUE, Decision
from bimpala.eigen.circuits.graph import Node
from bimpala.eigen.circuits.interventions import Interventions
from bimpala.eigen.circuits.layers import Filter
from bimpala.envs.geometry import Landmarks
from bimpala.envs.maze import Maze
from bimpala.viz.circuit_graph import draw_graph, graph_size
from bimpala.viz.eigenfilters import mark_cell
from bimpala.viz.pixel_maps import lay_over
from bimpala.viz.png import Picture
from bimpala.viz.style import CONTROL, MAIN, NEGATIVE, NEUTRAL, POSITIVE, grid, show_frame

SHOWN = 10  # nodes before the last layer
IN_A_LAYER = 4
IN_THE_LAST = 3
_MOST_BARS = 10
_WIDTH = 14.0  # inches
_TOP = 3.45  # inches for the upper row


def plot_circuit(found: Circuit, *, maze: Maze | None = None) -> Figure:
    """Above: the frame, its pixel map, the policy and the test. Below: the strongest nodes, by depth.

    Args:
        found: What `eigen.circuit` or `eigen.mean_circuit` gave.
        maze: What the frame shows, to name its parts and the nodes' places. By default, the circuit's own.
    """
    if maze is not None:
        found = found.in_maze(maze)
    sketch = found.pruned(shown_nodes(found))
    width, height = graph_size(sketch)
    height *= min(_WIDTH / width, 1.25)
    figure = Picture(figsize=(_WIDTH, _TOP + height + 1.1), layout="constrained")
    rows = figure.add_gridspec(2, 1, height_ratios=(_TOP - 0.6, height))
    has_parts = found.regions or not found.is_picture
    widths = [0.8, 0.8, 0.8] if has_parts else [0.8, 0.8]
    if found.is_picture:
        widths = [1.25, 1.25, *widths]
    cells = rows[0].subgridspec(1, len(widths), width_ratios=widths)
    panels = (figure.add_subplot(cells[i]) for i in range(len(widths)))
    if found.is_picture:
        _frames(next(panels), next(panels), found)
    if has_parts:
        _bars(next(panels), _sources(found), "What each part\nadds to the output")
    _policy(next(panels), found)
    _test(next(panels), found, found.interventions)
    draw_graph(figure.add_subplot(rows[1]), sketch)
    figure.suptitle(headline(found), fontsize=14, fontweight="bold", parse_math=False)
    return figure


def plot_circuit_filters(found: Circuit, frames: UInt8[np.ndarray, "frame 64 64 3"], *, count: int = 6) -> Figure:
    """A row for each filter of the figure: where it looks here, and the `frames` that excite it most.

    Args:
        found: The circuit of a picture.
        frames: Those to search.
        count: How many of them to draw for each filter.
    """
    strongest: dict[Filter, Node] = {}
    for node in shown_nodes(found):
        strongest.setdefault(node.filter, node)
    nodes = list(strongest.values())
    names = [node.name for node in nodes]
    maps = found.pixels_of(names)
    peaks = found.top_frames(names, frames, count=count)
    figure, axes = grid(max(len(nodes), 1), 1 + min(count, len(frames)), (1.8, 1.85))
    for node, (first, *others) in zip(nodes, axes, strict=False):
        own = peaks[node.name]
        eigenvalue = "" if node.filter.eigenvalue is None else f"λ = {node.filter.eigenvalue:+.2g}, "
        title = f"{node.filter.name}\n{eigenvalue}carries {node.score:+.3g}"
        show_frame(first, lay_over(found.mean_frame, maps[node.name].numpy()), title, found.geometry)
        if node.place is not None:
            mark_cell(first, node.place, own.grid, found.geometry)
        for rank, axis in enumerate(others):
            lead = "it is most active on\n" if rank == 0 else ""
            title = f"{lead}{own.activations[0, rank]:+.3g}"
            show_frame(axis, np.asarray(frames[int(own.indices[0, rank])]), title, found.geometry)
            mark_cell(axis, own.positions[0, rank].tolist(), own.grid, found.geometry, 32)
    return figure


def shown_nodes(found: Circuit) -> list[Node]:
    """The strongest nodes that fit in a figure."""
    nodes = found.strongest(IN_A_LAYER)
    inner = [node for node in nodes if node.site in found.tracer.inner_sites]
    last = [node for node in nodes if node not in inner]
    return inner[:SHOWN] + last[:IN_THE_LAST]


def headline(found: Circuit) -> str:
    number = f"{found.decision.label} is {found.output:+.3g}"
    if len(found.frames) > 1:
        return f"Over {len(found.frames):,} frames, {number} on average"
    return f"The agent favours “{found.likeliest}”. Why {number}"


def _colours(decision: Decision) -> str:
    if decision.action == VALUE:
        return "red raises the value, blue lowers it"
    return f"red is for “{decision.action}”, blue " + (f"for “{decision.versus}”" if decision.versus else "against")


def _label_offset(name: str, landmarks: Landmarks, margin: int) -> tuple[int, int]:
    """In points, and away from the other landmark. A label that would leave the frame goes beside its own."""
    x, y = landmarks[name]
    above = name == min(landmarks, key=lambda each: landmarks[each][1])
    room = y - margin if above else 63 - margin - y
    if room > 0.18 * (64 - 2 * margin):
        return 0, 24 if above else -24
    return 38 if x == max(column for column, _ in landmarks.values()) else -38, 0


def _frames(plain: Axes, mapped: Axes, found: Circuit) -> None:
    frame = found.mean_frame
    show_frame(plain, frame, geometry=found.geometry)
    show_frame(mapped, lay_over(frame, found.pixels.numpy()), geometry=found.geometry)
    plain.set_title("The frame" if len(found.frames) == 1 else "The mean frame", fontsize=11)
    mapped.set_title(f"Where it looked\n{_colours(found.decision)}", fontsize=11)
    landmarks = found.maze.landmarks if found.maze else {}
    for axis, name in product((plain, mapped), landmarks):
        label = axis.annotate(
            name,
            landmarks[name],
            _label_offset(name, landmarks, found.geometry.margin),
            textcoords="offset points",
            arrowprops={"arrowstyle": "-", "color": "black", "shrinkB": 7, "linewidth": 1},
            bbox={"boxstyle": "round,pad=0.15", "facecolor": "white", "linewidth": 0, "alpha": 0.85},
            ha="center",
            va="center",
            fontsize=9,
        )
        label.set_in_layout(False)


def _sources(found: Circuit) -> dict[str, float]:
    if found.regions:
        parts = {name: region.score for name, region in found.regions.items()}
    else:
        parts = found.inputs(_MOST_BARS)
    return parts | {"biases": found.base}


def _bars(axis: Axes, values: Mapping[str, float], title: str, colours: Sequence[str] = (), form: str = "+.3g") -> None:
    colours = colours or [POSITIVE if value > 0 else NEGATIVE for value in values.values()]
    axis.barh(range(len(values)), list(values.values()), color=colours)
    for y, value in enumerate(values.values()):
        axis.annotate(format(value, form), (max(value, 0), y), (3, 0), textcoords="offset points", va="center", size=10)
    low, high = min(0, *values.values()), max(0, *values.values())
    axis.set(xlim=(low, high + 0.5 * (high - low or 1)), ylim=(max(len(values), 5) - 0.4, -0.6), xticks=[])
    axis.set_yticks(range(len(values)), list(values), parse_math=False)
    axis.axvline(0, color="black", linewidth=0.6)
    axis.tick_params(length=0, labelsize=10)
    axis.spines[:].set_visible(False)
    axis.set_title(title, fontsize=11, loc="center")


def _policy(axis: Axes, found: Circuit) -> None:
    chances = found.probabilities
    likeliest = sorted(chances, key=lambda name: -chances[name])[:_MOST_BARS]
    shown = {name: chance for name, chance in chances.items() if name in likeliest}
    colours = [MAIN if name == found.likeliest else NEUTRAL for name in shown]
    _bars(axis, shown, "Action\nprobabilities", colours, ".0%")


def _test(axis: Axes, found: Circuit, tests: Interventions | None) -> None:
    if tests is None:
        axis.set_axis_off()
        return
    values = {
        "all on": found.output,
        f"only the top {tests.nodes} on": tests.only.output,
        f"only {tests.nodes} random on": tests.only_random.output,
        f"the top {tests.nodes} off": tests.without.output,
        f"{tests.nodes} random off": tests.without_random.output,
    }
    _bars(axis, values, "Test: the output with\nnodes switched off", [NEUTRAL, MAIN, CONTROL, MAIN, CONTROL])
