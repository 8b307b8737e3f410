"""The recorded history on disk: for each rank, `records/rank<r>/index.json` and the shards that it lists.

A shard holds a run of optimiser steps, and the weights and moments from before them. So any shard can be the first,
and folding old steps into the base is deleting their shards. Its tensors are:

    start/<parameter>/weight, …/momentum, …/variance
    coefficients                               float64 [step, parameter, 8], see `gains.Coefficients`
    records/<n>/ids, …/keys, …/errors          one backward pass through one layer
    gains/<parameter>                          float32 [step, ...], optional: the rest of the shard implies them

Its metadata lists each record's layer, step and tensor names, and the parameters that have `gains`. Records with equal
ids or keys name the same tensor.
"""

import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from bimpala.devices import background
from bimpala.dual.core.history import Record
from bimpala.dual.core.layers import Layer, Weights
from bimpala.dual.core.optimiser import Coefficients
from bimpala.errors import InputError, first_line
from bimpala.files import check_format, fingerprint, read_tensors, write_bytes, write_tensors

FORMAT, INDEX, INITIAL = 1, "index.json", "initial.safetensors"
MOMENTS = ("weight", "momentum", "variance")
_ADVICE_BYTES = 2**17  # Linux silently cuts one request to the disk's read-ahead size, which by default is this


class LayerStep(NamedTuple):
    """One layer's part of a step, on one rank. `gains` is empty if they were not stored."""

    coefficients: dict[str, Coefficients]
    gains: Weights
    records: list[Record]


@dataclass
class Shard:
    """Steps `first`, `first + 1`, … in memory.

    Attributes:
        start: Each parameter's weight, momentum and variance.
        gains: Each step's, for the parameters that have them stored.
    """

    first: int
    start: dict[str, tuple[Tensor, ...]]
    records: list[list[Record]] = field(default_factory=list)
    coefficients: list[tuple[list[Coefficients], Float[Tensor, " parameter"]]] = field(default_factory=list)
    gains: list[Weights] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """A shard in the index: steps `first` ≤ t < `last`, and each layer's fingerprint before and after them."""

    first: int
    last: int
    before: dict[str, str]
    after: dict[str, str]
    largest_id: int

    @property
    def file(self) -> str:
        return f"{self.first:09d}-{self.last:09d}.safetensors"


@dataclass
class Index:
    folder: Path
    ranks: int
    layers: dict[str, Layer]
    entries: list[Entry]

    @property
    def parameters(self) -> list[str]:
        return [name for layer in self.layers.values() for name in layer.parameters]

    @classmethod
    def read(cls, folder: Path) -> "Index":
        path = folder / INDEX
        if not path.is_file():
            raise InputError(f"the history's index {path} is missing")
        try:
            index = json.loads(path.read_bytes())
            check_format(path, "history", index.get("format"), FORMAT)
            layers = {layer["name"]: Layer(**layer) for layer in index["layers"]}
            return cls(path.parent, int(index["ranks"]), layers, [Entry(**entry) for entry in index["shards"]])
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"the history's index {path} is damaged: {first_line(error)}") from error

    def write(self) -> None:
        """Write the index, and only then delete the shards that it no longer lists."""
        layers, shards = ([asdict(item) for item in items] for items in (self.layers.values(), self.entries))
        index = {"format": FORMAT, "ranks": self.ranks, "layers": layers, "shards": shards}
        write_bytes(self.folder / INDEX, json.dumps(index).encode())
        listed = {entry.file for entry in self.entries}
        for file in self.folder.glob("[0-9]*.safetensors"):
            if file.name not in listed:
                file.unlink()

    def fingerprints(self, weights: Mapping[str, Tensor]) -> dict[str, str]:
        return {name: layer_fingerprint(layer, weights) for name, layer in self.layers.items()}

    def initial_weights(self) -> Weights:
        return read_tensors(self.folder / INITIAL, "history's first weights", FORMAT)[0]

    def start(self, entry: Entry, layer: Layer) -> dict[str, tuple[Tensor, ...]]:
        names = [f"start/{name}/{moment}" for name in layer.parameters for moment in MOMENTS]
        tensors = self._read(entry, names)[0]
        return {name: tuple(tensors[f"start/{name}/{moment}"] for moment in MOMENTS) for name in layer.parameters}

    def steps(self, entry: Entry, layer: Layer) -> list[LayerStep]:
        """By memory map."""
        header = self._read(entry, [])[1]
        listed = [record for record in header["records"] if record["layer"] == layer.name]
        gains = {name: f"gains/{name}" for name in layer.parameters if name in header.get("gains", ())}
        names = {"coefficients", *gains.values(), *(name for record in listed for name in record["tensors"])}
        tensors = self._read(entry, names)[0]
        table = tensors["coefficients"][:, [self.parameters.index(name) for name in layer.parameters]].tolist()
        steps = [
            LayerStep(
                {name: Coefficients(*row) for name, row in zip(layer.parameters, rows, strict=True)},
                {name: tensors[stored][t] for name, stored in gains.items()},
                [],
            )
            for t, rows in enumerate(table)
        ]
        for record in listed:
            steps[record["step"]].records.append(Record(layer.name, *(tensors[name] for name in record["tensors"])))
        return steps

    def read_ahead(self, entry: Entry) -> None:
        """Have the kernel fetch a shard from disk in the background."""
        with (self.folder / entry.file).open("rb") as file:
            for offset in range(0, file.seek(0, os.SEEK_END), _ADVICE_BYTES):
                os.posix_fadvise(file.fileno(), offset, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)

    def _read(self, entry: Entry, names: Iterable[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, metadata = read_tensors(self.folder / entry.file, "history shard", FORMAT, names)
        if metadata.get("entry") != vars(entry):
            raise InputError(f"the history shard {self.folder / entry.file} belongs to another run")
        return tensors, metadata


def layer_fingerprint(layer: Layer, weights: Mapping[str, Tensor]) -> str:
    return fingerprint({name: weights[name] for name in layer.parameters})


class Writer:
    """Writes shards off the training thread, one at a time, and keeps the newest within `budget` bytes."""

    def __init__(self, index: Index, budget: int) -> None:
        self.index, self.budget = index, budget
        self._job: Future[None] | None = None

    def add(self, shard: Shard, end: Weights) -> None:
        self.wait()
        device = next(iter(end.values())).device
        # On the training stream, each copy to the host would wait behind all the updates queued since.
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(device))

        def write() -> None:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                self._write(shard, end)

        # A new thread each time. One that lived on would keep its OpenMP team, which slows training on a CPU.
        thread = background("history", device)
        self._job = thread.submit(write)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return once everything added is on disk, or raise what stopped it."""
        self.close()
        job, self._job = self._job, None
        if job is not None:
            job.result()

    def close(self) -> None:
        """Return once no write is under way."""
        if self._job is not None:
            self._job.exception()

    def _write(self, shard: Shard, end: Weights) -> None:
        index = self.index
        tensors = {
            f"start/{name}/{k}": x for name, state in shard.start.items() for k, x in zip(MOMENTS, state, strict=True)
        }
        tensors["coefficients"] = torch.tensor([rows for rows, _ in shard.coefficients], dtype=torch.float64)
        tensors["coefficients"][..., -1] = torch.stack([clips for _, clips in shard.coefficients]).cpu()
        tensors |= {f"gains/{name}": torch.stack([each[name] for each in shard.gains]) for name in shard.gains[0]}
        listed: list[dict[str, Any]] = []
        for step, records in enumerate(shard.records):
            stored: dict[str, Tensor] = {}
            for record in records:
                names = []
                for kind in ("ids", "keys", "errors"):
                    tensor = getattr(record, kind).cpu()
                    twins = (name for name, other in stored.items() if name.endswith(kind) and tensor.equal(other))
                    names.append(next(twins, f"records/{len(listed)}/{kind}"))
                    stored.setdefault(names[-1], tensor)
                listed.append({"layer": record.layer, "step": step, "tensors": names})
            tensors |= stored
        before = index.fingerprints({name: state[0] for name, state in shard.start.items()})
        largest = max((int(ids.max()) for name, ids in tensors.items() if name.endswith("/ids")), default=-1)
        entry = Entry(shard.first, shard.first + len(shard.records), before, index.fingerprints(end), largest)
        metadata = {"format": FORMAT, "entry": asdict(entry), "records": listed, "gains": list(shard.gains[0])}
        write_tensors(index.folder / entry.file, tensors, metadata, bulk=True)

        index.entries.append(entry)
        sizes = [(index.folder / kept.file).stat().st_size for kept in index.entries]
        while len(sizes) > 1 and sum(sizes) > self.budget:
            del sizes[0], index.entries[0]
        index.write()
