"""PPO's loss: a clipped policy term, a clipped value term, and an entropy bonus."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

#: The names of the statistics that `ppo_loss` returns, as CleanRL logs them under losses/.
STATISTICS = ("policy_loss", "value_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac")
_NEVER = -1e4  # a log-probability whose exponential is exactly 0


def ppo_loss(
    logits: Float[Tensor, "batch actions"],
    value: Float[Tensor, " batch"],
    batch: Mapping[str, Tensor],
    clip: float,
    value_weight: float,
    entropy_weight: float,
) -> tuple[Float[Tensor, " batch"], Float[Tensor, " statistic"]]:
    """Return each sample's loss, and the batch's `STATISTICS`."""
    log_probs = logits.log_softmax(dim=1)
    log_probs = log_probs.masked_fill(log_probs.isneginf(), _NEVER)  # or a masked action would give 0 × ∞
    taken = batch["action"][:, None] == torch.arange(logits.shape[1], device=logits.device)
    log_ratio = (log_probs * taken).sum(dim=1) - batch["log_prob"]  # gather's backward is a slow, atomic scatter
    ratio = log_ratio.exp()
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)

    target = batch["value"] + batch["advantage"]
    clipped_value = batch["value"] + (value - batch["value"]).clamp(-clip, clip)
    value_loss = torch.maximum((value - target) ** 2, (clipped_value - target) ** 2) / 2

    entropy = -(log_probs.exp() * log_probs).sum(dim=1)
    clipped = ((ratio - 1).abs() > clip).to(ratio.dtype)
    statistics = torch.stack([policy_loss, value_loss, entropy, -log_ratio, ratio - 1 - log_ratio, clipped])
    return policy_loss + value_weight * value_loss - entropy_weight * entropy, statistics.detach().mean(dim=1)
