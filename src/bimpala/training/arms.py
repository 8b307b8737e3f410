"""A sweep's config, read into its arms and seeds."""

import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bimpala.errors import InputError, check_range, choice, integer
from bimpala.run import Run, config_file
from bimpala.run.settings import flatten
from bimpala.storage.paths import PathLike, as_path
from bimpala.training import configs, stored
from bimpala.training.request import Overrides, Request, as_given, as_words, first_weights, starting_from

MAX_ARMS = 100
MAX_RUNS = 1_000
SEEDS = (1, 2, 3)
BUNDLED = configs.BUNDLED / "sweeps"
_LONGEST_NAME = 100  # bytes; a file system allows 255
_OURS = ("seed_everything", "run_dir", "trainer.default_root_dir")  # the sweep gives each run its own
#: Under any config. One thread makes the weights the same for any number of jobs, and the agents give the curve.
_DEFAULTS = {"threads": 1, "keep_agents": 10}

Config = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Arm:
    """The settings that an arm's runs share: configs, the later over the earlier, and then overrides."""

    name: str
    layers: list[dict[str, Any]]
    words: list[str]

    def request(self, seed: int, run: Run, words: Sequence[str] = ()) -> Request:
        words = [*self.words, *words, f"--seed_everything={seed}"]
        return Request(self.layers, words, run, logs=Path(), resume=True, checkpoint=None, source=None)


@dataclass(frozen=True)
class Plan:
    """
    Attributes:
        name: That of its config.
        seeds: For each seed in a folder's name, the seed that trains. They differ only where `from` has used one.
        slurm: The options of submitit, if the runs go to a cluster.
    """

    name: str
    arms: list[Arm]
    seeds: dict[int, int]
    slurm: dict[str, Any] | None


def bundled() -> dict[str, Path]:
    return {file.stem: file for file in sorted(BUNDLED.glob("*.yaml"))}


def read_plan(config: Config, overrides: Overrides, seeds: Sequence[int] | None, allowed: Collection[str]) -> Plan:
    if isinstance(config, Mapping):
        name, folder, settings = "sweep", Path(), dict(config)
    else:
        file = configs.find(os.fspath(config), known=bundled())
        name, folder, settings = file.stem, file.parent, config_file.read(file)
    section = settings.pop("sweep", None)
    if not isinstance(section, Mapping):
        raise InputError("a sweep's config needs a section `sweep`, which names its `arms`")
    section = {choice("key of `sweep`", key, ("arms", "seeds", "from", "slurm")): x for key, x in section.items()}
    if not isinstance(section.get("slurm") or {}, Mapping):
        raise InputError("`slurm` must hold options of submitit, such as `slurm_partition: gpu`")

    start = settings.pop("from", None) or section.get("from")
    first = [] if start is None else starting_from(Run(_beside(folder, start)), allowed)
    base = settings.pop("base", None)
    common = configs.located(settings, folder)
    _refuse_ours(common, "a sweep")
    last = as_words(overrides)
    _refuse_ours(as_given([], last), "a sweep")

    arms = []
    for arm, own in _named(section.get("arms")).items():
        below = [*first, *_base_layers(own.pop("base", base), folder, allowed)]
        _refuse_ours(own, f"the arm {arm!r}")
        arms.append(Arm(arm, [*_inherited(below), common], [*as_words(configs.located(own, folder)), *last]))
    chosen = _seeds(section.get("seeds", SEEDS) if seeds is None else seeds)
    check_range("the number of runs", len(arms) * len(chosen), 1, MAX_RUNS)
    return Plan(name, arms, _unused(chosen, arms), section.get("slurm"))


def _named(arms: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(arms, Mapping) or not all(isinstance(own or {}, Mapping) for own in arms.values()):
        raise InputError("`arms` must give each arm's name and settings, as in `fast: {optimizer.lr: 1e-3}`")
    check_range("the number of arms", len(arms), 1, MAX_ARMS)
    seen: dict[str, str] = {}
    for name in map(str, arms):
        fits = name.strip() and name.isprintable() and len(name.encode()) <= _LONGEST_NAME
        if not fits or "/" in name or name.startswith("."):
            raise InputError(
                f"the arm {name[:_LONGEST_NAME]!r} cannot name a folder: "
                f"a name has 1 to {_LONGEST_NAME} bytes, no slash, and no dot at its start"
            )
        if name.casefold() in seen:
            raise InputError(f"the arms {seen[name.casefold()]!r} and {name!r} would share folders on some disks")
        seen[name.casefold()] = name
    return {str(name): {str(key): x for key, x in (own or {}).items()} for name, own in arms.items()}


def _seeds(given: Any) -> list[int]:
    if isinstance(given, str | Mapping) or not isinstance(given, Collection):
        raise InputError(f"`seeds` must be a list, such as [1, 2, 3], not {given!r}")
    check_range("the number of seeds", len(given), 1, MAX_RUNS)
    seeds = [integer("a seed", seed, 0, 2**32 - 1) for seed in given]
    if len(set(seeds)) < len(seeds):
        raise InputError(f"`seeds` names {max(seeds, key=seeds.count)} twice")
    return seeds


def _unused(seeds: Sequence[int], arms: Sequence[Arm]) -> dict[int, int]:
    """With a seed that has trained the first weights, a run would meet the same levels again."""
    used: dict[Run, Any] = {}
    for arm in arms:
        weights = first_weights(as_given(arm.layers, arm.words))
        while weights and (parent := Run.holding(weights)) and parent not in used and parent.config_file.exists():
            used[parent] = parent.settings.get("seed_everything")
            weights = parent.settings.get("weights_from")
    lineage = repr(list(used.values())).encode()
    return {seed: zlib.crc32(lineage, seed) if seed in used.values() else seed for seed in seeds}


def _base_layers(base: PathLike | None, folder: Path, allowed: Collection[str]) -> list[dict[str, Any]]:
    """A config's settings, or a run's."""
    if base is None:
        return []
    run = Run(_beside(folder, base), check=False)
    if run.config_file.is_file():
        return [stored.settings_of(run, allowed)]
    return configs.layers(configs.find(str(base), folder))


def _beside(folder: Path, name: object) -> Path:
    """As for any input that a config names: beside it, or else in the working folder."""
    path = as_path(str(name))
    return folder / path if (folder / path).exists() else path


def _inherited(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The defaults, then these layers but for their folder and the nulls with which a stored run leaves those open."""

    def is_kept(key: str, value: Any) -> bool:
        return key != "run_dir" and not (key in _DEFAULTS and value is None)

    kept = [{key: value for key, value in layer.items() if is_kept(key, value)} for layer in layers]
    return [_DEFAULTS, *kept, {"trainer": {"default_root_dir": None}}]


def _refuse_ours(settings: Mapping[str, Any], who: str) -> None:
    for key, _ in flatten(settings):
        if key in _OURS:
            raise InputError(f"{who} cannot set {key}: each run gets its own, from `seeds` and --out")
