"""The steps that a model of Stable-Baselines3 plays, as the columns of samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Float
from stable_baselines3.common.preprocessing import is_image_space

from bimpala.dual.recording.columns import OBSERVATION, Batch
from bimpala.dual.sb3.agent import normaliser_of
from bimpala.envs.infos import MOST_ENTRIES, Info, StepInfo, flat
from bimpala.envs.steps import info_columns
from bimpala.errors import InputError

_OWN_COLUMNS = ("episode", "episode_step", "action", "advantage", "reward", OBSERVATION)
_NOT_THE_TASKS = ("episode", "terminal_observation", "TimeLimit.truncated")  # Stable-Baselines3 adds these to `info`
_UNKNOWN_STEP = -1  # the `episode_step` of an episode that began before the recording


class Played:
    """Follows a model's environments. The arguments are the recorder's.

    Attributes:
        next_id: That of the first step that has not been taken out. A sample's id is its environment step.
    """

    def __init__(self, info: Sequence[str], observations: bool | None) -> None:
        if taken := [key for key in info if key in _OWN_COLUMNS]:
            raise InputError(f"`{taken[0]}` is one of the recorder's own columns, so it cannot come from `info`")
        self.next_id = 0
        self._keys = info
        self._keeps_observations = observations
        self._steps: list[dict[str, Any]] = []  # each step's columns, with a value for each environment
        self._infos: list[list[StepInfo]] = []
        self._paused: tuple[int, Any] | None = None  # the model's count of steps and its observations, between `learn`s

    def __len__(self) -> int:
        return len(self._steps)

    def begin(self, model: Any) -> None:
        """Unless this `learn` goes on from the last step that was seen, its episodes are new to the history."""
        self._model = model
        if self._paused is None or model.num_timesteps != self._paused[0] or model._last_obs is not self._paused[1]:
            self._episodes = self.next_id + np.arange(model.n_envs)
            self._episode_steps = np.where(model._last_episode_starts, 0, _UNKNOWN_STEP)
            self._before = self._infos_after_reset(model._last_episode_starts, [{}] * model.n_envs)
        self._observations = self._raw(model._last_obs)

    def pause(self) -> None:
        self._paused = self._model.num_timesteps, self._model._last_obs

    def add(self, given: Mapping[str, Any]) -> None:
        """Note a step, from the local variables of `collect_rollouts`."""
        model = self._model
        # The model's own rewards may be normalised.
        vec_normalize = model.get_vec_normalize_env()
        rewards = given["rewards"].copy() if vec_normalize is None else vec_normalize.get_original_reward()
        step = {
            "episode": self._episodes,
            "episode_step": self._episode_steps,
            "action": given["actions"].astype(np.int64),
            "reward": rewards,
        }
        for key in self._keys:
            if not all(key in info for info in given["infos"]):
                raise InputError(f"the environment's `info` has no `{key}` at step {model.num_timesteps:,}")
            step[key] = [info[key] for info in given["infos"]]
        if self._observations is not None:
            step[OBSERVATION] = self._observations
        ended = given["dones"]
        infos = list(map(_step_info, rewards, ended, self._before, given["infos"]))
        self._infos.append(infos)
        self._steps.append(step)

        next_ids = self.next_id + len(self) * model.n_envs + np.arange(model.n_envs)
        self._episodes = np.where(ended, next_ids, self._episodes)
        self._episode_steps = np.where(ended, 0, self._episode_steps + (self._episode_steps != _UNKNOWN_STEP))
        self._before = self._infos_after_reset(ended, [info.after for info in infos])
        self._observations = self._raw(given["new_obs"])

    def take(self, advantages: Float[np.ndarray, "step environment"]) -> Batch:
        """The steps since the last call, in the order of the model's buffer: one environment after another."""
        places = [(step, environment) for environment in range(advantages.shape[1]) for step in range(len(self))]
        infos = [self._infos[step][environment] for step, environment in places]
        facts = info_columns(infos, any("is_success" in info.after for info in infos), [OBSERVATION])
        columns: dict[str, Any] = {name: _cells(column) for name, column in facts.items()}
        for name in self._steps[0]:
            columns[name] = [self._steps[step][name][environment] for step, environment in places]
        ids = self.next_id + np.arange(advantages.size).reshape(advantages.shape)
        batch = Batch.of(ids.T.flatten(), columns | {"advantage": advantages.T.flatten()})
        self._steps = []
        self._infos = []
        self.next_id += advantages.size
        return batch

    def _infos_after_reset(self, begun: Sequence[bool], others: Sequence[Info]) -> list[Info]:
        resets = self._model.env.unwrapped.reset_infos
        return [flat(reset) if is_new else other for is_new, reset, other in zip(begun, resets, others, strict=True)]

    def _raw(self, observations: np.ndarray) -> np.ndarray | None:
        """As the environments gave them: not normalised, and images with their channels last. None if not kept."""
        space: spaces.Space = self._model.observation_space
        is_short = math.prod(space.shape or ()) <= MOST_ENTRIES
        if not (is_short if self._keeps_observations is None else self._keeps_observations):
            return None
        if normaliser := normaliser_of(self._model):
            return normaliser.get_original_obs()
        return np.moveaxis(observations, 1, 3).astype(np.uint8) if is_image_space(space) else observations.copy()


def _step_info(reward: float, ended: bool, before: Info, info: Mapping[str, Any]) -> StepInfo:
    after = flat({key: value for key, value in info.items() if key not in _NOT_THE_TASKS})
    solved = ended and info.get("is_success", False)
    return StepInfo(reward, ended, solved, info.get("TimeLimit.truncated", False), before, after)


def _cells(column: list[Any]) -> Any:
    """With one type for all. Among text, a missing cell is empty."""
    if any(isinstance(cell, str) for cell in column):
        return ["" if cell is math.nan else str(cell) for cell in column]
    numbers = np.array(column)
    return numbers.astype(float) if numbers.dtype == object else numbers  # whole numbers of over 64 bits
