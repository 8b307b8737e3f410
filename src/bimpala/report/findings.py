"""What each part of the report found, in plain sentences that are computed from its data."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bimpala.analyses.answers import Attributed
from bimpala.analyses.results import Analysis
from bimpala.compare import Comparison
from bimpala.eigen import Spectrum
from bimpala.envs import Episode, Evaluation
from bimpala.envs.maze import STEPS
from bimpala.envs.policy_map import PolicyMap
from bimpala.envs.task import UnseenLevels
from bimpala.intervals import Estimate
from bimpala.words import span


class Retrained(NamedTuple):
    """A behaviour in the report's agent, and in a run that was trained without some levels."""

    run: str
    behaviour: str
    left_out: set[int]
    before: Estimate
    after: Estimate


def result(agent: Evaluation, random: Evaluation, limit: int | None, levels: UnseenLevels) -> str:
    ours, theirs = agent.mean_return, random.mean_return
    verdict = "better than" if ours.low > theirs.high else "worse than" if ours.high < theirs.low else "much like"
    within = "" if limit is None else f" within {limit:,} steps"
    return (
        f"The agent plays {verdict} random actions: of {levels} it solves "
        f"{agent.solved.mean:.0%}{within}, against {random.solved.mean:.0%}, for a mean return of {ours.mean:.1f}, "
        f"against {theirs.mean:.1f}."
    )


def play(episodes: Sequence[Episode], limit: int) -> str:
    solved = sum(episode.solved for episode in episodes)
    cut = sum(ending(episode, limit) == "cut off" for episode in episodes)
    rest = f"; {cut} had not ended by step {limit:,}, where this page stops" if cut else ""
    return f"Of the {len(episodes)} episodes that are shown here, it solves {solved}{rest}."


def ending(episode: Episode, limit: int) -> str:
    return "solved" if episode.solved else "cut off" if len(episode.actions) == limit else "not solved"


def learning(comparison: Comparison) -> str:
    (group,), changes = comparison.groups, []
    for metric, name in (("return", "the return of its training episodes"), ("entropy", "its policy's entropy")):
        band = group.curves[metric]
        # Until an episode can run out of time, the return is that of the short ones only.
        fair = band.steps - band.steps[0] >= (group.first_timeout if metric == "return" else 0)
        if len(means := band.mean[fair & np.isfinite(band.mean)]):
            tenth = -(-len(means) // 10)
            changes.append(f"{name} went from {means[:tenth].mean():.3g} to {means[-tenth:].mean():.3g}")
    return f"From the first tenth of training to the last, {', and '.join(changes) or 'nothing was logged'}."


def policy(maps: Iterable[PolicyMap]) -> str:
    right = [
        [*STEPS, "stay"][moves.argmax()] == each.maze.with_mouse(cell).next_move()
        for each in maps
        for cell, moves in zip(each.cells, each.moves, strict=True)
    ]
    return (
        f"In the mazes below, its likeliest move is along the shortest way to the cheese in {np.mean(right):.0%} of "
        f"{len(right)} cells."
    )


def spectra(found: Mapping[str, Spectrum]) -> str:
    sizes = [spectrum.values.abs() for spectrum in found.values()]
    shares, ranks = [float(s[0] / (s.sum() or 1)) for s in sizes], [float(s.effective_rank) for s in found.values()]
    return (
        f"Each output that is drawn here has {len(sizes[0])} eigenvectors, of which the largest holds "
        f"{span(shares, '.1%')} of the total size, for an effective rank of {span(ranks, '.0f')}."
    )


def retraining(retrained: Retrained, analyses: Iterable[Analysis]) -> str:
    """A saved attribution of the behaviour tells which kind of level was left out."""
    run, name, left_out, before, after = retrained
    change = "higher" if after.low > before.high else "lower" if after.high < before.low else "not clearly different"
    sentence = (
        f"Trained anew without {len(left_out):,} levels, in {run}, “{name}” is {change}: {after:+.2f}, against "
        f"{before:+.2f} here."
    )
    for analysis in analyses:
        found = analysis.numbers
        if isinstance(found, Attributed) and found.label == f"the behaviour {name}":
            scores = dict(found.levels)
            up, down = ({level for level in scores if sign * scores[level] > 0} for sign in (1, -1))
            return (
                f"{sentence} Those levels include {len(up & left_out)} of the {len(up)} that raised it most, and "
                f"{len(down & left_out)} of the {len(down)} that lowered it most."
            )
    return sentence
