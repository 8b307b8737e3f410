"""Runs that were trained otherwise, beside the report's agent: which are seeds of one training, and how each plays."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bimpala.analyses.behaviours import ask_behaviour
from bimpala.analyses.subject import Subject
from bimpala.display.progress import progress
from bimpala.envs.behaviours import Behaviour, Return, measured
from bimpala.envs.play import first_frames, outputs
from bimpala.envs.task import task_of
from bimpala.errors import InputError, check_range
from bimpala.report.contrast import Contrast, contrast
from bimpala.report.examination import Examination, Test
from bimpala.results import intervals
from bimpala.run import Run
from bimpala.run.settings import differences
from bimpala.storage.paths import PathLike

MAX_RUNS = 32
_SEED = "seed_everything"
_START = "weights_from"


@dataclass(frozen=True, eq=False)
class Trained:
    """An agent and how it came to be.

    Attributes:
        settings: Empty if it has no run folder.
        start: The fingerprint of the weights with which it began, if those were another agent's.
    """

    name: str
    agent: Any
    weights: str
    settings: Mapping[str, Any]
    start: str | None

    @property
    def steps(self) -> int:
        return self.agent.origin.steps

    @property
    def planned(self) -> int:
        return int(self.settings.get("total_steps") or self.steps)

    def changes_from(self, other: "Trained") -> dict[str, tuple[Any, Any]]:
        """The settings that differ and decide what is learnt, but for the seed and the first weights."""
        found = differences(other.settings, self.settings)
        return {key: values for key, values in found.items() if key not in (_SEED, _START)}

    def is_like(self, other: "Trained") -> bool:
        known = bool(self.settings and other.settings)
        return known and self.steps == other.steps and not self.changes_from(other)


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed.

    Attributes:
        parents: If they went on from the report's agent or from its other seeds, the one that each began as.
    """

    members: tuple[Trained, ...]
    parents: tuple[Trained, ...] = ()

    @property
    def first(self) -> Trained:
        return self.members[0]


@dataclass(frozen=True, eq=False)
class Measure:
    """One number that is measured of every run.

    Attributes:
        name: solved, return, or a behaviour's name.
        test: The levels that were played. None for a behaviour, which has frames of its own.
        outcomes: Each run's, for each sample. `levels` has each sample's level.
    """

    name: str
    test: Test | None
    outcomes: Mapping[Trained, Float[np.ndarray, " sample"]]
    levels: Int[np.ndarray, " sample"]
    limits: intervals.Limits

    def change(self, own: Group, group: Group) -> Contrast:
        """From the runs that a group began as, or else from the agent and its other seeds."""
        before = np.stack([self.outcomes[run] for run in group.parents or own.members])
        after = np.stack([self.outcomes[run] for run in group.members])
        return contrast(before, after, self.levels, self.limits, paired=bool(group.parents))


def read_groups(subject: Subject, folders: Sequence[PathLike], into: Any = None) -> list[Group]:
    """The report's agent with its other seeds, and then each other training, in the order in which it was named."""
    check_range("the number of retrained runs", len(folders), 0, MAX_RUNS)
    everyone = _open_all(subject, folders, into)
    for place in range(1, len(everyone)):
        _check(everyone[place], everyone[:place], subject)

    own = everyone[0]
    seeds = {run.weights: run for run in everyone if run is own or (run.is_like(own) and run.start == own.start)}

    def belong_together(one: Trained, other: Trained) -> bool:
        both_went_on = one.start in seeds and other.start in seeds
        return one.is_like(other) and (both_went_on or one.start == other.start)

    groups = [Group(tuple(seeds.values()))]
    left = [run for run in everyone if run.weights not in seeds]
    while left:
        members = [run for run in left if belong_together(run, left[0])]
        groups.append(Group(tuple(members), tuple(seeds[run.start] for run in members if run.start in seeds)))
        left = [run for run in left if run not in members]
    return groups


def compared_behaviour(subject: Subject, given: Any) -> dict[str, Behaviour]:
    """By its name, the behaviour on which the runs are compared, unless their play measures it already."""
    if given is None and getattr(subject.env, "game", None) != "maze":
        return {}
    name, behaviour, _ = ask_behaviour(given or "corner", subject)
    return {} if isinstance(behaviour, Return) else {name: behaviour}


def measure_runs(
    runs: Sequence[Trained], examination: Examination, behaviours: Mapping[str, Behaviour]
) -> list[Measure]:
    """Let every run play the same levels. The measure that matters most comes first."""
    measures = [measure for test in examination.tests for measure in _play(runs, examination, test)]
    for name, behaviour in behaviours.items():
        values = {run: measured(behaviour.measure, *outputs(run.agent, behaviour.frames)).numpy() for run in runs}
        levels = np.arange(len(behaviour.frames)) if behaviour.levels is None else behaviour.levels
        measures.append(Measure(name, None, values, levels, behaviour.limits))
    return measures


def _play(runs: Sequence[Trained], examination: Examination, test: Test) -> list[Measure]:
    played = {runs[0]: test.agent.outcomes}
    for run in progress(runs[1:], "retrained runs", unit="run"):
        played[run] = examination.play(run.agent, test).outcomes

    def measure(name: str, limits: intervals.Limits) -> Measure:
        outcomes = {run: np.array([each[name] for each in own], float) for run, own in played.items()}
        return Measure(name, test, outcomes, np.array(test.levels.levels), limits)

    returns = measure("return", examination.env.return_limits)
    if test.agent.solved is None:
        return [returns]
    solved = measure("solved", (0, 1))
    prize = returns.limits[1]
    says_no_more = all(np.array_equal(np.where(solved.outcomes[run], prize, 0), returns.outcomes[run]) for run in runs)
    return [solved] if says_no_more else [solved, returns]


def _open_all(subject: Subject, folders: Sequence[PathLike], into: Any) -> list[Trained]:
    """A run that went on from another in Python does not say so, but its first weights are that one's last."""

    def opened(run: Run, at: int | None = None) -> Subject:
        return Subject.open(run, at=at, env=subject.given_env, into=copy.deepcopy(into))

    subjects = [subject, *(replace(opened(Run(folder)), name=str(folder)) for folder in folders)]
    everyone = []
    for each in subjects:
        run = each.run
        settings = run.settings if run and run.config_file.exists() else {}
        first = opened(run, 0).weights if run and 0 in run.saved_agents() else None
        went_on = settings.get(_START) or any(other.weights == first for other in subjects if other is not each)
        everyone.append(Trained(each.name, each.agent, each.weights, settings, first if went_on else None))
    return everyone


def _check(run: Trained, earlier: Sequence[Trained], subject: Subject) -> None:
    for other in earlier:
        if other.weights == run.weights:
            raise InputError(f"{run.name} has the same weights as {other.name}, so it is no retraining")
        if run.is_like(other) and (run.start, run.settings.get(_SEED)) == (other.start, other.settings.get(_SEED)):
            raise InputError(f"{run.name} has the seed and the settings of {other.name}, so it is no other seed")
    if "data.num_envs" not in run.settings:
        raise InputError(f"{run.name} has no config.yaml of PPO, so how it was trained is not known")
    ours = task_of(subject.agent)
    theirs = task_of(run.agent)
    if ours and theirs and not theirs.same_game(ours):
        raise InputError(f"{run.name} was trained in another game than {subject.name}")
    subject.env.check_in_view(run.agent)
    if outputs(run.agent, first_frames(subject.env, [0]))[0].shape[1] != subject.env.actions:
        raise InputError(f"{run.name} does not have the {subject.env.actions} actions of {subject.name}")
