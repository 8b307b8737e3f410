"""What users say about their samples: columns such as level, action and advantage, and the observations.

A shard holds them once for each of its samples, as the tensors `samples/ids` and `samples/columns/<name>`. Text is
stored as numbers, and `samples/words` has the words that they stand for, as JSON.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from bimpala.errors import InputError, first_line

OBSERVATION = "observation"  # the one column whose entries may be arrays
IDS = "samples/ids"
WORDS = "samples/words"
PREFIX = "samples/columns/"
_TAKEN = ("sample", "score", "attention", "samples", "episodes")  # by tables
_FIXED = ("level", "episode", "episode_step", "action", "reward", OBSERVATION)  # also where they are held as floats
_REMEMBERED = 2**16  # samples. Ids that start again, as a buffer's rows do, come back to the first ones
#: By column: the words that its numbers stand for, or None where it is no text.
Words = dict[str, list[str] | None]


class Batch(NamedTuple):
    """Some samples, and a value of each column for each. Text is held as Python's strings, each at its own length."""

    ids: Int[np.ndarray, " sample"]
    columns: dict[str, np.ndarray]

    @classmethod
    def of(cls, ids: Any, columns: Mapping[str, Any]) -> "Batch":
        """A checked copy of what a user gave. One value serves for all the samples."""
        ids = _array("ids", ids)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids):
            raise InputError(
                f"ids must be a vector of whole numbers, one for each sample, not {ids.dtype} {list(ids.shape)}"
            )
        return cls(ids.astype(np.int64), {name: _column(name, values, len(ids)) for name, values in columns.items()})

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + sum(column.nbytes for column in self.columns.values())

    def take(self, rows: Int[np.ndarray, " row"]) -> "Batch":
        return Batch(self.ids[rows], {name: column[rows] for name, column in self.columns.items()})

    def kinds(self) -> dict[str, str]:
        """What must be the same in all batches."""
        return {
            name: "text" if column.dtype == object else f"numbers{list(column.shape[1:]) or ''}"
            for name, column in sorted(self.columns.items())
        }

    @classmethod
    def merged(cls, batches: Sequence["Batch"]) -> "Batch":
        """Each sample once, by rising id, as it was first described."""
        ids, first = np.unique(np.concatenate([batch.ids for batch in batches]), return_index=True)
        names = dict.fromkeys(name for batch in batches for name in batch.columns)
        return cls(ids, {name: _joined(batches, name)[first] for name in names})

    def stored(self) -> dict[str, Tensor]:
        tensors = {IDS: torch.from_numpy(self.ids)}
        words: Words = dict.fromkeys(self.columns)
        for name, column in self.columns.items():
            if column.dtype == object:
                distinct, numbers = np.unique(column, return_inverse=True)
                words[name] = distinct.tolist()
                column = numbers.reshape(column.shape)
            tensors[PREFIX + name] = torch.from_numpy(column)
        tensors[WORDS] = torch.frombuffer(bytearray(json.dumps(words).encode()), dtype=torch.uint8)
        return tensors

    @classmethod
    def restored(cls, tensors: Mapping[str, Tensor], words: Words) -> "Batch":
        columns = {}
        for name, own in words.items():
            numbers = tensors[PREFIX + name].numpy()
            columns[name] = numbers if own is None else np.array(own, object)[numbers]
        return cls(tensors[IDS].numpy(), columns)


class Identities:
    """Tests that an id names one sample: when it comes again, so must its text, whole numbers and `_FIXED` columns.

    Other numbers, such as an advantage, may be computed anew for each pass.
    """

    def __init__(self) -> None:
        self._values: dict[str, dict[int, Any]] = {}  # by column and id

    @property
    def is_full(self) -> bool:
        return any(len(known) >= _REMEMBERED for known in self._values.values())

    def add(self, batch: Batch) -> tuple[int, str] | None:
        """Remember a batch. Returns an id that has come before with another value, and that column, if there is one."""
        for name, column in batch.columns.items():
            if column.dtype.kind == "f" and name not in _FIXED:
                continue
            known = self._values.setdefault(name, {})
            for sample, row in zip(batch.ids.tolist(), column if column.ndim > 1 else column.tolist(), strict=True):
                if sample in known or len(known) < _REMEMBERED:
                    value = _digest(row)
                    if known.setdefault(sample, value) != value:
                        return sample, name
        return None


def _joined(batches: Sequence[Batch], name: str) -> np.ndarray:
    """A column of several batches. One that lacks it has NaN, or empty text. Beside text, numbers become text."""
    if not any(batch.columns[name].dtype == object for batch in batches if name in batch.columns):
        return np.concatenate([batch.columns.get(name, np.full(len(batch.ids), np.nan)) for batch in batches])
    parts = [batch.columns.get(name, np.full(len(batch.ids), "")) for batch in batches]
    return np.concatenate([part if part.dtype == object else part.astype(str).astype(object) for part in parts])


def _digest(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return hash(tuple(value.flat) if value.dtype == object else value.tobytes())
    return repr(value) if isinstance(value, float) else value  # NaN is not equal to itself


def _column(name: str, values: Any, count: int) -> np.ndarray:
    if name in _TAKEN:
        raise InputError(f"tables have a column `{name}` of their own: give yours another name")
    column = _array(f"the column `{name}`", values)
    is_text = column.dtype == object and all(isinstance(value, str) for value in column.flat)
    if not is_text and column.dtype.kind not in "biuf":
        raise InputError(f"the column `{name}` must hold numbers, booleans or text, and only one of those")
    if column.ndim == 0:
        return np.full(count, column)
    if name != OBSERVATION and column.shape[1:] == (1,):
        column = column[:, 0]
    if len(column) != count or (name != OBSERVATION and column.ndim > 1):
        raise InputError(
            f"the column `{name}` has shape {list(column.shape)} for a batch of {count} samples: it needs one value "
            f"for each, and only `{OBSERVATION}` may have an array for each"
        )
    return column


def _array(what: str, values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        has_text = isinstance(values, list | tuple) and any(isinstance(value, str) for value in values)
        array = np.array(values, object if has_text else None)  # NumPy would give every cell the longest one's length
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} cannot be made into an array: {first_line(error)}") from error
    return array.astype(object) if array.dtype.kind == "U" else array
