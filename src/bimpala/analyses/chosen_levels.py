"""The levels on which an agent is tested: those that a user lists, those of a kind, and those that it fails."""

from collections.abc import Sequence

from bimpala.analyses.subject import Subject
from bimpala.display.progress import progress
from bimpala.envs import Environment, play
from bimpala.envs.base import HELD_OUT
from bimpala.envs.kinds import parse_kind
from bimpala.envs.level_lists import as_ids
from bimpala.envs.levels import MAX_SEED
from bimpala.envs.task import UnseenLevels
from bimpala.envs.testing import MAX_LEVELS
from bimpala.errors import InputError, check_range, integer

SEARCHED = 100_000  # held-out levels, for those of a kind
USUAL_LIMIT = 64  # steps in ProcGen, for an agent whose run set none
_AT_ONCE = 1_000


def listed_levels(level: int | Sequence[int]) -> list[int]:
    """In the order given, each once."""
    levels = list(dict.fromkeys(integer("level", each, 0, MAX_SEED - 1) for each in as_ids("level", level)))
    check_range("the number of levels", len(levels), 1, MAX_LEVELS)
    return levels


def unseen_levels(
    subject: Subject, count: int, kind: str | None = None, start: int = HELD_OUT, env: Environment | None = None
) -> list[int]:
    """The first `count` held-out levels, or the first of a kind. Of a rare kind there may be fewer."""
    count = integer("levels", count, 1, MAX_LEVELS)
    start = integer("start_level", start, 0, MAX_SEED - 1)
    if kind is None:
        return list(UnseenLevels.of(subject.training, count, start).levels)
    wanted = parse_kind(kind)
    env = env or subject.env
    trained = subject.training and subject.training.levels
    first = UnseenLevels.of(subject.training, 1, start).levels.start
    searched = range(first, min(first + max(SEARCHED, count), MAX_SEED))
    found: list[int] = []
    for at in progress(range(0, len(searched), _AT_ONCE), "finding levels of the kind", unit="k levels"):
        some = searched[at : at + _AT_ONCE]
        facts = env.facts(some)
        if not facts:
            raise InputError(f"{env.title} has no facts about its levels, so none is of a kind: list them with --level")
        met = set(trained.among(some) if trained else ())
        found += [level for level, holds in zip(some, wanted.holds(facts), strict=True) if holds and level not in met]
        if len(found) >= count:
            break
    if not found:
        raise InputError(f"none of the {len(searched):,} held-out levels from {first:,} is of the kind {kind!r}")
    return found[:count]


def usual_step_limit(subject: Subject) -> int:
    """That of the run's own tests. Given long enough, an agent solves a small maze by wandering."""
    run = subject.run
    own = run.settings.get("held_out.max_steps") if run and run.config_file.exists() else None
    return own or subject.old_step_limit(USUAL_LIMIT)


def failed_levels(subject: Subject, levels: Sequence[int], max_steps: int | None, seed: int) -> list[int]:
    """Those that `evaluate` names with the same limit and seed."""
    episodes = play(subject.agent, levels, max_steps=max_steps, seed=seed, env=subject.env, keep_frames=False)
    failed = [episode.level for episode in episodes if not episode.solved]
    if not failed:
        raise InputError(f"the agent solved all {len(levels):,} levels: take more --levels, or fewer --max_steps")
    return failed
