import math

import numpy as np
import pytest
import torch

from bimpala.ppo.collect import RewardScale, advantages
from bimpala.ppo.learn import STATISTICS, ppo_loss


def test_advantages_of_a_constant_reward_are_a_geometric_series():
    found = advantages(np.ones((20, 1)), np.zeros((21, 1)), np.zeros((20, 1), bool), 0.9, 0.8)
    np.testing.assert_allclose(found[:, 0], (1 - 0.72 ** np.arange(20, 0, -1)) / (1 - 0.72))


@pytest.mark.parametrize("seed", range(5))
def test_advantages_are_the_discounted_sum_of_errors_within_an_episode(seed):
    random = np.random.default_rng(seed)
    rewards, values, ended = random.normal(size=(12, 3)), random.normal(size=(13, 3)), random.random((12, 3)) < 0.2
    gamma, lam = random.random(2)
    errors = rewards + gamma * np.where(ended, 0, values[1:]) - values[:-1]
    for (t, i), found in np.ndenumerate(advantages(rewards, values, ended, gamma, lam)):
        end = next((s for s in range(t, 12) if ended[s, i]), 11)
        assert found == pytest.approx(sum((gamma * lam) ** (s - t) * errors[s, i] for s in range(t, end + 1)))


def test_rewards_are_divided_by_the_deviation_of_all_returns_so_far():
    random, scale = np.random.default_rng(0), RewardScale(0.9, np.zeros(4))
    returns, seen = np.zeros(4), []
    for _ in range(50):
        rewards, ended = random.normal(1, 2, 4), random.random(4) < 0.1
        seen.append(0.9 * returns + rewards)
        returns = seen[-1] * ~ended
        np.testing.assert_allclose(scale(rewards, ended), rewards / np.std(seen), rtol=1e-3)
    assert RewardScale(0.9, np.zeros(999))(np.eye(999)[0], np.zeros(999, bool)).max() == 10


@pytest.mark.pinned
def test_the_loss_equals_a_plain_loop():
    logits, value = torch.randn(40, 5).double(), torch.randn(40).double()
    batch = {name: torch.randn(40).double() for name in ("value", "advantage")} | {"action": torch.randint(5, (40,))}
    batch["log_prob"] = logits.log_softmax(1)[range(40), batch["action"]] + 0.3 * torch.randn(40)
    losses, statistics = ppo_loss(logits, value, batch, clip=0.2, value_weight=0.7, entropy_weight=0.05)

    rows = []
    for i in range(40):
        sample = {name: column[i].item() for name, column in batch.items()}
        p = [math.exp(x) / sum(map(math.exp, logits[i].tolist())) for x in logits[i].tolist()]
        ratio = p[sample["action"]] / math.exp(sample["log_prob"])
        a = (sample["advantage"] - batch["advantage"].mean().item()) / batch["advantage"].std().item()
        policy = -a * (min(ratio, 1.2) if a > 0 else max(ratio, 0.8))
        near = min(max(value[i].item(), sample["value"] - 0.2), sample["value"] + 0.2)
        error = max((v - sample["value"] - sample["advantage"]) ** 2 for v in (value[i].item(), near)) / 2
        entropy = -sum(x * math.log(x) for x in p)
        assert losses[i].item() == pytest.approx(policy + 0.7 * error - 0.05 * entropy)
        rows.append([policy, error, entropy, -math.log(ratio), ratio - 1 - math.log(ratio), not 0.8 <= ratio <= 1.2])
    assert len(STATISTICS) == 6 and 0 < statistics[-1] < 1
    np.testing.assert_allclose(statistics, np.mean(rows, axis=0), rtol=1e-6)
