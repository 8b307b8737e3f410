"""Recording PPO and A2C in Stable-Baselines3. Install that with `pip install bimpala[sb3]`."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from bimpala.dual.recording.columns import OBSERVATION
from bimpala.dual.recording.loop import LoopHistory, record
from bimpala.dual.recording.recording import BUDGET, Storage
from bimpala.errors import InputError
from bimpala.nn.actor_critic import ACTIVATIONS, ActorCritic
from bimpala.nn.stable_baselines import sizes
from bimpala.storage.paths import PathLike

try:
    from stable_baselines3 import A2C, PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.preprocessing import is_image_space
    from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor, NatureCNN
except ImportError as error:
    raise ImportError("bimpala.dual.sb3 needs Stable-Baselines3: pip install stable-baselines3") from error

__all__ = ["Recorder", "agent_of"]

_OWN_COLUMNS = ("episode", "episode_step", "action", "advantage", "reward", OBSERVATION)


def agent_of(model: Any) -> ActorCritic:
    """A model's policy as an agent that gives logits and values. The two share their layers."""
    if not isinstance(model, PPO | A2C):
        raise InputError(f"only PPO and A2C of Stable-Baselines3 are supported, not {type(model).__name__}")
    if not isinstance(model.action_space, spaces.Discrete):
        raise InputError(f"the model has the action space {model.action_space}, and only Discrete ones are supported")
    policy = model.policy
    options = sizes(policy.state_dict()) | _observations(model.observation_space, policy.normalize_images)
    if type(policy.features_extractor) is not NatureCNN:
        options["features"] = None
    if policy.activation_fn in ACTIVATIONS.values():
        options["activation"] = policy.activation_fn.__name__
    with torch.device("meta"):  # each layer is replaced below, and no random number may be drawn
        agent = ActorCritic(**options, shared=policy.share_features_extractor)
    agent.features = _features(policy.pi_features_extractor)
    if not policy.share_features_extractor and type(policy.vf_features_extractor) is not FlattenExtractor:
        agent.critic_features = _features(policy.vf_features_extractor)
    if type(policy.mlp_extractor) is not MlpExtractor:
        raise InputError(f"{type(policy).__name__} has an mlp_extractor of its own: record it with dual.record")
    agent.actor = policy.mlp_extractor.policy_net
    agent.critic = policy.mlp_extractor.value_net
    agent.logits = policy.action_net  # type: ignore[assignment]
    agent.value = policy.value_net
    _check_same_outputs(agent, model)
    return agent


class Recorder(BaseCallback):
    """A callback for `model.learn`, which leaves training as it is. A second `learn` goes on with the same history.

    Each sample has the columns `episode` (the id of its first sample), `episode_step`, `action`, `advantage` and
    `reward`. `bimpala.load(run_dir)` gives the agent.

    Args:
        layers: Names in `agent_of(model).sites`, such as `logits` and `value` for the heads. By default all.
        info: Keys of each step's `info` to keep as further columns, such as `level`.
        observations: Whether to keep them too, to be shown.
        dtype, budget: As for `dual.record`.
    """

    def __init__(
        self,
        run_dir: PathLike,
        *,
        layers: str | Sequence[str] | None = None,
        info: str | Sequence[str] = (),
        observations: bool = False,
        dtype: str = "float32",
        budget: float = BUDGET,
    ) -> None:
        super().__init__()
        Storage.of(dtype, budget)  # which refuses now what `record` would refuse later
        self._info = [info] if isinstance(info, str) else list(info)
        if taken := [key for key in self._info if key in _OWN_COLUMNS]:
            raise InputError(f"`{taken[0]}` is one of the recorder's own columns, so it cannot come from `info`")
        self._run_dir = run_dir
        self._options: dict[str, Any] = {"layers": layers, "dtype": dtype, "budget": budget}
        self._keeps_observations = observations
        self._undo = ExitStack()
        self._has_begun = False
        self._collected = 0  # a sample's id is its environment step, counted over every `learn`
        self._episodes = np.zeros(0, np.int64)  # of each environment

    def close(self) -> None:
        """Save and stop recording. The end of `learn` does this; after an exception, call it to keep the last steps."""
        self._undo.close()

    def _on_training_start(self) -> None:
        self.close()
        model: Any = self.model
        self._agent = agent_of(model)
        history = record(
            self._agent,
            model.policy.optimizer,
            self._run_dir,
            steps=_optimiser_steps(model, self.locals["total_timesteps"] - model.num_timesteps),
            resume=self._has_begun,
            **self._options,
        )
        self._undo.enter_context(history)
        self._has_begun = True
        if len(self._episodes) != model.n_envs:
            self._episodes = self._collected + np.arange(model.n_envs)
        self._watch_minibatches(model.rollout_buffer, history)

    def _watch_minibatches(self, buffer: Any, history: LoopHistory) -> None:
        """The buffer's rows are a minibatch's only ids, and this method alone sees them."""
        get_samples = buffer._get_samples

        def get_recorded_samples(rows: np.ndarray, *arguments: Any, **options: Any) -> Any:
            columns = {name: column[rows] for name, column in self._columns.items()}
            if self._keeps_observations:
                columns[OBSERVATION] = _as_shown(buffer.observations[rows], buffer.observation_space)
            history.batch(self._ids[rows], **columns)
            return get_samples(rows, *arguments, **options)

        buffer._get_samples = get_recorded_samples
        self._undo.callback(delattr, buffer, "_get_samples")

    def _on_rollout_start(self) -> None:
        self._rewards: list[np.ndarray] = []
        self._infos: dict[str, list[list[Any]]] = {key: [] for key in self._info}

    def _on_step(self) -> bool:
        # The buffer's own rewards may be normalised, and have a value added where time ran out.
        normaliser = self.model.get_vec_normalize_env()
        self._rewards.append(self.locals["rewards"].copy() if normaliser is None else normaliser.get_original_reward())
        for key, values in self._infos.items():
            if not all(key in info for info in self.locals["infos"]):
                raise InputError(f"the environment's `info` has no `{key}` at step {self.num_timesteps:,}")
            values.append([info[key] for info in self.locals["infos"]])
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        buffer = model.rollout_buffer
        starts = buffer.episode_starts.astype(bool)  # [step, environment], as are all of these
        ids = self._collected + np.arange(starts.size).reshape(starts.shape)
        episodes = np.maximum.accumulate(np.where(starts, ids, self._episodes), axis=0)
        columns = {
            "episode": episodes,
            "episode_step": (ids - episodes) // model.n_envs,
            "action": buffer.actions[..., 0].astype(np.int64),
            "advantage": buffer.advantages,
            "reward": self._rewards,
            **self._infos,
        }
        # The buffer's rows go through one environment's steps, and then the next's.
        self._ids = ids.T.flatten()
        self._columns = {name: np.concatenate(np.swapaxes(np.array(x), 0, 1)) for name, x in columns.items()}
        self._episodes = episodes[-1]
        self._collected += starts.size
        self._agent.origin = replace(self._agent.origin, steps=self._collected)

    def _on_training_end(self) -> None:
        self.close()


def _observations(space: spaces.Space, normalises_images: bool) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete):
        return {"shape": [int(space.n)], "encoding": "one_hot"}
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        kind = type(space).__name__
        raise InputError(
            f"the model has {kind} observations, and only Box, MultiBinary and Discrete ones are supported"
        )
    return {"shape": space.shape, "encoding": "pixels" if normalises_images and is_image_space(space) else "numbers"}


def _features(extractor: nn.Module) -> nn.Module:
    if type(extractor) is FlattenExtractor:
        return extractor.flatten
    if type(extractor) is NatureCNN:
        return nn.Sequential(*extractor.cnn, *extractor.linear)
    return extractor


@torch.no_grad()
def _check_same_outputs(agent: ActorCritic, model: Any) -> None:
    """A subclass of the policy may put its layers together in another way."""
    space = copy.deepcopy(model.observation_space)
    space.seed(0)
    frames = torch.as_tensor(np.stack([space.sample() for _ in range(4)]), device=model.device)
    was_training = model.policy.training
    model.policy.set_training_mode(False)
    try:
        logits, value = agent(frames)
        same_policy = logits.softmax(1).allclose(model.policy.get_distribution(frames).distribution.probs, atol=1e-5)
        same_value = value.allclose(model.policy.predict_values(frames)[:, 0], 1e-4, 1e-5)
    finally:
        model.policy.set_training_mode(was_training)
    if not (same_policy and same_value):
        raise InputError(f"{type(model.policy).__name__} does not compute what its layers do in a standard policy")


def _as_shown(observations: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Images with their channels last, as environments give them."""
    return np.moveaxis(observations, 1, 3).astype(np.uint8) if is_image_space(space) else observations


def _optimiser_steps(model: Any, env_steps: int) -> int:
    rollout = model.n_steps * model.n_envs
    each = model.n_epochs * math.ceil(rollout / model.batch_size) if isinstance(model, PPO) else 1
    return max(1, math.ceil(env_steps / rollout)) * each
