"""A habit that the user names, in place of the failures: an action, or a behaviour."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bimpala.diagnosis.accounts import Ledger
from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.failures import NOTABLE
from bimpala.diagnosis.habits import Habit
from bimpala.diagnosis.lacks import SELDOM, Lack, lack_of
from bimpala.dual.kinds import StepSearch
from bimpala.envs.behaviours import Behaviour
from bimpala.envs.kinds import parse_kind

_MARKED = 0.25  # by which an action's share of a kind of step must exceed its share of the others


@dataclass(frozen=True)
class Symptom:
    """A named habit, as the test shows it.

    Attributes:
        value: An action's share of the steps, or a behaviour's mean.
        where: A kind of step in which the action is taken far more often, if there is one: in a share `there`, and
            in the others `elsewhere`.
    """

    name: str
    is_action: bool
    value: float
    where: str | None = None
    there: float | None = None
    elsewhere: float | None = None


@dataclass(frozen=True)
class NamedAction:
    name: str
    actions: Sequence[int]
    sign = 1

    def symptom(self, exam: Exam) -> Symptom:
        test = exam.episodes
        taken = self._taken(exam)
        symptom = Symptom(self.name, True, float(taken.mean()))
        if not test.level_facts:
            return symptom
        found = StepSearch(test.steps, test.level_facts).best(taken - taken.mean(), depth=3, power=0.5)
        if found is None:
            return symptom
        there = float(taken[found.rows].mean())
        elsewhere = float(np.delete(taken, found.rows).mean())
        marked = there - elsewhere >= _MARKED
        return replace(symptom, where=str(found.kind), there=there, elsewhere=elsewhere) if marked else symptom

    def habit(self, exam: Exam) -> Habit | None:
        """None if the agent hardly takes the action."""
        taken = self._taken(exam)
        if taken.mean() < NOTABLE:
            return None
        name = f"the probability of action {self.name} in the steps where the agent now takes it"
        return Habit.of_steps(name, exam.env, exam.episodes, taken)

    def of(self, exam: Exam) -> float:
        return float(np.isin(np.concatenate([episode.actions for episode in exam.played]), self.actions).mean())

    def _taken(self, exam: Exam) -> np.ndarray:
        return exam.episodes.steps["action"].isin(self.actions).to_numpy()


@dataclass(frozen=True)
class NamedBehaviour:
    """Less of it is taken to be better, unless it says that it is desirable."""

    name: str
    behaviour: Behaviour

    @property
    def sign(self) -> int:
        return -1 if self.behaviour.desirable else 1

    def symptom(self, exam: Exam) -> Symptom:
        return Symptom(self.name, False, self.of(exam))

    def habit(self, exam: Exam) -> Habit:
        return Habit(f"the behaviour {self.name}", self.behaviour.frames, self.behaviour.measure, self.sign)

    def of(self, exam: Exam) -> float:
        return self.behaviour.of(exam.agent).mean


Named = NamedAction | NamedBehaviour


def lack_behind(habit: Habit, ledger: Ledger, training: Episodes) -> Lack | None:
    """A rare kind of level that pulled clearly against the habit."""
    kinds = ledger.answer.found_kinds()
    for scored in () if kinds is None else kinds.opposing if habit.sign > 0 else kinds.supporting:
        kind = parse_kind(scored.kind)
        lack = lack_of(kind, training)
        if training.knows(kind) and lack.met / lack.episodes <= SELDOM:
            return replace(lack, score=scored.score)
    return None
