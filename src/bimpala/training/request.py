"""What the arguments of `fit` ask for: which settings, which folder, and what to start from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bimpala.errors import InputError
from bimpala.run import Run
from bimpala.run.settings import flatten
from bimpala.storage.paths import PathLike, as_path
from bimpala.training import configs


@dataclass(frozen=True)
class Request:
    """
    Attributes:
        layers: Configs, the later over the earlier.
        run: The folder, if one is named. Otherwise it is the next version in `logs`.
        source: The run of the `checkpoint`, whose settings must be kept.
    """

    layers: list[dict[str, Any]]
    run: Run | None
    logs: Path
    resume: bool
    checkpoint: Path | None
    source: Run | None


def read_request(
    config: PathLike | Sequence[PathLike],
    run_dir: PathLike | None,
    resume: bool,
    ckpt_path: PathLike | None,
    start_from: PathLike | None,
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
        files = files or [run.config_file]
    if resume and checkpoint:
        raise InputError("--resume continues a run where it stopped, and --ckpt_path starts a new one: give only one")

    source = Run.holding(checkpoint) if checkpoint else None
    if source and not files:
        files = [source.config_file]
    if resume and not files and start_from is None:
        run = run or Run.latest(logs)
        if not run.config_file.is_file():
            raise InputError(f"{run} holds no run to resume")
        files = [run.config_file]

    layers = [layer for file in files for layer in configs.layers(file)]
    for layer in reversed(layers):
        written = layer.pop("run_dir", None) or dict(flatten(layer)).get("trainer.default_root_dir")
        if written and run is None and checkpoint is None:
            run = Run(str(written), check=False)
    if start_from is not None:
        layers = [*_settings_of(Run(start_from)), *layers]
    if resume:
        run = run or Run.latest(logs)
    return Request(layers, run, logs, resume, checkpoint, source)


def _settings_of(run: Run) -> list[dict[str, Any]]:
    """Those for a new run that begins with its weights. Where it went, and where it was stopped, are left out."""
    if not run.config_file.is_file():
        raise InputError(f"{run} has no config.yaml: to begin with its weights alone, use --config and --weights_from")
    stops = {"default_root_dir": None, "max_epochs": None, "max_steps": -1, "max_time": None}
    own = {"weights_from": str(run.agent_file_at(None).resolve())}
    if "data.num_envs" in run.settings:
        return [*configs.layers(run.config_file), own | {"trainer": stops}]
    raise InputError(f"{run} is not a run of PPO")
