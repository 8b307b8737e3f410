"""Spectra in TensorBoard, during training."""

import torch
from lightning import Callback, LightningModule, Trainer

from bimpala.eigen.spectrum import effective_rank
from bimpala.eigen.survey import survey
from bimpala.errors import check_range
from bimpala.ppo import PPO
from bimpala.viz.playing import writers


class SpectraLogger(Callback):
    """Logs each bilinear layer's eigenvalues and effective rank, from `module.network`.

    The step is `module.env_steps`, or the optimiser's if the module has none.

    The tags are `spectra/<site>/<direction>` (a histogram) and `effective_rank/<site>/<direction>`. The directions
    are each layer's principal one and, at an agent's fc, the four moves (centred) and the value.

    Args:
        every: Log after each this many iterations (epochs), and after the first.
    """

    def __init__(self, *, every: int = 50) -> None:
        check_range("every", every, 1, 10**9)
        self.every = every

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        due = trainer.current_epoch == 0 or (trainer.current_epoch + 1) % self.every == 0
        network = pl_module.stamped() if isinstance(pl_module, PPO) else getattr(pl_module, "network", None)
        if not (due and writers(trainer) and isinstance(network, torch.nn.Module)):
            return
        if not all(weight.isfinite().all() for weight in network.parameters()):
            return  # a diverged run has no spectra, and training reports it better
        step = int(getattr(pl_module, "env_steps", trainer.global_step))
        for name, values in survey(network).items():
            for writer in writers(trainer):
                writer.add_histogram(f"spectra/{name}", values, step, bins="sqrt")
                writer.add_scalar(f"effective_rank/{name}", effective_rank(values), step)
