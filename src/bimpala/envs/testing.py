"""Which levels test an agent, and for how many steps. Every command and callback asks here.

A level is held out if training never met it. Mazes are compared by their walls and cheese, since many numbers give the
same small maze. Other levels are compared by their numbers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from bimpala.display.words import counted
from bimpala.envs.base import Environment
from bimpala.envs.level_files import as_ids
from bimpala.envs.levels import HELD_OUT, MAX_SEED, TrainingLevels
from bimpala.envs.met import Met
from bimpala.envs.mixing import SEARCHED, levels_of_kind
from bimpala.envs.task import task_of
from bimpala.errors import InputError, check_range, integer

MAX_LEVELS = 1_000_000
ENDLESS_STEPS = 10_000  # for a task that has no timeout
_LEAST_TRIED = 1_000
USUAL_IN_TRAINING = 64  # levels, for the tests that a run's own settings describe
_TRIES = 20  # levels that are tried for each held-out one that is wanted
_NAMED = 12


@dataclass(frozen=True)
class TestLevels:
    """Levels on which to test an agent. `str` describes them.

    Attributes:
        trained_on: How many of them trained the agent. None if that is not known.
        kind: The condition that they all meet, if one was asked for.
        listed: Whether the user named each.
        passed_over: Some of the levels that were left out because training had met the same.
    """

    __test__ = False  # for pytest, which goes by names

    levels: tuple[int, ...]
    trained_on: int | None
    kind: str | None = None
    listed: bool = False
    passed_over: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.levels)

    def __iter__(self) -> Iterator[int]:
        return iter(self.levels)

    @property
    def held_out(self) -> bool:
        return self.trained_on == 0

    def settings(self) -> dict[str, Any]:
        """What a saved result keeps of them."""
        level = list(self.levels) if self.listed else None
        return {"levels": len(self), "start_level": self.levels[0], "kind": self.kind, "level": level}

    def __str__(self) -> str:
        """
        >>> print(TestLevels((1_000_100, 1_000_101), trained_on=0, kind="size == 7"))
        2 held-out levels from number 1,000,100 where size == 7
        """
        if self.listed:
            words = f"{'level' if len(self) == 1 else 'levels'} {named(self.levels)}"
        else:
            noun = "held-out level" if self.held_out else "level"
            words = f"{counted(len(self), noun)} from number {self.levels[0]:,}"
        if self.kind:
            words += f" where {self.kind}"
        if self.trained_on:
            words += f" (it trained on {self.trained_on:,} of them)"
        if self.trained_on is None and not self.listed:
            words += " (whether it trained on them is not known)"
        return words


def named(levels: Sequence[int]) -> str:
    """The first few, as --level takes them."""
    more = f" and {len(levels) - _NAMED:,} more" if len(levels) > _NAMED else ""
    return " ".join(map(str, levels[:_NAMED])) + more


def step_limit(env: Environment, given: int | None = None, agent: Any = None) -> int:
    """The steps that a test episode is allowed: those given, or as in the agent's own run, or the task's timeout."""
    task = task_of(agent)
    if given is None and task is not None and agent.origin.max_steps and task.plays_like(env.as_task()):
        given = agent.origin.max_steps()
    if given is not None:
        return integer("max_steps", given, 1, 10**9)
    return ENDLESS_STEPS if math.isinf(env.timeout) else int(env.timeout)


def step_limit_in_training(env: Environment, given: int | None, episode_limit: int | None) -> int:
    """As `step_limit`, but a task without a timeout is tested under the episode limit of training."""
    return step_limit(env, episode_limit if given is None and math.isinf(env.timeout) else given)


def choose_levels(
    agent: object,
    env: Environment,
    count: int,
    start_level: int | None = None,
    *,
    kind: str | None = None,
    listed: int | Sequence[int] | None = None,
) -> TestLevels:
    """The first `count` held-out levels from 1,000,000 on. If those are rare, there may be fewer.

    If training met every level that is tried, as it does in the smallest mazes, they are taken all the same, and the
    result says that they are not held out.

    Args:
        start_level: Take the levels from this one on, whether or not they are held out.
        kind: Take only those whose facts meet this condition.
        listed: Take just these, each once.
    """
    training = _Training.of(agent, env)
    if listed is not None:
        if kind is not None or start_level is not None:
            raise InputError("give either --level, or --start_level and --kind")
        levels = list(dict.fromkeys(integer("level", each, 0, MAX_SEED - 1) for each in as_ids("level", listed)))
        check_range("the number of levels", len(levels), 1, MAX_LEVELS)
        return TestLevels(tuple(levels), training.count(levels), listed=True)

    count = integer("levels", count, 1, MAX_LEVELS)
    if start_level is not None:
        first = integer("start_level", start_level, 0, MAX_SEED - count)
        levels = list(islice(_candidates(env, first, count, kind), count))
        return TestLevels(tuple(levels), training.count(levels), kind)

    unmet, met = training.sort(_candidates(env, training.first_untrained(count), count, kind), count)
    if not unmet:
        return TestLevels(tuple(met), len(met), kind)
    return TestLevels(tuple(unmet), 0 if training.is_known else None, kind, passed_over=tuple(met))


@dataclass(frozen=True)
class _Training:
    """What is known of an agent's training: the levels that it could draw, and those that it met."""

    env: Environment
    drawn: TrainingLevels | None
    met: Met | None

    @classmethod
    def of(cls, agent: Any, env: Environment) -> "_Training":
        task = task_of(agent)
        if task is None:
            return cls(env, None, None)
        if not task.same_game(env.as_task()):  # where a level's number means something else
            plain_game = task.game is not None and task.game == env.as_task().game  # a subclass may hold the same
            return cls(env, None, None) if plain_game else cls(env, TrainingLevels(), Met())
        return cls(env, task.levels, agent.origin.met() if agent.origin.met else None)

    @property
    def is_known(self) -> bool:
        """Where two numbers can give the same level, only what training met can tell."""
        goes_by_number = self.env.contents([HELD_OUT]) is None
        return self.met is not None or (goes_by_number and self.drawn is not None)

    def first_untrained(self, count: int) -> int:
        return (self.drawn or TrainingLevels()).held_out(count, HELD_OUT).start

    def includes(self, levels: Sequence[int]) -> list[bool]:
        drawn = set(self.drawn.among(levels) if self.drawn else ())
        met = self.met.includes(self.env, levels) if self.met else [False] * len(levels)
        return [level in drawn or bool(was_met) for level, was_met in zip(levels, met, strict=True)]

    def count(self, levels: Sequence[int]) -> int | None:
        """How many of these levels trained. None if there is none that is known to, and that proves nothing."""
        return sum(self.includes(levels)) or (0 if self.is_known else None)

    def sort(self, candidates: Iterator[int], count: int) -> tuple[list[int], list[int]]:
        """Up to `count` levels that did not train, and up to as many that did and came before them."""
        unmet: list[int] = []
        met: list[int] = []
        tried = islice(candidates, max(_TRIES * count, _LEAST_TRIED))
        while len(unmet) < count and (some := list(islice(tried, count - len(unmet)))):
            for level, trained in zip(some, self.includes(some), strict=True):
                (met if trained else unmet).append(level)
        return unmet, met[:count]


def _candidates(env: Environment, first: int, count: int, kind: str | None) -> Iterator[int]:
    """The levels from `first` on, or those of a kind."""
    if kind is None:
        return iter(range(first, MAX_SEED))
    return levels_of_kind(kind, range(first, min(first + max(SEARCHED, count), MAX_SEED)), env.facts)
