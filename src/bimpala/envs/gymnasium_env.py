"""Any Gymnasium environment with discrete actions and `Box` observations. A level is the seed given to `reset`."""

import json
from typing import Any

import numpy as np

from bimpala.envs.base import HELD_OUT, Environment, Game
from bimpala.errors import InputError, check_range, first_line, integer
from bimpala.lazy import imported

MAX_NUMBERS = 2**22  # in one observation
_CHECKED_EPISODES, _CHECKED_STEPS = 3, 100


class Gymnasium(Environment):
    """A registered Gymnasium environment. A seed and the actions must give an episode back, which is checked here.

    An episode counts as solved if its `info` says `is_success`. Without that key, it must reach the registered
    `reward_threshold`; and without one, it must terminate with a reward above zero.

    Args:
        id: As for `gymnasium.make`, such as CartPole-v1 or minigrid:MiniGrid-Empty-5x5-v0.
        kwargs: Further arguments of `gymnasium.make`.
        wrappers: Class paths of wrappers to apply, in order.
        num_levels: Training draws its seeds from 0 up to this.
    """

    def __init__(
        self,
        id: str = "CartPole-v1",
        *,
        kwargs: dict[str, Any] | None = None,
        wrappers: list[str] | None = None,
        num_levels: int = HELD_OUT,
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

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of this class's own constructor."""
        return {name: getattr(self, name) for name in ("id", "kwargs", "wrappers", "num_levels")}

    @property
    def gymnasium_options(self) -> str:
        """For an agent's `origin`. It names no environment if this one cannot be made again from plain data."""
        try:
            return json.dumps(self.options if type(self) is Gymnasium else {})
        except TypeError:
            return "{}"

    @staticmethod
    def can_store(options: str | None) -> bool:
        """Whether these options import no module, which no file may ask for."""
        found = json.loads(options or "{}")
        return ":" not in found.get("id", ":") and not found.get("wrappers")

    @classmethod
    def stored(cls, options: str | None) -> "Gymnasium | None":
        """The environment that a file names, if it can be made without imports."""
        return cls(**json.loads(options or "")) if cls.can_store(options) else None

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
        return GymnasiumGame(self, seed, 0)

    def make_level(self, level: int) -> "GymnasiumGame":
        return GymnasiumGame(self, integer("level", level, 0, 2**31 - 1), -1)

    def _check_deterministic(self) -> None:
        """One game plays episode after episode, and each must equal that of a new game."""
        used, random = self.make(0), np.random.default_rng(0)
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


class GymnasiumGame(Game):
    """Its state is a seed, a count of episodes (−1 if it repeats one level) and this episode's actions."""

    def __init__(self, env: Gymnasium, seed: int, episode: int) -> None:
        self.env, self.raw = env, env.raw()
        self._begin(seed, episode)

    def _begin(self, seed: int, episode: int) -> None:
        self._past, self._return = [seed, episode], 0.0
        self.level = seed if episode < 0 else int(np.random.default_rng(self._past).integers(self.env.num_levels))
        self._see(self.raw.reset(seed=self.level)[0])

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
        for action in actions:
            self.step(action)
