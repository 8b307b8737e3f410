"""The command `compare`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bimpala.analyses.analysis import Analysis, Destination
from bimpala.analyses.subject import Device
from bimpala.compare import Comparison, compare_runs
from bimpala.compare.matching import LEVELS, MAX_FRAMES, MAX_TOP, MIN_FRAMES, TOP, can_match, match_runs
from bimpala.errors import InputError, integer
from bimpala.hardware.devices import find_device
from bimpala.run import Run
from bimpala.storage.paths import PathLike


def compare(
    runs: Sequence[PathLike],
    *,
    score: str | None = None,
    steps: int | None = None,
    top: int | None = None,
    levels: int | None = None,
    seed: int = 0,
    device: Device = None,
    allow_import: Sequence[str] = (),
    out: PathLike | None = None,
) -> Analysis[Comparison]:
    """Compare runs: scores and curves over seeds, differences from a control, and eigenvectors that recur.

    Args:
        runs: Run folders, or a sweep's folder. The control is a sweep's first arm, or else the first run's group.
        score: held_out (the default), on levels that none of the runs trained on; or training.
        steps: Compare at this environment step, and leave out the runs that are shorter.
        top: How many eigenvectors to match between the seeds of a bilinear agent. By default, 4; 0 matches none.
        levels: How many levels to match them on. By default, 512.
        seed: For sampling the actions, and for the frames on which eigenvectors are matched.
        device: Where the agents run: cpu (the default), cuda, or cuda:N.
        allow_import: Your own modules, if the runs' network or environment is in one.
        out: A folder for the result. By default, one in analyses/.
    """
    matching = {"top": top or None, "levels": levels}
    given = [name for name, value in matching.items() if value is not None]
    top = integer("top", TOP if top is None else top, 0, MAX_TOP)
    levels = integer("levels", LEVELS if levels is None else levels, MIN_FRAMES, MAX_FRAMES)
    where = find_device(device or "cpu")
    comparison = compare_runs(
        runs, score=score, steps=steps, seed=seed, device=where, rebuild=partial(_rebuild, allow_import)
    )
    matched = [group.runs for group in comparison.groups if top and can_match(group.runs)]
    if given and not matched:
        reason = "that needs two seeds of a bilinear agent in a built-in environment" if top else "--top is 0"
        raise InputError(f"--{given[0]} is for matching eigenvectors, but {reason}")

    folders = [run for group in comparison.groups for run in group.runs]
    settings = {"runs": folders, "score": comparison.score, "steps": steps, "top": top, "levels": levels, "seed": seed}
    destination = Destination.choose(Path("analyses"), ["compare"], settings, out)

    matches = {seeds: match_runs(seeds, top=top, levels=levels, seed=seed, device=where) for seeds in matched}
    groups = tuple(replace(group, matches=matches.get(group.runs, ())) for group in comparison.groups)
    return destination.save(replace(comparison, groups=groups, top=top))


def _rebuild(allowed: Sequence[str], run: Run) -> Any:
    from bimpala.training.fitting import rebuild  # importing Lightning takes seconds, and few runs need it

    return rebuild(run, allowed)
