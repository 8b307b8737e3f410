"""The Lightning callback that records the dual form. It only tells a `Recording` what the trainer is doing."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from bimpala.dual.core.layers import find
from bimpala.dual.core.optimiser import RECORDED, obstacle
from bimpala.dual.core.passes import private_copy
from bimpala.dual.recording.recording import BUDGET, Ranks, Recording, Storage, find_sites
from bimpala.errors import InputError
from bimpala.run.writer import run_of


class Recorder(Callback):
    """Stores each sample's input and error signal at chosen layers, in `history/` under the trainer's root folder.

    It checks at every step that they account for the change of the weights. What they do not account for is stored as
    `unattributed`, with a warning, or else training is refused.

    Args:
        layers: Names of nn.Linear, nn.Conv2d or gate modules. A `network.` prefix is left out.
        dtype: How inputs are stored: float32, or bfloat16 at half the size, which loses nothing under bf16-mixed.
        budget: Bytes on disk, over all ranks. Past it, the oldest steps are folded into the base.
        ids: The key or position in a batch that holds each sample's id. With None, samples are numbered as they come.
    """

    config_key = "recorder"

    def __init__(
        self,
        layers: Sequence[str],
        *,
        dtype: str = "float32",
        budget: int = BUDGET,
        ids: str | int | None = "id",
    ) -> None:
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        if not self.layers:
            raise InputError("the recorder needs at least one layer")
        storage = Storage.of(dtype, budget)
        self.dtype = storage.dtype
        self.budget = storage.budget
        self.ids = ids
        self.options = {"dtype": dtype}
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
        self._recording = Recording(
            pl_module,
            self._sites,
            trainer.optimizers[0],
            run_of(trainer),
            Storage(self.dtype, self.budget),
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
        for layer in sorted(recording.ambiguous):
            assert recording.ids is not None
            if not _batch_comes_first(pl_module, layer, self._batch, len(recording.ids)):
                raise InputError(
                    f"the first axis of the input of {layer} does not follow the batch's size: "
                    "a recorded layer's input must have the batch on its first axis"
                )
            recording.confirm_batch_first(layer)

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


def _batch_comes_first(module: LightningModule, layer: str, batch: Any, size: int) -> bool:
    """Where its shape cannot tell, run a copy of the module on a batch of one sample, as far as the layer."""

    class Reached(Exception):
        pass

    def stop(_: Any, inputs: tuple[Tensor, ...]) -> None:
        raise Reached(len(inputs[0]))

    def one(x: Tensor) -> Tensor:
        return (x[:1] if x.ndim and len(x) == size else x).cpu()

    copy = private_copy(module)
    find(copy, layer).mapper.register_forward_pre_hook(stop)
    arguments = [apply_to_collection(batch, Tensor, one), 0][: len(inspect.signature(copy.training_step).parameters)]
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            copy.training_step(*arguments)
    except Exception as end:
        return isinstance(end, Reached) and end.args == (1,)
    return False
