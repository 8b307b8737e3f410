"""What a PPO run shows in the terminal."""

import sys
import time
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from bimpala.display.progress import duration, progress
from bimpala.policies.contract import copy_network
from bimpala.ppo import PPO

_FEW_STEPS = 2_000  # are not worth timing
_LONG_SECONDS = 20 * 60
_MANY_STEPS = 2_000_000  # on a busy machine a short run is slow too, and needs no advice
_ADVICE = (
    " This config is meant for a GPU. On a CPU, use --config quickstart (small mazes, in minutes)"
    " or --config maze_cpu (mazes of every size, in about an hour)."
)


class StepsBar(ProgressBar):
    """One bar for the whole run, in environment steps."""

    def __init__(self) -> None:
        super().__init__()
        self.bar: Any = None
        self.enabled = True

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        self.enabled = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PPO) and trainer.max_epochs is not None
        self.per_iteration = pl_module.progress.per_iteration
        self.total = trainer.max_epochs * self.per_iteration
        left = self.total - pl_module.env_steps
        if not self.enabled or pl_module.device.type != "cpu" or left <= _FEW_STEPS:
            return
        seconds = _seconds_per_step(pl_module) * left / trainer.world_size
        if seconds > _LONG_SECONDS:
            advice = _ADVICE if self.total > _MANY_STEPS else ""
            print(f"On this CPU, {left:,} steps will take about {duration(seconds)}.{advice}", file=sys.stderr)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        layout = "{percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt} steps, {rate_noinv_fmt}{postfix}, {remaining} left"
        options = {
            "unit": " steps",
            "unit_scale": True,
            "bar_format": layout,
            "smoothing": 0.05,
            "delay": 0,
            "leave": True,
        }
        self.bar = progress(
            None, "", total=self.total, initial=pl_module.env_steps, disable=not self.enabled, **options
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, i: int
    ) -> None:
        # Advancing within an iteration shows life on a CPU, where a full-sized one takes minutes.
        assert isinstance(pl_module, PPO)
        remaining = 1 - (i + 1) / trainer.num_training_batches
        if i == 0 and (recent := pl_module.statistics.recent_return) is not None:
            self.bar.set_postfix_str(f"return {recent:.2f}", refresh=False)
        self.bar.update(pl_module.env_steps - round(remaining * self.per_iteration) - self.bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.bar is not None:
            self.bar.close()


def _seconds_per_step(module: PPO) -> float:
    """Time a few frames through a copy of the network: once to act, and forward and back in each pass."""
    network = copy_network(module.network)
    env = module.rollouts.env
    frames = torch.zeros(32, *env.shape, dtype=getattr(torch, env.dtype))
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        total = torch.stack([output.sum() for output in network(frames)]).sum()
        middle = time.perf_counter()
        total.backward()
        timings.append(middle - start + module.rollouts.passes * (time.perf_counter() - start))
    return min(timings) / len(frames)
