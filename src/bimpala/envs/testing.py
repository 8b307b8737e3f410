"""Which levels test an agent, and for how many steps. Every command and callback asks here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bimpala.display.progress import progress
from bimpala.display.words import counted
from bimpala.envs.base import Environment
from bimpala.envs.kinds import parse_kind
from bimpala.envs.level_files import as_ids
from bimpala.envs.levels import HELD_OUT, MAX_SEED, TrainingLevels
from bimpala.envs.task import task_of
from bimpala.errors import InputError, check_range, integer

MAX_LEVELS = 1_000_000
ENDLESS_STEPS = 10_000  # for a task that has no timeout
SEARCHED = 100_000  # levels, for those of a kind
_AT_ONCE = 1_000
_NAMED = 12


@dataclass(frozen=True)
class TestLevels:
    """Levels on which to test an agent. `str` describes them.

    Attributes:
        trained_on: How many of them trained the agent. None if that is not known.
        kind: The condition that they all meet, if one was asked for.
        listed: Whether the user named each.
    """

    __test__ = False  # for pytest, which goes by names

    levels: tuple[int, ...]
    trained_on: int | None
    kind: str | None = None
    listed: bool = False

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
        2 held-out levels from 1,000,100 where size == 7
        """
        if self.listed:
            words = f"{'level' if len(self) == 1 else 'levels'} {named(self.levels)}"
        else:
            words = f"{counted(len(self), 'held-out level' if self.held_out else 'level')} from {self.levels[0]:,}"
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


def step_limit(env: Environment, given: int | None = None) -> int:
    """The steps that a test episode is allowed: those given, or else the task's own timeout."""
    if given is not None:
        return integer("max_steps", given, 1, 10**9)
    return ENDLESS_STEPS if math.isinf(env.timeout) else int(env.timeout)


def choose_levels(
    agent: object,
    env: Environment,
    count: int,
    start_level: int | None = None,
    *,
    kind: str | None = None,
    listed: int | Sequence[int] | None = None,
) -> TestLevels:
    """The first `count` levels from 1,000,000 on that did not train an agent. Of a rare kind there may be fewer.

    Args:
        start_level: Take the levels from this one on, whether or not they trained it.
        kind: Take only those whose facts meet this condition.
        listed: Take just these, each once.
    """
    training = _training_levels(agent, env)
    if listed is not None:
        if kind is not None or start_level is not None:
            raise InputError("give either --level, or --start_level and --kind")
        levels = list(dict.fromkeys(integer("level", each, 0, MAX_SEED - 1) for each in as_ids("level", listed)))
        check_range("the number of levels", len(levels), 1, MAX_LEVELS)
    else:
        count = integer("levels", count, 1, MAX_LEVELS)
        levels = _search(env, count, start_level, kind, training)
    trained_on = None if training is None else len(training.among(levels))
    return TestLevels(tuple(levels), trained_on, kind, listed is not None)


def _training_levels(agent: object, env: Environment) -> TrainingLevels | None:
    """In another game no level trained it, and a level's number means something else."""
    task = task_of(agent)
    if task is None:
        return None
    return task.levels if task.same_game(env.as_task()) else TrainingLevels()


def _search(
    env: Environment, count: int, start_level: int | None, kind: str | None, training: TrainingLevels | None
) -> list[int]:
    if start_level is None:
        avoided = training or TrainingLevels()
        first = avoided.held_out(1 if kind else count, HELD_OUT).start
    else:
        avoided = TrainingLevels()
        first = integer("start_level", start_level, 0, MAX_SEED - count)
    if kind is None:
        return list(range(first, first + count))

    wanted = parse_kind(kind)
    searched = range(first, min(first + max(SEARCHED, count), MAX_SEED))
    found: list[int] = []
    for at in progress(range(0, len(searched), _AT_ONCE), "finding levels of the kind", unit="k levels"):
        some = searched[at : at + _AT_ONCE]
        facts = env.facts(some)
        if not facts:
            raise InputError(f"{env.title} has no facts about its levels, so none is of a kind: list them with --level")
        met = set(avoided.among(some))
        found += [level for level, holds in zip(some, wanted.holds(facts), strict=True) if holds and level not in met]
        if len(found) >= count:
            break
    if not found:
        raise InputError(f"none of the {len(searched):,} levels from {first:,} is of the kind {kind!r}")
    return found[:count]
