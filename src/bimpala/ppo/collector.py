"""Playing the vector environment for one rollout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from bimpala.envs.vector import VectorEnv
from bimpala.ppo.actor import Actor
from bimpala.ppo.advantages import RewardScale, advantages
from bimpala.ppo.level_replay import LevelScores


@dataclass(frozen=True)
class Rollout:
    """One iteration's experience.

    Attributes:
        frames: On the training device.
        columns: Arrays [step, game]: action, log_prob, value, advantage, reward, level, episode_step, checksum.
        returns: Of the episodes that ended, in the game's own reward.
        lengths: Of the same episodes.
    """

    frames: Shaped[Tensor, "step game ..."]
    columns: dict[str, np.ndarray]
    returns: Float[np.ndarray, " episode"]
    lengths: Int[np.ndarray, " episode"]


class Collector:
    def __init__(
        self, envs: VectorEnv, gamma: float, gae_lambda: float, scale_rewards: bool, level_scores: LevelScores | None
    ) -> None:
        self.envs = envs
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.scale_rewards = scale_rewards
        self.level_scores = level_scores
        self.scale = RewardScale(gamma, np.zeros(len(envs.table)))
        self.earned = np.zeros(len(envs.table))

    def collect(
        self,
        actor: Actor,
        gumbel: Float[np.ndarray, "step game actions"],
        frames: Shaped[Tensor, "step game ..."],
        random: np.random.Generator,
    ) -> Rollout:
        """Play as many steps as there are rows of noise, writing what the actor sees into `frames`."""
        steps, games = gumbel.shape[:2]
        acted = np.empty((steps + 1, 3, games), np.float32)
        tables = np.empty((steps + 1, games), self.envs.table.dtype)
        beyond = np.zeros((steps, games), np.float32)  # the value that was still to come where time ran out
        tables[0] = self.envs.table
        again = self.level_scores.draw(random, (steps, games)) if self.level_scores else None
        with actor.on_stream():
            noise = torch.from_numpy(gumbel).to(actor.device)
            for t in range(steps):
                if again is not None:
                    self.envs.begin(np.where(again[t] < 0, self.envs.table["level"], again[t]))
                    tables[t] = self.envs.table
                acted[t] = actor(self.envs.frames, noise[t])
                frames[t].copy_(actor.frames)
                self.envs.step(acted[t, 0])
                tables[t + 1] = self.envs.table
                if (cut := tables[t + 1]["cut"]).any():
                    beyond[t, cut] = actor(self.envs.last_frames, noise[t])[2, cut]
            acted[steps] = actor(self.envs.frames, noise[0])  # only its value is used

        before, after = tables[:-1], tables[1:]
        rewards, returns = after["reward"].copy(), []
        for t, ended in enumerate(after["ended"]):
            self.earned += rewards[t]
            returns.append(self.earned[ended])
            self.earned[ended] = 0
            if self.scale_rewards:
                rewards[t] = self.scale(rewards[t], ended)
        rewards += self.gamma * beyond
        columns: dict[str, np.ndarray] = {
            "action": after["action"].astype(np.uint8),
            "log_prob": acted[:-1, 1].copy(),
            "value": acted[:-1, 2].copy(),
            "advantage": advantages(rewards, acted[:, 2], after["ended"], self.gamma, self.gae_lambda),
            "reward": after["reward"].copy(),
            "level": before["level"].copy(),
            "episode_step": before["episode_step"].copy(),
            "checksum": before["checksum"].astype(np.int32),
        }
        if self.level_scores is not None:
            self.level_scores.update(columns["level"], columns["episode_step"], columns["advantage"], after["ended"])
        return Rollout(frames, columns, np.concatenate(returns), before["episode_step"][after["ended"]] + 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "games": [(torch.tensor(np.frombuffer(state, np.uint8)), step) for state, step in self.envs.get_state()],
            "earned": self.earned.tolist(),
            "scale": vars(self.scale) | {"returns": self.scale.returns.tolist()},
            "levels": self.level_scores and self.level_scores.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.envs.set_state([(game.cpu().numpy().tobytes(), step) for game, step in state["games"]])
        self.earned = np.array(state["earned"])
        self.scale = RewardScale(**state["scale"] | {"returns": np.array(state["scale"]["returns"])})
        if self.level_scores is not None and state.get("levels"):
            self.level_scores.load_state_dict(state["levels"])
