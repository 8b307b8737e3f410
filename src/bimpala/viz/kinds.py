"""The kinds of level behind an answer."""

import textwrap

from matplotlib.figure import Figure

from bimpala.dual.kinds import Kinds
from bimpala.viz.style import NEGATIVE, NEUTRAL, POSITIVE, grid


def plot_kinds(kinds: Kinds, label: str = "the answer") -> Figure:
    """Each kind's mean score a level, with its interval, beside the mean of the levels that are not of it.

    Args:
        kinds: From `answer.found_kinds()` or `dual.find_kinds`.
        label: What they are behind, for the title.
    """
    rows = [(each, POSITIVE) for each in kinds.supporting] + [(each, NEGATIVE) for each in kinds.opposing[::-1]]
    figure, ((axis,),) = grid(1, 1, (7.5, 1.3 + 0.5 * len(rows)))
    figure.suptitle(f"The kinds of training level behind {label}", parse_math=False, wrap=True)
    if not rows:
        axis.text(0.5, 0.5, kinds.sentence(), ha="center", va="center", color=NEUTRAL, parse_math=False)
        axis.set_axis_off()
        return figure
    for row, (kind, colour) in enumerate(rows):
        axis.barh(row, kind.score / kind.levels, 0.6, color=colour)
        axis.hlines(row, kind.low / kind.levels, kind.high / kind.levels, "black", label=None if row else "interval")
    others = [kind.others / kind.levels for kind, _ in rows]
    axis.plot(others, range(len(rows)), "o", color=NEUTRAL, markerfacecolor="white", label="the other levels")
    axis.axvline(0, color=NEUTRAL, lw=0.6)
    names = [f"{textwrap.fill(kind.kind, 44)}\n{kind.levels:,} levels, {kind.score:+.3g} in all" for kind, _ in rows]
    axis.set_yticks(range(len(rows)), names, fontsize=9, parse_math=False)
    axis.set_ylim(len(rows) - 0.5, -0.5)
    axis.locator_params(axis="x", nbins=5)
    axis.set_xlabel("mean score of a level: above 0 raised it, below 0 lowered it", fontsize=9)
    figure.legend(loc="outside lower left", frameon=False, fontsize=9, ncols=2)
    return figure
