"""The command `sweep`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bimpala import training
from bimpala.analyses.analysis import Analysis, Destination
from bimpala.compare import Comparison, compare_runs
from bimpala.errors import InputError
from bimpala.run.sweep_folder import SweepFolder
from bimpala.storage.paths import PathLike
from bimpala.training.arms import bundled
from bimpala.training.fitting import rebuild
from bimpala.training.sweeping import SweepError


def sweep(
    config: PathLike | Mapping[str, Any] | None = None,
    *,
    out: PathLike | None = None,
    jobs: int | None = None,
    seeds: Sequence[int] | None = None,
    set: Sequence[str] | Mapping[str, Any] = (),
    allow_import: Sequence[str] = (),
) -> Analysis[Comparison]:
    """Train each arm of an experiment with several seeds, and compare the arms. Run it again to continue.

    Args:
        config: A YAML file with a section `sweep`, or a bundled one: gates (minutes on a CPU) or figure4 (for GPUs).
        out: The runs go in OUT/<arm>-<seed>, and their comparison in OUT/analyses. By default, logs/<config>.
        jobs: How many runs train at once. By default one for each core, or one on a GPU. With 0, they train in turn
            in this process.
        seeds: In place of the config's.
        set: Settings for every arm, by their names in `fit`, such as total_steps=1e5 optimizer.lr=1e-3.
        allow_import: Your own modules, which the settings of a stored run may import.
    """
    if config is None:
        raise InputError(f"give --config: a YAML file, or one of {', '.join(bundled())}")
    overrides = set if isinstance(set, Mapping) else [_as_option(setting) for setting in set]
    try:
        done = training.sweep(config, overrides, out=out, jobs=jobs, seeds=seeds, allow_import=allow_import)
    except SweepError as error:
        if error.sweep.runs:
            error.result = _compared(error.sweep)
        raise
    return _compared(done)


def _as_option(setting: str) -> str:
    if "=" not in setting:
        raise InputError(f"--set takes settings as name=value, such as total_steps=1e5, not {setting!r}")
    return f"--{setting}"


def _compared(done: training.Sweep) -> Analysis[Comparison]:
    comparison = compare_runs(done.runs, device=done.device, rebuild=partial(rebuild, allowed=done.imports))
    notes = [f"{name} failed, and is left out: {reason}." for name, reason in done.failed.items()]
    comparison = replace(comparison, failed=done.failed, notes=(*notes, *comparison.notes))
    settings = {"runs": done.runs, "failed": done.failed}
    return Destination.choose(SweepFolder(done.folder).analyses, ["compare"], settings, None).save(comparison)
