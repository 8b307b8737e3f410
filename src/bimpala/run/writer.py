"""The callback that makes training a run: it writes the config, the curves, the agents and the checkpoint."""

import io
import os
import random
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from bimpala.errors import InputError, RunError, check_range
from bimpala.files import write_bytes
from bimpala.nn import save
from bimpala.nn.file import read_checkpoint
from bimpala.run import curves
from bimpala.run.folder import Run
from bimpala.run.settings import config_of

FORMAT = 2


def callbacks_of(trainer: Trainer, kind: Any = object) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def run_of(trainer: Trainer) -> Run:
    """Where a trainer's run is kept."""
    chosen = (writer.run for writer in callbacks_of(trainer, RunWriter) if writer.run)
    return next(chosen, Run(trainer.default_root_dir, check=False))


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save copies across file systems, which a kill can interrupt."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        buffer = io.BytesIO()  # so that a full disk is an OSError, which torch would hide
        torch.save(checkpoint, buffer)
        write_bytes(Path(path), buffer.getvalue())


class RunWriter(Checkpoint):
    """Saves at the end of epochs 1, 2, 4, 8…, of the last, and whenever `seconds` have passed.

    Only at the end of an epoch: resumed in the middle of one, a run would collect a different rollout.

    Args:
        run: A folder that the caller has claimed, and `config` its settings. By default the trainer's root folder,
            and the settings that its objects have.
        checkpoints: Without them, the first and the last agent are still saved.
    """

    def __init__(
        self,
        run: Run | None = None,
        config: dict[str, Any] | None = None,
        *,
        seconds: float = 30,
        checkpoints: bool = True,
    ) -> None:
        check_range("checkpoint_seconds", seconds, 0, 10**9)
        self.run, self.config, self.seconds, self.checkpoints = run, config, seconds, checkpoints
        self._claimed, self._lock = run is not None, ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.seed, self._step, self._place = torch.initial_seed(), trainer.global_step, None
        self._agent: Any = pl_module if hasattr(pl_module, "stamped") else None  # a module that trains an agent
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # a subclass is the user's choice
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        own = checkpoint.get("bimpala", {})
        self._step, self.seed, self._place = checkpoint["global_step"], own.get("seed", self.seed), own.get("place")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        place = os.path.relpath(run_of(trainer).path, trainer.default_root_dir)
        checkpoint["bimpala"] = {"format": FORMAT, "seed": self.seed, "place": place}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The other callbacks have accepted their settings by now, so a refused run leaves its folder free.
        if not self._claimed:
            chosen = str(self._choose(trainer)) if trainer.is_global_zero else ""
            self.run = Run(trainer.strategy.broadcast(chosen), check=False)
        if trainer.is_global_zero:
            run, source = run_of(trainer), self._source(trainer)
            run.write_config(self.config or config_of(trainer))
            if source and source != run:
                run.branch_from(source)
        trainer.strategy.barrier()

    def _source(self, trainer: Trainer) -> Run | None:
        """The run that is resumed. Loggers keep checkpoints anywhere under the root, so each notes its run's place."""
        if not trainer.ckpt_path:
            return None
        root, holder = Run(trainer.default_root_dir, check=False), Run.holding(trainer.ckpt_path)
        noted = Run(root.path / str(self._place), check=False)
        inside = all(Path(x).resolve().is_relative_to(root.path.resolve()) for x in (trainer.ckpt_path, noted.path))
        return noted if inside and holder in (None, root) and noted.agent_file.exists() else holder

    def _choose(self, trainer: Trainer) -> Run:
        """The trainer's root folder, unless training there would overwrite a run."""
        root = Run(trainer.default_root_dir, check=False)
        going_on = self._source(trainer) if trainer.ckpt_path else self.run
        if going_on and going_on.path.resolve().is_relative_to(root.path.resolve()) and not self._behind(going_on):
            self._lock.enter_context(going_on.locked())
            return going_on
        parts = root.config_file, root.agent_file, root.checkpoint, root.curves_file
        if not (any(part.exists() for part in parts) or root.saved_agents()):
            with suppress(InputError):
                self._lock.enter_context(root.locked())
                return root
        if self._step == 0 and root.history.exists() and any(hasattr(c, "flush") for c in callbacks_of(trainer)):
            raise InputError(f"{root} already holds a history: give the trainer another default_root_dir")
        run = Run.new(root.path / "runs")
        warnings.warn(f"{root} already holds a run, which stays as it is: this one goes to {run}", stacklevel=1)
        self._lock.enter_context(run.locked())
        return run

    def _behind(self, run: Run) -> bool:
        return run.checkpoint.exists() and read_checkpoint(run.checkpoint)["global_step"] > self._step

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock, self._whole_epoch, run = time.monotonic(), True, run_of(trainer)
        if self._agent and trainer.is_global_zero:  # forget the part of a killed run that is about to be trained again
            steps = self._agent.env_steps
            curves.write(run.curves_file, run.curves if steps else {}, until=steps)
            for file in (file for saved_at, file in run.saved_agents().items() if saved_at > steps):
                file.unlink()
        self._save_agent(trainer, keep=trainer.global_step == 0)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Seeding each epoch afresh gives a resumed run the dropout of an unbroken one.
        seed = int(np.random.SeedSequence([self.seed, trainer.global_rank, trainer.current_epoch]).generate_state(1)[0])
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, i: int
    ) -> None:
        self._whole_epoch = trainer.is_last_batch or i + 1 == trainer.num_training_batches

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._agent and trainer.is_global_zero:
            curves.append(run_of(trainer).curves_file, self._agent.env_steps, self._agent.reported)
        epochs = trainer.current_epoch + 1
        milestone = epochs.bit_count() == 1
        overdue = trainer.strategy.reduce_boolean_decision(time.monotonic() - self._clock >= self.seconds, all=False)
        last = epochs == trainer.max_epochs or trainer.should_stop or trainer.global_step == trainer.max_steps
        if not (self.checkpoints and (milestone or overdue or last)) or (self._agent and not self._whole_epoch):
            return
        if not all(weight.isfinite().all() for weight in pl_module.parameters()):
            raise RunError(f"the weights are not finite after epoch {epochs}")
        trainer.save_checkpoint(run_of(trainer).checkpoint, weights_only=False)
        self._save_agent(trainer, keep=milestone)
        self._clock = time.monotonic()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_agent(trainer, keep=True)
        self._lock.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._lock.close()

    def _save_agent(self, trainer: Trainer, keep: bool) -> None:
        if self._agent and trainer.is_global_zero:
            run, agent = run_of(trainer), self._agent.stamped()
            if keep:
                save(agent, run.kept_agent_file(self._agent.env_steps))
            save(agent, run.agent_file)
