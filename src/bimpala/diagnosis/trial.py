"""The trial of a remedy: a sweep of it beside a control, whose agents then take the same test."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.named import Named
from bimpala.diagnosis.remedies import Remedy
from bimpala.results.intervals import Estimate, mean
from bimpala.run import Run
from bimpala.training import sweep

UNWATCHED = dict.fromkeys(("tape", "recorder", "held_out", "attention_maps", "spectra")) | {"keep_agents": 0}
_REMOVED = 1 / 3  # of the control's failures, or of its habit


@dataclass(frozen=True)
class Trial:
    """
    Attributes:
        measure: What is compared, in words.
        control, remedy: That number for each seed.
        difference: The remedy's less the control's, with its 95% interval over the seeds.
        supported: Whether the remedy was better with every seed, and on average by a third of the control's number.
        folder: Where the runs are.
    """

    measure: str
    seeds: tuple[int, ...]
    control: tuple[float, ...]
    remedy: tuple[float, ...]
    difference: Estimate
    supported: bool
    folder: str


@dataclass(frozen=True)
class TrialPlan:
    """How to run a trial. `jobs` and `allow_import` are as for `sweep`, and `steps` is the length of each run."""

    folder: Path
    seeds: tuple[int, ...]
    steps: int | None = None
    jobs: int | None = None
    allow_import: Collection[str] = ()


def run_trial(run: Run, exam: Exam, remedy: Remedy, named: Named | None, plan: TrialPlan) -> Trial:
    arms = {"control": {}, "remedy": dict(remedy.settings)}
    config = {"base" if remedy.from_start else "from": os.fspath(run), "sweep": {"arms": arms}} | UNWATCHED
    if plan.steps is not None:
        config["total_steps"] = plan.steps
        if "total_steps" in remedy.settings:
            arms["remedy"]["total_steps"] = 2 * plan.steps
    trained = sweep(config, out=plan.folder, jobs=plan.jobs, seeds=plan.seeds, allow_import=list(plan.allow_import))

    measure: Callable[[Exam], float] = _share_failed(exam) if named is None else named.of
    control, treated = (
        np.array([measure(replace(exam, agent=exam.like_agent(each))) for each in trained.arms[arm].values()])
        for arm in arms
    )
    gains = (control - treated) * (1 if named is None else named.sign)
    return Trial(
        measure="failed" if named is None else named.name,
        seeds=plan.seeds,
        control=tuple(control.tolist()),
        remedy=tuple(treated.tolist()),
        difference=mean(treated - control),
        supported=bool((gains > 0).all() and gains.mean() >= _REMOVED * abs(control.mean())),
        folder=os.fspath(plan.folder),
    )


def _share_failed(first: Exam) -> Callable[[Exam], float]:
    """All agents are judged by the first test's meaning of solving."""
    return lambda exam: float(1 - first.solved_by(exam.agent, list(first.levels)).mean())
