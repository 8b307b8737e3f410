"""What each part of the report found, in plain sentences that are computed from its data."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bimpala.compare import Comparison
from bimpala.display.words import counted, span
from bimpala.eigen import Spectrum
from bimpala.envs import Episode
from bimpala.envs.maze import STEPS
from bimpala.envs.policy_map import PolicyMap
from bimpala.report.examination import Examination, Test


def result(examination: Examination) -> str:
    usual = examination.usual
    within = "" if examination.limit is None else f" within {counted(examination.limit, 'step')}"
    sentence = (
        f"The agent plays {against_random(usual)} random actions: of {usual.name} it solves "
        f"{usual.agent.solved.mean:.0%}{within}, against {usual.random.solved.mean:.0%}, for a mean return of "
        f"{usual.agent.mean_return.mean:.1f}, against {usual.random.mean_return.mean:.1f}."
    )
    if not (asked := examination.asked):
        return sentence
    solved = f"{asked.agent.solved.mean:.0%}, and random actions {asked.random.solved.mean:.0%}"
    return f"{sentence} Of {asked.name} it solves {solved}."


def against_random(test: Test) -> str:
    ours = test.agent.mean_return
    theirs = test.random.mean_return
    return "better than" if ours.low > theirs.high else "worse than" if ours.high < theirs.low else "much like"


def play(episodes: Sequence[Episode], limit: int) -> str:
    endings = [ending(episode, limit) for episode in episodes]
    stop = f"had not ended by step {limit:,}, where this page stops"
    if len(endings) == 1:
        return f"The episode that is shown here {stop if endings == ['cut off'] else f'is {endings[0]}'}."
    cut = f"; {endings.count('cut off')} {stop}" if "cut off" in endings else ""
    return f"Of the {len(endings)} episodes that are shown here, it solves {endings.count('solved')}{cut}."


def ending(episode: Episode, limit: int) -> str:
    return "solved" if episode.solved else "cut off" if len(episode.actions) == limit else "not solved"


def learning(comparison: Comparison) -> str:
    (group,) = comparison.groups
    changes = []
    for metric, name in (("return", "the return of its training episodes"), ("entropy", "its policy's entropy")):
        band = group.curves[metric]
        # Until an episode can run out of time, the return is that of the short ones only.
        fair = band.steps - band.steps[0] >= (group.first_timeout if metric == "return" else 0)
        if len(means := band.mean[fair & np.isfinite(band.mean)]):
            tenth = -(-len(means) // 10)
            changes.append(f"{name} went from {means[:tenth].mean():.3g} to {means[-tenth:].mean():.3g}")
    return f"Averaged over an early and a late stretch of training, {', and '.join(changes) or 'nothing was logged'}."


def policy(maps: Collection[PolicyMap]) -> str:
    right = [
        [*STEPS, "stay"][moves.argmax()] == each.maze.with_mouse(cell).next_move()
        for each in maps
        for cell, moves in zip(each.cells, each.moves, strict=True)
    ]
    return (
        f"In the maze{'s' * (len(maps) > 1)} below, its likeliest move is along the shortest way to the cheese in "
        f"{np.mean(right):.0%} of {len(right)} cells."
    )


def spectra(found: Mapping[str, Spectrum]) -> str:
    sizes = [spectrum.values.abs() for spectrum in found.values()]
    shares, ranks = [float(s[0] / (s.sum() or 1)) for s in sizes], [float(s.effective_rank) for s in found.values()]
    return (
        f"Each output that is drawn here has {len(sizes[0])} eigenvectors, of which the largest holds "
        f"{span(shares, '.1%')} of the total size, for an effective rank of {span(ranks, '.0f')}."
    )
