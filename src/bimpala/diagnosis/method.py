"""The method, top to bottom: test the agent, and then try each cause in turn, the most specific first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bimpala import dual
from bimpala.diagnosis import remedies
from bimpala.diagnosis.accounts import Ledger
from bimpala.diagnosis.causes import Cause, causes_of_failures, causes_of_habit
from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.failures import NOTABLE, find_failures
from bimpala.diagnosis.habits import Habit
from bimpala.diagnosis.lacks import Lack, find_lack, lack_of
from bimpala.diagnosis.lures import find_lures
from bimpala.diagnosis.named import Named, lack_behind
from bimpala.diagnosis.payments import find_payments
from bimpala.diagnosis.remedies import Remedy
from bimpala.diagnosis.result import Diagnosis
from bimpala.diagnosis.timing import find_timing
from bimpala.envs import Environment
from bimpala.envs.actions import action_names
from bimpala.envs.kinds import parse_kind
from bimpala.errors import InputError
from bimpala.ppo import PPO
from bimpala.run import Run

_USUAL_DISCOUNT = 0.99  # for a run that keeps no settings
_SEARCHED = 5_000  # levels, for one of a kind that training never met


@dataclass(frozen=True)
class Case:
    """A run, and its agent's test.

    Attributes:
        env: The task that it trained in, with all its levels.
        given_env, module: For its history, as `dual.attribute` takes them. That needs the very levels that trained.
    """

    run: Run
    env: Environment
    exam: Exam
    given_env: Environment | None = None
    module: PPO | None = None

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.run.settings if self.run.config_file.exists() else {}

    @cached_property
    def steps(self) -> pd.DataFrame:
        return dual.training_steps(self.run, env=self.given_env)

    @cached_property
    def training(self) -> Episodes:
        episodes = Episodes.of(self.steps, self.exam.goal)
        if not len(episodes):
            raise InputError(f"no episode ended in the history of {self.run}, so it has no experience to diagnose")
        return episodes

    def solves(self, levels: list[int]) -> np.ndarray:
        """Whether the agent now solves each of some levels of its training."""
        return self.exam.solved_by(self.exam.agent, levels, self.env)

    def score(self, habits: Sequence[Habit]) -> list[Ledger]:
        """One pass through the history, which is most of the time that a diagnosis takes."""
        questions = [habit.question(self.exam.agent) for habit in habits]
        answers = dual.attribute(
            self.run, questions, top=1, frames=False, played=self.steps, env=self.given_env, module=self.module
        )
        return [Ledger(answer, self.training) for answer in answers]


def diagnose(case: Case, named: Named | None = None) -> Diagnosis:
    """Of the agent's failures, or of a habit that the user names."""
    exam = case.exam
    found = Diagnosis(
        verdict="no_failure",
        kind=None,
        tested=f"{exam.levels}, in {exam.env.title}, with at most {exam.max_steps:,} steps each",
        failed=float(1 - exam.episodes.solved.mean()),
        failed_at_random=1 - exam.solved_at_random,
        solved_means=None if exam.env.solved_means else exam.goal.means,
        actions=tuple(action_names(exam.env.actions, exam.env)),
    )
    found = _of_failures(case, found) if named is None else _of_habit(case, found, named)
    if found.remedy and not case.settings:
        return replace(found, remedy=replace(found.remedy, settings={}))
    return found


def _of_failures(case: Case, found: Diagnosis) -> Diagnosis:
    exam = case.exam
    if found.failed < NOTABLE:
        return found
    failures = find_failures(exam.episodes, found.actions)
    training = case.training
    timing = find_timing(case.run, exam, failures, training)
    payments = find_payments(training)
    found = replace(found, failures=failures, timing=timing, rules=len(payments))

    discount = case.settings.get("data.gamma", _USUAL_DISCOUNT)
    lures = find_lures(payments, failures, exam, training, discount, case.solves)
    if causes := causes_of_failures(lures, failures, exam, training, case.score):
        return _taught(case, found, causes)

    lack = find_lack(exam.episodes, training, case.env.facts([0]))
    if timing.was_lost and lack:
        return replace(found, verdict="forgotten", kind=lack.kind, lack=lack, remedy=_more_of(case, lack))
    if timing.was_lost:
        return _lost_in_training(case, found)
    if lack:
        return replace(found, verdict="seldom_met", kind=lack.kind, lack=lack, remedy=_more_of(case, lack))
    return replace(found, verdict="no_cause_found", remedy=remedies.another_setting(exam, timing, case.settings))


def _of_habit(case: Case, found: Diagnosis, named: Named) -> Diagnosis:
    found = replace(found, symptom=named.symptom(case.exam))
    habit = named.habit(case.exam)
    if habit is None:
        return found
    training = case.training
    timing = find_timing(case.run, case.exam, (), training)
    payments = find_payments(training)
    (ledger,) = case.score([habit])
    found = replace(found, timing=timing, rules=len(payments), account=ledger.accounts(None)[0])

    if causes := causes_of_habit(payments, habit, ledger, training):
        return _taught(case, found, causes)
    if lack := lack_behind(habit, ledger, training):
        return replace(found, verdict="seldom_met", kind=lack.kind, lack=lack, remedy=_more_of(case, lack))
    return replace(found, verdict="no_cause_found", remedy=remedies.another_setting(case.exam, timing, case.settings))


def _taught(case: Case, found: Diagnosis, causes: tuple[Cause, ...]) -> Diagnosis:
    kind = remedies.either([cause.kind for cause in causes])
    remedy = remedies.without_rewards(causes, case.settings)
    return replace(found, verdict="taught", kind=kind, causes=causes, remedy=remedy)


def _lost_in_training(case: Case, found: Diagnosis) -> Diagnosis:
    """No rare kind of level holds the failures. Either the test is of another task, or training itself went wrong."""
    worst = found.worst
    known = worst.kind is not None and case.training.knows(worst.kind)
    lack = lack_of(worst.kind, case.training) if worst.kind and known else None
    remedy = remedies.gentler(case.settings) if case.exam.env is case.env else remedies.in_task(case.exam)
    return replace(found, verdict="forgotten", kind=lack.kind if lack else None, lack=lack, remedy=remedy)


def _more_of(case: Case, lack: Lack) -> Remedy:
    """More of those levels if the run's task has any, and else the test's task."""
    if case.exam.env is case.env or lack.met:
        return remedies.more_levels(lack.kind)
    facts = case.env.facts(range(_SEARCHED))
    kind = parse_kind(lack.kind)
    can_draw = kind.facts <= set(facts) and kind.holds(facts).any()
    return remedies.more_levels(lack.kind) if can_draw else remedies.in_task(case.exam)
