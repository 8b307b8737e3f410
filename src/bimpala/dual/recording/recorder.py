"""The callback that records the dual form. It knows nothing of RL."""

import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from bimpala.dual.core.history import Record
from bimpala.dual.core.hooks import BackwardHook
from bimpala.dual.core.layers import find
from bimpala.dual.core.optimiser import OptimiserSteps, obstacle
from bimpala.dual.recording.shards import FORMAT, INDEX, Index, Shard, Writer
from bimpala.errors import InputError, check_range, choice
from bimpala.files import write_tensors
from bimpala.run.writer import run_of

_SHARD_BYTES, _SHARD_STEPS = 32 * 2**20, 512
_GAINS_SHARE = 1 / 8  # a layer's gains are stored if they add at most this to its records, which saves a scan one pass


class Recorder(Callback):
    """Stores each sample's input and error signal at chosen layers, in `history/` under the trainer's root folder.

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
        self._ids: Tensor | None = None
        self._seen, self._in_batch = 0, False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if reason := obstacle(trainer):
            raise InputError(f"the recorder cannot account for {reason}; to train without it, pass --recorder null")
        found = [find(pl_module, name) for name in self.layers]
        self._sites = {site.layer.name: site for site in found}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        parameters = {name: site.parameters[name] for site in self._sites.values() for name in site.layer.parameters}
        self._steps = OptimiserSteps(trainer.optimizers[0], parameters)
        self._writer = Writer(self._open(trainer), self.budget // trainer.world_size)
        self._shard, self._shard_steps = self._new_shard(trainer.global_step), 0
        self._records: list[Record] = []
        self._undo = [BackwardHook(site.mapper, partial(self._receive, name)) for name, site in self._sites.items()]
        # This hook alone sees the clipped gradient and the rate that was used: after it, the scheduler moves on.
        self._undo.append(trainer.optimizers[0].register_step_post_hook(lambda *_: self._after_step()))

    def _open(self, trainer: Trainer) -> Index:
        """A new index or, on a resume, the old one without the steps that are about to be trained again."""
        path, step = run_of(trainer).records(trainer.global_rank) / INDEX, trainer.global_step
        index = Index(path.parent, trainer.world_size, {name: site.layer for name, site in self._sites.items()}, [])
        if not path.exists():
            write_tensors(path.with_name("initial.safetensors"), self._steps.parameters, {"format": FORMAT})
        elif step == 0:
            raise InputError(f"{path.parent} already holds a history: give the trainer another default_root_dir")
        else:
            old = Index.read(path.parent)
            index.entries = [entry for entry in old.entries if entry.last <= step]
            now = (step, index.fingerprints(self._steps.parameters))
            if list(old.layers.items()) != list(index.layers.items()) or any(
                (entry.last, entry.after) != now for entry in index.entries[-1:]
            ):
                raise InputError(f"the history in {path.parent} does not lead to these layers and weights")
        index.write()
        return index

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._rank, self._ranks = trainer.global_rank, trainer.world_size
        self._ids, self._in_batch = None, True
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
        self._in_batch = False

    def _receive(self, layer: str, keys: Tensor, errors: Tensor) -> None:
        if not self._in_batch:
            return
        if self._ids is None:
            self._ids = torch.arange(self._seen, self._seen + len(keys)) * self._ranks + self._rank
            self._seen += len(keys)
        if keys.ndim < 2 or len(keys) != len(self._ids):
            raise InputError(
                f"{layer} got an input of shape {list(keys.shape)} for a batch of {len(self._ids)} samples"
            )
        # Errors keep the precision that they were computed in: they cancel, so rounding them costs the most.
        kept = self.dtype if errors.dtype == torch.bfloat16 else torch.float32
        self._records.append(Record(layer, self._ids, keys.to(self.dtype, copy=True), errors.to(kept, copy=True)))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._steps.before_clipping()
        if not self._shard_steps:
            self._plan(trainer)

    def _plan(self, trainer: Trainer) -> None:
        """Size the shards and the whole history from the first step's records, before that step is taken."""
        for name, site in self._sites.items():
            trained = any(parameter.grad is not None for parameter in site.parameters.values())
            if trained and not any(record.layer == name for record in self._records):
                raise InputError(f"{name} is trained without being called, so its samples cannot be recorded")
        keys: list[Tensor] = []
        for record in self._records:
            keys += [] if any(record.keys.equal(other) for other in keys) else [record.keys]
        step = 1 + sum(x.nbytes for x in keys) + sum(r.errors.nbytes + r.ids.nbytes for r in self._records)
        self._with_gains: list[str] = []
        for name, site in self._sites.items():
            gains = 4 * sum(parameter.numel() for parameter in site.parameters.values())
            if gains <= _GAINS_SHARE * sum(r.keys.nbytes + r.errors.nbytes for r in self._records if r.layer == name):
                self._with_gains += site.parameters
                step += gains
        start = 3 * sum(parameter.nbytes for parameter in self._steps.parameters.values())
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

    def _after_step(self) -> None:
        self._shard.records.append(self._records)
        rows, clips = self._steps.after_step()
        self._shard.coefficients.append((rows, clips))
        each = dict(zip(self._steps.parameters, rows, strict=True))
        self._shard.gains.append({k: each[k].gain(self._steps.state(k)[1]).float() for k in self._with_gains})
        self._records = []
        if len(self._shard.records) >= self._shard_steps:
            self._close_shard()

    def _new_shard(self, first: int) -> Shard:
        steps = self._steps
        return Shard(
            first, {n: tuple(x.detach().clone() for x in (p, *steps.state(n))) for n, p in steps.parameters.items()}
        )

    def _close_shard(self) -> None:
        if self._writer is not None and self._shard.records:
            full, self._shard = self._shard, self._new_shard(self._shard.first + len(self._shard.records))
            self._writer.add(full, {name: state[0] for name, state in self._shard.start.items()})

    def flush(self, trainer: Trainer) -> None:
        """Put every finished step on disk. All ranks must call this together."""
        if self._writer is not None:
            self._close_shard()
            self._writer.wait()
            trainer.strategy.barrier()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.flush(trainer)  # a checkpoint must never be ahead of the history

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seen = state_dict["seen"]

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flush(trainer)
        self._detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach()

    def _detach(self) -> None:
        for handle in self._undo:
            handle.remove()
        if self._writer is not None:
            self._writer.close()
        self._undo, self._writer = [], None


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
