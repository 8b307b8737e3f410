"""Figures that compare runs: learning curves, scores, and matched eigenvectors."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from bimpala.compare import Comparison, Group, Match
from bimpala.compare.comparison import METRICS, Band
from bimpala.compare.matching import STRONG
from bimpala.display.words import span
from bimpala.results import Estimate
from bimpala.viz.style import CONTROL, MAIN, NEUTRAL, PALETTE, grid

_TITLES = {"return": "training return", "entropy": "entropy (nats)", "unexplained_variance": "unexplained variance"}
_SCORES = {"held_out": ("held_out", "held-out return"), "training": ("return", "training return")}  # curve and name


def plot_scores(comparison: Comparison) -> Figure:
    """A row for each game: the score over training, and beside it each seed's last score, with 95% intervals.

    Args:
        comparison: As `compare_runs` returns it.
    """
    games = comparison.by_game()
    over_games = len(comparison.games) > 1
    height = max(2.9, 1 + 0.42 * max(map(len, games.values())))
    figure, axes = grid(len(games) + over_games, 2, (3.5, height), width_ratios=(3, 2))
    curve, quantity = _SCORES[comparison.score]
    for (game, groups), (left, right) in zip(games.items(), axes, strict=False):
        for group, colour in zip(groups, _colours(len(groups)), strict=True):
            if curve in group.curves:  # an earlier release's result may lack it
                _draw_band(left, group.curves[curve], colour)
        _draw_estimates(right, {_with_size(group): group.score for group in groups})
        for y, (group, colour) in enumerate(zip(groups, _colours(len(groups)), strict=True)):
            right.plot(group.scores, [y] * len(group.scores), "o", color=colour, markersize=3.5)
        others = {}
        if random := groups[0].random:
            others["random actions"] = left.axhline(random.mean, color=NEUTRAL, linewidth=1, linestyle="--")
        _name_lines(left, groups, others)
        _steps_axis(left)
        left.set(xlabel="environment steps", ylabel=quantity)
        left.set_title(textwrap.fill(game, 48), fontsize=9, loc="left", parse_math=False)
        right.set_title(f"{_seeds(groups)}, 95% intervals", fontsize=9, loc="right")
        right.set_xlabel(f"final {quantity}")
    if over_games:
        axes[-1, 0].set_axis_off()
        _draw_estimates(axes[-1, 1], comparison.iqm)
        axes[-1, 1].set_title("all games, 95% intervals", fontsize=9, loc="right")
        axes[-1, 1].set_xlabel("IQM of normalised scores")
    return _in_small_type(figure)


def plot_curves(comparison: Comparison) -> Figure:
    """The paper's Figure 4: a row for each game, a line for each group's mean, and a band for its 95% interval.

    Args:
        comparison: As `compare_runs` returns it.
    """
    games = comparison.by_game()
    figure, axes = grid(len(games), len(METRICS), (3.5, 2.1 + 0.6 / len(games)))
    for (game, groups), row in zip(games.items(), axes, strict=True):
        panels = dict(zip(METRICS, row, strict=True))
        for metric, axis in panels.items():
            for group, colour in zip(groups, _colours(len(groups)), strict=True):
                _draw_band(axis, group.curves[metric], colour)
            _steps_axis(axis)
            axis.set_title(_TITLES[metric], fontsize=9)
        _fit_variance(panels["unexplained_variance"], groups)
        if cuts := sorted({str(group.episode_cut) for group in groups if group.episode_cut}):
            panels["return"].set_title(f"{_TITLES['return']}, episode limit {' or '.join(cuts)}", fontsize=9)
        others = {}
        if is_shaded(groups):
            steps = groups[0].curves["return"].steps
            late = min(max(group.first_timeout for group in groups), steps[0] + steps[-1])
            others["only short episodes have ended"] = row[0].axvspan(0, late, color=NEUTRAL, alpha=0.12, lw=0)
        _name_lines(row[0], groups, others)
        row[0].set_ylabel(textwrap.fill(f"{game}, {_seeds(groups)}", 28), parse_math=False)
    for axis in axes[-1]:
        axis.set_xlabel("environment steps")
    return _in_small_type(figure)


def is_shaded(groups: Sequence[Group]) -> bool:
    """Whether the start of training, in which only short episodes have ended, is wide enough to be seen."""
    return any(group.first_timeout > 0.02 * group.curves["return"].steps[-1] for group in groups)


def plot_matches(matches: Mapping[str, Sequence[Match]]) -> Figure:
    """A row for each named set of agents: each eigenvector's |correlation| with its partners, against chance.

    Args:
        matches: What `match_eigenvectors` returns, by the name of each row.
    """
    directions = list(dict.fromkeys(match.direction for found in matches.values() for match in found))
    figure, axes = grid(len(matches), len(directions), (2.1, 1.9 + 0.6 / len(matches)), sharex=True, sharey=True)
    for (name, found), row in zip(matches.items(), axes, strict=True):
        for direction, axis in zip(directions, row, strict=True):
            own = [match for match in found if match.direction == direction]
            pairs = np.array([[match.agent, match.other] for match in own])
            pair = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
            x = np.array([match.eigenvector for match in own]) + 0.5 * (pair / pair.max() - 0.5)
            r = np.array([match.correlation for match in own])
            recurs = np.array([match.recurs for match in own])
            axis.axhline(STRONG, color=NEUTRAL, linewidth=0.6, linestyle=":")
            axis.plot(x, [match.chance for match in own], "_", color=NEUTRAL, ms=5, label="random vectors, 95%")
            axis.plot(x[recurs], r[recurs], "o", color=MAIN, ms=4, label="recurs")
            axis.plot(x[~recurs], r[~recurs], "o", color=CONTROL, mfc="none", ms=4, label="does not")
            axis.set_title(direction, fontsize=9)
            axis.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        row[0].set_ylabel(f"{name}\n|r| with partner", parse_math=False)
    axes[0, 0].set_ylim(0, 1.04)
    figure.supxlabel("eigenvector of fc, by falling |λ|; a dot for each ordered pair of seeds", fontsize=10)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def _colours(count: int) -> list[str]:
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return [to_hex(colour) for colour in colormaps["viridis"](np.linspace(0, 1, count))]


def _draw_band(axis: Axes, band: Band, colour: str) -> None:
    sparse = len(band.mean) < 15 or np.isnan(band.mean).any()
    axis.plot(band.steps, band.mean, ".-" if sparse else "-", color=colour, markersize=5)
    axis.fill_between(band.steps, band.low, band.high, color=colour, alpha=0.15, lw=0)


def _draw_estimates(axis: Axes, estimates: Mapping[str, Estimate]) -> None:
    for y, (estimate, colour) in enumerate(zip(estimates.values(), _colours(len(estimates)), strict=True)):
        axis.hlines(y, estimate.low, estimate.high, colour, linewidth=10, alpha=0.2)
        axis.plot(estimate.mean, y, "|", color=colour, markersize=14, markeredgewidth=2)
    axis.set_yticks(range(len(estimates)), list(estimates), parse_math=False)
    axis.set_ylim(len(estimates) - 0.4, -0.6)
    axis.xaxis.set_major_locator(MaxNLocator(4))


def _fit_variance(axis: Axes, groups: Sequence[Group]) -> None:
    """A rollout without reward can give a ratio of hundreds."""
    if any((group.curves["unexplained_variance"].mean > 5).any() for group in groups):
        axis.set_yscale("log", nonpositive="mask")
        axis.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axis.yaxis.set_major_locator(LogLocator(subs=(1, 3)))


def _steps_axis(axis: Axes) -> None:
    axis.set_xlim(left=0)
    axis.xaxis.set_major_locator(MaxNLocator(5))
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))


def _name_lines(axis: Axes, groups: Sequence[Group], others: Mapping[str, Artist]) -> None:
    keys = [*(Line2D([], [], color=colour) for colour in _colours(len(groups))), *others.values()]
    legend = axis.legend(keys, ["name"] * len(keys), frameon=False, fontsize=8)
    legend.set_in_layout(False)
    for text, name in zip(legend.texts, [*(group.label for group in groups), *others], strict=True):
        text.set(text=textwrap.fill(name, 36), parse_math=False)  # `legend` would drop a name that begins with _


def _with_size(group: Group) -> str:
    name = textwrap.fill(group.label, 22)
    return f"{name}\n{group.parameters:,} parameters" if group.parameters else name


def _seeds(groups: Sequence[Group]) -> str:
    counts = [len(group.runs) for group in groups]
    return "1 seed" if max(counts) == 1 else f"{span(counts, 'd')} seeds"


def _in_small_type(figure: Figure) -> Figure:
    """Sizes that suit a page at the figure's own width."""
    for axis in figure.axes:
        axis.tick_params(labelsize=8)
        for text in (axis.xaxis.label, axis.yaxis.label):
            text.set_fontsize(9)
    return figure
