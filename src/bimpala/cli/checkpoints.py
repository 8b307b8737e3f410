"""The callback that makes a run resumable, and saves its agents."""

import io
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer
from lightning.pytorch.plugins import TorchCheckpointIO

from bimpala.errors import RunError, check_range
from bimpala.files import write_bytes
from bimpala.nn import save
from bimpala.ppo import PPO

FORMAT = 1


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save copies across file systems, which a kill can interrupt."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()  # so that a full disk is an OSError, which torch would hide
        torch.save(checkpoint, buffer)
        write_bytes(Path(path), buffer.getvalue())


class TimeLimit(Timer):
    """Lightning's timer counts the time before a resume too, so a run that it had stopped could never go on."""

    def state_dict(self) -> dict[str, Any]:
        return {}


class Checkpoints(Checkpoint):
    """Saves at the end of epochs 1, 2, 4, 8…, of the last, and whenever `seconds` have passed.

    Only at the end of an epoch: resumed in the middle of one, a run would collect a different rollout.
    """

    def __init__(self, seconds: float, enabled: bool) -> None:
        check_range("checkpoint_seconds", seconds, 0, 10**9)
        self.seconds, self.enabled = seconds, enabled  # without checkpoints, the first and last agent are still saved

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder, self.seed = Path(trainer.default_root_dir), torch.initial_seed()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.clock, self.whole_epoch = time.monotonic(), True
        if isinstance(pl_module, PPO) and trainer.is_global_zero:
            for file in self.folder.glob("agents/*.safetensors"):
                if file.stem.isdigit() and int(file.stem) > pl_module.env_steps:
                    file.unlink()  # from the part of a killed run that is about to be trained again
        self._save_agent(trainer, pl_module, keep=trainer.global_step == 0)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Seeding each epoch afresh gives a resumed run the dropout of an unbroken one.
        seed = int(np.random.SeedSequence([self.seed, trainer.global_rank, trainer.current_epoch]).generate_state(1)[0])
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, i: int
    ) -> None:
        self.whole_epoch = trainer.is_last_batch or i + 1 == trainer.num_training_batches

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = trainer.current_epoch + 1
        milestone = epochs.bit_count() == 1
        overdue = trainer.strategy.reduce_boolean_decision(time.monotonic() - self.clock >= self.seconds, all=False)
        last = epochs == trainer.max_epochs or trainer.should_stop or trainer.global_step == trainer.max_steps
        if not (self.enabled and (milestone or overdue or last)) or (
            isinstance(pl_module, PPO) and not self.whole_epoch
        ):
            return
        if not all(weight.isfinite().all() for weight in pl_module.parameters()):
            raise RunError(f"the weights are not finite after epoch {epochs}")
        trainer.save_checkpoint(self.folder / "checkpoints" / "last.ckpt")
        self._save_agent(trainer, pl_module, keep=milestone)
        self.clock = time.monotonic()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_agent(trainer, pl_module, keep=True)

    def _save_agent(self, trainer: Trainer, module: LightningModule, keep: bool) -> None:
        if isinstance(module, PPO) and trainer.is_global_zero:
            if keep:
                save(module.stamped(), self.folder / "agents" / f"{module.env_steps:012d}.safetensors")
            save(module.stamped(), self.folder / "agent.safetensors")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["bimpala"] = {"format": FORMAT}
