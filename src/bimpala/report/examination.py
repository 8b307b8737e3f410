"""The levels on which the page tests an agent: the usual ones, and those of a kind that was asked about."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bimpala.analyses.chosen_levels import SEARCHED, unseen_levels
from bimpala.analyses.subject import Subject
from bimpala.display.words import counted
from bimpala.envs import Environment, Evaluation, play, random_policy
from bimpala.envs.base import HELD_OUT
from bimpala.envs.play import Policy
from bimpala.envs.task import Task, UnseenLevels
from bimpala.errors import InputError

LEVELS = 100
COMPARED_LEVELS = 300  # where runs are compared, whose gaps are smaller than that from random actions


@dataclass(frozen=True)
class Test:
    """Play on some levels. `name` says which, and how many."""

    name: str
    kind: str | None
    levels: Sequence[int]
    agent: Evaluation
    random: Evaluation


@dataclass(frozen=True)
class Examination:
    """Tests under one episode limit and one seed. The usual levels come last."""

    env: Environment
    limit: int | None
    seed: int
    tests: tuple[Test, ...] = ()

    @property
    def usual(self) -> Test:
        return self.tests[-1]

    @property
    def asked(self) -> Test | None:
        return self.tests[0] if self.tests[0].kind else None

    def play(self, agent: Policy, levels: Sequence[int]) -> Evaluation:
        episodes = play(agent, levels, max_steps=self.limit, seed=self.seed, env=self.env, keep_frames=False)
        return Evaluation.of(episodes, self.limit, self.env)


def examine(
    subject: Subject, limit: int | None, seed: int, kind: str | None, others: Sequence[Task | None]
) -> tuple[Examination, dict[str, str]]:
    """With it, why a test is left out. `others` are the tasks of runs that will play the same levels."""
    examination = Examination(subject.env, limit, seed)

    def test(name: str, kind: str | None, levels: Sequence[int]) -> Test:
        agent = examination.play(subject.agent, levels)
        return Test(name, kind, levels, agent, examination.play(random_policy(subject.env), levels))

    count = COMPARED_LEVELS if others else LEVELS
    unseen = _unseen_by_all([subject.training, *others], count)
    tests = [test(str(unseen), None, unseen.levels)]
    skipped = {}
    if kind is not None:
        try:
            # Past the levels of the question, which helped to choose what is tested here.
            levels = unseen_levels(subject, count, kind, start=HELD_OUT + SEARCHED)
        except InputError as error:
            skipped[f"play on levels where {kind}"] = str(error)
        else:
            met = {level for task in others if task and task.levels for level in task.levels.among(levels)}
            if levels := [level for level in levels if level not in met]:
                name = f"{counted(len(levels), 'held-out level' if unseen.held_out else 'level')} where {kind}"
                tests.insert(0, test(name, kind, levels))
    return replace(examination, tests=tuple(tests)), skipped


def _unseen_by_all(tasks: Sequence[Task | None], count: int) -> UnseenLevels:
    start = HELD_OUT
    while True:
        found = [UnseenLevels.of(task, count, start) for task in tasks]
        if all(each.levels.start == start for each in found):
            return UnseenLevels(found[0].levels, all(each.held_out for each in found))
        start = max(each.levels.start for each in found)
