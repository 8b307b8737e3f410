"""The pictures of the study of a mouse that runs to the corner."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import count
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bimpala import intervals
from bimpala.envs import ProcGen
from bimpala.envs.base import HELD_OUT
from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import policy_map
from bimpala.viz.mazes import draw_maze, draw_policy
from bimpala.viz.style import CONTROL, MAIN, NEGATIVE, NEUTRAL, POSITIVE, grid

_AXIS = "corner: +1 runs to the corner, −1 to the cheese"


def plot_over_training(curves: Mapping[float, Sequence[Mapping[str, Any]]]) -> Figure:
    """The behaviour on unseen mazes, with a line for each seed and a colour for each share of levels."""
    figure, ((axis,),) = grid(1, 1, (6.4, 3.6))
    for share, colour in zip(sorted(curves), (CONTROL, MAIN, "black"), strict=True):
        for i, seed in enumerate(curves[share]):
            axis.plot(seed["steps"], seed["corner"], ".-", color=colour, lw=1, label=None if i else f"{share:.0%}")
    axis.axhline(0, color="black", lw=0.5)
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.set(xlabel="environment steps", title=_AXIS)
    figure.legend(title="training levels\nwith the cheese\nin the corner", loc="outside right center", frameon=False)
    return figure


def plot_story(
    env: ProcGen, agent: Any, retrained: Mapping[str, Any], scores: Any, after: Mapping[str, Mapping[str, Any]]
) -> Figure:
    """The behaviour in one maze, the levels behind it, and what training anew without them does."""
    figure = Figure(figsize=(12.5, 5.6), layout="constrained")
    seen, blamed, changed = np.ravel(figure.subfigures(1, 3, width_ratios=(1.2, 1.75, 2.3)))  # type: ignore[arg-type]
    unseen = copy(env)
    unseen.corner_share = 0.0
    mazes = (Maze.of(unseen.make_level(level)) for level in count(HELD_OUT))
    maze = next(m for m in mazes if len(m.floor) > 30 and m.cheese and max(m.cheese) < m.corner[0] - 3)
    seen.suptitle("1. Its moves in an unseen maze")
    draw_policy(seen.subplots(), policy_map(agent, maze), "the star is the cheese")

    blamed.suptitle("2. The training levels behind that")
    ends = (("supports", scores.nlargest(3), POSITIVE), ("opposes", scores.nsmallest(3), NEGATIVE))
    for row, (word, levels, colour) in zip(blamed.subplots(2, 3), ends, strict=True):
        for axis, (level, score) in zip(row, levels.items(), strict=False):
            draw_maze(axis, Maze.of(env.make_level(level)), f"level {level}\n{word}: {score:+.2f}")
            axis.set(xticks=[], yticks=[])
            axis.title.set_color(colour)

    changed.suptitle("3. Trained anew without them")
    for (left, right), (side, found) in zip(
        changed.subplots(2, 2, width_ratios=(1, 1.1)), list(after.items())[::-1], strict=True
    ):
        draw_policy(left, policy_map(retrained[side], maze), f"without the most {side}")
        for y, (name, values) in enumerate(found.items()):
            estimate, colour = intervals.mean(values), MAIN if name == "dual form" else NEUTRAL
            right.hlines(y, estimate.low, estimate.high, colour, linewidth=8, alpha=0.25)
            right.plot(values, np.full(len(values), y), ".", color=colour)
        right.set_yticks(range(len(found)), list(found))
        right.set(ylim=(len(found) - 0.5, -0.5))
        right.axvline(0, color="black", lw=0.5)
        right.set_title("levels chosen by…", fontsize=10)
        right.spines[["top", "right"]].set_visible(False)
    right.set_xlabel("P(to the corner) − P(to the cheese)\ndots: seeds; bars: 95% intervals", fontsize=9)
    return figure
