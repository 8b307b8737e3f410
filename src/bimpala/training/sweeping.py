"""Train every arm of an experiment with every seed."""

import contextlib
import copy
import io
import itertools
import json
import shlex
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import torch

from bimpala.display.progress import progress
from bimpala.display.words import counted
from bimpala.errors import InputError, RunError, first_line, integer
from bimpala.hardware.cores import usable_cores, usable_memory
from bimpala.nn.file import saved_weights
from bimpala.ppo.learn import TOTAL_STEPS
from bimpala.run import Run, curves
from bimpala.run.claim import check_usable, take_lock
from bimpala.run.settings import changes, differences, flatten
from bimpala.run.sweep_folder import SweepFolder
from bimpala.storage.files import check_writable
from bimpala.storage.paths import PathLike
from bimpala.training import jobs as running
from bimpala.training import stored
from bimpala.training.arms import Arm, Config, Plan, read_plan
from bimpala.training.fitting import rehearse
from bimpala.training.request import Overrides

MAX_JOBS = 256
_BYTES_A_JOB = 2 * 10**9  # the quickstart takes about half of this
#: Besides what decides learning, an arm must keep these, or its runs would not be tested and recorded alike.
_KEPT = ("held_out", "keep_agents", "recorder", "tape")


@dataclass(frozen=True)
class Sweep:
    """The runs of a sweep.

    Attributes:
        arms: The finished runs of each arm, by their seeds. The control is first.
        failed: Why each other run failed, by its folder's name.
        imports: Your own modules that the arms name.
        device: cuda if they train on this machine's GPU, or else cpu.
    """

    folder: Path
    arms: dict[str, dict[int, Run]]
    failed: dict[str, str]
    imports: tuple[str, ...]
    device: str

    @property
    def runs(self) -> list[Run]:
        """The finished runs, arm by arm."""
        return [run for runs in self.arms.values() for run in runs.values()]


class SweepError(RunError):
    """Some runs of a sweep failed. `sweep` has the others."""

    def __init__(self, sweep: Sweep) -> None:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in sweep.failed.items())
        output = SweepFolder(sweep.folder).output
        super().__init__(f"{counted(len(sweep.failed), 'run')} failed, and printed more in {output}. {reasons}")
        self.sweep = sweep


def sweep(
    config: Config,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    jobs: int | None = None,
    seeds: Sequence[int] | None = None,
    allow_import: str | Sequence[str] = (),
) -> Sweep:
    """Train the runs of a sweep that are not finished. `analyses.sweep` does this, and then compares them.

    If some fail, the others go on, and the `RunError` at the end names each.

    Args:
        config: A bundled sweep's name, a YAML file, or a dictionary with the same keys.
        overrides: Settings for every arm, as for `fit`.
        out: The runs go in `out/<arm>-<seed>`. By default it is `logs/<config>`.
        jobs: How many runs train at once, each in a worker process. With 0, they train in turn in this process.
            By default one for each core, or one on a GPU.
        seeds: In place of the config's.
        allow_import: If the sweep begins from a run that names a class or a task of your own, its module.

    Returns:
        The finished runs of each arm.
    """
    jobs = None if jobs is None else integer("jobs", jobs, 0, MAX_JOBS)
    plan = read_plan(config, overrides, seeds, [allow_import] if isinstance(allow_import, str) else allow_import)
    folder = SweepFolder(Path("logs", plan.name) if out is None else out)
    check_writable(folder.path, "--out")
    folder.arms()  # refuses a sweep.json that is not ours
    if plan.slurm is not None and jobs == 0:
        raise InputError("--jobs 0 trains in this process, and `slurm` on a cluster: give only one")
    settings = {arm.name: _checked(arm, plan, folder, in_this_process=jobs == 0) for arm in plan.arms}
    executor = None if plan.slurm is None else running.cluster(plan.slurm, folder.output.absolute(), jobs)

    with contextlib.ExitStack() as stack:
        if not take_lock(Run(folder.path, check=False), stack):
            raise InputError(f"{folder.path} is in use by a sweep that is still going")
        folder.add_arms(list(settings))
        left = _jobs_left(plan, folder, settings)
        count = f"{len(left)} of {counted(len(plan.arms) * len(plan.seeds), 'run')}"
        print(f"{count} to train  (curves: tensorboard --logdir {shlex.quote(str(folder.path))})", file=sys.stderr)
        if executor:
            outcomes = running.on_cluster(left, executor)
        elif jobs == 0:
            outcomes = running.in_this_process(left)
        else:
            outcomes = running.in_workers(left, jobs or _usual_jobs(list(settings.values())))
        failed = _followed(stack.enter_context(contextlib.closing(outcomes)), left)

    runs = {name: {seed: folder.run(name, seed) for seed in plan.seeds} for name in settings}
    finished = {name: {seed: run for seed, run in own.items() if run.finished} for name, own in runs.items()}
    found = Sweep(folder.path, finished, failed, tuple(stored.imports(settings)), _device(list(settings.values())))
    if failed:
        raise SweepError(found)
    return found


def _checked(arm: Arm, plan: Plan, folder: SweepFolder, in_this_process: bool) -> dict[str, Any]:
    """An arm's settings, if it can train and its folders hold nothing else."""
    seed = next(iter(plan.seeds))
    try:
        with running.printing_to(io.StringIO()):
            request = arm.request(plan.seeds[seed], folder.run(arm.name, seed))
            config, weights = rehearse(request, on_cpu=plan.slurm is not None)
    except InputError as error:
        raise InputError(f"in the arm {arm.name!r}: {error}") from error
    except Exception as error:  # it may be from the user's own code
        raise InputError(f"the arm {arm.name!r} cannot start: {type(error).__name__}: {first_line(error)}") from error
    settings = dict(flatten(config))
    if not in_this_process and any("__main__" in str(value) for value in settings.values()):
        raise InputError(f"the arm {arm.name!r} names a class of this script: move it to a module, or pass jobs=0")
    for seed in plan.seeds:
        check_usable(folder.run(arm.name, seed), resume=True, option="--out")
    for run in folder.runs(arm.name):
        if change := _change(run, settings, weights):
            remove = shlex.quote(str(folder.path / f"{arm.name}-")) + "<seed>"
            raise InputError(
                f"the arm {arm.name!r} has changed since {run} was trained: {change}. "
                f"Give the arm another name, choose another --out, or remove its runs, {remove}"
            )
    return config


def _change(run: Run, settings: Mapping[str, Any], weights: str) -> str | None:
    learning = differences(run.settings, settings)
    for key, (before, now) in changes(run.settings, settings).items():
        if key != "seed_everything" and (key in learning or key.startswith(_KEPT)):
            return f"{key} was {str(before)[:100]}, and is now {str(now)[:100]}"
    first = run.kept_agent_file(0)
    if settings["weights_from"] and first.exists() and saved_weights(first) != weights:
        return f"{settings['weights_from']} now holds other weights"
    return None


def _jobs_left(plan: Plan, folder: SweepFolder, configs: Mapping[str, Any]) -> list[running.Job]:
    """Seed by seed, so that a sweep that is cut short has as many of each arm."""
    left = []
    for (named, seed), arm in itertools.product(plan.seeds.items(), plan.arms):
        run = folder.run(arm.name, named)
        settings = dict(flatten(configs[arm.name]))
        task = gymnasium.registry.get(settings.get("data.env.id", ""))
        output = folder.output / f"{run.path.name}.txt"
        if not run.finished:
            request = arm.request(seed, run, _own_loggers(configs[arm.name]["trainer"]["logger"], run.path.name))
            left.append(running.Job(run, request, settings["total_steps"] or TOTAL_STEPS, output, task))
    return left


def _own_loggers(given: Any, name: str) -> list[str]:
    """An override that gives each of the user's loggers a folder for this run, so that no two runs write one file."""
    if not isinstance(given, dict | list):
        return []
    loggers = copy.deepcopy(given if isinstance(given, list) else [given])
    for options in (logger.get("init_args", {}) for logger in loggers):
        if options.get("save_dir"):
            options["save_dir"] = f"{options['save_dir']}/{name}"
        if options.get("name", "") is None:
            options["name"] = name
    return [f"--trainer.logger={json.dumps(loggers)}"]


def _device(configs: Sequence[Mapping[str, Any]]) -> str:
    allows_gpu = any(config["trainer"]["accelerator"] != "cpu" for config in configs)
    return "cuda" if allows_gpu and torch.cuda.is_available() else "cpu"


def _usual_jobs(configs: Sequence[Mapping[str, Any]]) -> int:
    if _device(configs) == "cuda":
        return 1
    threads = max(config["threads"] or usable_cores() for config in configs)
    return max(1, min(usable_cores() // threads, usable_memory() // _BYTES_A_JOB))


def _followed(outcomes: running.Outcomes, jobs: Sequence[running.Job]) -> dict[str, str]:
    """Show the steps of all the runs in one bar, say how each ends, and return the reasons of those that failed."""

    def steps_done() -> int:
        return sum(min(curves.last_step(job.run.curves_file), job.steps) for job in jobs)

    def update_bar() -> None:
        while not ended.wait(1):
            bar.update(steps_done() - bar.n)

    total = sum(job.steps for job in jobs)
    bar = progress(None, "training", total=total, initial=steps_done(), unit=" steps", unit_scale=True, smoothing=0)
    ended = threading.Event()
    threading.Thread(target=update_bar, daemon=True).start()
    failed = {}
    try:
        for number, (job, reason) in enumerate(outcomes, 1):
            name = job.run.path.name
            bar.clear()
            print(f"{number} of {len(jobs)}: {name} {f'failed: {reason}' if reason else 'finished'}", file=sys.stderr)
            if reason:
                failed[name] = reason
    except KeyboardInterrupt:
        raise KeyboardInterrupt("stopped by SIGINT; the same command continues the sweep") from None
    finally:
        ended.set()
        bar.close()
    return dict(sorted(failed.items()))
