"""What the callbacks that only watch have in common."""

import warnings
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from bimpala.errors import first_line


class Watcher(Callback):
    """Looks at a run after each iteration. If looking fails, it warns, and training goes on."""

    def watch(self, trainer: Trainer, module: Any) -> None:
        """Override this. It is called after each iteration.

        Args:
            trainer: The run's.
            module: What it trains.
        """

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        try:
            self.watch(trainer, pl_module)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            warnings.warn(f"{type(self).__name__} failed, and training goes on without it ({cause})", stacklevel=1)


def writers(trainer: Trainer) -> list:
    """The TensorBoard writers that this process should write to."""
    boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
    return [board.experiment for board in boards if trainer.is_global_zero]
