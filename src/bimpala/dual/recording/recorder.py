"""The callback that records the dual form. It knows nothing of RL."""

import inspect
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from bimpala.dual.core.history import CAUSES
from bimpala.dual.core.hooks import BackwardHook
from bimpala.dual.core.layers import find
from bimpala.dual.core.optimiser import Coefficients, obstacle
from bimpala.dual.core.passes import private_copy
from bimpala.dual.recording.checks import Checked, Checker
from bimpala.dual.recording.shards import Index, Shard, Writer
from bimpala.errors import InputError, check_range, choice
from bimpala.run.writer import run_of

_SHARD_BYTES, _SHARD_STEPS = 32 * 2**20, 512
_GAINS_SHARE = 1 / 8  # a layer's gains are stored if they add at most this to its records, which saves a scan one pass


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
        budget: int = 10_000_000_000,
        ids: str | int | None = "id",
    ) -> None:
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        if not self.layers:
            raise InputError("the recorder needs at least one layer")
        check_range("the recorder's budget, in bytes,", budget, 10_000, 10**15)
        self.dtype = getattr(torch, choice("recorder dtype", dtype, ("float32", "bfloat16")))
        self.budget, self.ids, self.options = int(budget), ids, {"dtype": dtype}
        self._undo: list[Any] = []
        self._writer: Writer | None = None
        self._batch: Any = None
        self._seen = self._uncounted = 0  # the second: steps in the history that the trainer has not counted

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _check_trainer(trainer)
        found = [find(pl_module, name) for name in self.layers]
        self._sites = {site.layer.name: site for site in found}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer, self._checker = trainer, Checker(self._sites, trainer.optimizers[0], trainer.world_size > 1)
        step, layers = (
            trainer.global_step and trainer.global_step + self._uncounted,
            [s.layer for s in self._sites.values()],
        )
        index = Index.open(
            run_of(trainer).records(trainer.global_rank), trainer.world_size, layers, step, self._checker.parameters
        )
        self._writer = Writer(index, self.budget // trainer.world_size)
        self._shard, self._shard_steps = Shard(step, self._checker.state()), 0
        self._warned: set[tuple[str, str]] = set()
        self._batch_first: dict[str, bool] = {}
        self._undo = [BackwardHook(site.mapper, partial(self._receive, name)) for name, site in self._sites.items()]
        self._follow(trainer.optimizers[0])

    def _follow(self, optimizer: Optimizer) -> None:
        # This hook alone sees the clipped gradient and the rate that was used: after it, the scheduler moves on.
        self._undo.append(optimizer.register_step_post_hook(self._after_step))
        self._checker.steps.follow(optimizer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.optimizers[0] is not self._checker.steps.optimizer:
            _check_trainer(trainer)
            self._follow(trainer.optimizers[0])
        present = set(map(id, pl_module.parameters()))
        for name in (name for name, parameter in self._checker.parameters.items() if id(parameter) not in present):
            raise InputError(f"{name} was replaced at step {trainer.global_step:,}: copy new values into it instead")
        self._checker.watch_gradients()
        self._at_start = self._seen, len(self._checker.records)
        self._ids: Tensor | None = None
        self._batch = batch
        if self.ids is not None:
            has_ids = self.ids in batch if isinstance(batch, Mapping) else self.ids in range(-len(batch), len(batch))
            ids = batch[self.ids] if has_ids else None
            if not isinstance(ids, Tensor) or ids.ndim != 1 or ids.is_floating_point():
                raise InputError(
                    f"batch[{self.ids!r}] must be a vector of whole-number sample ids; set the recorder's `ids` to "
                    "where they are, or to None to number samples as they come"
                )
            self._ids = ids.to(torch.long, copy=True)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._batch = None

    def _receive(self, layer: str, keys: Tensor, errors: Tensor, output: Tensor) -> None:
        if self._batch is None or not len(keys):
            return
        if self._ids is None:
            numbers = torch.arange(self._seen, self._seen + len(keys))
            self._ids, self._seen = (
                numbers * self._trainer.world_size + self._trainer.global_rank,
                self._seen + len(keys),
            )
        conv = self._sites[layer].layer.conv is not None
        if keys.ndim < (4 if conv else 2) or len(keys) != len(self._ids):
            self._checker.misfits[layer] = InputError(
                f"{layer} got an input of shape {list(keys.shape)} for a batch of {len(self._ids)} samples: "
                "a recorded layer's input must have the batch on its first axis"
            )
            return
        if not conv and keys.ndim > 2 and len(keys) > 1 and not self._batch_first.get(layer):
            self._batch_first[layer] = self.ids is not None and len(keys) not in keys.shape[1:-1]
        self._checker.receive(layer, self._ids, keys, errors, output)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._checker.before_backward()
        if self.ids is None and len(self._checker.records) == self._at_start[1]:  # no pass so far trained anything
            self._ids, self._seen = None, self._at_start[0]

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._checker.after_backward()
        for layer in (layer for layer, known in self._batch_first.items() if not known):
            assert self._ids is not None
            if not _batch_comes_first(pl_module, layer, self._batch, len(self._ids)):
                raise InputError(
                    f"the first axis of the input of {layer} does not follow the batch's size: "
                    "a recorded layer's input must have the batch on its first axis"
                )
            self._batch_first[layer] = True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._checker.before_step()
        for name, site in () if self._shard_steps else self._sites.items():
            trained = any(parameter.grad is not None for parameter in site.parameters.values())
            if trained and not any(record.layer == name for record in self._checker.records):
                raise InputError(f"{name} is trained without being called, so its samples cannot be recorded")

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer is self._checker.steps.optimizer:
            self._checker.after_step()
            for step in self._checker.finished():
                self._keep(step)

    def _keep(self, step: Checked) -> None:
        # Errors keep the precision that they were computed in: they cancel, so rounding them costs the most.
        step.records = [
            r._replace(
                keys=r.keys.to(self.dtype),
                errors=r.errors.to(self.dtype if r.errors.dtype == torch.bfloat16 else torch.float32),
            )
            for r in step.records
        ]
        if not self._shard_steps:
            self._plan(self._trainer, step)
        step.gains = {name: step.gains[name].to(torch.float32, copy=True) for name in self._with_gains}
        swollen = self._trainer.world_size == 1 and self._shard.unattributed_bytes > 8 * _SHARD_BYTES
        if len(self._shard.steps) >= self._shard_steps or swollen:
            self._close_shard()
        self._shard.add(step)
        self._warn(step)

    def _warn(self, step: Checked) -> None:
        for layer, cause in {(layer, cause) for layer, each in step.causes.items() for cause in each} - self._warned:
            self._warned.add((layer, cause))
            when = f"at optimiser step {self._shard.first + len(self._shard.steps) - 1:,}"
            warnings.warn(f"{layer}, {when}: {CAUSES[cause]}. Answers list that part as `unattributed`", stacklevel=1)

    def _plan(self, trainer: Trainer, first: Checked) -> None:
        """Size the shards and the whole history from the first step."""
        keys: list[Tensor] = []
        for record in first.records:
            keys += [] if any(record.keys.equal(other) for other in keys) else [record.keys]
        step = 1 + sum(x.nbytes for x in keys) + sum(r.errors.nbytes + r.ids.nbytes for r in first.records)
        step += sum(x.nbytes for each in first.unattributed.values() for x in each.values())
        self._with_gains: list[str] = []
        for name, site in self._sites.items():
            gains = 4 * sum(parameter.numel() for parameter in site.parameters.values())
            if gains <= _GAINS_SHARE * sum(r.keys.nbytes + r.errors.nbytes for r in first.records if r.layer == name):
                self._with_gains += site.parameters
                step += gains
        start = 3 * sum(parameter.nbytes for parameter in self._checker.parameters.values())
        shard = min(max(_SHARD_BYTES, 8 * start), self.budget // trainer.world_size // 8)
        self._shard_steps = trainer.strategy.broadcast(max(1, min(shard // step, _SHARD_STEPS)))
        each = trainer.world_size * (step + start / self._shard_steps)
        total = each * trainer.estimated_stepping_batches
        size = f"about {_size(total)}" if math.isfinite(total) else f"{_size(each)} a step"
        if total > self.budget:
            kept = (
                f"{self.budget / total:.0%} of the run" if math.isfinite(total) else f"{self.budget // each:,.0f} steps"
            )
            size += f", of which the budget of {_size(self.budget)} keeps the last {kept}"
        if trainer.is_global_zero:
            print(f"\rRecording {', '.join(self._sites)}: {size}".ljust(100), file=sys.stderr)

    def _close_shard(self) -> None:
        if self._writer is not None and self._shard.steps:
            full, self._shard = (
                self._shard,
                Shard(self._shard.first + len(self._shard.steps), self._shard.steps[-1].state),
            )
            self._writer.add(full)

    def _save(self) -> None:
        assert self._writer is not None
        for step in self._checker.finished(wait=True):
            self._keep(step)
        idle = Checked([], dict.fromkeys(self._checker.parameters, Coefficients()), {}, {})
        last = self._shard.steps[-1] if self._shard.steps else idle
        if self._checker.catch_up(last):
            if last is idle:
                self._shard.add(idle)
            self._warn(last)
        self._close_shard()
        self._writer.wait()
        self._uncounted = self._shard.first - self._trainer.global_step

    def flush(self, trainer: Trainer) -> None:
        """Put every finished step on disk. All ranks must call this together."""
        if self._writer is not None:
            self._save()
            trainer.strategy.barrier()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.flush(trainer)  # a checkpoint must never be ahead of the history
        checkpoint["bimpala_uncounted_steps"] = self._uncounted

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._uncounted = checkpoint.get("bimpala_uncounted_steps", 0)

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seen = state_dict["seen"]

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flush(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        try:
            if self._writer is not None:  # another callback may have put other weights in as training ended
                self._save()
        finally:
            self._detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach()

    def _detach(self) -> None:
        if self._writer is not None:
            for handle in (*self._undo, *self._checker.handles.values()):
                handle.remove()
            self._writer.close()
            del self._checker, self._shard, self._trainer
        self._undo, self._writer, self._batch = [], None, None


def _check_trainer(trainer: Trainer) -> None:
    if reason := obstacle(trainer):
        raise InputError(f"the recorder cannot account for {reason}; to train without it, pass --recorder null")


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


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
