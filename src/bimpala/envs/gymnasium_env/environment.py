"""A Gymnasium task and its games."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, SupportsIndex
from weakref import WeakKeyDictionary

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator, registry
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TimeLimit

from bimpala.envs.base import MAX_ACTIONS, Environment, Frame, Game, Picture
from bimpala.envs.gymnasium_env.copying import faithful_copy, layers
from bimpala.envs.gymnasium_env.making import Wrapper, make_env, portable
from bimpala.envs.gymnasium_env.names import gymnasium_names
from bimpala.envs.gymnasium_env.repeatability import check_repeatable
from bimpala.envs.gymnasium_env.solving import solving_of
from bimpala.envs.gymnasium_env.spaces import Observations
from bimpala.envs.infos import flat
from bimpala.envs.levels import EVEN, HELD_OUT, Mix
from bimpala.envs.mixing import Mixing
from bimpala.envs.task import GYMNASIUM, Task
from bimpala.errors import InputError, check_range, integer

_MISSIONS = 8  # levels in which MiniGrid's mission is compared
_LOOSE = 20  # a bound this many times beyond what random play meets says nothing of an input's size
_MOST_FACTS = 16
_OPTIONS = ("id", "kwargs", "wrappers", "num_levels", "without_levels", "more_of", "more_share", "solved")
#: Kept beside each environment, since what Pygame holds can be neither copied nor sent to a worker.
_drawing: "WeakKeyDictionary[Gymnasium, Any]" = WeakKeyDictionary()


class MissionHidden(InputError):
    """A task of MiniGrid's has a mission that the agent would need, and would not see."""


class Gymnasium(Mixing, Environment):
    """A Gymnasium environment. A seed and the actions must give an episode back, which is checked here.

    A `Box` observation stays as it is, and MiniGrid's gives its `image`. Any other is flattened, with each `Discrete`
    part one-hot.

    Args:
        id: As for `gymnasium.make`, such as CartPole-v1 or MiniGrid-Empty-5x5-v0. In Python it may also be a
            `gymnasium.Env`, which is copied for each game, and which a stored run cannot make again.
        kwargs: Further arguments of `gymnasium.make`.
        wrappers: To apply in order. Each is a class path, or a dict of `class_path` and `init_args`.
        num_levels: Training draws its seeds from 0 up to this.
        without_levels, more_of, more_share: As in `ProcGen`.
        solved: When an episode counts as solved: `is_success`, if its last `info` says so; `terminated`;
            `truncated`, if it lasts until time runs out; `rewarded`, if it terminates with a reward above zero; a
            number that its return must reach; or None, to leave that out. `auto` takes `is_success` if the task
            reports it, or else the goal of a task of Gymnasium's or MiniGrid's, or else the registered
            `reward_threshold` if the task has its registered arguments and time limit, or else None.
        input_names: What tables and figures call each number of an observation. `auto` gives the names of
            Gymnasium's classic tasks, where no wrapper changes them.
        action_names: The same for the actions, which `--action` then also takes by name.
    """

    _carried: list[Wrapper] | None = None  # in a copy, the wrappers with the script's own classes in them

    def __init__(
        self,
        id: str = "CartPole-v1",
        *,
        kwargs: dict[str, Any] | None = None,
        wrappers: list[Wrapper] | None = None,
        num_levels: int = HELD_OUT,
        without_levels: str | list[int] | None = None,
        more_of: str | list[int] | None = None,
        more_share: float = 0.5,
        solved: float | str | None = "auto",
        input_names: list[str] | str | None = None,
        action_names: list[str] | str | None = None,
    ) -> None:
        self.id: Any = id if isinstance(id, str) else faithful_copy(_gymnasiums(id))
        self.kwargs = kwargs
        self.wrappers = wrappers
        self.solved = solved
        self.num_levels = integer("num_levels", num_levels, 1, HELD_OUT)
        if kwargs and not isinstance(id, str):
            raise InputError("`kwargs` are for making an environment from its id, and this one is already made")
        with self.raw() as raw:
            self.actions = _count_actions(raw, self.title)
            self.observations = Observations(raw.observation_space, self.title)
            self.timeout = _timeout(raw)
            if self.observations.has_mission:
                _refuse_missions(raw, self.title)
            self.solving = solving_of(raw, solved, self.timeout)
            self.input_names = gymnasium_names("input", input_names, math.prod(self.observations.shape), raw)
            self.action_names = gymnasium_names("action", action_names, self.actions, raw)
        self.shape = self.observations.shape
        self.dtype = self.observations.dtype
        check_repeatable(self.raw, self.title)
        self.make_level(0)  # which refuses a first observation that does not fit
        self.read_mixing(without_levels, more_of, more_share, Gymnasium)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A worker process does not know an id that the user's script registered, so its entry goes along.

        So do the wrappers that the script defines.
        """
        spec = registry.get(self.id) if isinstance(self.id, str) else None
        if spec is not None and isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            spec = replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
        return _registered, (type(self), spec), vars(self) | {"_carried": self._carried or portable(self.wrappers)}

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of this class's own constructor."""
        return {name: getattr(self, name) for name in _OPTIONS}

    def as_task(self) -> Task:
        try:
            options = json.loads(json.dumps(self.options))
        except TypeError:  # an argument is an object, so only its user can make it again
            options = {}
        subclass = None if type(self) is Gymnasium else type(self).__name__
        return replace(super().as_task(), class_path=GYMNASIUM, init_args=options, subclass=subclass)

    @property
    def _draws_own_levels(self) -> bool:
        return type(self).make is not Gymnasium.make

    def facts(self, levels: Sequence[int]) -> dict[str, list[Any]]:
        """The `info` with which a level begins, and the numbers of a short first observation: start_0 and so on."""
        game = self.make_level(0)
        size = self.shape[0] if len(self.shape) == 1 and self.shape[0] <= _MOST_FACTS else 0
        if not size and not game.info:
            return {}
        starts = np.empty((len(levels), size), self.dtype)
        infos = []
        for start, level in zip(starts, levels, strict=True):
            if type(self).make_level is Gymnasium.make_level:
                game.begin(int(level))  # far quicker than a new game
            else:
                game = self.make_level(int(level))
            start[:] = game.frame.flat[:size]
            infos.append(flat(game.info))
        numbers = {f"start_{i}": column.tolist() for i, column in enumerate(starts.T)}
        names = {key: f"info_{key}" if key in numbers else str(key) for info in infos for key in info}
        return {name: [info.get(key) for info in infos] for key, name in names.items()} | numbers

    @property
    def title(self) -> str:
        """The task in words."""
        if isinstance(self.id, str):
            return self.id.rpartition(":")[2]
        inner = self.id.unwrapped
        return inner.spec.id if inner.spec else type(inner).__name__

    @property
    def solved_means(self) -> str | None:
        return self.solving.means if self.solving else None

    def raw(self) -> Any:
        """A new `gymnasium.Env`. Override this for one that is not registered."""
        return make_env(self.id, self.kwargs, self._carried or self.wrappers)

    def input_sizes(self) -> Frame:
        """The bounds of the observation space, where they are near what random play meets."""
        frames = self.random_frames()
        low = self.observations.low.astype(float)
        high = self.observations.high.astype(float)
        far = (frames < low - (high - low)) | (frames > high + (high - low))
        if (far & (high > low)).any():
            raise self.observations.misfit(f"it holds {frames[far & (high > low)][0]:g}, far outside those bounds")
        met = np.abs(frames.astype(float)).max(axis=0)
        bound = np.maximum(np.abs(low), np.abs(high))
        if self.dtype == "uint8":  # colours, or codes such as MiniGrid's, which claim all 256 values
            return np.full(self.shape, met.max() or bound.max())
        return np.where((bound <= _LOOSE * met) | ((met == 0) & (bound <= _LOOSE)), bound, met)

    def rendered(self, level: int, actions: Sequence[int], steps: Sequence[int]) -> list[Picture] | None:
        if self not in _drawing:
            _drawing[self] = self._for_drawing()
        if (raw := _drawing[self]) is None:
            return None
        wanted = set(steps)
        pictures = {}
        raw.reset(seed=int(level))
        for step in range(max(steps) + 1):
            if step:
                raw.step(int(actions[step - 1] + raw.action_space.start))
            if step in wanted:
                try:
                    pictures[step] = np.array(raw.render(), np.uint8)
                except (gymnasium.error.DependencyNotInstalled, ImportError, NotImplementedError):
                    return None
        return [pictures[step] for step in steps]

    def _for_drawing(self) -> Any:
        """A new `gymnasium.Env` whose `render` gives an array, if there can be one."""
        raw = self.raw()
        if raw.render_mode == "rgb_array":
            return raw
        if "rgb_array" not in raw.metadata.get("render_modes", ()) or type(self).raw is not Gymnasium.raw:
            return None
        if isinstance(self.id, str):
            return make_env(self.id, (self.kwargs or {}) | {"render_mode": "rgb_array"}, self._carried or self.wrappers)
        raw.unwrapped.render_mode = "rgb_array"
        return raw

    def make(self, seed: int) -> "GymnasiumGame":
        return GymnasiumGame(self, seed, 0, self.level_mix)

    def make_level(self, level: int) -> "GymnasiumGame":
        return GymnasiumGame(self, integer("level", level, 0, 2**31 - 1), -1)


def as_environment(env: Any) -> Environment:
    """What users pass as `env`: one of ours, a `gymnasium.Env`, or the id of one."""
    if not isinstance(env, Environment):
        return Gymnasium(env)
    check_range("the number of actions", env.actions, 1, MAX_ACTIONS)
    return env


def _gymnasiums(env: Any) -> Any:
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            "an environment is one of bimpala.envs, a single gymnasium.Env or the id of one, "
            f"not a {type(env).__module__}.{type(env).__name__}"
        )
    _count_actions(env, type(env.unwrapped).__name__)
    return env


def _count_actions(raw: Any, title: str) -> int:
    if not isinstance(raw.action_space, Discrete):
        raise InputError(f"{title} has the action space {raw.action_space}, but PPO here needs a Discrete one")
    return integer("the number of actions", raw.action_space.n, 1, MAX_ACTIONS)


def _timeout(raw: Any) -> float:
    """MiniGrid counts its own steps. BabyAI's tasks, which build on it, have another limit in each level."""
    inner = raw.unwrapped
    limits = [layer._max_episode_steps for layer in layers(raw) if isinstance(layer, TimeLimit)]
    if type(inner).__module__.startswith("minigrid.") and "babyai" not in type(inner).__module__:
        limits.append(inner.max_steps)
    return min(limits, default=math.inf)


def _refuse_missions(raw: Any, title: str) -> None:
    if len({raw.reset(seed=seed)[0]["mission"] for seed in range(_MISSIONS)}) > 1:
        raise MissionHidden(
            f"the mission of {title} changes with the level, but the agent would see only the grid. To show it both, "
            "add minigrid.wrappers.FlatObsWrapper to `wrappers`; for the grid alone, minigrid.wrappers.ImgObsWrapper"
        )


def _registered(kind: type[Gymnasium], spec: Any) -> Gymnasium:
    if spec is not None:
        registry.setdefault(spec.id, spec)
    return object.__new__(kind)


class GymnasiumGame(Game):
    """Its state is a seed, a count of episodes (−1 if it repeats one level) and this episode's actions.

    Where the episode was given its level, the actions begin with −1 − level.
    """

    def __init__(self, env: Gymnasium, seed: int, episode: int, mix: Mix = EVEN) -> None:
        self.env = env
        self.raw = env.raw()
        self._tally = env.solving and env.solving.watch(self.raw)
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
        observation, self.info = self.raw.reset(seed=level)
        self._see(observation)
        if self._tally:
            self._tally.clear()

    def begin(self, level: int) -> None:
        self._past[2:] = [-1 - level]
        self._start(level)

    def _see(self, observation: Any) -> None:
        self.frame = self.env.observations.frame(observation)

    def step(self, action: int) -> tuple[float, bool, bool]:
        check_range("an action", action, 0, self.env.actions - 1)
        observation, reward, terminated, truncated, self.info = self.raw.step(action + int(self.raw.action_space.start))
        self.next_info = self.info
        self._past.append(action)
        self._see(observation)
        self.cut = self.frame if truncated and not terminated else None
        if not (terminated or truncated):
            return float(reward), False, False
        solved = self.env.solving and self._tally and self.env.solving.holds(self._tally)
        self.next_info = flat(self.info)  # a copy, since the reset may write into what it holds
        self.reset()
        return float(reward), True, bool(solved)

    def reset(self) -> None:
        seed, episode = self._past[:2]
        self._begin(seed, episode if episode < 0 else episode + 1)

    def get_state(self) -> bytes:
        return np.array(self._past, "<i8").tobytes()

    def set_state(self, state: bytes) -> None:
        seed, episode, *actions = np.frombuffer(state, "<i8").tolist()
        self._begin(seed, episode)
        if actions and actions[0] < 0:
            self.begin(-1 - actions.pop(0))
        for action in actions:
            self.step(action)
