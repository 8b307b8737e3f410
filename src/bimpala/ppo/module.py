"""PPO. One training step is one minibatch, and one epoch is one iteration."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.optim import Optimizer

from bimpala.errors import InputError, check_range
from bimpala.hardware.devices import compile_exactly
from bimpala.nn.agent import Frames, Outputs
from bimpala.ppo.base import AgentModule
from bimpala.ppo.loss import STATISTICS, ppo_loss
from bimpala.ppo.weights import clip_norm

TOTAL_STEPS = 25_000_000
Losses = tuple[Float[Tensor, " batch"], Float[Tensor, " statistic"]]


class _LossSetting:
    """An attribute that lives in `loss_settings`, which a tape keeps."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self if module is None else module.loss_settings[self.name]

    def __set__(self, module: Any, value: float) -> None:
        module.loss_settings[self.name] = value
        _note(module, self.name, value)


def _note(module: Any, name: str, value: object) -> None:
    """Configs and checkpoints take a module's settings from the arguments that it was made with."""
    if name in module.hparams:
        module.hparams[name] = value


class PPO(AgentModule):
    """Trains a network on `Rollouts`. Under any Trainer, that makes a run in the trainer's `default_root_dir`.

    Unless the trainer says otherwise, it has no limit on epochs, and gradients are clipped to a norm of 0.5.

    Args:
        network: Maps a batch of the environment's frames to logits [B, actions] and values [B]. By default, an `Agent`.
        total_steps: Stop after the iteration that reaches this many environment steps.
        clip: How far the probability ratio and the value may move before they are clipped.
        value_weight: Weight of the value loss.
        entropy_weight: Weight of the entropy bonus.
        anneal: Lower the learning rate linearly to zero at total_steps, unless there is a scheduler.
        compile: Use torch.compile. By default, on a GPU only.
    """

    clip = _LossSetting()
    value_weight = _LossSetting()
    entropy_weight = _LossSetting()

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
        self.loss_settings = {"clip": clip, "value_weight": value_weight, "entropy_weight": entropy_weight}
        self._anneal = anneal
        for name, setting in self.loss_settings.items():
            check_range(name, setting, 0, 10**6)

    @property
    def anneal(self) -> bool:
        return self._anneal

    @anneal.setter
    def anneal(self, value: bool) -> None:
        self._anneal = value
        _note(self, "anneal", value)

    def forward(self, frames: Frames) -> Outputs:
        """The logits and values with which it acts and trains."""
        return self.network(frames)

    def extra_loss(
        self, batch: Mapping[str, Tensor], logits: Float[Tensor, "batch actions"], value: Float[Tensor, " batch"]
    ) -> Float[Tensor, " batch"]:
        """Override this to add a term to each sample's loss. It is logged, recorded and replayed like the rest.

        `batch` has `frames`, `action`, `log_prob`, `value`, `advantage` and `id`. To be replayed, the term may depend
        on the arguments, on this module's weights and on `self.env_steps`, but not on random numbers.
        """
        return torch.zeros_like(value)

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Float[Tensor, ""]:
        losses, statistics = self.loss(batch)
        self.run_statistics.add_losses(statistics)
        return losses.mean()

    def loss(self, batch: Mapping[str, Tensor]) -> Losses:
        """Each sample's loss and the batch's statistics. Under the caller's autocast, the network runs in bfloat16."""
        device = batch["frames"].device.type
        mixed = torch.is_autocast_enabled(device)
        # An autocast around compiled code also applies to its backward, which would round the heads' gradients.
        with torch.autocast(device, enabled=False):
            losses, statistics, outputs = self._chosen_loss(batch, mixed, self.overrides("extra_loss"))
            if outputs is None:
                return losses, statistics
            extra = self.extra_loss(batch, *outputs)  # not compiled, so that it may use numbers that change
        if not isinstance(extra, Tensor) or extra.shape != losses.shape:
            found = list(extra.shape) if isinstance(extra, Tensor) else extra
            raise InputError(f"extra_loss must return one number a sample, shaped {list(losses.shape)}, not {found}")
        return losses + extra, torch.cat([statistics, extra.detach().mean()[None]])

    def _loss(
        self, batch: Mapping[str, Tensor], mixed: bool, with_outputs: bool
    ) -> tuple[Tensor, Tensor, Outputs | None]:
        with torch.autocast(batch["frames"].device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            logits, value = self.forward(batch["frames"])
        logits, value = outputs = logits.float(), value.float()
        losses, statistics = ppo_loss(logits, value, batch, **self.loss_settings)
        return losses, statistics, outputs if with_outputs else None

    def configure_optimizers(self) -> Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-4, eps=1e-5, fused=True)

    def start_iteration(self) -> None:
        if self.anneal and not self.trainer.lr_scheduler_configs:
            left = 1 - (self.run_progress.iteration - 1) / self.iterations
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = left * group.setdefault("initial_lr", group["lr"])

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping refuses fused Adam under bfloat16, and does not give the norm.
        by_value = gradient_clip_algorithm == "value"
        norm = clip_norm(self, None if by_value else gradient_clip_val)
        self.run_statistics.add_step(norm, optimizer.param_groups[0]["lr"])
        if by_value and gradient_clip_val:
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)

    def prepare(self, compiler: Callable[..., Any] = compile_exactly, compile: bool | None = None) -> None:
        """Choose between the eager and the compiled loss. Compiling happens at the first call, after any hooks."""
        self._compile = self._compile if compile is None else compile
        self._chosen_loss = compiler(self._loss) if self.compiled else self._loss

    def on_fit_start(self) -> None:
        if self.overrides("forward"):
            words = f"{type(self).__name__}.forward acts and trains, but the agent that is saved is its network alone"
            warnings.warn(f"{words}: to analyse the policy itself, move that code into the network", stacklevel=1)

    def overrides(self, method: str) -> bool:
        """Whether a subclass has replaced this method."""
        return getattr(type(self), method) is not getattr(PPO, method)

    def loss_names(self) -> list[str]:
        return [*STATISTICS, "extra_loss"] if self.overrides("extra_loss") else list(STATISTICS)

    @property
    def acting_network(self) -> nn.Module:
        return self if self.overrides("forward") else self.network
