"""The second half of PPO: turn a minibatch from `collect.py` into a change of the weights.

For each minibatch, Lightning does this:

1. It calls `training_step`, which runs the network on the frames and returns the mean of `ppo_loss`.
2. It backpropagates that, and calls `configure_gradient_clipping`.
3. It takes one step of the optimiser, whose learning rate `start_iteration` may have lowered.

To change the loss, edit `ppo_loss`. To add a term to it, override `PPO.extra_loss` in a subclass.
The base class, `RunModule`, has no part in the algorithm: it saves the run, logs it and ends it at `total_steps`.
"""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.optim import Optimizer

from bimpala.errors import InputError, check_range
from bimpala.hardware.devices import compile_exactly
from bimpala.ppo.run_module import RunModule
from bimpala.ppo.weights import clip_norm

TOTAL_STEPS = 25_000_000
#: The arguments of `ppo_loss` that are attributes of `PPO`. A tape keeps them, so that a replay has the run's loss.
LOSS_SETTINGS = ("clip", "value_weight", "entropy_weight")
#: The names of the statistics that `ppo_loss` returns, as CleanRL logs them under losses/.
STATISTICS = ("policy_loss", "value_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac")
_NEVER = -1e4  # a log-probability whose exponential is exactly 0

Losses = tuple[Float[Tensor, " batch"], Float[Tensor, " statistic"]]


def ppo_loss(
    logits: Float[Tensor, "batch actions"],
    value: Float[Tensor, " batch"],
    batch: Mapping[str, Tensor],
    clip: float,
    value_weight: float,
    entropy_weight: float,
) -> Losses:
    """Return each sample's loss, and the batch's `STATISTICS`.

    `logits` and `value` are the network's now. The batch holds what the actor did and expected as it played:
    the `action`, its `log_prob`, the `value`, and the `advantage` that followed.
    """
    log_probs = logits.log_softmax(dim=1)
    log_probs = log_probs.masked_fill(log_probs.isneginf(), _NEVER)  # or a masked action would give 0 × ∞

    # The policy: make actions of positive advantage likelier, but gain nothing from a ratio beyond 1 ± clip.
    taken = batch["action"][:, None] == torch.arange(logits.shape[1], device=logits.device)
    log_ratio = (log_probs * taken).sum(dim=1) - batch["log_prob"]  # gather's backward is a slow, atomic scatter
    ratio = log_ratio.exp()
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)

    # The critic: move towards the estimated return, but gain nothing from moving further than clip.
    target = batch["value"] + batch["advantage"]
    clipped_value = batch["value"] + (value - batch["value"]).clamp(-clip, clip)
    value_loss = torch.maximum((value - target) ** 2, (clipped_value - target) ** 2) / 2

    # Exploration: reward a policy that keeps its options open.
    entropy = -(log_probs.exp() * log_probs).sum(dim=1)

    clipped = ((ratio - 1).abs() > clip).to(ratio.dtype)
    statistics = torch.stack([policy_loss, value_loss, entropy, -log_ratio, ratio - 1 - log_ratio, clipped])
    return policy_loss + value_weight * value_loss - entropy_weight * entropy, statistics.detach().mean(dim=1)


class PPO(RunModule):
    """Trains a network on `Rollouts`. Under any Trainer, that makes a run in the trainer's `default_root_dir`.

    Unless the trainer says otherwise, gradients are clipped to a norm of 0.5.

    Args:
        network: Maps a batch of the environment's frames to logits [B, actions] and values [B]. By default, an `Agent`.
        total_steps: Stop after the iteration that reaches this many environment steps.
        clip: How far the probability ratio and the value may move before they are clipped.
        value_weight: Weight of the value loss.
        entropy_weight: Weight of the entropy bonus.
        anneal: Lower the learning rate linearly to zero at total_steps, unless there is a scheduler.
        compile: Use torch.compile. By default, on a GPU only.
    """

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        total_steps: int = TOTAL_STEPS,
        clip: float = 0.2,
        value_weight: float = 0.5,
        entropy_weight: float = 0.01,
        anneal: bool = False,
        compile: bool | None = None,
    ) -> None:
        super().__init__(network, total_steps, compile)
        self.clip = clip
        self.value_weight = value_weight
        self.entropy_weight = entropy_weight
        self.anneal = anneal
        for name, setting in self.loss_settings.items():
            check_range(name, setting, 0, 10**6)

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Float[Tensor, ""]:
        loss = self.compiled_loss if self.compiled else self.loss
        # Lightning's autocast would also apply to the backward of compiled code, and round the heads' gradients.
        with torch.autocast(self.device.type, enabled=False):
            losses, statistics = loss(batch, mixed=self.trainer.precision == "bf16-mixed")
        self.statistics.add_losses(statistics)
        return losses.mean()

    def loss(self, batch: Mapping[str, Tensor], mixed: bool = False) -> Losses:
        """Each sample's loss, and the batch's statistics. If `mixed`, the network runs in bfloat16."""
        with torch.autocast(batch["frames"].device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            logits, value = self.network(batch["frames"])
        logits = logits.float()
        value = value.float()
        losses, statistics = ppo_loss(logits, value, batch, **self.loss_settings)
        if not self.overrides("extra_loss"):
            return losses, statistics

        extra = torch.compiler.disable(self.extra_loss)(batch, logits, value)  # so that it may use numbers that change
        if not isinstance(extra, Tensor) or extra.shape != losses.shape:
            found = list(extra.shape) if isinstance(extra, Tensor) else extra
            raise InputError(f"extra_loss must return one number a sample, shaped {list(losses.shape)}, not {found}")
        return losses + extra, torch.cat([statistics, extra.detach().mean()[None]])

    def extra_loss(
        self, batch: Mapping[str, Tensor], logits: Float[Tensor, "batch actions"], value: Float[Tensor, " batch"]
    ) -> Float[Tensor, " batch"]:
        """Override this to add a term to each sample's loss. It is logged, recorded and replayed like the rest.

        To be replayed, the term may depend on the arguments, on this module's weights and on `self.env_steps`, but
        not on random numbers.

        Args:
            batch: Has `frames`, `action`, `log_prob`, `value`, `advantage` and `id`.
            logits: The network's, for those frames.
            value: Likewise.
        """
        return torch.zeros_like(value)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping refuses fused Adam under bfloat16, and does not give the norm.
        by_value = gradient_clip_algorithm == "value"
        norm = clip_norm(self, None if by_value else gradient_clip_val)
        if by_value and gradient_clip_val:
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        self.statistics.add_step(norm, optimizer.param_groups[0]["lr"])

    def configure_optimizers(self) -> Optimizer:
        """A config's `optimizer` takes the place of this one."""
        return torch.optim.Adam(self.parameters(), lr=5e-4, eps=1e-5, fused=True)

    def start_training(self) -> None:
        names = [*STATISTICS, "extra_loss"] if self.overrides("extra_loss") else STATISTICS
        self.statistics.begin(names, self.device)
        if self.compiled:
            self.compiled_loss = compile_exactly(self.loss)

    def start_iteration(self) -> None:
        if self.anneal and not self.trainer.lr_scheduler_configs:
            self.progress.rate_left = 1 - (self.progress.iteration - 1) / self.iterations
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = self.progress.rate_left * group.setdefault("initial_lr", group["lr"])

    @property
    def loss_settings(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in LOSS_SETTINGS}

    @loss_settings.setter
    def loss_settings(self, settings: Mapping[str, float]) -> None:
        vars(self).update(settings)

    def overrides(self, method: str) -> bool:
        """Whether a subclass has replaced this method."""
        return getattr(type(self), method) is not getattr(PPO, method)
