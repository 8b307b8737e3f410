"""Stable-Baselines3's PPO with the games and the settings of one of our runs, and that run's network or its own."""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from bimpala.envs.vector import VectorEnv
from bimpala.ppo.weights import channels_last

SMALLEST_FOR_ITS_CNN = 36  # pixels


class Games(VecEnv):
    """Our games, of whose frames it gets only these rows and columns. `levels` has those that it has played."""

    def __init__(self, env, seeds, limit, lines):
        self.env = env
        self.games = VectorEnv(env, seeds, limit)
        self.lines = lines
        self.levels = set()
        frame = spaces.Box(0, 255, (len(lines), len(lines), 3), np.uint8)
        super().__init__(len(seeds), frame, spaces.Discrete(env.actions))

    def seen(self, frames):
        return frames.take(self.lines, axis=1).take(self.lines, axis=2)

    def reset(self):
        return self.seen(self.games.frames)

    def step_async(self, actions):
        self.levels.update(self.games.table["level"].tolist())
        self.games.step(actions)

    def step_wait(self):
        table = self.games.table
        return self.reset(), table["reward"].copy(), table["ended"].copy(), [{} for _ in range(self.num_envs)]

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs

    def seed(self, seed=None):
        return []

    close = set_attr = env_method = env_is_wrapped = lambda *_: None


class Trunk(BaseFeaturesExtractor):
    """An agent up to `fc`."""

    def __init__(self, space, agent):
        super().__init__(space, agent.options["hidden"])
        self.agent = agent

    def forward(self, pixels):
        agent = self.agent
        if agent.whitening is None:
            x = pixels / 255 - 0.5
        else:
            x = agent.whitening(pixels.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = agent.stem(x)
        for stage in agent.stages:
            x = stage(x)
        return agent.fc(agent.readout(x))


def like(run, env, *, own_cnn=False, changes=None):
    """A model that has not trained, and its games. `changes` replaces some of the run's settings."""
    settings = run.settings | (changes or {})
    agent = run.agent(step=0).train()
    channels_last(agent)
    lines = agent.geometry.lines
    network = {"features_extractor_class": Trunk, "features_extractor_kwargs": {"agent": agent}}
    network |= {"net_arch": [], "ortho_init": False, "normalize_images": False}
    if own_cnn:
        margin = (64 - max(agent.geometry.crop, SMALLEST_FOR_ITS_CNN)) // 2
        lines = list(range(margin, 64 - margin))
        network = {}
    seed = settings["seed_everything"]
    seeds = np.random.default_rng(seed).integers(2**31, size=settings["data.num_envs"]).tolist()
    games = Games(env, seeds, settings["data.max_episode_steps"], lines)
    rate = settings["optimizer.lr"]
    model = PPO(
        "CnnPolicy",
        VecNormalize(games, norm_obs=False, gamma=settings["data.gamma"]),
        learning_rate=(lambda left: rate * max(left, 0)) if settings["model.anneal"] else rate,
        n_steps=settings["data.rollout_steps"],
        batch_size=settings["data.minibatch_size"],
        n_epochs=settings["data.passes"],
        gamma=settings["data.gamma"],
        gae_lambda=settings["data.gae_lambda"],
        clip_range=settings["model.clip"],
        clip_range_vf=settings["model.clip"],
        ent_coef=settings["model.entropy_weight"],
        vf_coef=settings["model.value_weight"] / 2,  # its value loss has no factor ½
        max_grad_norm=settings["trainer.gradient_clip_val"],
        policy_kwargs=network,
        seed=seed,
    )
    if not own_cnn:  # the agent's heads too, whose weights may be tied
        policy = model.policy
        policy.action_net = agent.logits
        policy.value_net = agent.value
        policy.optimizer = policy.optimizer_class(policy.parameters(), rate, **policy.optimizer_kwargs)
    return model, games


def policy_of(model, games):
    """From frames to logits and values, as our evaluation plays it."""

    @torch.no_grad()
    def policy(frames):
        pixels = torch.from_numpy(games.seen(np.asarray(frames))).permute(0, 3, 1, 2)
        features = model.policy.extract_features(pixels)
        return model.policy.action_net(features), model.policy.value_net(features)[:, 0]

    return policy
