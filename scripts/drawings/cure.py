"""The picture of the study of a mouse that is cured."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bimpala.dual.kinds import ScoredKind
from bimpala.envs.policy_map import PolicyMap
from bimpala.results import intervals
from bimpala.viz.mazes import draw_policy
from bimpala.viz.style import MAIN, NEGATIVE, NEUTRAL, grid


def plot_cure(
    failing: PolicyMap,
    kind: ScoredKind,
    levels: int,
    cured: PolicyMap,
    solved: Mapping[str, Sequence[float]],
    ours: str,
) -> Figure:
    """One maze before and after, the `kind` that was found among so many `levels`, and each way's share `solved`."""
    figure, ((before, why, after, shares),) = grid(1, 4, (3.3, 3.5), width_ratios=[1, 0.9, 1, 1.1])
    draw_policy(before, failing, "1. It fails: its moves in an unseen maze")
    draw_policy(after, cured, "3. Trained on more of that kind")
    for axis in (before, after):
        axis.set(xticks=[], yticks=[], xlabel="ring: the start; star: the cheese")
    _draw_kind(why, kind, levels)
    _draw_shares(shares, solved, ours)
    return figure


def _draw_kind(axis: Axes, kind: ScoredKind, levels: int) -> None:
    axis.bar([0, 1], [kind.score / kind.count, kind.others / kind.count], 0.6, color=[NEGATIVE, NEUTRAL])
    axis.vlines(0, kind.low / kind.count, kind.high / kind.count, "black")
    axis.axhline(0, color=NEUTRAL, lw=0.6)
    names = [f"{kind.kind}\n{kind.count:,} levels", f"the others\n{levels - kind.count:,} levels"]
    axis.set_xticks([0, 1], names, fontsize=8, parse_math=False)
    axis.set(xlim=(-0.6, 1.5), ylabel="what one training level added to\nits lean towards the corner")
    axis.ticklabel_format(axis="y", style="plain")
    axis.tick_params(axis="y", labelsize=8)
    axis.set_title("2. Why: what opposed the habit was rare", fontsize=10)


def _draw_shares(axis: Axes, solved: Mapping[str, Sequence[float]], ours: str) -> None:
    for row, (name, seeds) in enumerate(solved.items()):
        colour = MAIN if name == ours else NEUTRAL
        estimate = intervals.mean(seeds, (0, 1))
        axis.hlines(row, estimate.low, estimate.high, colour, linewidth=9, alpha=0.25)
        axis.plot(seeds, np.full(len(seeds), row), ".", color=colour)
        axis.text(0.02, row - 0.25, f"{name}: {estimate.mean:.0%}", color=colour, fontsize=9)
    axis.set(xlim=(0, 1), ylim=(len(solved) - 0.6, -0.7), yticks=[], xlabel="dots: seeds; bars: 95% intervals")
    axis.set_title("4. Share of such mazes solved", fontsize=10)
