"""Recording PPO and A2C in Stable-Baselines3. Install that with `pip install bimpala[sb3]`."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from jaxtyping import Float
from torch import nn

from bimpala.dual.recording.columns import OBSERVATION, Batch
from bimpala.dual.recording.loop import LoopHistory, record
from bimpala.dual.recording.shards import Index
from bimpala.dual.recording.writing import BUDGET, Storage
from bimpala.errors import InputError
from bimpala.nn.actor_critic import ACTIVATIONS, ActorCritic
from bimpala.policies.contract import evaluating
from bimpala.policies.stable_baselines import sizes
from bimpala.storage.paths import PathLike

try:
    from stable_baselines3 import A2C, PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.preprocessing import is_image_space
    from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor, NatureCNN
    from stable_baselines3.common.vec_env import (
        DummyVecEnv,
        SubprocVecEnv,
        VecCheckNan,
        VecMonitor,
        VecNormalize,
        VecVideoRecorder,
    )
except ImportError as error:
    raise ImportError("bimpala.dual.sb3 needs Stable-Baselines3: pip install stable-baselines3") from error

__all__ = ["Recorder", "agent_of"]

_OWN_COLUMNS = ("episode", "episode_step", "action", "advantage", "reward", OBSERVATION)
_UNKNOWN_STEP = -1  # the `episode_step` of an episode that began before the recording


def agent_of(model: Any) -> ActorCritic:
    """A model's policy as an agent that gives logits and values. The two share their layers.

    Under `VecNormalize` the agent gets a copy of the statistics as they are now, and takes raw observations.

    Args:
        model: A PPO or A2C model of Stable-Baselines3, with discrete actions.
    """
    if not isinstance(model, PPO | A2C):
        raise InputError(f"only PPO and A2C of Stable-Baselines3 are supported, not {type(model).__name__}")
    if not isinstance(model.action_space, spaces.Discrete):
        raise InputError(f"the model has the action space {model.action_space}, and only Discrete ones are supported")
    if any(
        isinstance(space, spaces.Discrete) and space.start for space in (model.action_space, model.observation_space)
    ):
        raise InputError("the model has a Discrete space that does not start at 0, which Stable-Baselines3 ignores")
    _check_statistics(model)
    policy = getattr(model.policy, "_orig_mod", model.policy)  # what torch.compile wrapped
    options = sizes(policy.state_dict()) | _observations(model.observation_space, policy.normalize_images)
    if type(policy.features_extractor) is not NatureCNN:
        options["features"] = None
    if policy.activation_fn in ACTIVATIONS.values():
        options["activation"] = policy.activation_fn.__name__
    with torch.device("meta"):  # each layer is replaced below, and no random number may be drawn
        agent = ActorCritic(**options, shared=policy.share_features_extractor, normalise=_normaliser(model) is not None)
    agent.features = _features(policy.pi_features_extractor)
    if not policy.share_features_extractor and type(policy.vf_features_extractor) is not FlattenExtractor:
        agent.critic_features = _features(policy.vf_features_extractor)
    if type(policy.mlp_extractor) is not MlpExtractor:
        raise InputError(f"{type(policy).__name__} has an mlp_extractor of its own: record it with dual.record")
    agent.actor = policy.mlp_extractor.policy_net
    agent.critic = policy.mlp_extractor.value_net
    agent.logits = policy.action_net  # type: ignore[assignment]
    agent.value = policy.value_net
    _copy_statistics(model, agent)
    _check_same_outputs(agent, model)
    return agent


class Recorder(BaseCallback):
    """A callback for `model.learn`, which leaves training as it is. A second `learn` goes on with the same history.

    It saves as `learn` ends, by an exception too, and whenever the model is saved. Each sample has the columns
    `episode` (the id of its first sample), `episode_step`, `action`, `advantage` and `reward`.

    Args:
        run_dir: Gets `history/`, and the agent, which `bimpala.load(run_dir)` gives.
        layers: Names in `agent_of(model).sites`, such as `logits` and `value` for the heads. By default all.
        info: Keys of each step's `info` to keep as further columns, such as `level`.
        observations: Whether to keep them too, to be shown.
        dtype: How inputs are stored: float32, or bfloat16 at half the size.
        budget: Bytes on disk. Once they are used up, `learn` stops with an error, and every step is kept.
        drop_oldest: Past the budget, delete the oldest steps instead.
        resume: Go on with the history in `run_dir`, from the saved step at which the model had these weights.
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
        drop_oldest: bool = False,
        resume: bool = False,
    ) -> None:
        super().__init__()
        Storage.of(dtype, budget, drop_oldest)  # which refuses now what `record` would refuse later
        self._info = [info] if isinstance(info, str) else list(info)
        if taken := [key for key in self._info if key in _OWN_COLUMNS]:
            raise InputError(f"`{taken[0]}` is one of the recorder's own columns, so it cannot come from `info`")
        self._run_dir = run_dir
        self._options: dict[str, Any] = {"layers": layers, "dtype": dtype, "budget": budget, "drop_oldest": drop_oldest}
        self._resume = resume
        self._keeps_observations = observations
        self._undo = ExitStack()
        self._collected = 0  # a sample's id is its environment step, counted over every `learn`
        self._episodes = np.zeros(0, np.int64)  # of each environment
        self._episode_steps = np.zeros(0, np.int64)
        self._timesteps: int | None = None  # the model's own count, at the last step that was seen
        self._last_observations: Any = None  # the model's own, which a reset replaces
        self._played: list[dict[str, Any]] = []  # each step's columns, in the rollout under way

    def close(self) -> None:
        """Save and stop recording. The end of `learn` does this."""
        self._undo.close()

    def _on_training_start(self) -> None:
        self.close()
        model: Any = self.model
        self._agent = agent_of(model)
        steps = _optimiser_steps(model, self.locals["total_timesteps"] - model.num_timesteps)
        history = record(
            self._agent, model.policy.optimizer, self._run_dir, steps=steps, resume=self._resume, **self._options
        )
        self._history: LoopHistory = self._undo.enter_context(history)
        self._undo.callback(self._describe_unfinished_rollout)
        self._resume = True
        self._collected = max(self._collected, _next_id(history.recording.index))
        self._update_agent()
        self._find_episodes()
        self._undo.enter_context(_wrapped(model.rollout_buffer, {"_get_samples": self._get_samples}))
        wrappers = dict.fromkeys(("collect_rollouts", "dump_logs", "train"), self._closing_on_error)
        self._undo.enter_context(_wrapped(model, wrappers | {"save": self._save, "_setup_learn": self._closing_first}))

    def _closing_on_error(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Stable-Baselines3 tells a callback of no exception."""
        try:
            return method(*arguments, **options)
        except BaseException:
            self.close()
            raise

    def _closing_first(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Another `learn` begins, so ours was interrupted between two methods."""
        self.close()
        return method(*arguments, **options)

    def _save(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A history can go on only from a step at which it was saved."""
        self._update_agent()
        self._history.save()
        return method(*arguments, **options)

    def _get_samples(self, method: Callable[..., Any], rows: np.ndarray, *arguments: Any, **options: Any) -> Any:
        """The buffer's rows are a minibatch's only ids, and this method alone sees them."""
        self._history.start_batch(self._rollout.take(rows))
        return method(rows, *arguments, **options)

    def _find_episodes(self) -> None:
        """Unless this `learn` goes on from the last step that was seen, its episodes are new to the history."""
        model: Any = self.model
        if model.num_timesteps == self._timesteps and model._last_obs is self._last_observations:
            return
        self._episodes = self._collected + np.arange(model.n_envs)
        self._episode_steps = np.where(model._last_episode_starts, 0, _UNKNOWN_STEP)

    def _on_rollout_start(self) -> None:
        model: Any = self.model
        normaliser = _normaliser(model)
        self._raw_observations = model._last_obs if normaliser is None else normaliser.get_original_obs()

    def _on_step(self) -> bool:
        model: Any = self.model
        # The buffer's own rewards may be normalised, and have a value added where time ran out.
        vec_normalize = model.get_vec_normalize_env()
        step = {
            "episode": self._episodes,
            "episode_step": self._episode_steps,
            "action": self.locals["actions"].astype(np.int64),
            "reward": self.locals["rewards"].copy() if vec_normalize is None else vec_normalize.get_original_reward(),
        }
        for key in self._info:
            if not all(key in info for info in self.locals["infos"]):
                raise InputError(f"the environment's `info` has no `{key}` at step {self.num_timesteps:,}")
            step[key] = [info[key] for info in self.locals["infos"]]
        if self._keeps_observations:
            step[OBSERVATION] = _as_shown(self._raw_observations, model.observation_space)
            normaliser = _normaliser(model)
            self._raw_observations = self.locals["new_obs"] if normaliser is None else normaliser.get_original_obs()
        self._played.append(step)

        ended = self.locals["dones"]
        next_ids = self._collected + len(self._played) * model.n_envs + np.arange(model.n_envs)
        self._episodes = np.where(ended, next_ids, self._episodes)
        self._episode_steps = np.where(ended, 0, self._episode_steps + (self._episode_steps != _UNKNOWN_STEP))
        self._timesteps = model.num_timesteps
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        self._rollout = self._describe(model.rollout_buffer.advantages)

    def _describe_unfinished_rollout(self) -> None:
        """Its steps train nothing, but their rewards belong to the returns of episodes that did."""
        model: Any = self.model
        self._last_observations = model._last_obs
        if self._played:
            self._describe(np.full((len(self._played), model.n_envs), np.nan, np.float32))
        self._update_agent()

    def _describe(self, advantages: Float[np.ndarray, "step environment"]) -> Batch:
        """Store every step that was played, as a minibatch may never reach some. Returns them in the buffer's order."""
        steps, environments = advantages.shape
        ids = self._collected + np.arange(advantages.size).reshape(steps, environments)
        columns = {
            name: [step[name][environment] for environment in range(environments) for step in self._played]
            for name in self._played[0]
        }
        batch = Batch.of(ids.T.flatten(), {**columns, "advantage": advantages.T.flatten()})
        self._history.recording.describe(batch)
        self._played = []
        self._collected += advantages.size
        self._update_agent()
        return batch

    def _update_agent(self) -> None:
        self._agent.origin = replace(self._agent.origin, steps=self._collected)
        _copy_statistics(self.model, self._agent)

    def _on_training_end(self) -> None:
        self.close()


@contextmanager
def _wrapped(owner: Any, wrappers: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Have methods called through wrappers, which get the method first. Copies and zips of the owner have none."""
    methods: dict[str, Any] = {name: partial(wrapper, getattr(owner, name)) for name, wrapper in wrappers.items()}
    methods["__getstate__"] = lambda: {name: x for name, x in vars(owner).items() if name not in methods}
    if excluded := getattr(owner, "_excluded_save_params", None):
        methods["_excluded_save_params"] = lambda: [*excluded(), *methods]
    replaced = {name: x for name, x in vars(owner).items() if name in methods}  # someone else's wrappers
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            vars(owner).pop(name, None)
        vars(owner).update(replaced)


def _next_id(index: Index) -> int:
    """The first id that a history has not used."""
    if not index.entries:
        return 0
    described = [entry for entry in index.entries[-1:] if index.column_words(entry)]
    largest = [entry.largest_id for entry in index.entries]
    return 1 + max(largest + [int(index.columns(entry, {}).ids.max()) for entry in described])


def _normaliser(model: Any) -> Any:
    """The `VecNormalize` that prepares a model's observations, if one does."""
    normaliser = model.get_vec_normalize_env()
    return normaliser if normaliser is not None and normaliser.norm_obs else None


def _check_statistics(model: Any) -> None:
    """Refuse a model whose observations are normalised in a way that its agent cannot keep."""
    if model.get_vec_normalize_env() is None and model._last_original_obs is not None:
        raise InputError(
            "this model was trained under VecNormalize, and its statistics are part of the agent: load the model with "
            "env=VecNormalize.load(file, env)"
        )
    layers = [model.env]
    while hasattr(layers[-1], "venv"):
        layers.append(layers[-1].venv)
    if sum(isinstance(layer, VecNormalize) for layer in layers) > 1:
        raise InputError("the environment has several VecNormalize wrappers: let one do both observations and rewards")
    outside = layers[: layers.index(normaliser)] if (normaliser := _normaliser(model)) else []
    for layer in outside:
        if not isinstance(layer, VecMonitor | VecCheckNan | VecVideoRecorder):
            raise InputError(
                f"{type(layer).__name__} may change the observations after they are normalised: "
                "make VecNormalize the outermost wrapper"
            )
    if isinstance(layers[-1], DummyVecEnv | SubprocVecEnv) and _has_own_statistics(layers[-1]):
        raise InputError(
            "NormalizeObservation keeps other statistics in each environment, and an agent can hold only one set: "
            "use VecNormalize in its place"
        )


def _has_own_statistics(envs: Any) -> bool:
    return not getattr(envs, "closed", False) and any(envs.env_is_wrapped(NormalizeObservation))


def _copy_statistics(model: Any, agent: ActorCritic) -> None:
    if agent.normalise is not None:
        normaliser = model.get_vec_normalize_env()
        agent.normalise.fill(normaliser.obs_rms.mean, normaliser.obs_rms.var, normaliser.epsilon, normaliser.clip_obs)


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
    raw = np.stack([space.sample() for _ in range(4)])
    normaliser = _normaliser(model)
    prepared = torch.as_tensor(raw if normaliser is None else normaliser.normalize_obs(raw), device=model.device)
    with evaluating(model.policy):
        logits, value = agent(torch.as_tensor(raw, device=model.device))
        same_policy = logits.softmax(1).allclose(model.policy.get_distribution(prepared).distribution.probs, atol=1e-5)
        same_value = value.allclose(model.policy.predict_values(prepared)[:, 0], 1e-4, 1e-5)
    if not (same_policy and same_value):
        raise InputError(f"{type(model.policy).__name__} does not compute what its layers do in a standard policy")


def _as_shown(observations: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Images with their channels last, as environments give them."""
    return np.moveaxis(observations, 1, 3).astype(np.uint8) if is_image_space(space) else observations.copy()


def _optimiser_steps(model: Any, env_steps: int) -> int:
    rollout = model.n_steps * model.n_envs
    each = model.n_epochs * math.ceil(rollout / model.batch_size) if isinstance(model, PPO) else 1
    return max(1, math.ceil(env_steps / rollout)) * each
