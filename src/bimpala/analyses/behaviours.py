"""The behaviour that `--behaviour` names, and the levels on which it is asked."""

import inspect
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch import nn

from bimpala.analyses.chosen_levels import failed_levels, listed_levels, unseen_levels, usual_step_limit
from bimpala.analyses.subject import Subject
from bimpala.envs import Environment
from bimpala.envs.base import HELD_OUT
from bimpala.envs.behaviours import FRAMES, LEVELS, Behaviour, Corner, Return, ShortestPath, Visited
from bimpala.errors import InputError, choice, imported
from bimpala.nn import wrap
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


def find_behaviour(given: Any, env: Environment, *, visited: bool = False, **options: Any) -> tuple[str, Behaviour]:
    """A name and a behaviour, from a built-in name, a `Behaviour`, its class, a measure, or the import path of one.

    Args:
        visited: Take a measure over the frames that the agent visits, and not over first frames.
        options: For a class, which gets those that its constructor names and that are not None. Only one that
            plays, and so takes `agent`, gets `max_steps` and `seed`.
    """
    if isinstance(given, str):
        given = imported(given) if "." in given else BUILT_IN[choice("behaviour", given, BUILT_IN)]
    own_name = getattr(given, "__name__", type(given).__name__).lower()
    name = next((name for name, built_in in BUILT_IN.items() if built_in in (given, type(given))), own_name)
    if inspect.isfunction(given):
        given = type(name, (Visited if visited else Behaviour,), {"measure": staticmethod(given)})
    elif visited:
        raise InputError(f"{name} chooses its own frames: --visited goes only with a function of logits and value")
    is_class = isinstance(given, type) and issubclass(given, Behaviour)
    if not is_class and not isinstance(given, Behaviour):
        raise InputError(f"{name} is neither a bimpala.envs.behaviours.Behaviour nor a function of logits and value")
    known = inspect.signature(given).parameters if is_class else {}
    if options.get("levels") is not None and "levels" not in known:
        raise InputError(f"{name} chooses its own levels: to ask it of others, give a class that takes `levels`")
    if not is_class:
        return name, given
    wanted = set(known) if "agent" in known else set(known) - {"max_steps", "seed"}
    return name, given(env, **{key: value for key, value in options.items() if key in wanted and value is not None})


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
    max_steps = usual_step_limit(subject) if max_steps is None else max_steps
    chosen = words = None
    if level is not None:
        chosen = listed_levels(level)
        words = f"{len(chosen):,} listed levels" if len(chosen) > 1 else f"level {chosen[0]}"
    elif levels is not None or kind is not None or failed:
        chosen = unseen_levels(subject, LEVELS if levels is None else levels, kind)
        words = f"{len(chosen):,} levels from {chosen[0]:,}" + (f" where {kind}" if kind else "")
    if chosen and failed:
        chosen = failed_levels(subject, chosen, max_steps, seed)
        words = f"the {len(chosen):,} that it failed in {max_steps:,} steps, of {words}"
    options = {"agent": subject.agent, "max_steps": max_steps, "seed": seed}
    if (start_level := unseen_levels(subject, FRAMES)[0]) != HELD_OUT:
        options["start_level"] = start_level
    name, behaviour = find_behaviour(given, subject.env, visited=visited, levels=chosen, **options)
    if chosen and behaviour.levels is not None and not isinstance(behaviour, Return):
        used = len(set(behaviour.levels.tolist()))
        if used < len(set(chosen)):
            words = f"frames from {used:,} of {words}"
    return name, behaviour, words


def reach_of(behaviour: Behaviour, run: Run, subject: Subject, into: nn.Module | None) -> list[Reach] | None:
    """For the return, how its estimate fares on some of the run's earlier agents, the latest first."""
    if not isinstance(behaviour, Return):
        return None
    last = subject.agent.origin.steps or 0
    earlier = [step for step in run.saved_agents() if step < last]
    nearest = {min(earlier, key=lambda step: abs(step - share * last)) for share in _EARLIER if earlier}
    agents = {step: wrap(run.agent(step, into=deepcopy(into))) for step in sorted(nearest, reverse=True)}
    return [Reach(step, behaviour.estimate(agent), behaviour.of(agent)) for step, agent in agents.items()]
