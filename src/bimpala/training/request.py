"""What the arguments of `fit` ask for: which settings, which folder, and what to start from."""

import json
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bimpala.envs.level_files import read_levels
from bimpala.envs.levels import MAX_SEED
from bimpala.errors import InputError
from bimpala.run import Run, config_file
from bimpala.run.agents import locate
from bimpala.run.settings import class_path, flatten
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.plain import is_plain, plain
from bimpala.training import configs, stored

Overrides = Mapping[str, Any] | Sequence[str]


@dataclass(frozen=True)
class Request:
    """
    Attributes:
        layers: Configs, the later over the earlier.
        words: The overrides, each as `--key=value`. They are over all the layers.
        run: The folder, if one is named. Otherwise it is the next version in `logs`.
        source: The run of the `checkpoint`, whose settings must be kept.
    """

    layers: list[dict[str, Any]]
    words: list[str]
    run: Run | None
    logs: Path
    resume: bool
    checkpoint: Path | None
    source: Run | None


def read_request(
    config: PathLike | Sequence[PathLike],
    overrides: Overrides,
    run_dir: PathLike | None,
    resume: bool,
    ckpt_path: PathLike | None,
    start_from: PathLike | None,
    allow_import: Collection[str],
) -> Request:
    files = [configs.find(os.fspath(each)) for each in ([config] if isinstance(config, str | os.PathLike) else config)]
    logs = Path("logs", files[-1].stem if files else "fit")
    run = None if run_dir is None else Run(run_dir, check=False)
    checkpoint = None if ckpt_path is None else as_path(ckpt_path)
    if checkpoint and not checkpoint.is_file():
        raise InputError(f"there is no checkpoint at {checkpoint}")
    if checkpoint and start_from is not None:
        raise InputError("--from begins at step 0, and --ckpt_path goes on from a checkpoint: give only one")
    if checkpoint and run and checkpoint.resolve() == run.checkpoint.resolve():
        resume = True
        checkpoint = None
    if resume and checkpoint:
        raise InputError("--resume continues a run where it stopped, and --ckpt_path starts a new one: give only one")

    layers = [layer for file in files for layer in configs.layers(file)]
    for layer in reversed(layers):
        written = layer.pop("run_dir", None) or dict(flatten(layer)).get("trainer.default_root_dir")
        if written and run is None and checkpoint is None:
            run = Run(str(written), check=False)
    if resume:
        run = run or Run.latest(logs)
    source = Run.holding(checkpoint) if checkpoint else None
    if start_from is not None:
        layers = [*starting_from(Run(start_from), allow_import), *layers]
    elif source and not files:
        layers = [stored.settings_of(source, allow_import)]
    elif run and resume and not files:
        if not run.config_file.is_file():
            raise InputError(f"{run} holds no run to resume")
        layers = [stored.settings_of(run, allow_import)]
    words = as_words(overrides)
    return Request([*_own_seed(layers, words), *layers], words, run, logs, resume, checkpoint, source)


def starting_from(run: Run, allow_import: Collection[str]) -> list[dict[str, Any]]:
    """Settings for a new run with this one's weights. Its seed, its folder and where it was stopped are left out."""
    settings = stored.settings_of(run, allow_import)
    if "data.num_envs" not in run.settings:
        raise InputError(f"{run} is not a run of PPO")
    settings.pop("seed_everything", None)
    stops = {"default_root_dir": None, "max_epochs": None, "max_steps": -1, "max_time": None}
    return [settings, {"weights_from": str(run.agent_file_at(None).resolve()), "trainer": stops}]


def _own_seed(layers: list[dict[str, Any]], words: list[str]) -> list[dict[str, Any]]:
    """Unless a seed is given, trained weights get a new one. With their first they would meet the same levels."""
    given = as_given(layers, words)
    if "seed_everything" in given or (weights := first_weights(given)) is None:
        return []
    return [{"seed_everything": zlib.crc32(weights.read_bytes())}]


def as_given(layers: list[dict[str, Any]], words: list[str]) -> dict[str, Any]:
    """The flattened settings that these name, before they are parsed."""
    given = {key: value for layer in layers for key, value in flatten(layer)}
    typed = (word.removeprefix("--").replace(".init_args", "").split("=", 1) for word in words if "=" in word)
    return given | dict(typed)


def first_weights(settings: Mapping[str, Any]) -> Path | None:
    """The file of the trained weights with which a run begins, if any."""
    source = settings.get("weights_from") or settings.get("model.network.source")
    return None if source in (None, "null") else locate(str(source))


def as_words(overrides: Overrides) -> list[str]:
    words: list[str] = []
    for word in [_word(*item) for item in overrides.items()] if isinstance(overrides, Mapping) else overrides:
        if words and words[-1].startswith("--") and "=" not in words[-1] and not word.startswith("--"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return ["=".join(str(config_file.number(part)) for part in word.split("=")) for word in words]


def _word(key: str, value: Any) -> str:
    if key.endswith(("without_levels", "more_of")) and not (is_plain(value) or isinstance(value, os.PathLike)):
        value = read_levels(value, MAX_SEED - 1)  # a table, a set or a range
    value = class_path(value) if isinstance(value, type) else plain(value)
    if not is_plain(value):
        raise InputError(f"{key} must be plain data or a class; to train objects, use a lightning.Trainer")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
