"""A recording in progress: the one mechanism behind `record`, the Lightning callback and that of Stable-Baselines3.

A step goes from the observer, through the checks, into a shard, and to the writer. Ctrl-C may land anywhere on that
way. So each move is one append, a move that is made twice counts once, and `save` takes every step the rest of the way.
"""

import copy
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bimpala.dual.core.history import CAUSES, Record
from bimpala.dual.core.hooks import BackwardHook
from bimpala.dual.core.layers import Keys, Site, Weights, find
from bimpala.dual.core.optimiser import Coefficients
from bimpala.dual.recording.checks import Checked
from bimpala.dual.recording.columns import Batch
from bimpala.dual.recording.observing import Ids, Observed, Observer
from bimpala.dual.recording.screening import Checker, Window
from bimpala.dual.recording.sizing import MORE_ROOM, SHARD_BYTES, Plan, forecast, in_bytes
from bimpala.dual.recording.writing import Kept, Shard, Storage, Writer, open_index
from bimpala.errors import InputError
from bimpala.nn.sites import part
from bimpala.run import Run

_NO_IDS = torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True)
class Ranks:
    """This process among those that train. `broadcast` gives every one of them the first one's number."""

    own: int = 0
    count: int = 1
    broadcast: Callable[[int], int] = int


def insist(save: Callable[[], None]) -> None:
    """Save for the last time. If Ctrl-C or a refusal cuts that short, what can still be saved is."""
    try:
        save()
    except (InputError, KeyboardInterrupt):
        save()
        raise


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
        self.numbered = 0
        self.ids: Ids | None = None
        self._model = model
        self._sites = sites
        self._storage = storage
        self._ranks = ranks
        self._first = first
        self._steps = steps
        self._checker = Checker(self.observer)
        self._measured: Window | None = None
        self._is_refused = False
        self._numbers_samples = False
        self._warned: set[tuple[str, str]] = set()
        self._plan: Plan | None = None  # known after the first step

        layers = [site.layer for site in sites.values()]
        weights = self.observer.parameters | _buffers(model)
        self.index = open_index(run, ranks.own, ranks.count, layers, first, weights, storage)
        self.observer.inherit_momentum(self.index.last_momentum())
        self._writer = Writer(self.index, self.observer.layout, storage)
        self._shards = [Shard(first, self.observer.current.before)]  # the last is open; any others await the writer
        tag = self._tag if overlapping else None
        self._undo: list[Any] = [
            BackwardHook(site.mapper, partial(self.observer.receive, name), tag) for name, site in sites.items()
        ]
        self.follow(optimizer)

    @property
    def step(self) -> int:
        """The number of the next optimiser step."""
        return self._shards[-1].last + len(self._unchecked())

    @property
    def shard_is_full(self) -> bool:
        return self._plan is None or self.step - self._shards[-1].first >= self._plan.shard_steps

    def follow(self, optimizer: Optimizer) -> None:
        # This hook alone sees the clipped gradient and the rate that was used: after it, the scheduler moves on.
        self._undo.append(optimizer.register_step_post_hook(self._after_step))
        self._undo.append(optimizer.register_load_state_dict_post_hook(lambda _: self.observer.steps.recount()))
        self.observer.steps.follow(optimizer)

    def start_batch(self, ids: Ids | None) -> None:
        """Without ids, samples are numbered as they come."""
        self._refuse_replacements()
        self.observer.start_batch()
        self.ids = ids
        self._numbers_samples = ids is None

    def describe(self, batch: Batch) -> None:
        """Store some samples' columns, with the next step."""
        self.observer.current.batches.append(batch)

    def end_batch(self) -> None:
        self.ids = None
        self._numbers_samples = False

    def before_step(self) -> None:
        if self._writer.is_full:
            raise InputError(
                f"the history has filled its budget of {in_bytes(self._storage.budget)} at optimiser step "
                f"{self.step:,}. Every step so far is kept. To resume, {MORE_ROOM}"
            )
        if self._plan is None:
            self._refuse_uncalled_layers()
        self.observer.before_step()

    def save(self) -> None:
        """Put every finished step on disk, and whatever has moved the weights since the last."""
        if not self._is_refused:
            self.observer.finish_interrupted_step()
            self._measured = None
            if unchecked := self._unchecked():
                self._keep(self._checker.measure(unchecked))
        if self._shards[-1].last:  # before the first step there is no history for a change to belong to
            self._catch_up()
        self._close_shard()
        self._writer.wait()

    def detach(self) -> None:
        """Leave the model and the optimiser as they were."""
        for handle in self._undo:
            handle.remove()
        self.observer.detach()
        self._writer.close()

    def _refuse_uncalled_layers(self) -> None:
        called = {each.record.layer for each in self.observer.current.passes}
        for name, site in self._sites.items():
            gradients = [parameter.grad for parameter in site.parameters.values() if parameter.grad is not None]
            if name not in called and any(gradient.any() for gradient in gradients):
                raise InputError(f"{name} is trained without being called, so its samples cannot be recorded")

    def _refuse_replacements(self) -> None:
        in_model = set(map(id, self._model.parameters()))
        for name, parameter in self.observer.parameters.items():
            if id(parameter) not in in_model:
                raise InputError(f"{name} was replaced at step {self.step:,}: copy new values into it instead")

    def _tag(self) -> Ids:
        """The ids that go with a forward pass. Outside a batch there are none, whatever batch comes later."""
        return _NO_IDS if self.ids is None else self.ids

    def _identify(self, layer: str, keys: Keys, tagged: Ids | None) -> tuple[Ids, str | None]:
        """The ids of a backward pass that reached a layer's weights, and why it must not train them, if so."""
        if self._numbers_samples and self.ids is None:
            self.ids = self._next_numbers(len(keys))
        ids = self.ids if tagged is None else tagged
        if ids is None or not len(ids):
            return torch.arange(len(keys)), (
                f"{layer} is being trained at optimiser step {self.step:,} on samples that have no ids: in a loop of "
                "your own, call history.batch(ids) before the forward pass of each step"
            )
        if keys.dtype == torch.float16:
            return ids, f"the recorder cannot account for float16, in which {layer} is computed: use bfloat16"
        least_axes = 2 if self._sites[layer].layer.conv is None else 4
        if keys.ndim < least_axes or len(keys) != len(ids):
            return ids, (
                f"{layer} got an input of shape {list(keys.shape)} for a batch of {len(ids)} samples: "
                "a recorded layer's input must have the batch on its first axis"
            )
        return ids, None

    def _next_numbers(self, count: int) -> Ids:
        self.numbered += count
        return torch.arange(self.numbered - count, self.numbered) * self._ranks.count + self._ranks.own

    def _unchecked(self) -> list[Observed]:
        if self._is_refused:
            return []
        kept = self._shards[-1].last - self._first
        return [step for step in self.observer.finished if step.number >= kept]

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Steps are measured a window at a time, and judged one window later, so that training never waits."""
        if optimizer is not self.observer.steps.optimizer:
            return
        if self._is_refused:
            raise InputError("the recorder has refused an earlier step, so this history cannot go on")
        self.observer.after_step()
        fresh = self._unchecked()[len(self._measured.steps) if self._measured else 0 :]
        is_urgent = fresh[-1].is_urgent
        if not (is_urgent or self._checker.fills_a_window(fresh)):
            return
        if self._measured is not None:
            self._keep(self._measured)
        self._measured = self._checker.measure(fresh)
        if is_urgent:
            self._keep(self._measured)

    def _keep(self, window: Window) -> None:
        """Judge a window's steps, and add them to the open shard."""
        self._measured = None
        try:
            for observed, checked in zip(window.steps, self._checker.judge(window), strict=True):
                self._keep_step(observed, checked)
        except InputError:
            self._is_refused = True
            raise
        self.observer.finished[:] = self._unchecked()

    def _keep_step(self, observed: Observed, step: Checked) -> None:
        step.records = [self._as_stored(record) for record in step.records]
        kept = Kept(step, observed.batches, observed.after)
        self._plan = self._plan or self._make_plan(kept)
        step.gains = {name: step.gains[name].to(torch.float32, copy=True) for name in self._plan.with_gains}
        is_swollen = self._ranks.count == 1 and self._shards[-1].unattributed_bytes > 8 * SHARD_BYTES
        if len(self._shards[-1].steps) >= self._plan.shard_steps or is_swollen:
            self._close_shard()
        self._shards[-1].unattributed_bytes += step.unattributed_bytes
        self._shards[-1].steps.append(kept)
        self._warn(step)

    def _as_stored(self, record: Record) -> Record:
        # Errors keep the precision that they were computed in: they cancel, so rounding them costs the most.
        dtype = self._storage.dtype
        errors_dtype = dtype if record.errors.dtype == torch.bfloat16 else torch.float32
        if record.keys.dtype == dtype and record.errors.dtype == errors_dtype:
            return record
        return record._replace(keys=record.keys.to(dtype), errors=record.errors.to(errors_dtype))

    def _catch_up(self) -> None:
        """Add to the last step what has come since: changes of the weights, and the columns of further samples."""
        shard = self._shards[-1]
        layout = self.observer.layout
        now = torch.cat([self.observer.weights()[None].to(shard.end), shard.end[1:]])
        moves = layout.shaped((now[0] - shard.end[0]).nan_to_num())
        moved = [(layer, name) for layer, site in self._sites.items() for name in site.parameters if moves[name].any()]
        if moved and not shard.steps:
            self._first += 1  # this step is none of the optimiser's
            shard.steps.append(Kept(Checked([], dict.fromkeys(moves, Coefficients()), {}), [], shard.start))
        if shard.steps:
            last = shard.steps[-1]
            checked = copy.copy(last.checked)
            checked.unattributed = {kind: dict(changes) for kind, changes in checked.unattributed.items()}
            for layer, name in moved:
                checked.note(layer, "refused" if self._is_refused else "weights", "weight", name, moves[name])
            shard.steps[-1] = Kept(checked, last.batches + self.observer.current.batches, now)
            self.observer.current.batches = []
            if not self._is_refused:
                self._warn(checked)
        self.observer.current.before = shard.end

    def _warn(self, step: Checked) -> None:
        for layer, cause in {(layer, cause) for layer, each in step.causes.items() for cause in each} - self._warned:
            self._warned.add((layer, cause))
            when = f"at optimiser step {self._shards[-1].last - 1:,}"
            warnings.warn(f"{layer}, {when}: {CAUSES[cause]}. Answers list that part as `unattributed`", stacklevel=1)

    def _make_plan(self, first: Kept) -> Plan:
        ranks = self._ranks
        plan = Plan.of(self._sites.values(), first, self._storage.budget // ranks.count)
        plan = replace(plan, shard_steps=ranks.broadcast(plan.shard_steps))
        size = forecast(ranks.count * plan.step_bytes, self._steps(), self._storage)
        if ranks.own == 0:
            print(f"\rRecording {', '.join(self._sites)}: {size}".ljust(100), file=sys.stderr)
        return plan

    def _close_shard(self) -> None:
        if self._shards[-1].steps:
            self._shards.append(Shard(self._shards[-1].last, self._shards[-1].end))
        while len(self._shards) > 1:
            self._writer.add(self._shards[0])
            del self._shards[0]


def _buffers(model: nn.Module) -> Weights:
    """Named as layers are."""
    return {
        name.removeprefix("network.").replace("_orig_mod.", ""): buffer.clone()
        for name, buffer in model.named_buffers()
    }
