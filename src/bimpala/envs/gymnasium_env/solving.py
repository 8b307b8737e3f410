"""What it means to solve a Gymnasium task. A task has one meaning, which is settled as it is made, or none."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from gymnasium import registry

from bimpala.envs.gymnasium_env.copying import random_episode
from bimpala.errors import choice

#: What a user may choose, besides a return to reach.
_CHOICES = {
    "is_success": "the task's `info` said `is_success`",
    "terminated": "the episode terminated",
    "truncated": "it lasted until time ran out",
    "rewarded": "the episode terminated with a reward above zero",
}
_GOAL = "it reached the goal"
#: How the episodes of the two libraries' tasks end in success.
_KNOWN = {
    "gymnasium.envs.classic_control.acrobot.AcrobotEnv": ("terminated", _GOAL),
    "gymnasium.envs.classic_control.mountain_car.MountainCarEnv": ("terminated", _GOAL),
    "gymnasium.envs.toy_text.cliffwalking.CliffWalkingEnv": ("terminated", _GOAL),
    "gymnasium.envs.toy_text.frozen_lake.FrozenLakeEnv": ("on_goal", _GOAL),
    "gymnasium.envs.toy_text.taxi.TaxiEnv": ("terminated", "it delivered the passenger"),
    "gymnasium.envs.toy_text.blackjack.BlackjackEnv": ("rewarded", "it won the hand"),
    "minigrid.minigrid_env.MiniGridEnv": ("rewarded", "it completed its mission"),
}
_PROBED = 1000  # the most random steps in which `is_success` is looked for


class Tally:
    """Watches an environment's `step`, and keeps what decides whether its episode is solved."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._step = env.step
        env.step = self._counted_step
        self.clear()

    def clear(self) -> None:
        self.steps = 0
        self.total = 0.0
        self.reward = 0.0
        self.terminated = False
        self.truncated = False
        self.info: dict[str, Any] = {}

    def _counted_step(self, action: Any) -> Any:
        outcome = self._step(action)
        _, reward, self.terminated, self.truncated, self.info = outcome
        self.reward = float(reward)
        self.total += self.reward
        self.steps += 1
        return outcome


@dataclass(frozen=True)
class Solving:
    """One meaning of "solved".

    Attributes:
        rule: One of `_CHOICES`; "on_goal", for FrozenLake; or "return", which must reach `threshold`.
        means: The same in words.
        unwrapped: Whether it is judged beneath all wrappers, which may change rewards and end episodes early.
        least_steps: An episode that a wrapper cuts off sooner has no return to compare with `threshold`.
    """

    rule: str
    means: str
    unwrapped: bool = False
    threshold: float = math.inf
    least_steps: float = 0

    def watch(self, env: Any) -> Tally:
        return Tally(env.unwrapped if self.unwrapped else env)

    def holds(self, ended: Tally) -> bool:
        match self.rule:
            case "is_success":
                return bool(ended.info.get("is_success"))
            case "terminated":
                return bool(ended.terminated)
            case "truncated":
                return not ended.terminated
            case "rewarded":
                return bool(ended.terminated) and ended.reward > 0
            case "on_goal":
                return bool(ended.env.desc.flat[ended.env.s] == b"G")
        is_whole = ended.terminated or ended.truncated or ended.steps >= self.least_steps
        return bool(is_whole) and ended.total >= self.threshold


def solving_of(env: Any, setting: float | str | None, timeout: float) -> Solving | None:
    """The meaning that the `solved` of `Gymnasium` gives to a `gymnasium.Env`, which may be played for that."""
    if setting is None:
        return None
    if isinstance(setting, numbers.Real) and not isinstance(setting, bool):
        return Solving("return", f"its return reached {setting:g}", threshold=float(setting))
    rule = choice("solved, unless it is a return to reach,", str(setting), ("auto", *_CHOICES))
    if rule != "auto":
        return Solving(rule, _CHOICES[rule])
    if any("is_success" in outcome[-1] for outcome in random_episode(env, 0, _PROBED)):
        return Solving("is_success", _CHOICES["is_success"])
    return _known(env.unwrapped) or _registered_threshold(env.unwrapped, timeout)


def _known(inner: Any) -> Solving | None:
    """A user's subclass that has its own `step` may end or pay for other reasons."""
    for kind in type(inner).__mro__:
        if known := _KNOWN.get(f"{kind.__module__}.{kind.__name__}"):
            return Solving(*known, unwrapped=True)
        if "step" in vars(kind) and not kind.__module__.startswith("minigrid."):
            break
    return None


def _registered_threshold(inner: Any, timeout: float) -> Solving | None:
    """It is for the task as it was registered: with those arguments, that time limit, and its own rewards."""
    registered = registry.get(inner.spec.id) if inner.spec else None
    if registered is None or (threshold := registered.reward_threshold) is None:
        return None
    given = {name: x for name, x in inner.spec.kwargs.items() if name != "render_mode"}
    usual = {name: x for name, x in registered.kwargs.items() if name != "render_mode"}
    if timeout != (registered.max_episode_steps or math.inf) or repr(given) != repr(usual):
        return None
    means = f"its return reached the task's reward threshold of {threshold:g}"
    return Solving("return", means, unwrapped=True, threshold=threshold, least_steps=timeout)
