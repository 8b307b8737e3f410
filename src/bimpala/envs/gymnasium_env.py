"""Any Gymnasium environment with discrete actions and `Box` observations. A level is the seed given to `reset`."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np

from bimpala.envs.base import Environment, Game
from bimpala.envs.levels import EVEN, HELD_OUT, Mix
from bimpala.envs.mixing import Mixing
from bimpala.envs.task import GYMNASIUM, Task
from bimpala.errors import InputError, check_range, first_line, integer
from bimpala.lazy import imported

MAX_NUMBERS = 2**22  # in one observation
_CHECKED_EPISODES = 3
_CHECKED_STEPS = 100
_MOST_FACTS = 16
_OPTIONS = ("id", "kwargs", "wrappers", "num_levels", "without_levels", "more_of", "more_share")


class Gymnasium(Mixing, Environment):
    """A registered Gymnasium environment. A seed and the actions must give an episode back, which is checked here.

    An episode counts as solved if its `info` says `is_success`. Without that key, it must reach the registered
    `reward_threshold`; and without one, it must terminate with a reward above zero.

    Args:
        id: As for `gymnasium.make`, such as CartPole-v1 or minigrid:MiniGrid-Empty-5x5-v0.
        kwargs: Further arguments of `gymnasium.make`.
        wrappers: Class paths of wrappers to apply, in order.
        num_levels: Training draws its seeds from 0 up to this.
        without_levels, more_of, more_share: As in `ProcGen`.
    """

    def __init__(
        self,
        id: str = "CartPole-v1",
        *,
        kwargs: dict[str, Any] | None = None,
        wrappers: list[str] | None = None,
        num_levels: int = HELD_OUT,
        without_levels: str | list[int] | None = None,
        more_of: str | list[int] | None = None,
        more_share: float = 0.5,
    ) -> None:
        from gymnasium.spaces import Box, Discrete

        self.id, self.kwargs, self.wrappers = id, kwargs, wrappers
        self.num_levels = integer("num_levels", num_levels, 1, HELD_OUT)
        with self.raw() as raw:
            actions, seen = raw.action_space, raw.observation_space
            self.timeout = getattr(raw.spec, "max_episode_steps", None) or np.inf
        if not isinstance(actions, Discrete):
            raise InputError(f"{id} has the action space {actions}, but PPO here needs a Discrete one")
        if not isinstance(seen, Box):
            raise InputError(
                f"{id} has observations of the kind {type(seen).__name__}, but they must be a Box: "
                "add a wrapper, such as gymnasium.wrappers.FlattenObservation, to `wrappers`"
            )
        self.actions = integer("the number of actions", actions.n, 1, 256)
        self.shape, self.dtype = tuple(seen.shape) or (1,), "uint8" if seen.dtype == np.uint8 else "float32"
        check_range("the size of an observation", int(np.prod(self.shape)), 1, MAX_NUMBERS)
        self._check_deterministic()
        self.read_mixing(without_levels, more_of, more_share, Gymnasium)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A worker process does not know an id that the user's script registered, so its entry goes along."""
        from gymnasium.envs.registration import load_env_creator, registry

        spec = registry.get(self.id)
        if spec is not None and isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            spec = replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
        return _registered, (type(self), self.id, spec), vars(self)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of this class's own constructor."""
        return {name: getattr(self, name) for name in _OPTIONS}

    @property
    def task(self) -> Task:
        try:
            options = json.loads(json.dumps(self.options))
        except TypeError:  # an argument is an object, so only its user can make it again
            options = {}
        return Task(GYMNASIUM, options, self.training_levels, None if type(self) is Gymnasium else type(self).__name__)

    @staticmethod
    def needs_no_import(options: Mapping[str, Any]) -> bool:
        """Whether these options make an environment without importing a module, which no file may ask for."""
        return ":" not in options.get("id", ":") and not options.get("wrappers")

    def facts(self, levels: Sequence[int]) -> dict[str, list[Any]]:
        """Where an observation is a short vector, the numbers with which a level begins: start_0, start_1 and so on."""
        if len(self.shape) > 1 or self.shape[0] > _MOST_FACTS:
            return {}
        game = self.make_level(0)
        starts = np.empty((len(levels), *self.shape), self.dtype)
        for start, level in zip(starts, levels, strict=True):
            game.begin(int(level))
            start[:] = game.frame
        return {f"start_{i}": column.tolist() for i, column in enumerate(starts.T)}

    @property
    def title(self) -> str:
        """The task in words."""
        return self.id.rpartition(":")[2]

    def raw(self) -> Any:
        """A new `gymnasium.Env`. Override this for one that is not registered."""
        import gymnasium

        try:
            env = gymnasium.make(self.id, **self.kwargs or {})
            for wrapper in self.wrappers or ():
                env = imported(wrapper)(env)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise InputError(f"Gymnasium cannot make {self.id}: {first_line(error)}") from error
        return env

    def make(self, seed: int) -> "GymnasiumGame":
        return GymnasiumGame(self, seed, 0, self.mix)

    def make_level(self, level: int) -> "GymnasiumGame":
        return GymnasiumGame(self, integer("level", level, 0, 2**31 - 1), -1)

    def _check_deterministic(self) -> None:
        """One game plays episode after episode, and each must equal that of a new game."""
        used, random = GymnasiumGame(self, 0, 0), np.random.default_rng(0)
        for _ in range(_CHECKED_EPISODES):
            fresh = self.make_level(used.level)
            for step in range(_CHECKED_STEPS):
                same, action = used.frame.tobytes() == fresh.frame.tobytes(), int(random.integers(self.actions))
                if not same or (outcome := used.step(action)) != fresh.step(action):
                    raise InputError(
                        f"{self.id} is not deterministic: the same seed and actions gave two episodes that differ at "
                        f"step {step}. Resuming and attribution need all its chance to come from `self.np_random`"
                    )
                if outcome[1]:
                    break
            used.reset()


def _registered(kind: type[Gymnasium], id: str, spec: Any) -> Gymnasium:
    from gymnasium import registry

    if spec is not None:
        registry.setdefault(id, spec)
    return object.__new__(kind)


class GymnasiumGame(Game):
    """Its state is a seed, a count of episodes (−1 if it repeats one level) and this episode's actions.

    Where the episode was given its level, the actions begin with −1 − level.
    """

    def __init__(self, env: Gymnasium, seed: int, episode: int, mix: Mix = EVEN) -> None:
        self.env = env
        self.raw = env.raw()
        self._mix = mix
        self._begin(seed, episode)

    def _begin(self, seed: int, episode: int) -> None:
        self._past = [seed, episode]
        self._start(seed if episode < 0 else self._draw(seed, episode))

    def _draw(self, seed: int, episode: int) -> int:
        if (favourite := self._mix.favourite(seed, episode)) is not None:
            return favourite
        random = np.random.default_rng([seed, episode])
        levels = (int(random.integers(self.env.num_levels)) for _ in itertools.count())
        return next(level for level in levels if level not in self._mix.without)

    def _start(self, level: int) -> None:
        self.level = level
        self._return = 0.0
        self._see(self.raw.reset(seed=level)[0])

    def begin(self, level: int) -> None:
        self._past[2:] = [-1 - level]
        self._start(level)

    def _see(self, observation: Any) -> None:
        self.frame = np.array(observation, self.env.dtype, order="C").reshape(self.env.shape)

    def step(self, action: int) -> tuple[float, bool, bool]:
        check_range("an action", action, 0, self.env.actions - 1)
        observation, reward, terminated, truncated, info = self.raw.step(action + int(self.raw.action_space.start))
        self._past.append(action)
        self._return += float(reward)
        self._see(observation)
        self.cut = self.frame if truncated and not terminated else None
        if not (terminated or truncated):
            return float(reward), False, False
        threshold = getattr(self.raw.unwrapped.spec, "reward_threshold", None)
        solved = info.get("is_success", terminated and reward > 0 if threshold is None else self._return >= threshold)
        self.reset()
        return float(reward), True, bool(solved)

    def reset(self) -> None:
        self._begin(self._past[0], self._past[1] + (self._past[1] >= 0))

    def get_state(self) -> bytes:
        return np.array(self._past, "<i8").tobytes()

    def set_state(self, state: bytes) -> None:
        seed, episode, *actions = np.frombuffer(state, "<i8").tolist()
        self._begin(seed, episode)
        if actions and actions[0] < 0:
            self.begin(-1 - actions.pop(0))
        for action in actions:
            self.step(action)
