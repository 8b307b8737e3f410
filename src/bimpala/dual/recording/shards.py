"""The recorded history on disk: for each rank, `records/rank<r>/index.json` and the shards that it lists.

A shard holds a run of optimiser steps, and the weights and moments from before them. So any shard can be the first,
and folding old steps into the base is deleting their shards. Its tensors are:

    start/<parameter>/weight, …/momentum, …/variance
    coefficients                               float64 [step, parameter, 8], see `optimiser.Coefficients`
    records/<n>/ids, …/keys, …/errors          one backward pass through one layer
    gains/<parameter>                          float32 [step, ...], optional: the rest of the shard implies them
    unattributed/<step>/<kind>/<parameter>     see `checks.Checked`; a shard that has these is of format 2
    samples/…                                  optional: what the user said about the samples, see `columns`

Its metadata lists each record's layer, step and tensor names, and the parameters that have `gains`. Records with equal
ids or keys name the same tensor.
"""

import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from bimpala.dual.core.history import Record
from bimpala.dual.core.layers import Layer, Weights
from bimpala.dual.core.optimiser import Coefficients
from bimpala.dual.recording.checks import Checked
from bimpala.dual.recording.columns import IDS, PREFIX, Batch, Words
from bimpala.dual.recording.observing import Layout
from bimpala.errors import InputError, first_line
from bimpala.hardware.devices import background
from bimpala.storage.files import check_format, write_bytes
from bimpala.storage.tensors import fingerprint, read_tensors, write_tensors

FORMAT, SHARD_FORMAT = 1, 2
INDEX, INITIAL = "index.json", "initial.safetensors"
MOMENTS = ("weight", "momentum", "variance")
_ADVICE_BYTES = 2**17  # Linux silently cuts one request to the disk's read-ahead size, which by default is this


@dataclass
class Shard:
    """Steps `first`, `first + 1`, … in memory, and the state before and after them."""

    first: int
    layout: Layout
    start: Float[Tensor, "moment value"]
    end: Float[Tensor, "moment value"]
    steps: list[Checked] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    unattributed_bytes: int = 0

    def add(self, step: Checked, batches: list[Batch], state: Float[Tensor, "moment value"]) -> None:
        self.steps.append(step)
        self.batches += batches
        self.end = state
        self.unattributed_bytes += step.unattributed_bytes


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
            raise InputError(
                f"the history's index {path} is missing: a resume that trains further builds it again, "
                "and a PPO run can answer with --replay"
            )
        try:
            index = json.loads(path.read_bytes())
            check_format(path, "history", index.get("format"), FORMAT)
            layers = {layer["name"]: Layer(**layer) for layer in index["layers"]}
            return cls(path.parent, int(index["ranks"]), layers, [Entry(**entry) for entry in index["shards"]])
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"the history's index {path} is damaged: {first_line(error)}") from error

    @classmethod
    def open(cls, folder: Path, ranks: int, layers: list[Layer], step: int, weights: Weights) -> "Index":
        """A new index or, on a resume, that of the shards up to `step`. It is built from the shards themselves."""
        index, files = cls(folder, ranks, {layer.name: layer for layer in layers}, []), sorted(folder.glob("[0-9]*"))
        if files and step == 0:
            raise InputError(f"{folder} already holds a history: give the trainer another default_root_dir")
        found = [Entry(**read_tensors(file, "history shard", SHARD_FORMAT, [], "entry")[1]["entry"]) for file in files]
        index.entries = [entry for entry in found if entry.first < step]
        now, joins = index.fingerprints(weights), pairwise([*index.entries, *found[len(index.entries) :][:1]])
        ends = [(entry.last, entry.after) for entry in index.entries[-1:]]
        ends += [(step, entry.before) for entry in found if entry.first == step]
        if any(end != (step, now) for end in ends) or any(list(entry.after) != list(now) for entry in found):
            raise InputError(f"the history in {folder} does not lead to these layers and weights")
        for earlier, _ in (pair for pair in joins if pair[0].last != pair[1].first):
            raise InputError(
                f"the history in {folder} lacks the shard after {earlier.file}: restore it, or move the rest"
            )
        if step == 0 or not (found or (folder / INITIAL).exists()):
            write_tensors(folder / INITIAL, weights, {"format": FORMAT, "step": step})
        index.write(dropped=found[len(index.entries) :])  # which are about to be trained again
        return index

    def write(self, dropped: Iterable[Entry] = ()) -> None:
        """Write the index, and only then delete the shards that it has dropped."""
        layers, shards = ([asdict(item) for item in items] for items in (self.layers.values(), self.entries))
        index = {"format": FORMAT, "ranks": self.ranks, "layers": layers, "shards": shards}
        write_bytes(self.folder / INDEX, json.dumps(index).encode())
        for entry in dropped:
            (self.folder / entry.file).unlink()

    def fingerprints(self, weights: Mapping[str, Tensor]) -> dict[str, str]:
        return {name: layer_fingerprint(layer, weights) for name, layer in self.layers.items()}

    def initial_weights(self) -> Weights | None:
        """Those with which training began, unless recording began later."""
        if not (self.folder / INITIAL).exists():
            return None
        weights, header = read_tensors(self.folder / INITIAL, "history's first weights", FORMAT)
        late = self.entries[0].first and self.entries[0].before == self.fingerprints(weights)
        return None if header.get("step", late) else weights

    def start(self, entry: Entry, layer: Layer) -> dict[str, tuple[Tensor, ...]]:
        names = [f"start/{name}/{moment}" for name in layer.parameters for moment in MOMENTS]
        tensors = self._read(entry, names)[0]
        return {name: tuple(tensors[f"start/{name}/{moment}"] for moment in MOMENTS) for name in layer.parameters}

    def steps(self, entry: Entry, layer: Layer) -> list[Checked]:
        """One layer's part of each step, by memory map. Their `gains` are empty if they were not stored."""
        header = self._read(entry, [])[1]
        listed = [record for record in header["records"] if record["layer"] == layer.name]
        gains = {name: f"gains/{name}" for name in layer.parameters if name in header.get("gains", ())}
        others = [name for name in header.get("unattributed", ()) if name.split("/", 3)[3] in layer.parameters]
        names = {"coefficients", *gains.values(), *others, *(name for record in listed for name in record["tensors"])}
        tensors = self._read(entry, names)[0]
        table = tensors["coefficients"][:, [self.parameters.index(name) for name in layer.parameters]].tolist()
        steps = [
            Checked(
                [],
                {name: Coefficients(*row) for name, row in zip(layer.parameters, rows, strict=True)},
                {name: tensors[stored][t] for name, stored in gains.items()},
            )
            for t, rows in enumerate(table)
        ]
        for record in listed:
            steps[record["step"]].records.append(Record(layer.name, *(tensors[name] for name in record["tensors"])))
        for stored in others:
            _, t, kind, name = stored.split("/", 3)
            steps[int(t)].unattributed[kind][name] = tensors[stored]
        for t, causes in header.get("causes", {}).items():
            steps[int(t)].causes = causes
        return steps

    def column_words(self, entry: Entry) -> Words:
        """The user's columns in a shard."""
        return self._read(entry, [])[1].get("columns", {})

    def columns(self, entry: Entry, words: Words) -> Batch:
        return Batch.restored(self._read(entry, [IDS, *(PREFIX + name for name in words)])[0], words)

    def read_ahead(self, entry: Entry) -> None:
        """Have the kernel fetch a shard from disk in the background."""
        with (self.folder / entry.file).open("rb") as file:
            for offset in range(0, file.seek(0, os.SEEK_END), _ADVICE_BYTES):
                os.posix_fadvise(file.fileno(), offset, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)

    def _read(self, entry: Entry, names: Iterable[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, metadata = read_tensors(self.folder / entry.file, "history shard", SHARD_FORMAT, names)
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

    def add(self, shard: Shard) -> None:
        self.wait()
        device = shard.start.device
        # On the training stream, each copy to the host would wait behind all the updates queued since.
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(device))

        def write() -> None:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                self._write(shard)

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

    def _write(self, shard: Shard) -> None:
        index, steps = self.index, shard.steps
        tensors = {
            f"start/{name}/{k}": x.clone()
            for name, state in shard.layout.shaped(shard.start).items()
            for k, x in zip(MOMENTS, state, strict=True)
        }
        tensors["coefficients"] = torch.tensor([[*step.coefficients.values()] for step in steps], dtype=torch.float64)
        gains = [name for name in steps[0].gains if name in steps[-1].gains]
        tensors |= {f"gains/{name}": torch.stack([step.gains[name] for step in steps]) for name in gains}
        others = {
            f"unattributed/{t}/{kind}/{name}": x.clone()
            for t, step in enumerate(steps)
            for kind, each in step.unattributed.items()
            for name, x in each.items()
        }
        listed: list[dict[str, Any]] = []
        for step, records in enumerate(each.records for each in steps):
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
        before, after = (index.fingerprints(shard.layout.shaped(state[0])) for state in (shard.start, shard.end))
        largest = max((int(ids.max()) for name, ids in tensors.items() if name.endswith("/ids")), default=-1)
        entry = Entry(shard.first, shard.first + len(steps), before, after, largest)
        metadata: dict[str, Any] = {"format": FORMAT, "entry": asdict(entry), "records": listed, "gains": gains}
        if shard.batches:
            columns, metadata["columns"] = Batch.merged(shard.batches).stored()
            tensors |= columns
        if others:
            causes = {t: step.causes for t, step in enumerate(steps) if step.causes}
            metadata |= {"format": SHARD_FORMAT, "unattributed": list(others), "causes": causes}
        write_tensors(index.folder / entry.file, tensors | others, metadata, bulk=True)

        index.entries.append(entry)
        sizes = [(index.folder / kept.file).stat().st_size for kept in index.entries]
        folded = []
        while len(sizes) > 1 and sum(sizes) > self.budget:
            del sizes[0]
            folded.append(index.entries.pop(0))
        index.write(dropped=folded)
