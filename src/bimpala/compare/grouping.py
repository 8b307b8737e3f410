"""Runs sorted into games, whose scores mean the same, and within a game into groups of seeds with short labels."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bimpala.compare.comparison import RANGES
from bimpala.compare.runs import Trial, place_in_sweep
from bimpala.envs.procgen import TIMEOUTS
from bimpala.errors import InputError
from bimpala.run.settings import deciding

#: Where scores come from: playing the saved agents, the held-out returns that the runs logged, or their training.
Source = Literal["played", "logged", "training"]
#: Options of an environment that choose the levels that train. They do not change how a held-out level is played.
_OF_TRAINING = ("start_level", "num_levels", "without_levels", "more_of", "more_share", "vary_start")
#: Options that choose among mazes. The arms of a sweep may differ in these, and are all tested in the control's.
_OF_MAZES = ("min_size", "max_size", "corner_share", "random_start")
_LONGEST_VALUE = 30


@dataclass(frozen=True)
class Seeds:
    """The runs of one experiment.

    Attributes:
        label: The arm's name, or else `agent`.
        agent: The gate, and the fewest settings that tell it from the game's other groups.
        changes: Each setting in which it differs from the control, as `name=value`.
    """

    label: str
    agent: str
    changes: tuple[str, ...]
    runs: list[Trial]


def by_game(runs: Sequence[Trial], source: Source) -> dict[str, list[Seeds]]:
    """The paper's games come first. In each the control does: the first arm of a sweep, or else the first given."""
    ordered = sorted(runs, key=lambda run: (place_in_sweep(run.folder) or (0,))[0])
    games = _sorted_into(ordered, lambda first, run: _same_game(first, run, source))
    titles = [_title(game[0], source) for game in games]
    named = {}
    for title in dict.fromkeys(titles):
        alike = [game for game, own in zip(games, titles, strict=True) if own == title]
        for game, words in zip(alike, _telling([_conditions(game[0], source) for game in alike]), strict=True):
            named[", ".join([title, *words])] = _by_experiment(game)
    order = [game for game in RANGES if game in named] + sorted(named.keys() - RANGES.keys())
    return {game: named[game] for game in order}


def _sorted_into(runs: Sequence[Trial], belongs: Callable[[Trial, Trial], bool]) -> list[list[Trial]]:
    """Each run joins the first set with whose first run it belongs."""
    sets: list[list[Trial]] = []
    for run in runs:
        if home := next((each for each in sets if belongs(each[0], run)), None):
            home.append(run)
        else:
            sets.append([run])
    return sets


def _same_game(first: Trial, run: Trial, source: Source) -> bool:
    if source == "played" and first.arm and run.arm:
        of_levels = _OF_TRAINING + _OF_MAZES
        return _environment(first, of_levels) == _environment(run, of_levels) and _sees(run, first)
    return _title(first, source) == _title(run, source) and _conditions(first, source) == _conditions(run, source)


def _sees(run: Trial, control: Trial) -> bool:
    try:
        control.env.check_in_view(run.network)
    except InputError:
        return False
    return True


def _environment(run: Trial, without: Sequence[str] = ()) -> dict[str, Any]:
    options = {key: value for key, value in run.settings.items() if key.startswith("data.env.")}
    return {key: value for key, value in options.items() if key.removeprefix("data.env.") not in without}


def _title(run: Trial, source: Source) -> str:
    """The game, with its variant and the step limit under which a score is earned."""
    limit = run.settings.get("data.max_episode_steps" if source == "training" else "held_out.max_steps")
    words = [*run.variant, f"{limit} steps"] if limit else run.variant
    return f"{run.game} ({', '.join(words)})" if words else run.game


def _conditions(run: Trial, source: Source) -> dict[str, Any]:
    """The other settings that decide what a score means."""
    settings = run.settings
    if source == "training":
        return _environment(run) | {key: x for key, x in settings.items() if key.startswith("data.level_replay")}
    found = _environment(run, _OF_TRAINING) | {"held_out.start_level": settings.get("held_out.start_level")}
    if source == "logged" and run.game == "maze":
        found["held_out_by"] = "content" if run.run.met_file.exists() else "number"
    if run.game not in TIMEOUTS and not settings.get("held_out.max_steps"):
        # A task that has no timeout of its own is tested under the limit of training.
        found["data.max_episode_steps"] = settings.get("data.max_episode_steps")
    return found


def _by_experiment(runs: Sequence[Trial]) -> list[Seeds]:
    groups = _sorted_into(runs, _same_experiment)
    firsts = [group[0] for group in groups]
    uses = Counter(first.arm for first in firsts)
    found = []
    for group, agent in zip(groups, _short_labels(firsts), strict=True):
        first = group[0]
        label = first.arm or agent
        if first.arm and uses[first.arm] > 1:
            label = f"{first.folder.absolute().parent.name}/{first.arm}"
        found.append(Seeds(label, agent, _changes(firsts[0], first), _by_seed(group)))
    return found


def _same_experiment(first: Trial, run: Trial) -> bool:
    return (first.arm, first.gate) == (run.arm, run.gate) and not _varied([first.experiment(), run.experiment()])


def _by_seed(runs: Sequence[Trial]) -> list[Trial]:
    seen: dict[Any, Trial] = {}
    for run in runs:
        if twin := seen.get(run.seed):
            raise InputError(f"{twin.folder} and {run.folder} have the same settings and seed: give only one of them")
        seen[run.seed] = run
    return sorted(runs, key=lambda run: (len(str(run.seed)), str(run.seed)))


def _short_labels(runs: Sequence[Trial]) -> list[str]:
    labels = {}
    for same_gate in _sorted_into(runs, lambda first, run: first.gate == run.gate):
        for run, words in zip(same_gate, _telling([run.experiment() for run in same_gate]), strict=True):
            labels[run] = ", ".join([run.gate, *words])
    return [labels[run] for run in runs]


def _changes(control: Trial, run: Trial) -> tuple[str, ...]:
    before, now = (deciding(each.settings) for each in (control, run))
    keys = [key for key in _varied([before, now]) if key in now and key != "seed_everything"]
    return tuple(f"{name}={_brief(now[key])}" for key, name in _short_names(keys).items())


def _telling(settings: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """For each, `name=value` of enough settings to tell them all apart."""

    def kinds(keys: list[str]) -> int:
        return len({repr([own.get(key) for key in keys]) for own in settings})

    chosen: list[str] = []
    for key in sorted(_varied(settings), key=lambda key: -kinds([key])):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    names = _short_names(sorted(chosen))
    return [[f"{name}={_brief(own.get(key))}" for key, name in names.items()] for own in settings]


def _varied(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = sorted({key for own in settings for key in own})
    return [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]


def _short_names(keys: Sequence[str]) -> dict[str, str]:
    endings = [key.removesuffix(".class_path").rpartition(".")[2] for key in keys]
    return {key: end if endings.count(end) == 1 else key for key, end in zip(keys, endings, strict=True)}


def _brief(value: Any) -> Any:
    if len(str(value)) <= _LONGEST_VALUE:
        return value
    what = f"{len(value)} values" if isinstance(value, list) else f"{str(value)[:_LONGEST_VALUE]}…"
    return f"{what} ({zlib.crc32(repr(value).encode()):08x})"
