"""A policy as arrows over a maze, and the value as a heat map."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from bimpala.envs.maze import STEPS, Maze
from bimpala.envs.policy_map import PolicyMap
from bimpala.viz.style import CHEESE, grid

__all__ = ["plot_policy"]

_WALL = "#d6d3d1"


def plot_policy(maps: PolicyMap | Mapping[str, PolicyMap]) -> Figure:
    """A column for each titled map: an arrow for each move, as long as its probability, and below it the value.

    Args:
        maps: What `policy_map` returns, or several of those by title.
    """
    titled = {"policy": maps} if isinstance(maps, PolicyMap) else maps
    figure, axes = grid(2, len(titled), (3.4 + 0.7 / len(titled), 3.7))
    values = np.concatenate([policy.values for policy in titled.values()])
    for (title, policy), (above, below) in zip(titled.items(), axes.T, strict=True):
        draw_policy(above, policy, title)
        draw_maze(below, policy.maze, f"value: {title}" if len(titled) > 1 else "value")
        x, y = np.array(policy.cells).T
        heat = np.full((policy.maze.size,) * 2, np.nan)
        heat[y, x] = policy.values
        image = below.imshow(heat, origin="lower", vmin=values.min(), vmax=values.max(), interpolation="nearest")
    figure.colorbar(image, ax=axes, shrink=0.45, anchor=(0, 0.03), pad=0.02)
    return figure


def draw_policy(axis: Axes, policy: PolicyMap, title: str) -> None:
    draw_maze(axis, policy.maze, title)
    x, y = np.array(policy.cells).T
    options = {
        "angles": "xy",
        "scale_units": "xy",
        "scale": 1,
        "width": 0.1 / np.ptp(axis.get_xlim()),
        "color": "#1f2937",
    }
    for probability, (dx, dy) in zip(policy.moves.T, STEPS.values(), strict=False):
        seen = probability > 0.05
        length = 0.8 * probability[seen]
        axis.quiver(x[seen], y[seen], dx * length, dy * length, headwidth=3.5, headlength=4, **options)


def draw_maze(axis: Axes, maze: Maze, title: str) -> None:
    cells = np.array(list(maze.floor))
    floor = np.zeros((maze.size, maze.size))
    floor[cells[:, 1], cells[:, 0]] = 1
    axis.imshow(floor, origin="lower", cmap=ListedColormap([_WALL, "white"]), vmin=0, vmax=1, interpolation="nearest")
    axis.plot(*maze.mouse, "o", markerfacecolor="none", color="black", markersize=9)
    if maze.cheese is not None:
        axis.plot(*maze.cheese, "*", color=CHEESE, markeredgecolor="black", markersize=13)
    low, high = cells.min() - 1, cells.max() + 1  # a small maze fills the picture
    ticks = range(max(low, 0), min(high + 1, maze.size), 2)
    axis.set(xlim=(low, high), ylim=(low, high), xticks=ticks, yticks=ticks, facecolor=_WALL)
    axis.tick_params(labelsize=8, length=0)
    axis.spines[:].set_visible(False)
    axis.set_title(title, fontsize=10, parse_math=False)
