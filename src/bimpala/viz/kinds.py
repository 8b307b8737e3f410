"""The kinds of level or of step behind an answer."""

import re
import textwrap

from matplotlib.figure import Figure

from bimpala.dual.kinds import Kinds
from bimpala.viz.style import NEGATIVE, NEUTRAL, POSITIVE, grid


def plot_kinds(kinds: Kinds, label: str = "the answer") -> Figure:
    """Each kind's mean score, with its interval, beside the mean of the levels or steps that are not of it.

    Args:
        kinds: From `answer.found_kinds()` or `dual.find_kinds`.
        label: What they are behind, for the title.
    """
    rows = [(each, POSITIVE) for each in kinds.supporting] + [(each, NEGATIVE) for each in kinds.opposing[::-1]]
    figure, ((axis,),) = grid(1, 1, (7.5, 1.3 + 0.5 * len(rows)))
    figure.suptitle(f"The kinds of training {kinds.noun} behind {label}", parse_math=False, wrap=True)
    if not rows:
        axis.text(0.5, 0.5, kinds.sentence(), ha="center", va="center", color=NEUTRAL, parse_math=False)
        axis.set_axis_off()
        return figure
    for row, (kind, colour) in enumerate(rows):
        axis.barh(row, kind.score / kind.count, 0.6, color=colour)
        axis.hlines(row, kind.low / kind.count, kind.high / kind.count, "black", label=None if row else "interval")
    others = [kind.others / kind.count for kind, _ in rows]
    axis.plot(others, range(len(rows)), "o", color=NEUTRAL, markerfacecolor="white", label=f"the other {kinds.noun}s")
    axis.axvline(0, color=NEUTRAL, lw=0.6)
    names = [f"{_wrapped(k.kind)}\n{k.count:,} {kinds.noun}s, {k.score:+.3g} in all" for k, _ in rows]
    axis.set_yticks(range(len(rows)), names, fontsize=9, parse_math=False)
    axis.set_ylim(len(rows) - 0.5, -0.5)
    axis.locator_params(axis="x", nbins=5)
    axis.set_xlabel(f"mean {kinds.signal} of a {kinds.noun}: above 0 raised it, below 0 lowered it", fontsize=9)
    figure.legend(loc="outside lower left", frameon=False, fontsize=9, ncols=2)
    return figure


def _wrapped(kind: str) -> str:
    """On several lines, none of which ends inside a comparison."""
    return textwrap.fill(re.sub(r" ([<>=!]=?) ", "\N{NO-BREAK SPACE}\\1\N{NO-BREAK SPACE}", kind), 44)
