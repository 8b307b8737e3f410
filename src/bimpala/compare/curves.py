"""Runs sorted into groups of seeds, with their mean curves and scores. Within a game, all are read at the same step."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from bimpala.compare import bootstrap
from bimpala.compare.runs import Trial, read_trial
from bimpala.display.progress import progress
from bimpala.errors import InputError, check_range, choice
from bimpala.results.intervals import Estimate
from bimpala.storage.paths import PathLike

#: The returns that count as 0 and as 1, in easy mode.
RANGES = {"maze": (5, 10), "heist": (3.5, 10), "plunder": (4.5, 30), "dodgeball": (1.5, 19)}
METRICS = ("return", "entropy", "unexplained_variance")
MAX_RUNS = 1_000
_SPANS, _FEW_SEEDS, _SAME_STEP = 50, 5, 0.02
#: Settings that change what is learnt. Runs that differ in one are not seeds of the same experiment.
_MATTERS = re.compile(
    r"(?!model\.compile|model\.network\.gate|data\.workers|data\.env\.(game|mode))"
    r"(model\.|data\.|optimizer|lr_scheduler|trainer\.(gradient_clip_|accumulate_|devices|num_nodes))"
)


@dataclass(frozen=True)
class Band:
    """A curve's mean over seeds in each span of training, with its 95% interval. NaN where a seed logged nothing."""

    steps: Float[np.ndarray, " span"]
    mean: Float[np.ndarray, " span"]
    low: Float[np.ndarray, " span"]
    high: Float[np.ndarray, " span"]


@dataclass(frozen=True)
class Group:
    """The runs of one game that differ only in their seed.

    Attributes:
        label: The gate, and any setting in which this game's groups differ.
        episode_cut: The episode limit in training, which lowers the return curve.
        first_timeout: The step before which no episode can run out of time, so that the return curve is of short ones.
        scored_at: The environment step that `scores` are from.
        scores: Each run's return; `score` is their mean, and `normalised` that on the game's range, if it has one.
    """

    game: str
    label: str
    runs: tuple[Path, ...]
    episode_cut: int | None
    first_timeout: int
    scored_at: int
    scores: tuple[float, ...]
    score: Estimate
    normalised: Estimate | None
    curves: dict[str, Band] = field(repr=False)


@dataclass(frozen=True)
class Comparison:
    """Groups of runs, and their scores over games. Intervals are 95%, over seeds, and NaN for a single seed.

    Attributes:
        score: "held_out" or "training": what the scores are taken from.
        iqm: For each label, the interquartile mean of normalised scores in `games`, which are those that all have.
        difference: With two labels, the first one's `iqm` minus the second's.
        notes: What a reader of these numbers must know.
    """

    groups: tuple[Group, ...]
    score: str
    games: tuple[str, ...]
    iqm: dict[str, Estimate]
    difference: Estimate | None
    notes: tuple[str, ...]


def compare_runs(
    runs: Sequence[PathLike], *, score: str | None = None, steps: int | None = None, seed: int = 0
) -> Comparison:
    """Compare run folders, game by game.

    Args:
        score: "held_out" is the last return that all of a game's runs logged on held-out levels.
            "training" is the mean training return in the last tenth of the steps. By default the first,
            if the runs have it.
        steps: Compare at this environment step, without the runs that are shorter. By default, each game's curves
            end where its shortest run does.
        seed: For the bootstrap.
    """
    folders = [runs] if isinstance(runs, str | os.PathLike) else runs
    check_range("the number of runs", len(folders), 1, MAX_RUNS)
    check_range("steps", 1 if steps is None else steps, 1, 10**12)
    check_range("seed", seed, 0, 2**63)
    score = None if score is None else choice("score", score, ("held_out", "training"))
    games, notes = _by_game([read_trial(folder) for folder in progress(folders, "reading curves", unit="run")], steps)
    ends = {game: steps or min(run.steps for run in found) for game, found in games.items()}
    shared = {game: _shared_held_out_step(found, ends[game]) for game, found in games.items()}
    if score != "training" and (lacking := [game for game, step in shared.items() if step is None]):
        reason = f"not all runs of {lacking[0]} logged a held-out return at the same step"
        if score == "held_out":
            raise InputError(f"{reason}: use --score training")
        score = "training"
        notes.append(f"Scores are training returns, because {reason}.")
    score = score or "held_out"

    groups = []
    for game, found in games.items():
        held_out_step = shared[game] if score == "held_out" else None
        edges = np.linspace(0, ends[game], 1 + _span_count(found, ends[game]))
        groups += [_group(label, seeds, edges, held_out_step, seed) for label, seeds in _by_label(found).items()]
        notes += _game_notes(found, ends[game], score, asked=steps is not None)
    if any(len(group.runs) == 1 for group in groups):
        notes.append("What rests on a single seed has no interval.")
    if any(1 < len(group.runs) < _FEW_SEEDS for group in groups):
        notes.append(f"With fewer than {_FEW_SEEDS} seeds, bootstrap intervals are too narrow.")
    common, iqm, difference = _over_games(groups, seed)
    if left_out := [game for game in games if game not in common]:
        reason = "a game needs a known range, and runs of every label"
        notes.append(f"The interquartile mean leaves out {', '.join(left_out)}: {reason}.")
    return Comparison(tuple(groups), score, common, iqm, difference, tuple(notes))


def _by_game(runs: Sequence[Trial], steps: int | None) -> tuple[dict[str, list[Trial]], list[str]]:
    """The paper's games come first. The order in which runs were given changes no number."""
    games, notes, rank = defaultdict(list), [], {game: i for i, game in enumerate(RANGES)}
    for run in sorted(runs, key=lambda run: (rank.get(run.game, len(rank)), run.game, run.gate, str(run.seed))):
        if run.steps >= (steps or 1):
            games[run.game].append(run)
        else:
            notes.append(f"Left out {run.folder}, whose curves have {run.steps:,} steps.")
    if not games:
        longest = max(runs, key=lambda run: run.steps)
        reached = f"the longest, {longest.folder}, has {longest.steps:,}"
        raise InputError(f"no run has {steps:,} steps: {reached}" if steps else f"{longest.folder} has no curves yet")
    return games, notes


def _by_label(runs: Sequence[Trial]) -> dict[str, list[Trial]]:
    def deciding(run: Trial) -> dict[str, Any]:
        schedule = run.settings.get("total_steps") if run.settings.get("model.anneal") else None
        return {key: value for key, value in run.settings.items() if _MATTERS.match(key)} | {"anneal.steps": schedule}

    settings = [{key: _brief(value) for key, value in deciding(run).items()} for run in runs]
    varied = sorted({key for each in settings for key in each if any(s.get(key) != each[key] for s in settings)})
    endings = [key.rpartition(".")[2] for key in varied]
    names = [ending if endings.count(ending) == 1 else key for key, ending in zip(varied, endings, strict=True)]
    groups: dict[str, list[Trial]] = defaultdict(list)
    for run, own in zip(runs, settings, strict=True):
        label = ", ".join([run.gate, *(f"{name}={own.get(key)}" for name, key in zip(names, varied, strict=True))])
        if twin := next((other for other in groups[label] if other.seed == run.seed), None):
            raise InputError(f"{twin.folder} and {run.folder} have the same settings and seed: give only one of them")
        groups[label].append(run)
    return dict(sorted(groups.items()))


def _brief(value: Any) -> Any:
    long = isinstance(value, list) and len(value) > 8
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


def _group(label: str, runs: Sequence[Trial], edges: np.ndarray, held_out_step: int | None, seed: int) -> Group:
    random, game, end = np.random.default_rng(seed), runs[0].game, int(edges[-1])
    scores = np.array([_score(run, end, held_out_step) for run in runs])
    score = bootstrap.estimate(scores.mean(), bootstrap.resampled_means(scores, random))
    normalised = Estimate(*_normalise(game, [score.mean, score.low, score.high]).tolist()) if game in RANGES else None
    curves = {}
    for metric in METRICS:
        values = np.stack([_span_means(run.curves[metric], edges) for run in runs])
        low, high = bootstrap.ends(bootstrap.resampled_means(values, random))
        curves[metric] = Band((edges[1:] + edges[:-1]) / 2, values.mean(axis=0), low, high)
    folders, cut = tuple(run.folder for run in runs), runs[0].settings.get("data.max_episode_steps")
    timeout, scored_at = runs[0].first_timeout, held_out_step or end
    return Group(game, label, folders, cut, timeout, scored_at, tuple(scores.tolist()), score, normalised, curves)


def _normalise(game: str, returns: Sequence[float]) -> Float[np.ndarray, " seed"]:
    low, high = RANGES[game]
    return (np.array(returns) - low) / (high - low)


def _over_games(groups: Sequence[Group], seed: int) -> tuple[tuple[str, ...], dict[str, Estimate], Estimate | None]:
    labels, random = sorted({group.label for group in groups}), np.random.default_rng(seed)
    scores = {(group.game, group.label): group.scores for group in groups}
    games = tuple(game for game in RANGES if all((game, label) in scores for label in labels))
    if not games:
        return (), {}, None
    normalised = [[_normalise(game, scores[game, label]) for game in games] for label in labels]
    centres = [bootstrap.interquartile_mean(each) for each in normalised]
    draws = [bootstrap.resampled_interquartile_means(each, random) for each in normalised]
    difference = bootstrap.estimate(centres[0] - centres[1], draws[0] - draws[1]) if len(labels) == 2 else None
    return games, dict(zip(labels, map(bootstrap.estimate, centres, draws), strict=True)), difference


def _game_notes(runs: Sequence[Trial], end: int, score: str, asked: bool) -> Iterator[str]:
    game, shortest = runs[0].game, min(runs, key=lambda run: run.steps)
    if not asked and max(run.steps for run in runs) > end * (1 + _SAME_STEP):
        yield f"The curves of {game} stop at step {end:,}, where {shortest.folder} ends; --steps leaves short runs out."
    if (late := max(run.first_timeout for run in runs)) > end / _SPANS:
        yield f"Before step {late:,}, no episode of {game} can time out: the training return counts only shorter ones."
    if any(run.curves["return"].size < 0.9 * run.curves["entropy"].size for run in runs):
        yield f"Few episodes of {game} end in an iteration, and its training return weighs iterations, not episodes."
    if score == "held_out" and not all(run.levels_known for run in runs):
        yield f"{game} does not say which levels train, so those that it was scored on may not be held out."
    if score == "training":
        if any(run.settings.get("data.max_episode_steps") for run in runs):
            yield f"Training episodes of {game} were cut short, so its scores are not comparable with published ones."
        for run in runs:
            if np.isnan(_score(run, end, None)):
                yield f"{run.folder} has no score: it finished no episode in the last tenth of the steps."
    elif len({(run.settings.get("held_out.levels"), run.settings.get("held_out.start_level")) for run in runs}) > 1:
        yield f"The runs of {game} were not all scored on the same held-out levels."
