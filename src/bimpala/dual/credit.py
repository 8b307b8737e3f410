"""Credit for rewards: each reward's exact share of an answer, under PPO.

The policy term gives step i the score sᵢ · (Aᵢ − mean), summed over its passes. An advantage is linear in the rewards
that follow it (see `replay.rewards`), so reward rₜ has

    credit = rₜ · wₜ · Σᵢ (γλ)^(t−i) sᵢ,    over the steps i ≤ t of its episode and rollout.

The rest of Σ sᵢAᵢ is the critic's, and −Σ sᵢ · mean is the baseline's. A subclass's extra loss has what
the other terms leave of the scores.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from bimpala.dual.core.scoring import RecordScores
from bimpala.dual.replay.history import ReplayedStep
from bimpala.dual.replay.rewards import Rewards
from bimpala.dual.replay.slopes import LossSlopes, NoCredit
from bimpala.dual.replay.updates import Update
from bimpala.dual.spool import Chunk, Spool
from bimpala.errors import first_line

SOURCES = ("rewards", "critic", "baseline", "value_loss", "entropy", "extra_loss")
_REWARDS, _CRITIC, _BASELINE, _VALUE_LOSS, _ENTROPY, _EXTRA_LOSS = range(len(SOURCES))
_ROUNDING = 0.02  # of a step's Σ|score|, which is enough for bfloat16


class Credit:
    """Splits the scores of one question, as the steps of a replay go by.

    Args:
        rewards: Those of the run, or the reason why this question gets no credit.
        by_sample: Whether to keep each sample's `credit_per_reward` in `spool`.

    Attributes:
        refusal: Why there is no credit, once that is known.
    """

    def __init__(self, rewards: Rewards | str, queries: int, by_sample: bool) -> None:
        self.refusal = rewards if isinstance(rewards, str) else None
        self.spool = Spool()
        self._sums = np.zeros((queries, len(SOURCES)))
        self._by_sample = by_sample
        self._chunks: list[Chunk] = []
        if isinstance(rewards, Rewards):
            self._rewards = rewards
            self._has_extra_loss = rewards.experience.settings.own_loss
            self._slopes = np.zeros((queries, rewards.experience.per_iteration))  # s, in the iteration under way

    def sources(self, query: int) -> dict[str, float] | None:
        if self.refusal:
            return None
        sources = dict(zip(SOURCES, self._sums[query].tolist(), strict=True))
        return {name: part for name, part in sources.items() if name != "extra_loss" or self._has_extra_loss}

    def take(self, step: ReplayedStep, found: Sequence[RecordScores]) -> None:
        """`found` has the step's scores, with their graph."""
        if self.refusal:
            return
        try:
            self._split(step, found)
            if step.update.plan.first == 0:
                self._finish(step.update)
        except NoCredit as refusal:
            self.refusal = str(refusal)

    def take_chunks(self) -> list[Chunk]:
        chunks = self._chunks
        self._chunks = []
        return chunks

    def _split(self, step: ReplayedStep, found: Sequence[RecordScores]) -> None:
        with torch.enable_grad():
            scores = torch.cat([each.scores for each in found], dim=1)
            totals = scores.sum(dim=1).unbind()
        for query, total in enumerate(totals):
            named = 0.0
            for loss, unit in zip(step.losses, _units(total, step.losses), strict=True):
                slopes, value_loss, entropy = (loss.terms * unit).sum(dim=2).cpu().double().numpy()
                advantages = loss.batch["advantage"].cpu().numpy()
                self._slopes[query, loss.batch["id"].cpu().numpy() % self._slopes.shape[1]] += slopes
                parts = [-slopes.sum() * advantages.mean(), value_loss.sum(), entropy.sum()]
                self._sums[query, [_BASELINE, _VALUE_LOSS, _ENTROPY]] += parts
                named += slopes @ advantages + sum(parts)
            rest = float(total) - named
            self._sums[query, _EXTRA_LOSS] += rest
            if not self._has_extra_loss and abs(rest) > _ROUNDING * float(scores[query].abs().sum()) + 1e-12:
                raise NoCredit("the terms of PPO's loss do not account for all of this run's gradient")

    def _finish(self, update: Update) -> None:
        per_reward = []
        for rank, own in enumerate(np.split(self._slopes, len(update.rollouts), axis=1)):
            rollout = update.rollouts[rank].columns
            slopes = own.reshape(len(own), *rollout["reward"].shape)
            weights = self._rewards.weights(update.plan.iteration, rank, rollout)
            per_reward.append(weights * _reaching(slopes, rollout["ended"], self._rewards.decay))
            credit = (per_reward[-1] * rollout["reward"]).sum(axis=(1, 2))
            self._sums[:, _REWARDS] += credit
            self._sums[:, _CRITIC] += (slopes * rollout["advantage"]).sum(axis=(1, 2)) - credit
        self._slopes[:] = 0
        if self._by_sample:
            ids = update.plan.iteration * update.per_iteration + np.arange(update.per_iteration)
            self._chunks.append({"sample": ids, "credit_per_reward": np.stack(per_reward, 1).reshape(-1, len(ids))})

    def state(self) -> dict[str, Any]:
        return {"sums": torch.from_numpy(self._sums), "refusal": self.refusal}

    def restore(self, state: dict[str, Any]) -> None:
        self._sums = state["sums"].numpy()
        self.refusal = state["refusal"]


def _units(score: Tensor, losses: Sequence[LossSlopes]) -> Sequence[Tensor]:
    """For each minibatch, what a unit of gradient at each of the network's outputs would have scored."""
    try:
        return torch.autograd.grad(score, [loss.probe for loss in losses], retain_graph=True, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise NoCredit(f"the network cannot be differentiated twice ({first_line(error)})") from error


def _reaching(
    slopes: Float[np.ndarray, "query step game"], ended: Bool[np.ndarray, "step game"], decay: float
) -> Float[np.ndarray, "query step game"]:
    """Σᵢ decay^(t−i) sᵢ, over the steps whose advantages the reward of step t reaches."""
    sums = slopes.copy()
    carried = decay * ~ended
    for t in range(1, len(ended)):
        sums[:, t] += carried[t - 1] * sums[:, t - 1]
    return sums
