"""How the rewards on a tape entered its advantages: Aᵢ = Σₜ (γλ)^(t−i) wₜ rₜ + the critic's estimates.

The sum is over the later steps of the same episode and rollout. The weight w is the reward scale with its clipping,
or 0 for a reward that did not count. The tape does not hold it, so it is computed again, and checked.
"""

from functools import cached_property

import numpy as np
from jaxtyping import Float

from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.games import Columns
from bimpala.dual.replay.slopes import NoCredit
from bimpala.ppo.collect import REWARD_CLIP, RewardScale

_SETTINGS = ("data.gamma", "data.gae_lambda", "data.scale_rewards")


class Rewards:
    """The rewards of a run. It raises `NoCredit` if they are not known."""

    def __init__(self, experience: Experience) -> None:
        self.experience = experience
        settings = experience.run.settings if experience.run.config_file.exists() else {}
        if missing := [name for name in _SETTINGS if name not in settings]:
            raise NoCredit(f"the run's config does not give {missing[0]}")
        self.gamma, gae_lambda, self._scaled = (settings[name] for name in _SETTINGS)
        self.decay = self.gamma * gae_lambda
        if "reward" not in experience.read(experience.pieces[0], 0):
            raise NoCredit("this run's tape is from a release that kept no rewards")
        if self._scaled and experience.pieces[0].first:
            raise NoCredit("the tape lacks the run's first rewards, on which their scale depends")

    def weights(self, iteration: int, rank: int, rollout: Columns) -> Float[np.ndarray, "step game"]:
        weights = np.ones(rollout["reward"].shape) * rollout.get("counted", True)
        if self._scaled:
            deviation = self._deviations[rank][iteration][:, None]
            weights /= np.maximum(deviation, np.abs(rollout["reward"]) / REWARD_CLIP)
        self._check(weights * rollout["reward"], rollout)
        return weights

    def _check(self, rewards: Float[np.ndarray, "step game"], rollout: Columns) -> None:
        """The advantages must give these rewards back, at every step whose next value is on the tape."""
        advantage = rollout["advantage"].astype(float)
        value = rollout["value"].astype(float)
        following = np.roll(self.decay * advantage + self.gamma * value, -1, axis=0)
        known = ~rollout["cut"]
        known[-1] &= rollout["ended"][-1]
        miss = advantage + value - np.where(rollout["ended"], 0, following) - rewards
        if np.abs(miss[known]).max(initial=0) > 1e-4 * (np.abs(advantage).max() + np.abs(value).max()):
            raise NoCredit("this run's advantages are not the usual ones for its rewards, γ and λ")

    @cached_property
    def _deviations(self) -> list[Float[np.ndarray, "iteration step"]]:
        return [self._deviations_of(rank) for rank in range(self.experience.ranks)]

    def _deviations_of(self, rank: int) -> Float[np.ndarray, "iteration step"]:
        experience = self.experience
        scale = RewardScale(self.gamma, np.zeros(experience.games))
        going_on = np.zeros(experience.games, bool)
        deviations = np.empty((experience.pieces[-1].last, experience.steps))
        for iteration, row in enumerate(deviations):
            rollout = experience.rollout(iteration, rank)
            for t, rewards in enumerate(rollout["reward"] * rollout.get("counted", True)):
                scale.returns[rollout["episode_step"][t] == 0] = 0
                scale(rewards, going_on)
                row[t] = scale.deviation
        return deviations
