"""Runs sorted into groups of seeds, with their mean curves and scores. Within a game, all are read at the same step."""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from bimpala.compare import bootstrap
from bimpala.compare.comparison import METRICS, RANGES, Band, Comparison, Group
from bimpala.compare.runs import Trial, read_trial
from bimpala.display.progress import progress
from bimpala.errors import InputError, check_range, choice
from bimpala.results.intervals import Estimate
from bimpala.storage.paths import PathLike

MAX_RUNS = 1_000
_SPANS = 50
_FEW_SEEDS = 5
_SAME_STEP = 0.02  # as a share of the step


def compare_runs(
    runs: Sequence[PathLike], *, score: str | None = None, steps: int | None = None, seed: int = 0
) -> Comparison:
    """Compare run folders, game by game.

    Args:
        runs: Run folders.
        score: "held_out" is the last return that all of a game's runs logged on held-out levels.
            "training" is the mean training return in the last tenth of the steps. By default the first,
            if the runs have it.
        steps: Compare at this environment step, without the runs that are shorter. By default, each game's curves
            end where its shortest run does.
        seed: For the bootstrap.
    """
    folders = [runs] if isinstance(runs, str | os.PathLike) else runs
    check_range("the number of runs", len(folders), 1, MAX_RUNS)
    if steps is not None:
        check_range("steps", steps, 1, 10**12)
    check_range("seed", seed, 0, 2**63)
    trials = [read_trial(folder) for folder in progress(folders, "reading curves", unit="run")]
    trials, notes = _long_enough(trials, steps)
    score, reason = _choose_score(trials, score, steps)
    notes += reason

    groups = []
    games = _by_game(trials, score)
    for game, found in games.items():
        end = _end(found, steps)
        held_out_step = _shared_held_out_step(found, end) if score == "held_out" else None
        edges = np.linspace(0, end, 1 + _span_count(found, end))
        groups += [_group(game, label, seeds, edges, held_out_step, seed) for label, seeds in _by_label(found).items()]
        notes += _game_notes(game, found, end, score, asked=steps is not None)
    if any(len(group.runs) == 1 for group in groups):
        notes.append("What rests on a single seed has no interval.")
    if any(1 < len(group.runs) < _FEW_SEEDS for group in groups):
        notes.append(f"With fewer than {_FEW_SEEDS} seeds, bootstrap intervals are too narrow.")
    common, iqm, difference = _over_games(groups, seed)
    if left_out := [game for game in games if game not in common]:
        needs = "a game needs a known range, and runs of every label"
        notes.append(f"The interquartile mean leaves out {', '.join(left_out)}: {needs}.")
    return Comparison(
        groups=tuple(groups), score=score, games=common, iqm=iqm, difference=difference, notes=tuple(notes)
    )


def _long_enough(runs: Sequence[Trial], steps: int | None) -> tuple[list[Trial], list[str]]:
    """The runs that reach the step, and a note for each other one."""
    least = steps or 1
    longest = max(runs, key=lambda run: run.steps)
    if longest.steps < least:
        reached = f"the longest, {longest.folder}, has {longest.steps:,}"
        raise InputError(f"no run has {steps:,} steps: {reached}" if steps else f"{longest.folder} has no curves yet")
    notes = [f"Left out {run.folder}, whose curves have {run.steps:,} steps." for run in runs if run.steps < least]
    return [run for run in runs if run.steps >= least], notes


def _end(runs: Sequence[Trial], steps: int | None) -> int:
    return steps or min(run.steps for run in runs)


def _choose_score(runs: Sequence[Trial], asked: str | None, steps: int | None) -> tuple[str, list[str]]:
    """One kind of score for all the runs, with a note if it is not the usual kind."""
    if asked is not None and choice("score", asked, ("held_out", "training")) == "training":
        return "training", []
    for game, found in _by_game(runs, "held_out").items():
        if _shared_held_out_step(found, _end(found, steps)) is None:
            reason = f"not all runs of {game} logged a held-out return at the same step"
            if asked:
                raise InputError(f"{reason}: use --score training")
            return "training", [f"Scores are training returns, because {reason}."]
    return "held_out", []


def _by_game(runs: Sequence[Trial], score: str) -> dict[str, list[Trial]]:
    """Sets of runs whose scores mean the same. The paper's games come first, and the runs' order changes nothing."""
    titled = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.gate, str(run.seed))):
        titled[run.title(score)].append(run)
    games = defaultdict(list)
    for title, found in titled.items():
        for run, own in zip(found, _differences([run.conditions(score) for run in found]), strict=True):
            games[", ".join([title, *own])].append(run)
    order = [game for game in RANGES if game in games] + sorted(games.keys() - RANGES.keys())
    return {game: games[game] for game in order}


def _by_label(runs: Sequence[Trial]) -> dict[str, list[Trial]]:
    groups: dict[str, list[Trial]] = defaultdict(list)
    for run, own in zip(runs, _differences([run.experiment() for run in runs]), strict=True):
        seeds = groups[", ".join([run.gate, *own])]
        if twin := next((other for other in seeds if other.seed == run.seed), None):
            raise InputError(f"{twin.folder} and {run.folder} have the same settings and seed: give only one of them")
        seeds.append(run)
    return dict(sorted(groups.items()))


def _differences(settings: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """For each run, `name=value` of the settings that are not the same in all."""
    keys = sorted({key for own in settings for key in own})
    varied = [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]
    endings = [key.rpartition(".")[2] for key in varied]
    names = {key: end if endings.count(end) == 1 else key for key, end in zip(varied, endings, strict=True)}
    return [[f"{name}={_brief(own.get(key))}" for key, name in names.items()] for own in settings]


def _brief(value: Any) -> Any:
    long = isinstance(value, list) and len(repr(value)) > 60
    return f"{len(value)} values ({zlib.crc32(repr(value).encode()):08x})" if long else value


def _shared_held_out_step(runs: Sequence[Trial], end: int) -> int | None:
    """Rollouts of different sizes never end on the same step, so steps within 2% count as one."""
    logged = [run.curves["held_out"][0] for run in runs]
    for step in logged[0][logged[0] <= end * (1 + _SAME_STEP)][::-1]:
        if all((abs(steps - step) <= _SAME_STEP * step).any() for steps in logged):
            return int(step)
    return None


def _span_count(runs: Sequence[Trial], end: int) -> int:
    return int(np.clip(min((run.curves["entropy"][0] <= end).sum() for run in runs), 1, _SPANS))


def _span_means(curve: Float[np.ndarray, "2 point"], edges: Float[np.ndarray, " span+1"]) -> Float[np.ndarray, " span"]:
    """A point sums up the iteration that ends at its step, so a span holds its upper edge and not its lower."""
    totals, counts = (np.histogram(-curve[0], -edges[::-1] - 0.5, weights=w)[0][::-1] for w in (curve[1], None))
    return totals / np.where(counts, counts, np.nan)


def _score(run: Trial, end: int, held_out_step: int | None) -> float:
    if held_out_step is not None:
        steps, returns = run.curves["held_out"]
        return float(returns[abs(steps - held_out_step).argmin()])
    return float(_span_means(run.curves["return"], np.array([0.9 * end, end]))[0])


def _group(
    game: str, label: str, runs: Sequence[Trial], edges: np.ndarray, held_out_step: int | None, seed: int
) -> Group:
    random = np.random.default_rng(seed)
    end = int(edges[-1])
    scores = np.array([_score(run, end, held_out_step) for run in runs])
    score = bootstrap.estimate(scores.mean(), bootstrap.resampled_means(scores, random))
    normalised = Estimate(*_normalise(game, [score.mean, score.low, score.high]).tolist()) if game in RANGES else None
    curves = {}
    for metric in METRICS:
        values = np.stack([_span_means(run.curves[metric], edges) for run in runs])
        low, high = bootstrap.ends(bootstrap.resampled_means(values, random))
        curves[metric] = Band((edges[1:] + edges[:-1]) / 2, values.mean(axis=0), low, high)
    return Group(
        game=game,
        label=label,
        runs=tuple(run.folder for run in runs),
        episode_cut=runs[0].settings.get("data.max_episode_steps"),
        first_timeout=runs[0].first_timeout,
        scored_at=held_out_step or end,
        scores=tuple(scores.tolist()),
        score=score,
        normalised=normalised,
        curves=curves,
    )


def _normalise(game: str, returns: Sequence[float]) -> Float[np.ndarray, " seed"]:
    low, high = RANGES[game]
    return (np.array(returns) - low) / (high - low)


def _over_games(groups: Sequence[Group], seed: int) -> tuple[tuple[str, ...], dict[str, Estimate], Estimate | None]:
    labels = sorted({group.label for group in groups})
    random = np.random.default_rng(seed)
    scores = {(group.game, group.label): group.scores for group in groups}
    games = tuple(game for game in RANGES if all((game, label) in scores for label in labels))
    if not games:
        return (), {}, None
    normalised = [[_normalise(game, scores[game, label]) for game in games] for label in labels]
    centres = [bootstrap.interquartile_mean(each) for each in normalised]
    draws = [bootstrap.resampled_interquartile_means(each, random) for each in normalised]
    difference = bootstrap.estimate(centres[0] - centres[1], draws[0] - draws[1]) if len(labels) == 2 else None
    return games, dict(zip(labels, map(bootstrap.estimate, centres, draws), strict=True)), difference


def _game_notes(game: str, runs: Sequence[Trial], end: int, score: str, asked: bool) -> Iterator[str]:
    shortest = min(runs, key=lambda run: run.steps)
    if not asked and max(run.steps for run in runs) > end * (1 + _SAME_STEP):
        yield f"The curves of {game} stop at step {end:,}, where {shortest.folder} ends; --steps leaves short runs out."
    if (late := max(run.first_timeout for run in runs)) > end / _SPANS:
        yield f"Before step {late:,}, no episode of {game} can time out: the training return counts only shorter ones."
    if any(run.curves["return"].size < 0.9 * run.curves["entropy"].size for run in runs):
        yield f"Few episodes of {game} end in an iteration, and its training return weighs iterations, not episodes."
    if score == "held_out" and runs[0].game == "maze" and not all(run.by_content for run in runs):
        yield f"An earlier release held out the levels of {game} by number, so some may be mazes that also trained."
    if score == "held_out" and not all(run.levels_known for run in runs):
        yield f"{game} does not say which levels train, so those that it was scored on may not be held out."
    if score == "training":
        for run in runs:
            if np.isnan(_score(run, end, None)):
                yield f"{run.folder} has no score: it finished no episode in the last tenth of the steps."
    elif len({run.settings.get("held_out.levels") for run in runs}) > 1:
        yield f"The runs of {game} were not all scored on the same number of held-out levels."
