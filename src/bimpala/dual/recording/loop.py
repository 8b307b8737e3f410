"""Recording a training loop of one's own."""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bimpala.dual.core.layers import Site, sites
from bimpala.dual.core.optimiser import RECORDED, optimiser_obstacle
from bimpala.dual.recording.columns import Batch
from bimpala.dual.recording.recording import BUDGET, Recording, Storage, find_sites
from bimpala.dual.recording.shards import Index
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
    steps: int | None = None,
    resume: bool = False,
) -> "LoopHistory":
    """Record the training that is done inside a `with` block, for `attribute`.

    Args:
        run_dir: Gets `history/`, and in `agent.safetensors` the network as of the last saved step.
        layers: Names of nn.Linear, nn.Conv2d or gate modules. By default all, but for those of another optimiser.
        dtype: How inputs are stored: float32, or bfloat16 at half the size.
        budget: Bytes on disk. Past it, the oldest steps are folded into the base.
        steps: How many optimiser steps you expect, so that the size can be given for the whole run.
        resume: Go on with the history in `run_dir`, from the saved step at which the network had these weights.
    """
    if isinstance(network, DistributedDataParallel | nn.DataParallel):
        raise InputError("`record` follows one device: to record on several, train with Lightning and dual.Recorder")
    if reason := optimiser_obstacle(optimizer, RECORDED):
        raise InputError(f"the recorder cannot account for {reason}")
    expected = math.inf if steps is None else integer("steps", steps, 1, 10**15)
    chosen = _choose_sites(network, optimizer, layers)
    return LoopHistory(
        network, chosen, optimizer, Run(run_dir, check=False), Storage.of(dtype, budget), expected, resume
    )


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
        self._network = getattr(network, "_orig_mod", network)  # what torch.compile wrapped
        self._sites = chosen
        self._optimizer = optimizer
        self._storage = storage
        self._steps = steps
        self._resume = resume
        self._recording: Recording | None = None
        self._kinds: dict[str, str] | None = None  # of the columns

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
            stack.enter_context(self._optimizer.register_step_pre_hook(lambda *_: recording.before_step()))
            stack.enter_context(self._optimizer.register_step_post_hook(self._after_step))
            self._undo = stack.pop_all()
        self._recording = recording
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._undo:
            try:
                if error is None or self._live.is_whole:
                    self.save()
            finally:
                self._recording = None

    def batch(self, ids: Any, /, **columns: Any) -> None:
        """Say which samples come next. Call this before the forward pass of each batch that trains.

        Args:
            ids: A whole number for each sample, the same whenever that sample is used again.
            columns: A number, boolean or text for each sample, or one for all. `level` and `episode` give tables of
                their own. `observation` may hold an array for each sample, and is kept to be shown.
        """
        recording = self._live
        batch = Batch.of(ids, columns)
        kinds = batch.kinds()
        if self._kinds is None:
            self._kinds = kinds
        if kinds != self._kinds:
            raise InputError(f"every batch needs the same columns: this has {kinds}, and the first had {self._kinds}")
        recording.start_batch(torch.from_numpy(batch.ids), batch if columns else None)

    def save(self) -> None:
        """Put every finished step on disk, and then the network. Call this beside your own checkpoints."""
        self._live.save()
        if self._live.step:
            save(self._network, self.run.agent_file)

    @property
    def _live(self) -> Recording:
        if self._recording is None:
            raise InputError("nothing is recorded outside the block of `with dual.record(…) as history:`")
        return self._recording

    def _after_step(self, *_: Any) -> None:
        recording = self._live
        recording.end_batch()
        for layer in sorted(recording.ambiguous):
            recording.confirm_batch_first(layer)
            warnings.warn(
                f"the input of {layer} has two axes of the batch's size, and the first is taken to be the batch",
                stacklevel=1,
            )
        if recording.shard_is_full:  # so that the network on disk is always that of a saved step
            self.save()

    def _first_step(self) -> int:
        run = self.run
        has_steps = any(run.records().glob("[0-9]*"))
        is_another_run = run.config_file.exists() or run.tape().exists()
        if is_another_run or (not self._resume and (has_steps or run.agent_file.exists())):
            way_out = "" if is_another_run else ", or pass resume=True to go on with it"
            raise InputError(f"{run} already holds a run: choose another run_dir{way_out}")
        if not has_steps:
            if run.agent_file.exists():
                raise InputError(f"{run} holds an agent but no history to go on with: choose another run_dir")
            return 0
        index = Index.read(run.records())
        if list(index.layers) != list(self._sites):
            raise InputError(f"the history in {run} is of the layers {', '.join(index.layers)}: record the same ones")
        now = index.fingerprints({name: x for site in self._sites.values() for name, x in site.parameters.items()})
        ends = [entry.last for entry in index.entries if entry.after == now]
        if not ends:
            raise InputError(
                f"the network's weights are not those of any saved step in {run}: "
                f"load the last with bimpala.load({str(run)!r}, into=network)"
            )
        return ends[-1]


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
