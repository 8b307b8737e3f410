"""Writing the history that `shards` describes: beginning it, going on with it, and keeping it within its budget."""

import itertools
import shutil
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bimpala.dual.core.layers import Layer, Weights
from bimpala.dual.recording.checks import Checked
from bimpala.dual.recording.columns import Batch
from bimpala.dual.recording.observing import Layout, State
from bimpala.dual.recording.shards import (
    END_MOMENTUM,
    INDEX,
    INITIAL,
    INITIAL_FORMAT,
    MOMENTS,
    SHARD_FORMAT,
    Entry,
    Index,
    read_entries,
)
from bimpala.errors import InputError, check_range, choice
from bimpala.hardware.devices import background
from bimpala.run import Run
from bimpala.storage.tensors import write_tensors

BUDGET = 10_000_000_000
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Storage:
    """How inputs are stored, in how many bytes over all ranks, and what may be deleted.

    Attributes:
        has_tape: Whether a tape can give any step again, so that deleting its records loses nothing.
    """

    dtype: torch.dtype
    budget: int
    drop_oldest: bool
    has_tape: bool = False

    @classmethod
    def of(cls, dtype: str, budget: float, drop_oldest: bool) -> "Storage":
        check_range("the recorder's budget, in bytes,", budget, 10_000, 10**15)
        return cls(_DTYPES[choice("recorder dtype", dtype, _DTYPES)], int(budget), drop_oldest)

    @property
    def may_drop(self) -> bool:
        return self.drop_oldest or self.has_tape


class Kept(NamedTuple):
    """A step in memory, what the user said of its samples, and the state after it."""

    checked: Checked
    batches: list[Batch]
    after: State


@dataclass
class Shard:
    """Steps `first`, `first + 1`, … in memory, and the state before them."""

    first: int
    start: State
    steps: list[Kept] = field(default_factory=list)
    unattributed_bytes: int = 0

    @property
    def last(self) -> int:
        return self.first + len(self.steps)

    @property
    def end(self) -> State:
        return self.steps[-1].after if self.steps else self.start


def open_index(
    run: Run, rank: int, ranks: int, layers: list[Layer], step: int, weights: Weights, storage: Storage
) -> Index:
    """A new history or, on a resume, the run's own up to `step`, which must lead to these weights."""
    folder = run.records(rank)
    found = read_entries(folder)
    earlier = [entry for entry in found if entry.first < step]
    later = found[len(earlier) :]
    index = Index(folder, ranks, {layer.name: layer for layer in layers}, step, earlier)
    if earlier:
        index.first = earlier[0].first
    now = index.fingerprints(weights)
    arrives = not earlier or (earlier[-1].last == step and earlier[-1].after == now)
    departs = not later or later[0].first > step or later[0].before == now
    if not (arrives and departs) or any(list(entry.after) != list(now) for entry in found):
        raise InputError(f"the history in {folder} does not lead to these layers and weights")
    if later and not storage.has_tape:
        _set_aside(run, rank, Index(folder, ranks, index.layers, later[0].first, later))
    for entry in reversed(later):
        (folder / entry.file).unlink(missing_ok=True)
    if step == 0 or not (found or (folder / INITIAL).exists()):
        write_tensors(folder / INITIAL, weights, {"format": INITIAL_FORMAT, "step": step})
    index.write()
    return index


def _set_aside(run: Run, rank: int, steps: Index) -> None:
    """Move the steps that a resume is about to replace into a run of their own, `abandoned-<n>`."""
    choices = (Run(run.path / f"abandoned-{number}", check=False) for number in itertools.count())
    aside = next(each for each in choices if not (each.records(rank) / INDEX).exists())
    Index(aside.records(rank), steps.ranks, steps.layers, steps.first, []).write()
    for file, folder in ((run.agent_file, aside.path), (steps.folder / INITIAL, aside.records(rank))):
        if rank == 0 and file.exists():
            shutil.copy(file, folder)
    for entry in reversed(steps.entries):  # so that a kill leaves no gap behind
        (steps.folder / entry.file).rename(aside.records(rank) / entry.file)


class Writer:
    """Writes shards off the training thread, one at a time. Adding a shard again does nothing."""

    def __init__(self, index: Index, layout: Layout, storage: Storage) -> None:
        self.index = index
        self._layout = layout
        self._storage = storage
        self._bytes = sum(self._size(entry) for entry in index.entries)
        self._job: Future[None] | None = None
        self._lock = threading.Lock()  # Ctrl-C may lose the handle of a job that has begun

    @property
    def is_full(self) -> bool:
        """Whether the budget is used up, and no step may be deleted."""
        return self._is_over_budget and not self._storage.may_drop

    @property
    def _is_over_budget(self) -> bool:
        return self._bytes > self._storage.budget // self.index.ranks

    def add(self, shard: Shard) -> None:
        self.wait()
        device = shard.start.device
        # On the training stream, each copy to the host would wait behind all the updates queued since.
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(device))

        def write() -> None:
            with self._lock, nullcontext() if stream is None else torch.cuda.stream(stream):
                if shard.first == self.index.last:
                    self._write(shard)

        # A new thread each time. One that lived on would keep its OpenMP team, which slows training on a CPU.
        thread = background("history", device)
        self._job = thread.submit(write)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return once everything added is on disk, or raise what stopped it."""
        if self._job is not None:
            self._job.result()

    def close(self) -> None:
        """Return once no write is under way."""
        if self._job is not None:
            self._job.exception()

    def _write(self, shard: Shard) -> None:
        steps = [kept.checked for kept in shard.steps]
        records, listing = _records(steps)
        gains = [name for name in steps[0].gains if name in steps[-1].gains]
        unattributed = _unattributed(steps)
        batches = [batch for kept in shard.steps for batch in kept.batches]
        entry = Entry(
            first=shard.first,
            last=shard.last,
            before=self.index.fingerprints(self._layout.shaped(shard.start[0])),
            after=self.index.fingerprints(self._layout.shaped(shard.end[0])),
            largest_id=max((int(ids.max()) for name, ids in records.items() if name.endswith("/ids")), default=-1),
        )
        tensors = self._states(shard) | records | unattributed
        tensors["coefficients"] = torch.tensor([[*step.coefficients.values()] for step in steps], dtype=torch.float64)
        tensors |= {f"gains/{name}": torch.stack([step.gains[name] for step in steps]) for name in gains}
        described = Batch.merged(batches) if batches else None
        tensors |= described.stored() if described else {}
        metadata = {
            "format": SHARD_FORMAT,
            "entry": asdict(entry),
            "records": listing,
            "gains": gains,
            "unattributed": list(unattributed),
            "causes": {t: step.causes for t, step in enumerate(steps) if step.causes},
            "columns": dict.fromkeys(described.columns if described else ()),
        }
        write_tensors(self.index.folder / entry.file, tensors, metadata, bulk=True)
        self.index.entries.append(entry)
        self._bytes += self._size(entry)
        while self._storage.may_drop and self._is_over_budget and len(self.index.entries) > 1:
            self._drop_oldest()

    def _states(self, shard: Shard) -> dict[str, Tensor]:
        tensors = {END_MOMENTUM: shard.end[1].clone()}
        for name, state in self._layout.shaped(shard.start).items():
            tensors |= {f"start/{name}/{moment}": x.clone() for moment, x in zip(MOMENTS, state, strict=True)}
        return tensors

    def _drop_oldest(self) -> None:
        oldest = self.index.entries.pop(0)
        self._bytes -= self._size(oldest)
        self.index.first = oldest.last
        self.index.write()
        (self.index.folder / oldest.file).unlink()

    def _size(self, entry: Entry) -> int:
        return (self.index.folder / entry.file).stat().st_size


def _records(steps: list[Checked]) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
    """The records' tensors, and their listing. Layers that share their ids or their input store it once a step."""
    tensors: dict[str, Tensor] = {}
    listing: list[dict[str, Any]] = []
    for t, step in enumerate(steps):
        stored: dict[str, Tensor] = {}
        for record in step.records:
            names = []
            for kind in ("ids", "keys", "errors"):
                tensor = getattr(record, kind).cpu()
                twins = (name for name, other in stored.items() if name.endswith(kind) and tensor.equal(other))
                names.append(next(twins, f"records/{len(listing)}/{kind}"))
                stored.setdefault(names[-1], tensor)
            listing.append({"layer": record.layer, "step": t, "tensors": names})
        tensors |= stored
    return tensors, listing


def _unattributed(steps: list[Checked]) -> dict[str, Tensor]:
    return {
        f"unattributed/{t}/{kind}/{name}": change.clone()
        for t, step in enumerate(steps)
        for kind, changes in step.unattributed.items()
        for name, change in changes.items()
    }
