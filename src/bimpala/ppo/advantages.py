"""Reward scaling and generalised advantage estimation: Aₜ = δₜ + γλ Aₜ₊₁, δₜ = rₜ + γ Vₜ₊₁ − Vₜ, within an episode."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float


def advantages(
    rewards: Float[np.ndarray, "step game"],
    values: Float[np.ndarray, "step+1 game"],
    ended: Bool[np.ndarray, "step game"],
    gamma: float,
    gae_lambda: float,
) -> Float[np.ndarray, "step game"]:
    """`ended[t]` says that action t ended its episode, so that `values[t + 1]` belongs to the next."""
    result, later = np.zeros_like(values[:-1]), np.zeros(values.shape[1])
    for t in reversed(range(len(rewards))):
        result[t] = later = rewards[t] + gamma * ~ended[t] * (values[t + 1] + gae_lambda * later) - values[t]
    return result


@dataclass
class RewardScale:
    """Divides rewards by the running deviation of discounted returns, and clips them to ±10."""

    gamma: float
    returns: Float[np.ndarray, " game"]
    mean: float = 0.0
    variance: float = 1.0
    count: float = 1e-4

    def __call__(
        self, rewards: Float[np.ndarray, " game"], ended: Bool[np.ndarray, " game"]
    ) -> Float[np.ndarray, " game"]:
        returns = self.gamma * self.returns + rewards
        self.returns = np.where(ended, 0, returns)
        self.count += len(returns)
        weight, shift = len(returns) / self.count, float(returns.mean()) - self.mean
        self.mean += weight * shift
        self.variance = (1 - weight) * (self.variance + weight * shift**2) + weight * float(returns.var())
        return np.clip(rewards / np.sqrt(self.variance + 1e-8), -10, 10)
