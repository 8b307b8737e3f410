"""The levels behind an answer."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bimpala.dual import Attribution
from bimpala.envs import Environment
from bimpala.envs.pictures import shown
from bimpala.viz.style import NEGATIVE, NEUTRAL, POSITIVE, grid, show_frame


def plot_levels(answer: Attribution, env: Environment, *, count: int = 5) -> Figure:
    """The levels that most support and most oppose an answer, and when in training each one's score built up.

    Args:
        answer: Of a PPO run, with its table.
        env: The run's environment, which draws the levels.
        count: How many levels to show at each end.
    """
    totals = answer.totals["level"]
    samples = answer.table("sample", facts=False)
    order: list[Any] = sorted(totals, key=totals.__getitem__)
    rows = {
        "raised it most": ([level for level in order[::-1][:count] if totals[level] > 0], POSITIVE),
        "lowered it most": ([level for level in order[:count] if totals[level] < 0], NEGATIVE),
    }
    figure, axes = grid(2, count + 1, (1.9, 2.05), width_ratios=[1] * count + [2.2])
    for (title, (levels, colour)), (*tiles, timeline) in zip(rows.items(), axes, strict=True):
        for axis in tiles:
            axis.set_axis_off()
        tiles[0].text(
            -0.06, 0.5, title, color=colour, rotation=90, ha="right", va="center", transform=tiles[0].transAxes
        )
        for axis, level in zip(tiles, levels, strict=False):
            (first,) = shown(env, level, [], {0: env.make_level(level).frame})
            show_frame(axis, first, f"level {level}\nscore {totals[level]:+.3g}", answer.geometry)
            own = samples[samples["level"] == level]
            steps = np.r_[answer.coverage.first, own["sample"], answer.coverage.last]
            timeline.step(steps, np.r_[0, own["score"], 0].cumsum(), where="post", color=colour, lw=1, alpha=0.7)
        timeline.axhline(0, color=NEUTRAL, lw=0.6)
        timeline.xaxis.set_major_formatter(EngFormatter(sep=""))
        timeline.set_title("their scores, adding up over training", fontsize=9)
    timeline.set_xlabel("environment step at which they were played", fontsize=9)
    figure.suptitle(f"The training levels behind {answer.label}", parse_math=False)
    return figure
