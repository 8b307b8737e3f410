"""The Lightning callback that records the dual form. It only tells a `Recording` what the trainer is doing."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from bimpala.dual.core.optimiser import RECORDED, obstacle
from bimpala.dual.recording.batch_axis import BatchAxis
from bimpala.dual.recording.recording import Ranks, Recording, find_sites, insist
from bimpala.dual.recording.shards import shard_files
from bimpala.dual.recording.writing import BUDGET, Storage
from bimpala.errors import InputError
from bimpala.ppo import PPO
from bimpala.run.writer import callbacks_of, run_of


class Recorder(Callback):
    """Stores each sample's input and error signal at chosen layers, in `history/` under the trainer's root folder.

    It checks at every step that they account for the change of the weights. What they do not account for is stored as
    `unattributed`, with a warning, or else training is refused.

    Args:
        layers: Names of nn.Linear, nn.Conv2d or gate modules. A `network.` prefix is left out.
        dtype: How inputs are stored: float32, or bfloat16 at half the size, which loses nothing under bf16-mixed.
        budget: Bytes on disk, over all ranks. Past it, a run with a `Tape` deletes its oldest records, which a replay
            can give again. Any other run stops with an error, and keeps them all.
        drop_oldest: Past the budget, delete the oldest records also without a tape.
        ids: The key or position in a batch that holds each sample's id. With None, samples are numbered as they come.
    """

    config_key = "recorder"

    def __init__(
        self,
        layers: Sequence[str],
        *,
        dtype: str = "float32",
        budget: int = BUDGET,
        drop_oldest: bool = False,
        ids: str | int | None = "id",
    ) -> None:
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        if not self.layers:
            raise InputError("the recorder needs at least one layer")
        self._storage = Storage.of(dtype, budget, drop_oldest)
        self.dtype = dtype
        self.budget = self._storage.budget
        self.drop_oldest = drop_oldest
        self.ids = ids
        self._recording: Recording | None = None
        self._batch: Any = None
        self._numbered = 0
        self._uncounted = 0  # steps in the history that the trainer has not counted

    @property
    def _live(self) -> Recording:
        assert self._recording is not None
        return self._recording

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _check_trainer(trainer)
        self._sites = find_sites(pl_module, self.layers)
        self.layers = list(self._sites)  # by their own names, as the tape needs them

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        if trainer.global_step == 0 and shard_files(run.records(trainer.global_rank)):
            raise InputError(f"{run} already holds a history: give the trainer another default_root_dir")
        has_tape = any(getattr(callback, "config_key", None) == "tape" for callback in callbacks_of(trainer))
        self._storage = replace(self._storage, has_tape=has_tape)
        self._axis = BatchAxis(pl_module, _act if isinstance(pl_module, PPO) else _training_step)
        self._recording = Recording(
            pl_module,
            self._sites,
            trainer.optimizers[0],
            run,
            self._storage,
            first=trainer.global_step + self._uncounted if trainer.global_step else 0,
            steps=lambda: trainer.estimated_stepping_batches,
            ranks=Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.broadcast),
        )
        self._recording.numbered = self._numbered

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.optimizers[0] is not self._live.observer.steps.optimizer:
            _check_trainer(trainer)
            self._live.follow(trainer.optimizers[0])
        self._batch = batch
        self._live.start_batch(None if self.ids is None else _ids_in(batch, self.ids))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recording = self._live
        if trainer.world_size > 1:
            recording.observer.after_averaging()
        self._axis.test(recording.observer.current.passes, self._batch)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._live.before_step()
        self._live.observer.look()  # Lightning's clipping comes next, and is a factor whatever came before it

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._live.end_batch()
        self._batch = None
        self._numbered = self._live.numbered

    def flush(self, trainer: Trainer) -> None:
        """Put every finished step on disk. All ranks must call this together."""
        if self._recording is not None:
            self._save(trainer)
            trainer.strategy.barrier()

    def _save(self, trainer: Trainer) -> None:
        self._live.save()
        self._uncounted = self._live.step - trainer.global_step

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.flush(trainer)  # a checkpoint must never be ahead of the history
        checkpoint["bimpala_uncounted_steps"] = self._uncounted

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._uncounted = checkpoint.get("bimpala_uncounted_steps", 0)

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._numbered}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._numbered = state_dict["seen"]

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flush(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        try:
            if self._recording is not None:  # another callback may have put other weights in as training ended
                self._save(trainer)
        finally:
            self._detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            # A tape ends at a checkpoint, and several ranks may have stopped at different steps.
            if self._recording is not None and not self._storage.has_tape and trainer.world_size == 1:
                insist(lambda: self._save(trainer))
        finally:
            self._detach()

    def _detach(self) -> None:
        if self._recording is not None:
            self._recording.detach()
        self._recording = None
        self._batch = None


def _check_trainer(trainer: Trainer) -> None:
    if reason := obstacle(trainer, RECORDED):
        raise InputError(f"the recorder cannot account for {reason}; to train without it, pass --recorder null")


def _ids_in(batch: Any, key: str | int) -> Tensor:
    is_there = key in batch if isinstance(batch, Mapping) else key in range(-len(batch), len(batch))
    ids = batch[key] if is_there else None
    if not isinstance(ids, Tensor) or ids.ndim != 1 or ids.is_floating_point():
        raise InputError(
            f"batch[{key!r}] must be a vector of whole-number sample ids; set the recorder's `ids` to "
            "where they are, or to None to number samples as they come"
        )
    return ids.to(torch.long, copy=True)


def _training_step(module: LightningModule, batch: Any) -> object:
    takes_an_index = len(inspect.signature(module.training_step).parameters) > 1
    return module.training_step(batch, 0) if takes_an_index else module.training_step(batch)


def _act(module: PPO, batch: Mapping[str, Tensor]) -> object:
    return module.network(batch["frames"])
