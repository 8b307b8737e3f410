"""Rows of scores in a temporary file, so that memory does not grow with the history."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

#: Some rows, by column. A column with two axes has a value for each query.
Chunk = dict[str, Shaped[np.ndarray, "*query row"]]
_BLOCK_ROWS = 2**20


class _Place(NamedTuple):
    """Where a chunk's column begins in the file, and the bytes from one query's values to the next's."""

    start: int
    stride: int
    dtype: np.dtype


class Spool:
    """Chunks are written as they come, and read back for one query at a time."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the answers do)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._chunks: list[tuple[int, dict[str, _Place]]] = []

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def append(self, chunk: Chunk) -> None:
        places = {}
        for name, column in chunk.items():
            stride = column[0].nbytes if column.ndim == 2 else 0
            places[name] = _Place(self._file.tell(), stride, column.dtype)
            self._file.write(column.tobytes())
        self._chunks.append((column.shape[-1], places))

    def blocks(self, query: int) -> Iterator[dict[str, np.ndarray]]:
        """One query's columns, about a million rows at a time."""
        held: list[dict[str, np.ndarray]] = []
        held_rows = 0
        for number, (rows, places) in enumerate(self._chunks, 1):
            held.append({name: self._read(place, query, rows) for name, place in places.items()})
            held_rows += rows
            if held_rows >= _BLOCK_ROWS or number == len(self._chunks):
                yield {name: np.concatenate([chunk[name] for chunk in held]) for name in places}
                held = []
                held_rows = 0

    def _read(self, place: _Place, query: int, rows: int) -> np.ndarray:
        with self._lock:
            self._file.seek(place.start + query * place.stride)
            return np.frombuffer(self._file.read(rows * place.dtype.itemsize), place.dtype)
