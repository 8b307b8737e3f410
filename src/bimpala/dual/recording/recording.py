"""A recording in progress: the one mechanism behind `record`, the Lightning callback and that of Stable-Baselines3."""

import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bimpala.dual.core.history import CAUSES
from bimpala.dual.core.hooks import BackwardHook
from bimpala.dual.core.layers import Keys, Site, find
from bimpala.dual.core.optimiser import Coefficients
from bimpala.dual.recording.checks import Checked
from bimpala.dual.recording.columns import Batch
from bimpala.dual.recording.observing import Ids, Observer
from bimpala.dual.recording.screening import Checker
from bimpala.dual.recording.shards import Index, Shard, Writer
from bimpala.errors import InputError, RunError, check_range, choice
from bimpala.nn.sites import part
from bimpala.run import Run

BUDGET = 10_000_000_000
_SHARD_BYTES = 32 * 2**20
_SHARD_STEPS = 512
_PATH_BYTES = 2**29  # a question about the whole network holds a shard's weights at every step
_GAINS_SHARE = 1 / 8  # a layer's gains are stored if they add at most this to its records, which saves a scan one pass
_BATCH_FIRST = "a recorded layer's input must have the batch on its first axis"


@dataclass(frozen=True)
class Storage:
    """How inputs are stored, and in how many bytes at most over all ranks."""

    dtype: torch.dtype
    budget: int

    @classmethod
    def of(cls, dtype: str, budget: float) -> "Storage":
        check_range("the recorder's budget, in bytes,", budget, 10_000, 10**15)
        dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16}
        return cls(dtypes[choice("recorder dtype", dtype, dtypes)], int(budget))


@dataclass(frozen=True)
class Ranks:
    """This process among those that train. `broadcast` gives every one of them the first one's number."""

    own: int = 0
    count: int = 1
    broadcast: Callable[[int], int] = int


def find_sites(model: nn.Module, layers: Sequence[str]) -> dict[str, Site]:
    """By their own names. A wrapped network's heads may be asked for as `logits` and `value`."""
    network = dict(model.named_children()).get("network")
    found = [find(model, part(model, name if network is None else part(network, name))) for name in layers]
    return {site.layer.name: site for site in found}


class Recording:
    """Follows an optimiser from step `first` on. Its owner says when each batch starts and ends, and when to save.

    Args:
        steps: Gives how many optimiser steps are expected in all, for the estimate of the size.
        overlapping: Whether a batch may start before the backward pass of the last. Ids then go with the forward pass.

    Attributes:
        ambiguous: Layers whose inputs' shapes have not yet shown that the batch is their first axis.
        is_whole: False if an exception has cut the keeping of a step short. Nothing more can be saved then.
        numbered: How many samples have come without ids.
    """

    def __init__(
        self,
        model: nn.Module,
        sites: dict[str, Site],
        optimizer: Optimizer,
        run: Run,
        storage: Storage,
        *,
        first: int,
        steps: Callable[[], float],
        ranks: Ranks = Ranks(),
        overlapping: bool = False,
    ) -> None:
        self.observer = Observer(sites, optimizer, ranks.count > 1, self._identify)
        self.ambiguous: set[str] = set()
        self.is_whole = True
        self.numbered = 0
        self.ids: Ids | None = None
        self._model = model
        self._sites = sites
        self._storage = storage
        self._ranks = ranks
        self._steps = steps
        self._overlapping = overlapping
        self._checker = Checker(self.observer)
        self._in_batch = False
        self._ids_are_given = False
        self._batch_first: set[str] = set()
        self._warned: set[tuple[str, str]] = set()
        self._with_gains: list[str] = []
        self._shard_steps = 0  # known after the first step
        self._batches: list[Batch] = []  # with columns, since the last step
        self._unchecked: deque[tuple[list[Batch], Tensor]] = deque()  # each step's batches, and the state after it
        paths = {id(parameter): path for path, parameter in model.named_parameters()}
        self._getters = {name: attrgetter(paths[id(own)]) for name, own in self.observer.parameters.items()}

        layers = [site.layer for site in sites.values()]
        index = Index.open(run.records(ranks.own), ranks.count, layers, first, self.observer.parameters)
        self._writer = Writer(index, storage.budget // ranks.count)
        self._shard = Shard(first, self.observer.layout, self.observer.state, self.observer.state)
        tag = (lambda: self.ids) if overlapping else None
        self._undo: list[Any] = [
            BackwardHook(site.mapper, partial(self.observer.receive, name), tag) for name, site in sites.items()
        ]
        self.follow(optimizer)

    @property
    def step(self) -> int:
        """The number of the next optimiser step."""
        return self._shard.first + len(self._shard.steps) + len(self._unchecked)

    @property
    def shard_is_full(self) -> bool:
        return self.step - self._shard.first >= self._shard_steps

    def follow(self, optimizer: Optimizer) -> None:
        # This hook alone sees the clipped gradient and the rate that was used: after it, the scheduler moves on.
        self._undo.append(optimizer.register_step_post_hook(self._after_step))
        self._undo.append(optimizer.register_load_state_dict_post_hook(lambda _: self.observer.steps.recount()))
        self.observer.steps.follow(optimizer)

    def start_batch(self, ids: Ids | None, columns: Batch | None = None) -> None:
        """Without ids, samples are numbered as they come."""
        self._refuse_replacements()
        self.observer.start_batch()
        self.ids = ids
        self._ids_are_given = ids is not None
        self._in_batch = True
        if columns is not None:
            self._batches.append(columns)

    def end_batch(self) -> None:
        self.ids = None
        self._in_batch = False

    def confirm_batch_first(self, layer: str) -> None:
        self._batch_first.add(layer)
        self.ambiguous.discard(layer)

    def before_step(self) -> None:
        self.observer.steps.notice_resets()
        if self._shard_steps:
            return
        called = {each.record.layer for each in self.observer.passes}
        for name, site in self._sites.items():
            gradients = [parameter.grad for parameter in site.parameters.values() if parameter.grad is not None]
            if name not in called and any(gradient.any() for gradient in gradients):
                raise InputError(f"{name} is trained without being called, so its samples cannot be recorded")

    def save(self) -> None:
        """Put every finished step on disk, and whatever has moved the weights since the last."""
        self._begin_keeping()
        for step in self._checker.finish():
            self._keep(step)
        moves = self.observer.catch_up()
        moved = [(layer, name) for layer, site in self._sites.items() for name in site.parameters if moves[name].any()]
        if moved and not self._shard.steps:
            self._shard.steps.append(Checked([], dict.fromkeys(moves, Coefficients()), {}))
        for layer, name in moved:
            self._shard.steps[-1].note(layer, "weights", "weight", name, moves[name])
        if moved:
            self._warn(self._shard.steps[-1])
        self._shard.end = self.observer.state
        self._close_shard()
        self._writer.wait()
        self.is_whole = True

    def detach(self) -> None:
        """Leave the model and the optimiser as they were."""
        for handle in self._undo:
            handle.remove()
        self.observer.detach()
        self._writer.close()

    def _refuse_replacements(self) -> None:
        for name, parameter in self.observer.parameters.items():
            try:
                in_place = self._getters[name](self._model) is parameter
            except AttributeError:
                in_place = False
            if not in_place and not any(parameter is other for other in self._model.parameters()):
                raise InputError(f"{name} was replaced at step {self.step:,}: copy new values into it instead")

    def _identify(self, layer: str, keys: Keys, ids: Ids | None) -> Ids | None:
        """The ids of a backward pass that trains a layer."""
        if self._overlapping and ids is None:
            raise InputError(
                f"{layer} is being trained at optimiser step {self.step:,} on samples that have no ids: "
                "call history.batch(ids) before the forward pass of each step"
            )
        if ids is None:
            if not self._in_batch:
                return None
            ids = self.ids = self._next_numbers(len(keys)) if self.ids is None else self.ids
        if keys.dtype == torch.float16:
            raise InputError(f"the recorder cannot account for float16, in which {layer} is computed: use bfloat16")
        is_conv = self._sites[layer].layer.conv is not None
        if keys.ndim < (4 if is_conv else 2) or len(keys) != len(ids):
            raise InputError(
                f"{layer} got an input of shape {list(keys.shape)} for a batch of {len(ids)} samples: {_BATCH_FIRST}"
            )
        if not is_conv and keys.ndim > 2 and len(keys) > 1 and layer not in self._batch_first:
            self.ambiguous.add(layer)
            if self._ids_are_given and len(keys) not in keys.shape[1:-1]:
                self.confirm_batch_first(layer)
        return ids

    def _next_numbers(self, count: int) -> Ids:
        self.numbered += count
        return torch.arange(self.numbered - count, self.numbered) * self._ranks.count + self._ranks.own

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer is not self.observer.steps.optimizer:
            return
        self._begin_keeping()
        observed = self.observer.after_step()
        self._unchecked.append((self._batches, observed.after))
        self._batches = []
        for step in self._checker.add(observed):
            self._keep(step)
        self.is_whole = True

    def _begin_keeping(self) -> None:
        if not self.is_whole:
            raise RunError("an earlier error cut the recording of a step short, so the history cannot go on")
        self.is_whole = False

    def _keep(self, step: Checked) -> None:
        batches, state = self._unchecked.popleft()
        dtype = self._storage.dtype
        for i, record in enumerate(step.records):
            # Errors keep the precision that they were computed in: they cancel, so rounding them costs the most.
            errors_dtype = dtype if record.errors.dtype == torch.bfloat16 else torch.float32
            if (record.keys.dtype, record.errors.dtype) != (dtype, errors_dtype):
                step.records[i] = record._replace(keys=record.keys.to(dtype), errors=record.errors.to(errors_dtype))
        if not self._shard_steps:
            self._plan(step, batches)
        step.gains = {name: step.gains[name].to(torch.float32, copy=True) for name in self._with_gains}
        is_swollen = self._ranks.count == 1 and self._shard.unattributed_bytes > 8 * _SHARD_BYTES
        if len(self._shard.steps) >= self._shard_steps or is_swollen:
            self._close_shard()
        self._shard.add(step, batches, state)
        self._warn(step)

    def _warn(self, step: Checked) -> None:
        for layer, cause in {(layer, cause) for layer, each in step.causes.items() for cause in each} - self._warned:
            self._warned.add((layer, cause))
            when = f"at optimiser step {self._shard.first + len(self._shard.steps) - 1:,}"
            warnings.warn(f"{layer}, {when}: {CAUSES[cause]}. Answers list that part as `unattributed`", stacklevel=1)

    def _plan(self, first: Checked, batches: list[Batch]) -> None:
        """Size the shards and the whole history from the first step."""
        keys: list[Tensor] = []
        for record in first.records:
            if not any(record.keys.equal(other) for other in keys):
                keys.append(record.keys)
        step = 1 + sum(x.nbytes for x in keys) + sum(r.errors.nbytes + r.ids.nbytes for r in first.records)
        step += first.unattributed_bytes + sum(batch.nbytes for batch in batches)
        for name, site in self._sites.items():
            gains = 4 * sum(parameter.numel() for parameter in site.parameters.values())
            if gains <= _GAINS_SHARE * sum(r.keys.nbytes + r.errors.nbytes for r in first.records if r.layer == name):
                self._with_gains += site.parameters
                step += gains
        start = self.observer.state.nbytes
        shard = min(max(_SHARD_BYTES, 8 * start), self._storage.budget // self._ranks.count // 8)
        most = min(_SHARD_STEPS, max(32, 3 * _PATH_BYTES // start))
        self._shard_steps = self._ranks.broadcast(max(1, min(shard // step, most)))
        if self._ranks.own == 0:
            size = _describe_size(self._ranks.count * (step + start / self._shard_steps), self._steps(), self._storage)
            print(f"\rRecording {', '.join(self._sites)}: {size}".ljust(100), file=sys.stderr)

    def _close_shard(self) -> None:
        full = self._shard
        if full.steps:
            self._shard = Shard(full.first + len(full.steps), full.layout, full.end, full.end)
            self._writer.add(full)


def _describe_size(each: float, steps: float, storage: Storage) -> str:
    budget = f"the budget of {_size(storage.budget)} keeps the last"
    if math.isinf(steps):
        return f"{_size(each)} a step, of which {budget} {storage.budget // each:,.0f} steps"
    total = each * steps
    if total > storage.budget:
        return f"about {_size(total)}, of which {budget} {storage.budget / total:.0%} of the run"
    return f"about {_size(total)}"


def _size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:,.1f} kB"
