"""What to try: settings with which to train again, from the start or on from the run's last weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bimpala.diagnosis.causes import Cause
from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.timing import Timing
from bimpala.envs.kinds import Joined, parse_kind

_FAINT = 0.25  # what is left of the prize, once it is discounted over a long route


@dataclass(frozen=True)
class Remedy:
    """
    Attributes:
        words: As in "train again …" or "train on …".
        settings: As `fit` takes them. There are none if bimpala cannot train this run.
        from_start: Whether to train again from where the run began. Otherwise training goes on from its last weights.
    """

    words: str
    settings: dict[str, Any]
    from_start: bool


def either(kinds: Sequence[str]) -> str:
    return kinds[0] if len(kinds) == 1 else str(Joined("or", tuple(map(parse_kind, kinds))))


def without_rewards(causes: Sequence[Cause], settings: Mapping[str, Any]) -> Remedy:
    """From the start: once it has a habit, an agent no longer tries what would undo it."""
    kinds = [cause.paying for cause in causes]
    if already := settings.get("data.without_rewards"):
        kinds.append(already)
    return Remedy("without those rewards", {"data.without_rewards": either(kinds)}, from_start=True)


def more_levels(kind: str) -> Remedy:
    return Remedy(f"with more levels where {kind}", {"data.env.more_of": kind}, from_start=False)


def in_task(exam: Exam) -> Remedy:
    """For levels that the run's own task never draws."""
    task = exam.env.as_task()
    settings = {f"data.env.{name}": value for name, value in task.init_args.items()}
    return Remedy(f"in {exam.env.title}, which has those levels", settings, from_start=False)


def gentler(settings: Mapping[str, Any]) -> Remedy:
    """For a skill that was lost while it was still being trained."""
    rate = settings.get("optimizer.lr")
    return Remedy("at a third of the learning rate", {"optimizer.lr": rate / 3} if rate else {}, from_start=True)


def another_setting(exam: Exam, timing: Timing, settings: Mapping[str, Any]) -> Remedy:
    """A longer horizon if the agent has stopped improving and training cannot see to the end of a long route."""
    test = exam.episodes
    gamma = settings.get("data.gamma")
    if gamma and test.solved.any() and not timing.was_improving:
        route = float(np.quantile(test.lengths[test.solved], 0.95))
        if gamma**route < _FAINT:
            longer = {"data.gamma": round((1 + gamma) / 2, 6)}
            if limit := settings.get("data.max_episode_steps"):
                longer["data.max_episode_steps"] = 2 * limit
            return Remedy("with twice the horizon", longer, from_start=False)
    steps = settings.get("total_steps")
    return Remedy("for twice as many steps", {"total_steps": 2 * int(steps)} if steps else {}, from_start=True)
