"""The pictures of the study of a mouse that runs to the corner."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import count
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bimpala.envs import ProcGen
from bimpala.envs.base import HELD_OUT
from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import policy_map
from bimpala.results import intervals
from bimpala.viz.mazes import draw_maze, draw_policy
from bimpala.viz.png import Picture
from bimpala.viz.style import CONTROL, MAIN, NEGATIVE, NEUTRAL, POSITIVE, grid

_AXIS = "corner: +1 runs to the corner, −1 to the cheese"


def plot_over_training(
    env: ProcGen, curves: Mapping[float, Sequence[Mapping[str, Any]]], agents: Mapping[float, Any]
) -> Figure:
    """The behaviour, with a line for each seed and a colour for each share of levels, and one policy for each share."""
    figure, ((axis, *mazes),) = grid(1, 1 + len(agents), (3.2, 3.3), width_ratios=[1.7] + [1] * len(agents))
    for share, colour, beside in zip(sorted(curves), (CONTROL, MAIN, "black"), mazes, strict=True):
        for i, seed in enumerate(curves[share]):
            axis.plot(seed["steps"], seed["corner"], ".-", color=colour, lw=1, label=None if i else f"{share:.0%}")
        draw_policy(beside, policy_map(agents[share], _unseen(env)), f"trained on {share:.0%} in the corner")
    axis.axhline(0, color="black", lw=0.5)
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.set(xlabel="environment steps", title=_AXIS)
    axis.legend(frameon=False, fontsize=9)
    return figure


def _unseen(env: ProcGen) -> Maze:
    """The first large held-out maze whose cheese is far from the corner."""
    anywhere = copy(env)
    anywhere.corner_share = 0.0
    mazes = (Maze.of(anywhere.make_level(level)) for level in count(HELD_OUT))
    return next(m for m in mazes if len(m.floor) > 30 and m.cheese and max(m.cheese) < m.corner[0] - 3)


def plot_story(
    env: ProcGen, agent: Any, retrained: Mapping[str, Any], scores: Any, after: Mapping[str, Mapping[str, Any]]
) -> Figure:
    """The behaviour in one maze, the levels behind it, and what training anew without them does."""
    figure = Picture(figsize=(12.5, 5.6), layout="constrained")
    seen, blamed, changed = np.ravel(figure.subfigures(1, 3, width_ratios=(1.2, 1.75, 2.3)))  # type: ignore[arg-type]
    maze = _unseen(env)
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
            estimate, colour = intervals.mean(values, (-1, 1)), MAIN if name == "dual form" else NEUTRAL
            right.hlines(y, estimate.low, estimate.high, colour, linewidth=8, alpha=0.25)
            right.plot(values, np.full(len(values), y), ".", color=colour)
        right.set_yticks(range(len(found)), list(found))
        right.set(xlim=(-0.2, 1), ylim=(len(found) - 0.5, -0.5))
        right.axvline(0, color="black", lw=0.5)
        right.set_title("levels chosen by…", fontsize=10)
        right.spines[["top", "right"]].set_visible(False)
    right.set_xlabel("lean towards the corner\ndots: seeds; bars: 95%", fontsize=9)
    return figure
