"""A live model of Stable-Baselines3 as an agent, with the way in which its observations are prepared."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3 import A2C, PPO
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
from torch import nn

from bimpala.errors import InputError
from bimpala.nn.actor_critic import ACTIVATIONS, ActorCritic
from bimpala.policies.contract import evaluating
from bimpala.policies.stable_baselines import sizes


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
    options |= {"shared": policy.share_features_extractor, "normalise": normaliser_of(model) is not None}
    with torch.device("meta"):  # each layer is replaced below, and no random number may be drawn
        agent = ActorCritic(**options)
    agent.features = _features(policy.pi_features_extractor)
    if not policy.share_features_extractor and type(policy.vf_features_extractor) is not FlattenExtractor:
        agent.critic_features = _features(policy.vf_features_extractor)
    if type(policy.mlp_extractor) is not MlpExtractor:
        raise InputError(f"{type(policy).__name__} has an mlp_extractor of its own: record it with dual.record")
    agent.actor = policy.mlp_extractor.policy_net
    agent.critic = policy.mlp_extractor.value_net
    agent.logits = policy.action_net  # type: ignore[assignment]
    agent.value = policy.value_net
    copy_statistics(model, agent)
    _check_same_outputs(agent, model)
    return agent


def normaliser_of(model: Any) -> Any:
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
    outside = layers[: layers.index(normaliser)] if (normaliser := normaliser_of(model)) else []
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


def copy_statistics(model: Any, agent: ActorCritic) -> None:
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
    normaliser = normaliser_of(model)
    prepared = torch.as_tensor(raw if normaliser is None else normaliser.normalize_obs(raw), device=model.device)
    with evaluating(model.policy):
        logits, value = agent(torch.as_tensor(raw, device=model.device))
        same_policy = logits.softmax(1).allclose(model.policy.get_distribution(prepared).distribution.probs, atol=1e-5)
        same_value = value.allclose(model.policy.predict_values(prepared)[:, 0], 1e-4, 1e-5)
    if not (same_policy and same_value):
        raise InputError(f"{type(model.policy).__name__} does not compute what its layers do in a standard policy")
