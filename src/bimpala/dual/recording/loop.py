"""Recording a training loop of one's own."""

import math
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bimpala.dual.core.hooks import Uncopied
from bimpala.dual.core.layers import Site, sites
from bimpala.dual.core.optimiser import RECORDED, optimiser_obstacle
from bimpala.dual.recording.batch_axis import BatchAxis
from bimpala.dual.recording.columns import Batch, Identities
from bimpala.dual.recording.recording import Recording, find_sites, insist
from bimpala.dual.recording.shards import INDEX, Index, layer_fingerprint, read_entries, shard_files
from bimpala.dual.recording.writing import BUDGET, Storage
from bimpala.errors import InputError, integer
from bimpala.nn import save
from bimpala.run import Run
from bimpala.run.claim import take_lock
from bimpala.storage.paths import PathLike


def record(
    network: nn.Module,
    optimizer: Optimizer,
    run_dir: PathLike,
    *,
    layers: str | Sequence[str] | None = None,
    dtype: str = "float32",
    budget: float = BUDGET,
    drop_oldest: bool = False,
    steps: int | None = None,
    resume: bool = False,
) -> "LoopHistory":
    """Record the training that is done inside a `with` block, for `attribute`.

    Args:
        network: The module that is trained.
        optimizer: Its optimiser: SGD, RMSprop, Adam or AdamW.
        run_dir: Gets `history/`, and in `agent.safetensors` the network as of the last saved step.
        layers: Names of nn.Linear, nn.Conv2d or gate modules. By default all, but for those of another optimiser.
        dtype: How inputs are stored: float32, or bfloat16 at half the size.
        budget: Bytes on disk. Once they are used up, the next optimiser step raises an error, and all others are kept.
        drop_oldest: Past the budget, delete the oldest steps instead. They become part of an answer's base.
        steps: How many optimiser steps you expect, so that the size can be given for the whole run.
        resume: Go on with the history in `run_dir`, from the saved step at which the network had these weights.
    """
    if isinstance(network, DistributedDataParallel | nn.DataParallel):
        raise InputError("`record` follows one device: to record on several, train with Lightning and dual.Recorder")
    if reason := optimiser_obstacle(optimizer, RECORDED):
        raise InputError(f"the recorder cannot account for {reason}")
    expected = math.inf if steps is None else integer("steps", steps, 1, 10**15)
    chosen = _choose_sites(network, optimizer, layers)
    storage = Storage.of(dtype, budget, drop_oldest)
    return LoopHistory(network, chosen, optimizer, Run(run_dir, check=False), storage, expected, resume)


class LoopHistory:
    """What `record` gives. It records while it is entered."""

    def __init__(
        self,
        network: nn.Module,
        chosen: dict[str, Site],
        optimizer: Optimizer,
        run: Run,
        storage: Storage,
        steps: float,
        resume: bool,
    ) -> None:
        self.run = run
        self._called = network
        self._network = getattr(network, "_orig_mod", network)  # what torch.compile wrapped
        self._sites = chosen
        self._optimizer = optimizer
        self._storage = storage
        self._steps = steps
        self._resume = resume
        self._recording: Recording | None = None
        self._kinds: dict[str, str] | None = None  # of the columns
        self._identities = Identities()
        self._axis = BatchAxis(self._network, _call)
        self._call: tuple[Any, ...] | None = None  # the network's arguments for the batch under way

    def __enter__(self) -> "LoopHistory":
        if self._recording is not None:
            raise InputError("this history is already being recorded")
        if self.run.path.is_file():
            raise InputError(f"{self.run} is a file, and run_dir must be a folder")
        with ExitStack() as stack:
            if not take_lock(self.run, stack):
                raise InputError(f"{self.run} is in use by a run that is still going")
            recording = Recording(
                self._network,
                self._sites,
                self._optimizer,
                self.run,
                self._storage,
                first=self._first_step(),
                steps=lambda: self._steps,
                overlapping=True,
            )
            stack.callback(recording.detach)
            stack.enter_context(self._optimizer.register_step_pre_hook(self._before_step))
            stack.enter_context(self._optimizer.register_step_post_hook(self._after_step))
            hook = self._called.register_forward_pre_hook(self._note_call, with_kwargs=True)
            stack.callback(Uncopied(self._called, hook).remove)
            _exit_on_sigterm(stack)
            save(self._network, self.run.agent_file)  # so that there is always a network to resume from
            self._remember_samples(recording.index)
            self._undo = stack.pop_all()
        self._recording = recording
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._undo:
            try:
                insist(self.save)
            finally:
                self._recording = None

    def batch(self, ids: Any, /, **columns: Any) -> None:
        """Say which samples come next. Call this before the forward pass of each batch that trains.

        Args:
            ids: A whole number for each sample: its own in the whole run, and the same whenever it is used again.
            columns: A number, boolean or text for each sample, or one for all. `level` and `episode` give tables of
                their own. `observation` may hold an array for each sample, and is kept to be shown.
        """
        batch = Batch.of(ids, columns)
        kinds = batch.kinds()
        if self._kinds is None:
            self._kinds = kinds
        if kinds != self._kinds:
            raise InputError(f"every batch needs the same columns: this has {kinds}, and the first had {self._kinds}")
        if reused := self._identities.add(batch):
            raise InputError(
                f"the id {reused[0]} has come before with another `{reused[1]}`, but an id must name one sample in the "
                "whole run. If your ids are a buffer's rows, add the number of samples that were collected before it"
            )
        self.start_batch(batch)

    def start_batch(self, batch: Batch) -> None:
        """Like `batch`, for samples that need no checking."""
        self._call = None
        self.recording.start_batch(torch.from_numpy(batch.ids))
        if batch.columns:
            self.recording.describe(batch)

    def save(self) -> None:
        """Put every finished step on disk, and then the network. Call this beside your own checkpoints."""
        self.recording.save()
        save(self._network, self.run.agent_file)

    @property
    def recording(self) -> Recording:
        if self._recording is None:
            raise InputError("nothing is recorded outside the block of `with dual.record(…) as history:`")
        return self._recording

    def _note_call(self, _: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and self._call is None:
            self._call = (given, named)

    def _before_step(self, *_: Any) -> None:
        self._axis.test(self.recording.observer.current.passes, self._call)
        self.recording.before_step()

    def _after_step(self, *_: Any) -> None:
        self.recording.end_batch()
        if self.recording.shard_is_full:  # so that the network on disk is always that of a saved step
            self.save()

    def _remember_samples(self, index: Index) -> None:
        """Those of the earlier part of a resumed history."""
        for entry in index.entries:
            if self._identities.is_full:
                break
            if words := index.column_words(entry):
                self._identities.add(index.columns(entry, words))

    def _first_step(self) -> int:
        run = self.run
        folder = run.records()
        if run.config_file.exists() or run.tape().exists():
            raise InputError(f"{run} already holds a run: choose another run_dir")
        if not shard_files(folder):
            if run.agent_file.exists() and not (folder / INDEX).exists():
                raise InputError(f"{run} holds an agent but no history to go on with: choose another run_dir")
            return 0
        if not self._resume:
            raise InputError(f"{run} already holds a run: choose another run_dir, or pass resume=True to go on with it")
        entries = read_entries(folder)
        if list(entries[0].before) != list(self._sites):
            raise InputError(f"the history in {run} is of the layers {', '.join(entries[0].before)}: record the same")
        now = {name: layer_fingerprint(site.layer, site.parameters) for name, site in self._sites.items()}
        edges = [(entries[0].first, entries[0].before), *((entry.last, entry.after) for entry in entries)]
        steps = [step for step, weights in edges if weights == now]
        if not steps:
            raise InputError(
                f"the network's weights are not those of any saved step in {run}: load the last with "
                f"bimpala.load({str(run)!r}, into=network), where for Stable-Baselines3 that is sb3.agent_of(model)"
            )
        return steps[-1]


def _exit_on_sigterm(stack: ExitStack) -> None:
    """Let `kill` unwind the program, as Ctrl-C does, so that the history is saved. A user's own handler stays."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)


def _call(network: nn.Module, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> object:
    given, named = arguments
    return network(*given, **named)


def _choose_sites(network: nn.Module, optimizer: Optimizer, layers: str | Sequence[str] | None) -> dict[str, Site]:
    optimised = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}

    def is_optimised(module: nn.Module) -> bool:
        return any(id(parameter) in optimised for parameter in module.parameters())

    def is_frozen(module: nn.Module) -> bool:
        return not any(parameter.requires_grad for parameter in module.parameters())

    if layers is None:
        layers = [name for name, module in sites(network).items() if is_optimised(module) or is_frozen(module)]
    chosen = find_sites(network, [layers] if isinstance(layers, str) else layers)
    if not any(is_optimised(site.module) for site in chosen.values()):
        raise InputError("there is nothing to record: the optimiser trains none of the chosen layers of this network")
    return chosen
