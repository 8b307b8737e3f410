"""What users say about their samples: columns such as level, action and advantage, and the observations.

A shard holds them once for each of its samples, as the tensors `samples/ids` and `samples/columns/<name>`. Text is
stored as numbers, and the shard's metadata has the words under `columns`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from bimpala.errors import InputError, first_line

OBSERVATION = "observation"  # the one column whose entries may be arrays
IDS, PREFIX = "samples/ids", "samples/columns/"
_TAKEN = ("sample", "score", "attention", "samples", "episodes")  # by tables
_MOST_COLUMNS = 256
#: By column: the words that its numbers stand for, or None where it is no text.
Words = dict[str, list[str] | None]


class Batch(NamedTuple):
    """Some samples, and a value of each column for each."""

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
        if len(columns) > _MOST_COLUMNS:
            raise InputError(f"a batch may have at most {_MOST_COLUMNS} columns, not {len(columns):,}")
        return cls(ids.astype(np.int64), {name: _column(name, values, len(ids)) for name, values in columns.items()})

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + sum(column.nbytes for column in self.columns.values())

    def kinds(self) -> dict[str, str]:
        """What must be the same in all batches."""
        return {
            name: "text" if column.dtype.kind == "U" else f"numbers{list(column.shape[1:]) or ''}"
            for name, column in sorted(self.columns.items())
        }

    @classmethod
    def merged(cls, batches: Sequence["Batch"]) -> "Batch":
        """Each sample once, by rising id, as it was first described."""
        ids, first = np.unique(np.concatenate([batch.ids for batch in batches]), return_index=True)
        names = batches[0].columns
        return cls(ids, {name: np.concatenate([batch.columns[name] for batch in batches])[first] for name in names})

    def stored(self) -> tuple[dict[str, Tensor], Words]:
        tensors = {IDS: torch.from_numpy(self.ids)}
        words: Words = dict.fromkeys(self.columns)
        for name, column in self.columns.items():
            if column.dtype.kind == "U":
                distinct, column = np.unique(column, return_inverse=True)
                words[name] = distinct.tolist()
            tensors[PREFIX + name] = torch.from_numpy(column)
        return tensors, words

    @classmethod
    def restored(cls, tensors: Mapping[str, Tensor], words: Words) -> "Batch":
        columns = {}
        for name, own in words.items():
            numbers = tensors[PREFIX + name].numpy()
            columns[name] = numbers if own is None else np.array(own)[numbers]
        return cls(tensors[IDS].numpy(), columns)


def _column(name: str, values: Any, count: int) -> np.ndarray:
    if name in _TAKEN:
        raise InputError(f"tables have a column `{name}` of their own: give yours another name")
    column = _array(f"the column `{name}`", values)
    if column.dtype.kind == "O" and all(isinstance(value, str) for value in column.flat):
        column = column.astype(str)
    if column.dtype.kind not in "biufU":
        raise InputError(f"the column `{name}` must hold numbers, booleans or text, not {column.dtype}")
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
        return np.array(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} cannot be made into an array: {first_line(error)}") from error
