"""An agent beside runs that were trained otherwise."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bimpala.envs.policy_map import PolicyMap
from bimpala.results.intervals import Estimate
from bimpala.viz.mazes import draw_policy
from bimpala.viz.style import MAIN, NEUTRAL, grid


def plot_shares(tests: Mapping[str, Mapping[str, Sequence[Estimate]]]) -> Figure:
    """A panel for each named test, a row for each named training, and a dot for each seed. The first row is grey."""
    rows = len(next(iter(tests.values())))
    figure, axes = grid(1, len(tests), (4.6, 1.1 + 0.55 * rows))
    for axis, (test, trainings) in zip(axes[0], tests.items(), strict=True):
        for row, shares in enumerate(trainings.values()):
            places = row + 0.5 * ((np.arange(len(shares)) + 0.5) / len(shares) - 0.5)
            colour = MAIN if row else NEUTRAL
            axis.hlines(places, [each.low for each in shares], [each.high for each in shares], colour)
            axis.plot([each.mean for each in shares], places, "o", color=colour, markersize=5, clip_on=False)
        names = [textwrap.fill(name, 20) for name in trainings]
        axis.set_yticks(range(rows), names, fontsize=9, parse_math=False)
        axis.set(xlim=(0, 1), ylim=(rows - 0.5, -0.5), xlabel="share solved")
        axis.xaxis.set_major_formatter(PercentFormatter(1))
        axis.set_title(textwrap.fill(test, 36), fontsize=10, parse_math=False)
    return figure


def plot_before_and_after(maps: Mapping[int, tuple[PolicyMap, PolicyMap]]) -> Figure:
    """For each level, the agent's policy and then the retrained one's."""
    figure, axes = grid(1, 2 * len(maps), (2.7, 2.9))
    for pair, (level, policies) in zip(axes.reshape(-1, 2), maps.items(), strict=True):
        for axis, policy, who in zip(pair, policies, ("the original", "retrained"), strict=True):
            draw_policy(axis, policy, f"level {level}: {who}")
    return figure
