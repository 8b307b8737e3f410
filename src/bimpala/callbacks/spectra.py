"""Spectra in TensorBoard, during training."""

import torch
from lightning import LightningModule, Trainer

from bimpala.callbacks.watcher import Watcher, writers
from bimpala.eigen.spectrum import effective_rank
from bimpala.eigen.survey import survey
from bimpala.errors import integer
from bimpala.ppo import PPO


class SpectraLogger(Watcher):
    """Logs each bilinear layer's eigenvalues and effective rank, from `module.network`.

    The step is `module.env_steps`, or the optimiser's if the module has none.

    The tags are `spectra/<site>/<direction>` (a histogram) and `effective_rank/<site>/<direction>`. The directions
    are each layer's principal one and, at an agent's fc, the four moves (centred) and the value.

    Args:
        every: Log after each this many iterations (epochs), and after the first.
    """

    config_key = "spectra"

    def __init__(self, *, every: int = 50) -> None:
        self.every = integer("every", every, 1, 10**9)

    def watch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        due = trainer.current_epoch == 0 or (trainer.current_epoch + 1) % self.every == 0
        network = pl_module.stamped() if isinstance(pl_module, PPO) else getattr(pl_module, "network", None)
        if not (due and trainer.loggers and trainer.is_global_zero and isinstance(network, torch.nn.Module)):
            return
        if not all(weight.isfinite().all() for weight in network.parameters()):
            return  # a diverged run has no spectra, and training reports it better
        step = int(getattr(pl_module, "env_steps", trainer.global_step))
        for name, values in survey(network).items():
            for writer in writers(trainer):
                writer.add_histogram(f"spectra/{name}", values, step, bins="sqrt")
            for logger in trainer.loggers:
                logger.log_metrics({f"effective_rank/{name}": float(effective_rank(values))}, step)
