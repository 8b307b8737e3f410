"""The page's tests of an agent: on the usual levels, and on those of a kind that was asked about."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from bimpala.analyses.subject import Subject
from bimpala.envs import Environment, Evaluation, random_policy
from bimpala.envs.evaluation import evaluate_on, with_sizes
from bimpala.envs.play import Policy
from bimpala.envs.testing import TestLevels, choose_levels

LEVELS = 100
COMPARED_LEVELS = 300  # where runs are compared, whose gaps are smaller than that from random actions
_SPARE = 3  # levels that are tried for each that is wanted, since the other runs may have met some


@dataclass(frozen=True)
class Test:
    """How the agent and random actions play some levels."""

    levels: TestLevels
    agent: Evaluation
    random: Evaluation


@dataclass(frozen=True)
class Examination:
    """Tests under one step limit and one seed. `asked` is that on a kind of level, if there is one."""

    env: Environment
    limit: int
    seed: int
    usual: Test
    asked: Test | None = None

    @property
    def tests(self) -> list[Test]:
        return [self.asked, self.usual] if self.asked else [self.usual]

    def play(self, agent: Policy, test: Test) -> Evaluation:
        return evaluate_on(agent, test.levels.levels, self.env, self.limit, self.seed)


def run_test(subject: Subject, limit: int, seed: int, kind: str | None = None, others: Sequence[Policy] = ()) -> Test:
    """Play held-out levels. `others` are agents that will play the same, and must not have met them either."""
    env = subject.env
    chosen = _held_out_for_all(subject, others, kind) if others else subject.choose_levels(LEVELS, kind=kind)
    played = evaluate_on(subject.agent, chosen.levels, env, limit, seed)
    if kind is None:
        played = with_sizes(played, subject.agent, chosen, env, seed)
    return Test(chosen, played, evaluate_on(random_policy(env), chosen.levels, env, limit, seed))


def _held_out_for_all(subject: Subject, others: Sequence[Policy], kind: str | None) -> TestLevels:
    env = subject.env
    tried = subject.choose_levels(_SPARE * COMPARED_LEVELS, kind=kind)
    if tried.trained_on:
        return subject.choose_levels(COMPARED_LEVELS, kind=kind)

    def met_by_others(levels: Sequence[int]) -> list[int | None]:
        return [choose_levels(other, env, len(levels), listed=levels).trained_on for other in others]

    unmet = (level for level in tried if not any(met_by_others([level])))
    levels = tuple(islice(unmet, COMPARED_LEVELS)) or tried.levels[:COMPARED_LEVELS]
    held_out = tried.held_out and all(count == 0 for count in met_by_others(levels))
    passed_over = tried.passed_over[:COMPARED_LEVELS]
    return replace(tried, levels=levels, trained_on=0 if held_out else None, passed_over=passed_over)
