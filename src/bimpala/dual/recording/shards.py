"""The recorded history on disk, and reading it: for each rank, `records/rank<r>/index.json` beside the shards.

The index names the layers, and the first step that is kept. A shard holds a run of optimiser steps, and the weights and
moments from before them. So any shard can be the first. Its tensors are:

    start/<parameter>/weight, …/momentum, …/variance
    end/momentum                               of all parameters, end to end, for a resume
    coefficients                               float64 [step, parameter, 8], see `optimiser.Coefficients`
    records/<n>/ids, …/keys, …/errors          one backward pass through one layer
    gains/<parameter>                          float32 [step, ...], optional: the rest of the shard implies them
    unattributed/<step>/<kind>/<parameter>     see `checks.Checked`
    samples/…                                  optional: what the user said about the samples, see `columns`

Its metadata lists each record's layer, step and tensor names, and the parameters that have `gains`. Records with equal
ids or keys name the same tensor.
"""

import json
import mmap
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jaxtyping import Float
from torch import Tensor

from bimpala.dual.core.history import Record
from bimpala.dual.core.layers import Layer, Weights
from bimpala.dual.core.optimiser import Coefficients
from bimpala.dual.recording.checks import Checked
from bimpala.dual.recording.columns import IDS, PREFIX, WORDS, Batch, Words
from bimpala.errors import InputError, first_line
from bimpala.storage.files import check_format, write_bytes
from bimpala.storage.tensors import fingerprint, read_tensors

INDEX_FORMAT = 2
INITIAL_FORMAT = 1
SHARD_FORMAT = 3
INDEX = "index.json"
INITIAL = "initial.safetensors"
MOMENTS = ("weight", "momentum", "variance")
END_MOMENTUM = "end/momentum"
_ADVICE_BYTES = 2**17  # Linux silently cuts one request to the disk's read-ahead size, which by default is this


@dataclass(frozen=True)
class Entry:
    """A shard's steps, `first` ≤ t < `last`, and each layer's fingerprint before and after them."""

    first: int
    last: int
    before: dict[str, str]
    after: dict[str, str]
    largest_id: int

    @property
    def file(self) -> str:
        return _file_name(self.first, self.last)


def _file_name(first: int, last: int) -> str:
    return f"{first:09d}-{last:09d}.safetensors"


def shard_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*-[0-9]*.safetensors"))


def read_entries(folder: Path, first: int | None = None) -> list[Entry]:
    """The shards from step `first` on, by default all. They must follow each other without a gap."""
    entries: list[Entry] = []
    for file in shard_files(folder):
        entry = Entry(**read_tensors(file, "history shard", SHARD_FORMAT, [], "entry")[1]["entry"])
        if entry.file != file.name:
            raise InputError(f"the history shard {file} belongs to another run")
        if first is not None and entry.first < first:  # dropped, but a kill came before it was deleted
            continue
        expected = entries[-1].last if entries else first
        if expected is not None and entry.first != expected:
            raise InputError(f"the history shard {folder / _file_name(expected, entry.first)} is missing")
        if entries and entry.before != entries[-1].after:
            raise InputError(f"the history shard {file} belongs to another run than the shard before it")
        entries.append(entry)
    return entries


@dataclass
class Index:
    """One rank's records.

    Attributes:
        first: The first optimiser step that is kept.
    """

    folder: Path
    ranks: int
    layers: dict[str, Layer]
    first: int
    entries: list[Entry]

    @property
    def parameters(self) -> list[str]:
        return [name for layer in self.layers.values() for name in layer.parameters]

    @property
    def last(self) -> int:
        """The step that follows those on disk."""
        return self.entries[-1].last if self.entries else self.first

    @classmethod
    def read(cls, folder: Path) -> "Index":
        index = cls.without_entries(folder)
        index.entries = read_entries(folder, index.first)
        return index

    @classmethod
    def without_entries(cls, folder: Path) -> "Index":
        """Only what index.json says. No shard is opened."""
        path = folder / INDEX
        if not path.is_file():
            raise InputError(
                f"the history's index {path} is missing: a resume that trains further builds it again, "
                "and a PPO run can answer with --replay"
            )
        try:
            stored = json.loads(path.read_bytes())
            check_format(path, "history", stored.get("format"), INDEX_FORMAT)
            if stored["format"] == 1:  # which listed the shards
                stored["first"] = stored["shards"][0]["first"] if stored["shards"] else 0
            layers = {layer["name"]: Layer(**layer) for layer in stored["layers"]}
            return cls(folder, int(stored["ranks"]), layers, int(stored["first"]), [])
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"the history's index {path} is damaged: {first_line(error)}") from error

    def write(self) -> None:
        layers = [asdict(layer) for layer in self.layers.values()]
        stored = {"format": INDEX_FORMAT, "ranks": self.ranks, "layers": layers, "first": self.first}
        write_bytes(self.folder / INDEX, json.dumps(stored).encode())

    def fingerprints(self, weights: Mapping[str, Tensor]) -> dict[str, str]:
        return {name: layer_fingerprint(layer, weights) for name, layer in self.layers.items()}

    def initial_weights(self) -> Weights | None:
        """The recorded layers' weights and the network's buffers as training began, unless recording began later."""
        if not (self.folder / INITIAL).exists():
            return None
        weights, header = read_tensors(self.folder / INITIAL, "history's first weights", INITIAL_FORMAT)
        if "step" not in header:  # the first release did not note it
            oldest = self.entries[0]
            header["step"] = oldest.first if oldest.before == self.fingerprints(weights) else 0
        return weights if header["step"] == 0 else None

    def start(self, entry: Entry, layer: Layer) -> dict[str, tuple[Tensor, ...]]:
        names = [f"start/{name}/{moment}" for name in layer.parameters for moment in MOMENTS]
        tensors = self._tensors(entry, names)
        return {name: tuple(tensors[f"start/{name}/{moment}"] for moment in MOMENTS) for name in layer.parameters}

    def last_momentum(self) -> Float[Tensor, " value"] | None:
        """The optimiser's momentum after the last step on disk. Shards before format 3 do not have it."""
        if not self.entries or self._header(self.entries[-1])["format"] < 3:
            return None
        return self._tensors(self.entries[-1], [END_MOMENTUM])[END_MOMENTUM]

    def steps(self, entry: Entry, layer: Layer) -> list[Checked]:
        """One layer's part of each step, by memory map. Their `gains` are empty if they were not stored."""
        header = self._header(entry)
        listed = [record for record in header["records"] if record["layer"] == layer.name]
        gains = {name: f"gains/{name}" for name in layer.parameters if name in header["gains"]}
        others = [name for name in header["unattributed"] if name.split("/", 3)[3] in layer.parameters]
        of_records = {name for record in listed for name in record["tensors"]}
        tensors = self._tensors(entry, ["coefficients", *gains.values(), *others, *of_records])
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
        for t, causes in header["causes"].items():
            steps[int(t)].causes = causes
        return steps

    def column_words(self, entry: Entry) -> Words:
        """The user's columns in a shard."""
        header = self._header(entry)
        if header["format"] < 3 or not header["columns"]:  # the words were in the header itself
            return header["columns"]
        return json.loads(self._tensors(entry, [WORDS])[WORDS].numpy().tobytes())

    def columns(self, entry: Entry, words: Words) -> Batch:
        return Batch.restored(self._tensors(entry, [IDS, *(PREFIX + name for name in words)]), words)

    def read_ahead(self, entry: Entry) -> None:
        """Have the kernel fetch a shard from disk in the background."""
        with (self.folder / entry.file).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            for offset in range(0, len(mapped), _ADVICE_BYTES):
                mapped.madvise(mmap.MADV_WILLNEED, offset, _ADVICE_BYTES)

    def _header(self, entry: Entry) -> dict[str, Any]:
        """With the keys that earlier formats left out where they were empty."""
        header = read_tensors(self.folder / entry.file, "history shard", SHARD_FORMAT, [])[1]
        return {"gains": [], "unattributed": [], "causes": {}, "columns": {}} | header

    def _tensors(self, entry: Entry, names: Iterable[str]) -> dict[str, Tensor]:
        return read_tensors(self.folder / entry.file, "history shard", SHARD_FORMAT, names)[0]


def layer_fingerprint(layer: Layer, weights: Mapping[str, Tensor]) -> str:
    return fingerprint({name: weights[name] for name in layer.parameters})
