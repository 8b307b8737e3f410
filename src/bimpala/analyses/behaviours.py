"""The behaviour that `--behaviour` names, and the levels on which it is asked."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from bimpala.analyses.subject import Subject
from bimpala.display.words import counted
from bimpala.envs import Environment, play
from bimpala.envs.behaviours import FRAMES, LEVELS, Behaviour, Corner, Return, ShortestPath, Visited
from bimpala.envs.testing import choose_levels
from bimpala.errors import InputError, choice, imported
from bimpala.nn import wrap
from bimpala.policies.contract import copy_network
from bimpala.results.intervals import Estimate
from bimpala.run import Run

BUILT_IN = {"return": Return, "shortest_path": ShortestPath, "corner": Corner}
_EARLIER = (0.9, 0.75, 0.5, 0)  # shares of training, at which the return's estimate is set beside play


@dataclass(frozen=True)
class Reach:
    """What the return's estimate says of the agent of an earlier environment step, and what that agent scores."""

    step: int
    estimate: float
    played: Estimate


@dataclass(frozen=True)
class Testing:
    """The options of `attribute` that choose a behaviour's levels, and say how they are played."""

    __test__ = False  # for pytest, which goes by names

    level: list[int] | None
    levels: int | None
    kind: str | None
    failed: bool
    visited: bool
    max_steps: int | None
    seed: int


def find_behaviour(given: Any, env: Environment, *, visited: bool = False, **options: Any) -> tuple[str, Behaviour]:
    """A name and a behaviour, from a built-in name, a `Behaviour`, its class, a measure, or the import path of one.

    Args:
        visited: Take a measure over the frames that the agent visits, and not over first frames.
        options: For a class, which gets those that its constructor names and that are not None. Only one that
            takes `agent` gets `max_steps` and `seed`. One that takes `levels` but no agent cannot tell which are
            held out, so by default it is given those.
    """
    name, given = _named(given, visited)
    is_class = isinstance(given, type) and issubclass(given, Behaviour)
    if not is_class and not isinstance(given, Behaviour):
        raise InputError(f"{name} is neither a bimpala.envs.behaviours.Behaviour nor a function of logits and value")
    known = inspect.signature(given).parameters if is_class else {}
    if options.get("levels") is not None and "levels" not in known:
        raise InputError(f"{name} chooses its own levels: to ask it of others, give a class that takes `levels`")
    if not is_class:
        return name, given
    wanted = set(known)
    if "agent" not in known:
        wanted -= {"max_steps", "seed"}
        if "levels" in known and options.get("levels") is None:
            options["levels"] = list(choose_levels(options.get("agent"), env, FRAMES, options.get("start_level")))
    return name, given(env, **{key: value for key, value in options.items() if key in wanted and value is not None})


def _named(given: Any, visited: bool) -> tuple[str, Any]:
    """A name, and a behaviour or its class."""
    if isinstance(given, str):
        given = imported(given) if "." in given else BUILT_IN[choice("behaviour", given, BUILT_IN)]
    own_name = getattr(given, "__name__", type(given).__name__).lower()
    name = next((name for name, built_in in BUILT_IN.items() if built_in in (given, type(given))), own_name)
    if inspect.isfunction(given):
        return name, type(name, (Visited if visited else Behaviour,), {"measure": staticmethod(given)})
    if visited:
        raise InputError(f"{name} chooses its own frames: --visited goes only with a function of logits and value")
    return name, given


def ask_behaviour(
    given: Any,
    subject: Subject,
    *,
    level: int | Sequence[int] | None = None,
    levels: int | None = None,
    kind: str | None = None,
    failed: bool = False,
    visited: bool = False,
    max_steps: int | None = None,
    seed: int = 0,
) -> tuple[str, Behaviour, str | None]:
    """As `find_behaviour`, on the levels that a command's options choose. It also gives words for those, if any."""
    if level is not None and (levels is not None or kind is not None):
        raise InputError("give either --level, or --levels and --kind")
    limit = subject.step_limit(max_steps)
    chosen = words = None
    if level is not None or levels is not None or kind is not None or failed:
        tested = subject.choose_levels(LEVELS if levels is None else levels, kind=kind, listed=level)
        chosen = list(tested)
        words = str(tested)
    if chosen and failed:
        chosen = _failed_levels(subject, chosen, limit, seed)
        words = f"the {len(chosen):,} that it failed in {counted(limit, 'step')}, of {words}"
    options = {"agent": subject.agent, "max_steps": limit, "seed": seed}
    name, behaviour = find_behaviour(given, subject.env, visited=visited, levels=chosen, **options)
    if max_steps is not None and not failed and "max_steps" not in inspect.signature(type(behaviour)).parameters:
        raise InputError(f"{name} plays no episodes, so --max_steps goes with it only beside --failed")
    if chosen and behaviour.levels is not None and not isinstance(behaviour, Return):
        used = len(set(behaviour.levels.tolist()))
        if used < len(set(chosen)):
            words = f"frames from {used:,} of {words}"
    return name, behaviour, words


def _failed_levels(subject: Subject, levels: Sequence[int], max_steps: int, seed: int) -> list[int]:
    """Those that `evaluate` names with the same limit and seed."""
    episodes = play(subject.agent, levels, max_steps=max_steps, seed=seed, env=subject.env, keep_frames=False)
    if any(episode.solved is None for episode in episodes):
        raise InputError(f"{subject.env.title} does not say what solving it means: list the levels with --level")
    failed = [episode.level for episode in episodes if not episode.solved]
    if not failed:
        raise InputError(f"the agent solved all {len(levels):,} levels: take more --levels, or fewer --max_steps")
    return failed


def reach_of(behaviour: Behaviour, run: Run, agent: Any) -> tuple[Reach, ...] | None:
    """For the return, how its estimate fares on some of the run's agents before this one, the latest first."""
    if not isinstance(behaviour, Return):
        return None
    last = agent.origin.steps or 0
    earlier = [step for step in run.saved_agents() if step < last]
    nearest = {min(earlier, key=lambda step: abs(step - share * last)) for share in _EARLIER if earlier}
    reach = []
    for step in sorted(nearest, reverse=True):
        younger: nn.Module = wrap(run.agent(step, into=copy_network(agent)))
        reach.append(Reach(step, behaviour.estimate(younger), behaviour.of(younger)))
    return tuple(reach)
