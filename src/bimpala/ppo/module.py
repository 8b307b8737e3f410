"""The LightningModule. One training step is one minibatch; statistics stay on the device until the iteration ends."""

import inspect
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn
from torch.optim import Optimizer

from bimpala.devices import check_compiler, compile_exactly
from bimpala.envs import Environment
from bimpala.errors import InputError, RunError, check_range
from bimpala.files import is_plain, plain
from bimpala.nn import Agent, Origin
from bimpala.nn.agent import Frames, Outputs
from bimpala.nn.file import checkpoint_agent, describe
from bimpala.ppo.actor import check_outputs
from bimpala.ppo.data import Rollouts
from bimpala.ppo.loss import STATISTICS, ppo_loss
from bimpala.run import Run
from bimpala.run.writer import RunWriter, callbacks_of, run_of

TOTAL_STEPS, GRADIENT_CLIP = 25_000_000, 0.5
BESIDE = "module/"
_OCCASIONAL = ("charts/episodic_", "charts/held_out_")  # tags that an iteration may lack
_RECENT_EPISODES, _FEWEST_RECENT, _WHITENING_LEVELS = 500, 20, 256
Losses = tuple[Float[Tensor, " batch"], Float[Tensor, " statistic"]]


class PPO(LightningModule):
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
        super().__init__()
        check_range("total_steps", total_steps, 1, 10**11)
        for name, setting in (("clip", clip), ("value_weight", value_weight), ("entropy_weight", entropy_weight)):
            check_range(name, setting, 0, 10**6)
        given = collect_init_args(inspect.currentframe(), [], (PPO,))  # type: ignore[arg-type]
        objects = [name for each in given for name, value in each.items() if name == "network" or not is_plain(value)]
        self.save_hyperparameters(ignore=objects, logger=False)  # a checkpoint holds only plain data
        self.network, self._network_given = (Agent() if network is None else network).train(), network is not None
        self.total_steps, self.anneal, self._compile = math.ceil(total_steps), anneal, compile
        self.loss_settings = {"clip": clip, "value_weight": value_weight, "entropy_weight": entropy_weight}
        #: What `report` was given in this iteration.
        self.reported: dict[str, float] = {}
        self.replayed_steps: int | None = None
        self._recent: deque[tuple[float, float]] = deque()
        self._attached, self._whole_iteration, self._limits = False, True, (-2, -1)

    def forward(self, frames: Frames) -> Outputs:
        """The network's logits and values."""
        return self.network(frames)

    def extra_loss(
        self, batch: Mapping[str, Tensor], logits: Float[Tensor, "batch actions"], value: Float[Tensor, " batch"]
    ) -> Float[Tensor, " batch"]:
        """Override this to add a term to each sample's loss. It is logged, recorded and replayed like the rest.

        `batch` has `frames`, `action`, `log_prob`, `value`, `advantage` and `id`. To be replayed, the term may depend
        on the arguments, on this module's weights and on `self.env_steps`, but not on random numbers.
        """
        return torch.zeros_like(value)

    def overrides(self, *methods: str) -> list[str]:
        """Those of these methods that a subclass has replaced."""
        return [name for name in methods if getattr(type(self), name) is not getattr(PPO, name)]

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        # Every hook comes after Lightning has turned "no limit given" into 1,000 epochs.
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        self._attached = isinstance(trainer, Trainer)
        if self._attached:
            trainer.fit_loop.max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
            if not (trainer.fast_dev_run or callbacks_of(trainer, RunWriter)):
                trainer.callbacks.append(RunWriter(checkpoints=bool(trainer.checkpoint_callbacks)))

    @property
    def run(self) -> Run:
        """The run that training writes."""
        return run_of(self.trainer)

    @property
    def rollouts(self) -> Rollouts:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, Rollouts):
            raise InputError("PPO needs bimpala.ppo.Rollouts as its datamodule")
        return data

    @property
    def env_steps(self) -> int:
        """Environment steps so far: the x axis of every curve."""
        return self.rollouts.env_steps if self.replayed_steps is None else self.replayed_steps

    @property
    def compiled(self) -> bool:
        return self.device.type == "cuda" if self._compile is None else self._compile

    @property
    def recent_return(self) -> float | None:
        """Mean return of the last 500 or so episodes, or of the last tenth of the run if that has fewer."""
        episodes = sum(count for _, count in self._recent)
        return sum(total for total, _ in self._recent) / episodes if episodes else None

    def setup(self, stage: str) -> None:
        if self.trainer.precision not in ("32-true", "bf16-mixed"):
            raise InputError(f"precision {self.trainer.precision} is unsafe for PPO: use 32-true or bf16-mixed")
        if self.trainer.gradient_clip_val is None:
            self.trainer.gradient_clip_val = GRADIENT_CLIP
        check_range("gradient_clip_val", self.trainer.gradient_clip_val, 0, math.inf)
        torch.backends.cudnn.allow_tf32 = False  # it would round convolutions too coarsely to attribute them
        for stopping in callbacks_of(self.trainer, EarlyStopping):
            stopping.strict &= not stopping.monitor.startswith(_OCCASIONAL)
        #: The length of the schedule. The trainer's own limits may stop the run sooner.
        self.iterations = math.ceil(self.total_steps / (self.rollouts.size * self.trainer.world_size))
        lowered, limit = self._limits  # a second `fit` must not take the first one's length for the user's limit
        limit = limit if self.trainer.max_epochs == lowered else self.trainer.max_epochs or 0
        self.trainer.fit_loop.max_epochs = epochs = self.iterations if limit == -1 else min(self.iterations, limit)
        self._limits = epochs, limit
        if isinstance(self.network, Agent):
            _introduce(self.network, self.rollouts.env)
        check_outputs(self.network, self.rollouts.env, self.rollouts.num_envs)
        channels_last(self.network)
        if self.compiled:
            check_compiler(self.device)

    def on_train_start(self) -> None:
        self.prepare()
        self._statistics = [*STATISTICS, *self.overrides("extra_loss")]
        self._sums = torch.zeros(len(self._statistics) + 1, device=self.device)
        self._gradient_norms = torch.zeros(2, device=self.device)
        self._clock = time.perf_counter()

    def prepare(self, compiler: Callable[..., Any] = compile_exactly, compile: bool | None = None) -> None:
        """Choose between the eager and the compiled loss. Compiling happens at the first call, after any hooks."""
        self._compile = self._compile if compile is None else compile
        self._chosen_loss = compiler(self._loss) if self.compiled else self._loss

    def loss(self, batch: Mapping[str, Tensor]) -> Losses:
        """Each sample's loss and the batch's statistics, under the caller's autocast."""
        # An autocast around compiled code also applies to its backward, which would round the heads' gradients.
        device = batch["frames"].device.type
        mixed = torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False):
            return self._chosen_loss(batch, mixed)

    def configure_optimizers(self) -> Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-4, eps=1e-5, fused=True)

    def on_train_batch_start(self, batch: Mapping[str, Tensor], batch_idx: int) -> None:
        self._whole_iteration = batch_idx + 1 == self.trainer.num_training_batches
        if batch_idx == 0:
            self.reported.clear()
        if self.anneal and batch_idx == 0 and not self.trainer.lr_scheduler_configs:
            left = 1 - (self.rollouts.iteration - 1) / self.iterations
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = left * group.setdefault("initial_lr", group["lr"])

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Float[Tensor, ""]:
        losses, statistics = self.loss(batch)
        self._sums[:-1] += statistics
        self._sums[-1] += 1
        return losses.mean()

    def _loss(self, batch: Mapping[str, Tensor], mixed: bool) -> Losses:
        """The network runs in bfloat16 if `mixed`; the loss is always float32."""
        with torch.autocast(batch["frames"].device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            logits, value = self.network(batch["frames"])
        logits, value = logits.float(), value.float()
        losses, statistics = ppo_loss(logits, value, batch, **self.loss_settings)
        if type(self).extra_loss is PPO.extra_loss:
            return losses, statistics
        extra = self.extra_loss(batch, logits, value)
        if getattr(extra, "shape", None) != losses.shape:
            found = list(extra.shape) if isinstance(extra, Tensor) else extra
            raise InputError(f"extra_loss must return one number a sample, shaped {list(losses.shape)}, not {found}")
        return losses + extra, torch.cat([statistics, extra.detach().mean()[None]])

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping refuses fused Adam under bfloat16, and does not give the norm.
        by_value = gradient_clip_algorithm == "value"
        self._gradient_norms[0] += clip_norm(self, None if by_value else gradient_clip_val)
        self._gradient_norms[1] += 1
        self._rate = optimizer.param_groups[0]["lr"]  # by the iteration's end, a scheduler has moved on
        if by_value and gradient_clip_val:
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)

    def on_train_epoch_end(self) -> None:
        self.report({name: value for name, value in self._metrics().items() if not math.isnan(value)})

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Once an iteration, since it waits for the device, and before any callback sees the iteration end.
        if batch_idx + 1 == self.trainer.num_training_batches or self.trainer.global_step == self.trainer.max_steps:
            finite = torch.stack([tensor.isfinite().all() for tensor in (self._sums, *self.parameters())]).all()
            if not self.trainer.strategy.reduce_boolean_decision(bool(finite)):
                raise RunError(f"the loss or the weights are not finite at step {self.env_steps:,}")

    def report(self, metrics: Mapping[str, float]) -> None:
        """Log against environment steps, and offer the values to callbacks such as EarlyStopping."""
        metrics = {name: float(value) for name, value in metrics.items()}
        self.reported |= metrics
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(metrics), step=self.env_steps)

    def _metrics(self) -> dict[str, float]:
        rollout = self.rollouts.rollout
        error = torch.from_numpy(rollout.columns["advantage"]).double()
        target = error + torch.from_numpy(rollout.columns["value"])
        episodes = [rollout.returns.sum(), rollout.lengths.sum(), len(rollout.returns)]
        moments = [error.mean(), error.square().mean(), target.mean(), target.square().mean()]
        local = torch.tensor([float(x) for x in (*episodes, *moments)], dtype=torch.float64, device=self.device)
        # One reduction of a fixed shape, so that a rank that finished no episode cannot stall the others.
        everything = self.trainer.strategy.reduce(torch.cat([self._sums, self._gradient_norms, local]), reduce_op="sum")
        sums, norms, episode_sums, moment_sums = everything.cpu().split([len(self._sums), 2, 3, 4])
        self._sums.zero_()
        self._gradient_norms.zero_()

        self._recent.append((float(episode_sums[0]), float(episode_sums[2])))
        while (later := sum(count for _, count in self._recent) - self._recent[0][1]) >= _RECENT_EPISODES or (
            later >= _FEWEST_RECENT and len(self._recent) > self.iterations / 10
        ):
            self._recent.popleft()
        first, second = (moment_sums / self.trainer.world_size).view(2, 2).T
        variances = second - first**2
        unexplained = float(variances[0] / variances[1]) if variances[1] > 0 else math.nan
        seconds, self._clock = time.perf_counter() - self._clock, time.perf_counter()
        return {
            "charts/episodic_return": float(episode_sums[0] / episode_sums[2]),
            "charts/episodic_length": float(episode_sums[1] / episode_sums[2]),
            "charts/learning_rate": float(self._rate),
            "charts/SPS": self.rollouts.size * self.trainer.world_size / seconds,
            **{f"losses/{name}": float(total / sums[-1]) for name, total in zip(self._statistics, sums, strict=False)},
            "losses/gradient_norm": float(norms[0] / norms[1]),
            "losses/explained_variance": 1 - unexplained,
            "losses/unexplained_variance": unexplained,
        }

    def stamped(self) -> nn.Module:
        """The network, with its `origin` brought up to date."""
        origin = Origin.of(self.rollouts.env.task, self.env_steps)
        setattr(self.network, "origin", origin)  # noqa: B010 (a user's class declares no such attribute)
        return self.network

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["bimpala_agent"] = describe(self.stamped())
        checkpoint["recent_episodes"] = list(self._recent)
        checkpoint["whole_iteration"] = self._whole_iteration
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {  # a subclass may have saved objects too
            name: plain(x) if isinstance(x, np.generic) else x for name, x in self.hparams.items() if is_plain(x)
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._recent = deque(checkpoint.get("recent_episodes", ()))
        saved, own = checkpoint.get("bimpala_agent", {}).get("network"), describe(self.network)["network"]
        if not self._attached:  # load_from_checkpoint
            if self.CHECKPOINT_HYPER_PARAMS_NAME not in checkpoint:
                warnings.warn("this checkpoint has no loss settings: pass those of its run's config.yaml", stacklevel=1)
            if not self._network_given and own is not None:
                if saved is None:
                    raise InputError("this checkpoint's network is of your own class: pass an instance as `network`")
                self.network, own = checkpoint_agent("the checkpoint", checkpoint, None), saved
            checkpoint_agent("the checkpoint", checkpoint, self.network).train()
        for name in (name for name in saved or () if own and own.get(name) != saved[name]):
            raise InputError(f"the checkpoint's network has {name} = {saved[name]}, but this one has {own.get(name)}")


def _introduce(agent: Agent, env: Environment) -> None:
    """Refuse a crop that hides part of the maze, and fit a new agent's whitening to the first frames of some levels."""
    env.check_in_view(agent)
    if agent.whitening is not None and not agent.whitening.fitted:
        game, frames = env.fastest().make(0), []
        for _ in range(_WHITENING_LEVELS):
            frames.append(game.frame.copy())
            game.reset()
        agent.fit_whitening(np.stack(frames))


def _renamed(name: str) -> str:
    return name.removeprefix("network.") if name.startswith("network.") else f"{BESIDE}{name}"


def module_state(module: PPO) -> dict[str, Tensor]:
    """The network's state under its own names, and whatever else a subclass holds under names that begin `BESIDE`."""
    return {_renamed(name): tensor for name, tensor in module.state_dict().items()}


def named_parameters(module: PPO) -> dict[str, nn.Parameter]:
    return {_renamed(name): parameter for name, parameter in module.named_parameters()}


def channels_last(network: nn.Module) -> None:
    """Lay convolution kernels out as the fastest kernels want them. Their values do not change."""
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)


def clip_norm(network: nn.Module, limit: float | None) -> Float[Tensor, ""]:
    """Scale the gradient down to a norm of `limit`, if there is one, and return its norm from before."""
    if limit:
        return nn.utils.clip_grad_norm_(network.parameters(), limit)
    return nn.utils.get_total_norm([weight.grad for weight in network.parameters() if weight.grad is not None])
