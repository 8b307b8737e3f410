"""A comparison of run folders: their groups of seeds, with mean curves, scores and differences from a control."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float

from bimpala.compare import bootstrap, scoring
from bimpala.compare.comparison import METRICS, RANGES, Band, Comparison, Group
from bimpala.compare.grouping import Seeds, Source, by_game
from bimpala.compare.runs import Rebuild, Trial, read_trial, run_folders
from bimpala.compare.scoring import SAME_STEP, Scores
from bimpala.display.progress import progress
from bimpala.errors import InputError, check_range, choice
from bimpala.hardware.devices import find_device
from bimpala.results import intervals
from bimpala.results.intervals import UNLIMITED, Estimate, Limits
from bimpala.storage.paths import PathLike

MAX_RUNS = 1_000
_SPANS = 50


def compare_runs(
    runs: Sequence[PathLike],
    *,
    score: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    rebuild: Rebuild | None = None,
) -> Comparison:
    """Compare run folders, game by game.

    Args:
        runs: Run folders, or a sweep's folder. The control is a sweep's first arm, or else the first run's group.
        score: "held_out" is the mean return on levels that none of a game's runs trained on. "training" is the mean
            training return in the last tenth of the steps. By default the first, unless a run has `held_out: null`.
        steps: Compare at this environment step, without the runs that are shorter. By default each arm of a sweep is
            read at its own end, and other runs where their game's shortest ends.
        seed: For sampling the actions, and for the interval of the interquartile mean.
        device: Where the agents play.
        rebuild: For runs with a network or an environment of your own: a function from a run to one of each.
    """
    folders = run_folders([runs] if isinstance(runs, str | os.PathLike) else runs)
    check_range("the number of runs", len(folders), 1, MAX_RUNS)
    if steps is not None:
        check_range("steps", steps, 1, 10**12)
    check_range("seed", seed, 0, 2**63)
    score = score and choice("score", score, ("held_out", "training"))
    where = find_device(device)
    trials = [read_trial(folder, rebuild) for folder in progress(folders, "reading curves", unit="run")]
    trials, notes = _long_enough(trials, steps)
    source, reason = _choose_source(trials, score, steps)
    notes += reason

    groups: list[Group] = []
    agents: dict[tuple[str, str], str] = {}
    for game, found in by_game(trials, source).items():
        ends = _ends(found, steps)
        scores = _scores(found, ends, source, seed, where)
        alone = [_group(game, seeds, end, scores) for seeds, end in zip(found, ends, strict=True)]
        groups += _beside_control(alone, found)
        notes += [*_game_notes(game, found, ends, source, asked=steps is not None), *(scores.notes if scores else ())]
        is_telling = len({seeds.agent for seeds in found}) == len(found)
        agents |= {(game, seeds.label): seeds.agent if is_telling else seeds.label for seeds in found}
    if any(len(group.runs) == 1 for group in groups):
        notes.append("What rests on a single seed has no interval.")
    kind = "training" if source == "training" else "held_out"
    comparison = Comparison(groups=tuple(groups), score=kind, notes=tuple(notes))
    return _over_games(comparison, agents, seed)


def _long_enough(runs: Sequence[Trial], steps: int | None) -> tuple[list[Trial], list[str]]:
    """The runs that reach the step, or without one all but a sweep's unfinished runs; and a note for each other."""
    least = steps or 1
    longest = max(runs, key=lambda run: run.steps)
    if longest.steps < least:
        reached = f"the longest, {longest.folder}, has {longest.steps:,}"
        raise InputError(f"no run has {steps:,} steps: {reached}" if steps else f"{longest.folder} has no curves yet")
    only_finished = steps is None and any(run.arm and run.run.finished for run in runs)
    kept = [run for run in runs if run.steps >= least and not (only_finished and run.arm and not run.run.finished)]
    return kept, [f"Left out {run.folder}, whose curves have {run.steps:,} steps." for run in runs if run not in kept]


def _ends(groups: Sequence[Seeds], steps: int | None) -> list[int]:
    """The step at which each group is read. An arm's length is one of its settings."""
    own = [min(run.steps for run in seeds.runs) for seeds in groups]
    if steps is None and _are_arms(groups):
        return own
    return [steps or min(own)] * len(groups)


def _are_arms(groups: Sequence[Seeds]) -> bool:
    return all(run.arm and run.run.finished for seeds in groups for run in seeds.runs)


def _choose_source(runs: Sequence[Trial], asked: str | None, steps: int | None) -> tuple[Source, list[str]]:
    """One source of scores for all the runs, with a note if it is not the usual one."""
    if asked == "training":
        return "training", []
    if asked is None and not all(run.arm or run.is_tested for run in runs):
        return "training", ["Scores are training returns, since not all runs were tested. Try --score held_out."]
    refusal = next((run.refusal for run in runs if run.refusal), None)
    if refusal and any(run.arm for run in runs):
        raise refusal
    logged = _reached(runs, "logged", steps)
    played = 0.0 if refusal else _reached(runs, "played", steps)
    if played and (played >= logged - SAME_STEP or any(run.arm for run in runs)):
        return "played", []
    cause = refusal or "the runs did not all keep an agent at that step"
    if logged:
        return "logged", [f"Scores are those that the runs logged, and may be of different levels: {cause}."]
    reason = f"the runs logged no held-out return at the same step, and none can be played ({cause})"
    if asked:
        raise InputError(f"{reason}: use --score training")
    return "training", [f"Scores are training returns, because {reason}."]


def _reached(runs: Sequence[Trial], source: Source, steps: int | None) -> float:
    """The least share of a run's length at which this source can score it."""
    shares = []
    for groups in by_game(runs, source).values():
        ends = _ends(groups, steps)
        points = _points(groups, ends, source)
        shares += [points[seeds.runs[0]].max(initial=0) / end for seeds, end in zip(groups, ends, strict=True)]
    return min(shares)


def _points(groups: Sequence[Seeds], ends: Sequence[int], source: Source) -> dict[Trial, np.ndarray]:
    """For each run, the steps at which its group can be scored. Groups that end together are scored together."""

    def steps_of(runs: Sequence[Trial]) -> list[np.ndarray]:
        return [np.array(run.saved_steps) if source == "played" else run.curves["held_out"][0] for run in runs]

    points: dict[Trial, np.ndarray] = {}
    for seeds, end in zip(groups, ends, strict=True):
        peers = [run for other, its_end in zip(groups, ends, strict=True) if its_end == end for run in other.runs]
        last = scoring.shared_steps(steps_of(peers), end).max(initial=0)
        points |= dict.fromkeys(seeds.runs, scoring.shared_steps(steps_of(seeds.runs), int(last)))
    return points


def _scores(
    groups: Sequence[Seeds], ends: Sequence[int], source: Source, seed: int, device: torch.device
) -> Scores | None:
    if source == "training":
        return None
    points = _points(groups, ends, source)
    return scoring.played(points, seed, device) if source == "played" else scoring.logged(points)


def _group(game: str, seeds: Seeds, end: int, held_out: Scores | None) -> Group:
    runs = seeds.runs
    spans = int(np.clip(min((run.curves["entropy"][0] <= end).sum() for run in runs), 1, _SPANS))
    edges = np.linspace(0, end, 1 + spans)
    middles = (edges[1:] + edges[:-1]) / 2
    curves = {metric: _band(middles, [_span_means(run.curves[metric], edges) for run in runs]) for metric in METRICS}
    if held_out:
        steps = held_out.curves[runs[0]][0]
        curves["held_out"] = _band(steps, [held_out.curves[run][1] for run in runs], held_out.limits)
        scores = [float(held_out.curves[run][1, -1]) for run in runs]
    else:
        scores = [_training_score(run, end) for run in runs]
    score = intervals.mean(scores, held_out.limits if held_out else UNLIMITED)
    return Group(
        game=game,
        label=seeds.label,
        runs=tuple(run.folder for run in runs),
        episode_cut=runs[0].settings.get("data.max_episode_steps"),
        first_timeout=runs[0].first_timeout,
        scored_at=int(curves["held_out"].steps[-1]) if held_out else end,
        scores=tuple(scores),
        score=score,
        normalised=Estimate(*_normalise(game, [score.mean, score.low, score.high])) if game in RANGES else None,
        curves=curves,
        parameters=runs[0].parameters,
        changes=seeds.changes,
        levels=held_out.levels if held_out else None,
        random=held_out.random if held_out else None,
    )


def _beside_control(groups: Sequence[Group], seeds: Sequence[Seeds]) -> Iterator[Group]:
    """Runs that begin with the same weights and seed are alike by design, so their differences are taken in pairs."""
    control, *others = groups
    yield control
    for group, own in zip(others, seeds[1:], strict=True):
        paired = [run.start() for run in own.runs] == [run.start() for run in seeds[0].runs]
        difference = intervals.difference(group.scores, control.scores, paired=paired)
        yield replace(group, difference=difference, paired=paired)


def _band(steps: np.ndarray, seeds: Sequence[np.ndarray], limits: Limits = UNLIMITED) -> Band:
    means = [intervals.mean(point, limits) for point in np.transpose(seeds)]
    return Band(steps, *np.transpose([(each.mean, each.low, each.high) for each in means]))


def _span_means(curve: Float[np.ndarray, "2 point"], edges: Float[np.ndarray, " span+1"]) -> Float[np.ndarray, " span"]:
    """A point sums up the iteration that ends at its step, so a span holds its upper edge and not its lower."""
    totals, counts = (np.histogram(-curve[0], -edges[::-1] - 0.5, weights=w)[0][::-1] for w in (curve[1], None))
    return totals / np.where(counts, counts, np.nan)


def _training_score(run: Trial, end: int) -> float:
    return float(_span_means(run.curves["return"], np.array([0.9 * end, end]))[0])


def _normalise(game: str, returns: Sequence[float]) -> list[float]:
    low, high = RANGES[game]
    return [(each - low) / (high - low) for each in returns]


def _over_games(comparison: Comparison, agents: dict[tuple[str, str], str], seed: int) -> Comparison:
    """With the interquartile means. `agents` gives each group a name that holds across games."""
    scores = {(group.game, agents[group.game, group.label]): group.scores for group in comparison.groups}
    labels = sorted(set(agents.values()))
    games = tuple(game for game in RANGES if all((game, label) in scores for label in labels))
    if not games:
        return comparison
    random = np.random.default_rng(seed)
    normalised = [[np.array(_normalise(game, scores[game, label])) for game in games] for label in labels]
    centres = [float(bootstrap.interquartile_mean(each)) for each in normalised]
    draws = [bootstrap.resampled_interquartile_means(each, random) for each in normalised]
    seeds = min(len(own) for each in normalised for own in each)
    iqm = {label: bootstrap.estimate(centres[i], draws[i], seeds) for i, label in enumerate(labels)}
    difference = bootstrap.estimate(centres[0] - centres[1], draws[0] - draws[1], seeds) if len(labels) == 2 else None
    notes = list(comparison.notes)
    if left_out := [game for game in dict.fromkeys(group.game for group in comparison.groups) if game not in games]:
        needs = "a game needs a known range, and runs of every label"
        notes.append(f"The interquartile mean leaves out {', '.join(left_out)}: {needs}.")
    return replace(comparison, games=games, iqm=iqm, difference=difference, notes=tuple(notes))


def _game_notes(game: str, groups: Sequence[Seeds], ends: Sequence[int], source: Source, asked: bool) -> Iterator[str]:
    ending = {run: end for seeds, end in zip(groups, ends, strict=True) for run in seeds.runs}
    if not asked and any(run.steps > end * (1 + SAME_STEP) for run, end in ending.items()):
        shortest = min(ending, key=lambda run: run.steps)
        where = f"step {shortest.steps:,}, where {shortest.folder} ends"
        yield f"The curves of {game} stop at {where}; --steps leaves short runs out."
    if source != "training":
        return
    if (late := max(run.first_timeout for run in ending)) > min(ends) / _SPANS:
        yield f"Before step {late:,}, no episode of {game} can time out: the training return counts only shorter ones."
    if any(run.curves["return"].size < 0.9 * run.curves["entropy"].size for run in ending):
        yield f"Few episodes of {game} end in an iteration, and its training return weighs iterations, not episodes."
    for run, end in ending.items():
        if np.isnan(_training_score(run, end)):
            yield f"{run.folder} has no score: it finished no episode in the last tenth of the steps."
