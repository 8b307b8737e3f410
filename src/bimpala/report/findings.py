"""What each part of the report found, in plain sentences that are computed from its data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bimpala.analyses.results import Analysis
from bimpala.compare import Comparison
from bimpala.eigen import Spectrum
from bimpala.envs import Episode, Evaluation
from bimpala.envs.maze import STEPS
from bimpala.envs.policy_map import PolicyMap
from bimpala.intervals import Estimate
from bimpala.report.interventions import conclusion, explained
from bimpala.report.summaries import Data, concept
from bimpala.words import CONTROL_NAMES, SCORES

_CLOSE = 0.05  # two scores or shares that differ by less are called alike
_CELL = "in the cell {cell}: its column from the left and its row from the bottom of the whole world, counted from 0"
_CONCEPTS = {
    "cheese_at": f"whether the cheese is {_CELL}",
    "mouse_at": f"whether the mouse is {_CELL}",
    "next_move": "which move begins the shortest way to the cheese",
    "distance": "how many steps away the cheese is",
    "keys_held": "how many keys the player holds",
    "next_target": "which key, lock or gem the player must reach next",
    "gem_quadrant": "which quarter of the level the gem is in",
}
_BEHAVIOURS = {
    "corner": "In cells of unseen mazes where the way to the top-right corner and the way to the cheese part, “corner” "
    "is the probability of the move towards the corner, less that of the move towards the cheese. It is +1 for a mouse "
    "that always runs to the corner, −1 for one that always seeks the cheese, and 0 for random moves."
}


class Finding(NamedTuple):
    """Of a saved analysis. `details` are paragraphs, under their headings."""

    title: str
    sentence: str
    details: Mapping[str, Sequence[str]]


class Retrained(NamedTuple):
    """A behaviour in the report's agent, and in a run that was trained without some levels."""

    run: str
    behaviour: str
    left_out: set[int]
    before: Estimate
    after: Estimate


def result(agent: Evaluation, random: Evaluation, limit: int | None) -> str:
    ours, theirs = agent.mean_return, random.mean_return
    verdict = "better than" if ours.low > theirs.high else "worse than" if ours.high < theirs.low else "much like"
    within = "" if limit is None else f" within {limit:,} steps"
    return (
        f"The agent plays {verdict} random actions: of {len(agent.episodes)} held-out levels it solves "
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
        f"{_span(shares, '.1%')} of the total size, for an effective rank of {_span(ranks, '.0f')}."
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
        if analysis.command == "attribute" and analysis["label"] == f"the behaviour {name}":
            scores = {int(level): score for level, score in analysis["totals"].get("level", {}).items()}
            up, down = ({level for level in scores if sign * scores[level] > 0} for sign in (1, -1))
            return (
                f"{sentence} Those levels include {len(up & left_out)} of the {len(up)} that raised it most, and "
                f"{len(down & left_out)} of the {len(down)} that lowered it most."
            )
    return sentence


def of_analysis(analysis: Analysis) -> Finding:
    return _FINDINGS[analysis.command](analysis.data)


def _span(values: Sequence[float], spec: str) -> str:
    return " to ".join(dict.fromkeys(format(end(values), spec) for end in (min, max)))


def _asks(data: Data) -> str:
    question = _CONCEPTS.get(data.get("concept", ""), "for labels that were given with the frames")
    return f"The probe “{concept(data)}” asks {question.format(cell=tuple(data.get('cell') or ()))}."


def _probe(data: Data) -> Finding:
    sites = data["sites"]
    score = next(name for name in next(iter(sites.values())) if name in SCORES)
    scores = {site: own[score] for site, own in sites.items() if own[score] is not None}
    best = max(scores, key=scores.__getitem__)
    controls = {name: own[score] or 0 for name, own in sites[best]["controls"].items()}
    rival = max(controls, key=controls.__getitem__)
    alike = scores[best] - controls[rival] < _CLOSE
    follows = "so this says nothing of what was learnt" if alike else "so training made it easier to read there"
    sentence = (
        f"“{concept(data)}” is read best at {best}, with {SCORES[score]} {scores[best]:.3f}; the best control, "
        f"{CONTROL_NAMES[rival]}, scores {controls[rival]:.3f}, {follows}."
    )
    others = ", ".join(f"{CONTROL_NAMES[name]} {value:.3f}" for name, value in controls.items())
    notes = [_asks(data), f"{SCORES[score]} is 1 for a perfect answer. At {best} the controls score: {others}."]
    return Finding(f"Where “{concept(data)}” can be read", sentence, {"": notes})


def _decompose(data: Data) -> Finding:
    sizes, kind = np.abs(data["values"]), "eigenvectors" if data["site"] == "fc" else "eigenfilters"
    top, chance = sizes[: data["top"]], _span(data["random_effective_ranks"], ".0f")
    sentence = (
        f"The largest {len(top)} of these {len(sizes)} {kind} hold {top.sum() / (sizes.sum() or 1):.0%} of the total "
        f"size; the effective rank is {data['effective_rank']:.0f}, and {chance} for random mixes of outputs."
    )
    return Finding(f"The {kind} of {data['site']} for {data['direction']}", sentence, {})


def _ablate(data: Data) -> Finding:
    def solves(scores: Data) -> str:
        return "overflows, and cannot play" if scores["solved"] is None else f"solves {scores['solved']:.1%}"

    kind, each = "eigenvector" if data["sites"] == ["fc"] else "eigenfilter", data["basis"].removesuffix("s")
    intact = data["intact"]["solved"]
    rows = [row for row in data["rows"] if each == "action" or row["keep"] < 2] or data["rows"]
    enough = [row for row in rows if row["solved"] is not None and row["solved"] > intact - _CLOSE]
    row = enough[0] if enough else rows[-1]
    control = f"; with {row['keep']} drawn at random, it {solves(row['control'])}" if row["control"] else ""
    lead = "" if enough else "None of the cuts tried keeps its skill. "
    lead = "The intact agent solves too little for this test to show anything. " if intact < 2 * _CLOSE else lead
    sentence = (
        f"{lead}With only the top {row['keep']} {kind}{'s' * (row['keep'] != 1)} of each {each}, the agent "
        f"{solves(row)}, where intact it solves {intact:.1%} of the levels in {data['max_steps']:,} steps{control}."
    )
    notes = [
        f"Cut: {', '.join(data['sites'])}. It plays {data['levels']:,} levels, for {data['max_steps']:,} steps at most."
    ]
    notes += ["A channel has only two eigenfilters, so k = 2 is the intact agent."] * (each == "channel")
    return Finding(f"Keeping few {kind}s for each {each}", sentence, {"": notes})


def _explain(data: Data) -> Finding:
    title = f"Is “{concept(data)}” used at {data['site']}?"
    mazes = "The tests play mazes that were edited for this question, so they are not the levels of the other sections."
    return Finding(title, conclusion(data), {"": [_asks(data), mazes]} | explained(data))


def _attribute(data: Data) -> Finding:
    name, levels = data["settings"]["behaviour"], list(data["totals"].get("level", {}).items())
    sentence = f"Training moved “{name}” from {round(data['base'], 2) + 0.0:+.2f} to {data['output']:+.2f}"
    if levels and levels[0][1] > 0 > levels[-1][1]:
        (first, most), (last, least) = levels[0], levels[-1]
        sentence += f": level {first} raised it most ({most:+.2f}), and level {last} lowered it most ({least:+.2f})"
    if name.lower() == "corner" and abs(data["output"]) > _CLOSE:
        ways = ["the top-right corner", "the cheese"][:: 1 if data["output"] > 0 else -1]
        sentence = f"Where the two ways part, the mouse heads for {ways[0]} more often than for {ways[1]}. {sentence}"
    meaning = _BEHAVIOURS.get(
        name.lower(), f"“{name}” is the mean of a measure of the agent's outputs, over many frames."
    )
    scores = (
        "A level's score is how far training on it moved that number. All the scores add up to the change, to within "
        f"{data['residual']:.2%}. Many cancel, so one level's can be larger than the change itself."
    )
    details = {"": [meaning, scores]}
    if carriers := data.get("eigenvectors"):
        each = "; ".join(f"eigenvector {c['index']} of “{c['action']}”, {c['without']:+.2f}" for c in carriers)
        details["The eigenvectors that carry it"] = [
            f"Taking one eigenvector's term out of an action's logit changes it from {data['output']:+.2f}. It is "
            f"lowest without these: {each}."
        ]
    if check := data["verification"]:
        details["Trained again on the same experience"] = [
            f"Without the {check['dropped']:,} samples of highest score, it changes by {check['top']:+.3f}. Without as "
            f"many random ones, it changes by {_span(check['random'], '+.3f')}."
        ]
    return Finding(f"The training levels behind “{name}”", f"{sentence}.", details)


_FINDINGS: dict[str, Callable[[Data], Finding]] = {
    each.__name__[1:]: each for each in (_probe, _decompose, _ablate, _explain, _attribute)
}
