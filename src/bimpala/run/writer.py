"""The callback that makes training a run: it writes the config, the curves, the agents and the checkpoint."""

import io
import os
import random
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from bimpala.errors import InputError, RunError, check_range
from bimpala.hardware.devices import deterministic
from bimpala.nn import save
from bimpala.nn.file import read_description, saved_weights
from bimpala.run import curves, formats
from bimpala.run.claim import claimed, claimed_in, copy_history
from bimpala.run.folder import Run
from bimpala.run.progress import LevelsMet, progress_of
from bimpala.run.settings import config_of, differences, flatten
from bimpala.storage.files import check_format, write_bytes
from bimpala.storage.paths import PathLike
from bimpala.storage.tensors import fingerprint

PARTIAL_CHECKPOINT = "the checkpoint was saved in the middle of an iteration, whose samples it does not hold"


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


@dataclass(frozen=True)
class _Loaded:
    """What a checkpoint says of where it belongs."""

    place: str | None  # its run's folder, from the trainer's root
    steps: int
    whole_iteration: bool


@dataclass(frozen=True)
class _Ended:
    """How a trainer's last fit ended."""

    data: object
    weights: str


class RunWriter(Checkpoint):
    """Saves at the end of epochs 1, 2, 4, 8…, of the last, and whenever `seconds` have passed.

    Only at the end of an epoch: resumed in the middle of one, a run would collect a different rollout.

    Args:
        run: A folder that the caller has claimed, and `config` its settings. By default the trainer's root folder,
            and the settings that its objects have.
        checkpoints: Without them, the first and the last agent are still saved.
        keep_agents: Also keep the agent at this many evenly spaced steps.
    """

    def __init__(
        self,
        run: Run | None = None,
        config: dict[str, Any] | None = None,
        *,
        seconds: float = 30,
        checkpoints: bool = True,
        keep_agents: int | None = None,
    ) -> None:
        check_range("checkpoint_seconds", seconds, 0, 10**9)
        check_range("keep_agents", keep_agents or 0, 0, 10_000)
        self.keep_agents = keep_agents
        self.run = run
        self.config = config
        self.seconds = seconds
        self.checkpoints = checkpoints
        self._claimed = run is not None
        self._during_fit = ExitStack()
        self._ended: _Ended | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded: _Loaded | None = None
        self._whole_epoch = True
        self._saved_levels: object = None
        self._agent: Any = pl_module if hasattr(pl_module, "stamped") else None  # a module that trains an agent
        progress_of(trainer)  # which takes its seed now
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # a subclass is the user's choice
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        own = checkpoint.get("bimpala", {})
        check_format(Path(str(trainer.ckpt_path)), "checkpoint", own.get("format", 1), formats.CHECKPOINT)
        progress = progress_of(trainer)
        progress.epoch_seed = own.get("seed", progress.epoch_seed)
        steps = checkpoint.get("bimpala_agent", {}).get("steps", 0)
        self._loaded = _Loaded(own.get("place"), steps, checkpoint.get("whole_iteration", True))
        if self._agent:
            source = self._source(trainer)
            progress.met = LevelsMet(self._agent.rollouts.env, source.met() if source else None)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._save_levels(trainer)  # a user's own ModelCheckpoint may be saving
        place = os.path.relpath(run_of(trainer).path, trainer.default_root_dir)
        checkpoint["bimpala"] = {"format": formats.CHECKPOINT, "seed": progress_of(trainer).epoch_seed, "place": place}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The other callbacks have accepted their settings by now, so a refused run leaves its folder free.
        source = self._source(trainer)
        if not self._claimed:
            self._during_fit.enter_context(deterministic())
            self.run = self._claim_for_all(trainer, source)
        self._ended = None
        if trainer.is_global_zero:
            run = run_of(trainer)
            run.write_config(self.config or config_of(trainer))
            if source and source != run:
                copy_history(source, run)
        trainer.strategy.barrier()

    def _source(self, trainer: Trainer) -> Run | None:
        """The checkpoint's run. Loggers keep checkpoints anywhere under the root, so each notes its run's place."""
        if self._loaded is None or trainer.ckpt_path is None:
            return None
        root = Run(trainer.default_root_dir, check=False)
        holder = Run.holding(trainer.ckpt_path)
        noted = Run(root.path / str(self._loaded.place), check=False)
        inside = _within(trainer.ckpt_path, root) and _within(noted, root)
        return noted if inside and holder in (None, root) and noted.agent_file.exists() else holder

    def _claim_for_all(self, trainer: Trainer, source: Run | None) -> Run:
        """Rank 0 decides. The others wait for its word, so they must hear of a refusal too."""
        folder = refusal = ""
        try:
            folder = str(self._claim(trainer, source)) if trainer.is_global_zero else ""
        except InputError as error:
            refusal = str(error)
        folder, refusal = trainer.strategy.broadcast((folder, refusal))
        if refusal:
            raise InputError(refusal)
        return Run(folder, check=False)

    def _claim(self, trainer: Trainer, source: Run | None) -> Run:
        root = Run(trainer.default_root_dir, check=False)
        if continued := self._continued(trainer, source, root):
            return self._during_fit.enter_context(claimed(continued, resume=True))
        run = self._during_fit.enter_context(claimed_in(root))
        if run != root:
            warnings.warn(f"{root} already holds a run, which stays as it is: this one goes to {run}", stacklevel=1)
        return run

    def _continued(self, trainer: Trainer, source: Run | None, root: Run) -> Run | None:
        """The run that this fit goes on with, from just where that stands. None if it makes a new one."""
        weights = fingerprint(self._agent.network.state_dict())
        if self._loaded is not None:
            if not self._loaded.whole_iteration:
                raise InputError(PARTIAL_CHECKPOINT)
            if source and _within(source, root) and _continues(source, self._loaded.steps, weights, config_of(trainer)):
                return source
            return None
        if self.run is None:
            return None
        if self._ended is None:
            raise InputError(
                "this trainer stopped in the middle of an iteration: to go on, pass the last checkpoint in "
                f"{self.run} as `ckpt_path`; to start again, make a new Trainer"
            )
        same = self._ended.data is self._agent.rollouts and self._ended.weights == weights
        if not (same and self.run.agent_file.exists() and saved_weights(self.run.agent_file) == weights):
            raise InputError(
                f"this trainer has already trained the run in {self.run}, and the weights or the data are no longer "
                "that run's: make a new Trainer for a new run"
            )
        return self.run

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = time.monotonic()
        run = run_of(trainer)
        if self._agent and trainer.is_global_zero:  # forget the part of a killed run that is about to be trained again
            steps = self._agent.env_steps
            curves.write(run.curves_file, run.curves if steps else {}, until=steps)
            for file in (file for saved_at, file in run.saved_agents().items() if saved_at > steps):
                file.unlink()
        self._save_levels(trainer)
        if trainer.global_step == 0:
            self._keep_agent(trainer)
        self._save_agent(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Seeding each epoch afresh gives a resumed run the dropout of an unbroken one.
        place = [progress_of(trainer).epoch_seed, trainer.global_rank, trainer.current_epoch]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        # For devices that are not in use, torch.manual_seed stores a stack trace, which takes milliseconds.
        seed_torch = torch.default_generator.manual_seed if pl_module.device.type == "cpu" else torch.manual_seed
        for set_seed in (random.seed, np.random.seed, seed_torch):
            set_seed(seed)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, i: int
    ) -> None:
        self._whole_epoch = trainer.is_last_batch or i + 1 == trainer.num_training_batches

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._agent and trainer.is_global_zero:
            curves.append(run_of(trainer).curves_file, self._agent.env_steps, self._agent.reported)
        if self._agent and self.keep_agents and self._whole_epoch and self._agent.is_due(self.keep_agents):
            self._save_levels(trainer)
            self._keep_agent(trainer)
        epochs = trainer.current_epoch + 1
        milestone = epochs.bit_count() == 1
        overdue = trainer.strategy.reduce_boolean_decision(time.monotonic() - self._clock >= self.seconds, all=False)
        last = epochs == trainer.max_epochs or trainer.should_stop or trainer.global_step == trainer.max_steps
        if not (self.checkpoints and (milestone or overdue or last)) or (self._agent and not self._whole_epoch):
            return
        if not all(weight.isfinite().all() for weight in pl_module.parameters()):
            raise RunError(f"the weights are not finite after epoch {epochs}")
        self._save_levels(trainer)
        if milestone:  # before the checkpoint, since a resume does not come back to this epoch
            self._keep_agent(trainer)
        trainer.save_checkpoint(run_of(trainer).checkpoint, weights_only=False)
        self._save_agent(trainer)
        self._clock = time.monotonic()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_levels(trainer)
        self._keep_agent(trainer)
        self._save_agent(trainer)
        if self._agent and self._whole_epoch:
            self._ended = _Ended(self._agent.rollouts, fingerprint(self._agent.network.state_dict()))
        self._during_fit.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._during_fit.close()

    def _save_levels(self, trainer: Trainer) -> None:
        """Before any weights are saved, so that none has trained on a level that the run does not name."""
        if not (self._agent and self.run and trainer.is_global_zero):
            return
        met = progress_of(trainer).met()
        if met is not None and met is not self._saved_levels:
            met.save(self.run.met_file)
            self._saved_levels = met

    def _keep_agent(self, trainer: Trainer) -> None:
        if self._agent and trainer.is_global_zero:
            save(self._agent.stamped(), run_of(trainer).kept_agent_file(self._agent.env_steps))

    def _save_agent(self, trainer: Trainer) -> None:
        if self._agent and trainer.is_global_zero:
            save(self._agent.stamped(), run_of(trainer).agent_file)


def _within(path: PathLike, root: Run) -> bool:
    return Path(path).resolve().is_relative_to(root.path.resolve())


def _continues(run: Run, steps: int, weights: str, config: dict[str, Any]) -> bool:
    """Whether training on from a checkpoint would only add to what a run has saved, and under its own settings."""
    if not (run.agent_file.exists() and run.config_file.exists()):
        return False
    saved_steps = read_description(run.agent_file)["steps"]
    if saved_steps > steps or (saved_steps == steps and saved_weights(run.agent_file) != weights):
        return False
    return not any(key.startswith(("data.", "model.")) for key in differences(run.settings, dict(flatten(config))))
