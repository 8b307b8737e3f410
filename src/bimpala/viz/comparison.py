"""Figures that compare runs: learning curves, scores, and matched eigenvectors."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from bimpala.compare import Comparison, Group, Match
from bimpala.compare.comparison import METRICS, RANGES
from bimpala.compare.matching import STRONG
from bimpala.display.words import span
from bimpala.viz.style import CONTROL, MAIN, NEUTRAL, PALETTE, grid

_TITLES = {"return": "training return", "entropy": "entropy (nats)", "unexplained_variance": "unexplained variance"}
_SCORES = {"held_out": "held-out return", "training": "training return"}


def plot_curves(comparison: Comparison) -> Figure:
    """The paper's Figure 4: a row for each game, a line for each group's mean, and a band for its 95% interval.

    Args:
        comparison: As `compare_runs` returns it.
    """
    games = list(dict.fromkeys(group.game for group in comparison.groups))
    colours = _colours(comparison)
    figure, axes = grid(len(games), len(METRICS), (3.5, 2.1 + 0.6 / len(games)))
    early = {}
    for game, row in zip(games, axes, strict=True):
        groups = [group for group in comparison.groups if group.game == game]
        for metric, axis in zip(METRICS, row, strict=True):
            for group in groups:
                band = group.curves[metric]
                colour = colours[group.label]
                sparse = len(band.mean) < 10 or np.isnan(band.mean).any()
                axis.plot(band.steps, band.mean, ".-" if sparse else "-", color=colour, markersize=4)
                axis.fill_between(band.steps, band.low, band.high, color=colour, alpha=0.18, lw=0)
            if metric == "unexplained_variance" and axis.get_ylim()[1] > 5:
                axis.set_yscale("log")  # a rollout without reward can give a ratio of hundreds
                axis.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
                axis.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            if metric == "return" and is_shaded(groups):
                late = min(max(group.first_timeout for group in groups), band.steps[0] + band.steps[-1])
                early["only short episodes have ended"] = axis.axvspan(0, late, color=NEUTRAL, alpha=0.12, lw=0)
            axis.set_xlim(left=0)
            axis.xaxis.set_major_locator(MaxNLocator(5))
            axis.xaxis.set_major_formatter(EngFormatter(sep=""))
            cuts = sorted({str(group.episode_cut) for group in groups if group.episode_cut and metric == "return"})
            cut = f", episode limit {' or '.join(cuts)}" if cuts else ""
            axis.set_title(_TITLES[metric] + cut, fontsize=9, parse_math=False)
        counts = [len(group.runs) for group in groups]
        seeds = "1 seed" if max(counts) == 1 else f"{span(counts, 'd')} seeds"
        row[0].set_ylabel(textwrap.fill(f"{game}, {seeds}", 24), fontsize=11, parse_math=False)
    for axis in axes[-1]:
        axis.set_xlabel("environment steps")
    keys = [*(Line2D([], [], color=colour) for colour in colours.values()), *early.values()]
    names = [*colours, *early]
    across = max(1, 120 // (8 + max(map(len, names))))
    for text in figure.legend(keys, names, loc="outside upper center", ncols=across, frameon=False).texts:
        text.set_parse_math(False)
    return figure


def is_shaded(groups: Sequence[Group]) -> bool:
    """Whether the start of training, in which only short episodes have ended, is wide enough to be seen."""
    return any(group.first_timeout > 0.02 * group.curves["return"].steps[-1] for group in groups)


def plot_scores(comparison: Comparison) -> Figure:
    """Each game's returns, a dot for each seed, and then the interquartile mean over games, with 95% intervals.

    Args:
        comparison: As `compare_runs` returns it.
    """
    games = list(dict.fromkeys(group.game for group in comparison.groups))
    colours = _colours(comparison)
    figure, axes = grid(len(games) + bool(comparison.iqm), 1, (7, 0.95 + 0.3 * len(colours)))
    for game, axis in zip([*games, None], axes[:, 0], strict=False):
        groups = [group for group in comparison.groups if group.game == game]
        estimates = {group.label: group.score for group in groups} or comparison.iqm
        for y, (label, estimate) in enumerate(estimates.items()):
            axis.hlines(y, estimate.low, estimate.high, colours[label], linewidth=10, alpha=0.25)
            axis.plot(estimate.mean, y, "|", color=colours[label], markersize=14, markeredgewidth=2)
        for y, group in enumerate(groups):
            axis.plot(group.scores, [y] * len(group.scores), ".", color=colours[group.label])
        for end in RANGES.get(game, ()) if game else (0, 1):
            axis.axvline(end, color=NEUTRAL, linewidth=0.8, linestyle=":")
        axis.set_yticks(range(len(estimates)), list(estimates), parse_math=False)
        axis.set_ylim(len(estimates) - 0.4, -0.6)
        overall = f"interquartile mean of normalised scores: {', '.join(comparison.games)}"
        title = f"{game}: {_SCORES[comparison.score]} at step {groups[0].scored_at:,}" if groups else overall
        axis.set_title(title, fontsize=9, loc="left", parse_math=False)
    axes[-1, 0].set_xlabel("dots: seeds; bars: 95% intervals; dotted: the normalised 0 and 1", fontsize=9)
    return figure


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


def _colours(comparison: Comparison) -> dict[str, str]:
    labels = sorted({group.label for group in comparison.groups})
    palette = list(PALETTE)
    if len(labels) > len(palette):
        palette = [to_hex(colour) for colour in colormaps["viridis"](np.linspace(0, 1, len(labels)))]
    return dict(zip(labels, palette, strict=False))
