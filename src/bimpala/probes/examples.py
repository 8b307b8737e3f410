"""Labelled frames, and their split by level into training, validation and test."""

import hashlib
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from bimpala.errors import InputError, check_range, first_line
from bimpala.storage.paths import PathLike, as_path

MIN_LEVELS = 10
MAX_EXAMPLES = 20_000
MAX_CLASSES = 256
_MAX_FILE_BYTES = 2 * MAX_EXAMPLES * 64 * 64 * 3
_SHARES = (0.7, 0.8)  # of the levels: where training ends, and where validation ends


@dataclass(frozen=True)
class Split:
    """Examples in the order training, validation, test. A class's target is 1 where it holds and −1 elsewhere."""

    frames: Shaped[Tensor, "example ..."]
    targets: Float[Tensor, "example output"]
    levels: np.ndarray
    train: slice
    validation: slice
    test: slice
    task: str
    classes: tuple[str, ...]
    source: Mapping[str, Any]


@dataclass(frozen=True)
class Examples:
    """Frames from any game, each with a label and with the level that it came from.

    Args:
        frames: Observations as the environment gives them, one for each example.
        labels: Booleans, or only 0 and 1, for yes or no; strings for classes; any other numbers for a quantity.
        levels: Frames with the same entry stay on one side of every split.
        source: Notes that are saved with each probe.
    """

    frames: Shaped[np.ndarray, "example ..."] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    levels: np.ndarray = field(repr=False)
    source: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        check_range("the number of frames", length_hint(self.frames), 1, MAX_EXAMPLES)
        for name in ("frames", "labels", "levels"):
            object.__setattr__(self, name, np.asarray(getattr(self, name)))
        frames, labels = self.frames, self.labels
        if frames.ndim < 2 or frames.dtype.kind not in "iuf" or not np.isfinite([frames.min(), frames.max()]).all():
            raise InputError(f"frames must be finite numbers [example, ...], not {frames.dtype} {list(frames.shape)}")
        if frames.dtype != np.uint8:
            if frames.shape[1:] == (64, 64, 3):
                raise InputError(f"frames must be uint8 [example, 64, 64, 3], not {frames.dtype}")
            object.__setattr__(self, "frames", frames.astype(np.float32))
        for name, array in (("labels", labels), ("levels", self.levels)):
            if array.shape != (len(frames),):
                raise InputError(f"{len(frames):,} frames need as many {name}, not an array of {list(array.shape)}")
            if array.dtype.kind not in "biufU" or (array.dtype.kind == "f" and not np.isfinite(array).all()):
                raise InputError(f"{name} must be booleans, strings or finite numbers; these are {array.dtype}")
        if (labels == labels[0]).all():
            raise InputError(f"every label is {labels[0].item()!r}, so there is nothing to tell apart")

    @property
    def digest(self) -> str:
        """A fingerprint of the frames, the labels and the levels."""
        digest = hashlib.sha256()
        for array in (self.frames, self.labels, self.levels):
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        return digest.hexdigest()[:16]

    @classmethod
    def load(cls, path: PathLike) -> "Examples":
        """Read what `numpy.savez(path, frames=..., labels=..., levels=...)` wrote."""
        path = as_path(path)
        try:
            with zipfile.ZipFile(path) as archive:
                check_range("its unpacked size", sum(item.file_size for item in archive.filelist), 0, _MAX_FILE_BYTES)
            with np.load(path, allow_pickle=False) as file:
                if missing := [name for name in ("frames", "labels", "levels") if name not in file]:
                    raise ValueError(f"it has no array called {missing[0]!r}")
                return cls(file["frames"], file["labels"], file["levels"], source={"examples": str(path)})
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
            raise InputError(f"cannot use {path} as a .npz file of examples: {first_line(error)}") from error

    def split(self, *, seed: int = 0) -> Split:
        """Give 70% of the levels to training, 10% to choosing the penalty, and 20% to the test."""
        check_range("seed", seed, 0, 2**63)
        distinct, level = np.unique(self.levels, return_inverse=True)
        if len(distinct) < MIN_LEVELS:
            raise InputError(f"a split needs frames from {MIN_LEVELS} levels or more, not {len(distinct)}")
        place = np.random.default_rng(seed).permutation(len(distinct))[level]
        order = place.argsort(kind="stable")
        first, second = (int((place < round(share * len(distinct))).sum()) for share in _SHARES)
        train, validation, test = slice(0, first), slice(first, second), slice(second, len(order))
        task, classes, targets = _encode(self.labels[order])
        for name, part in (("training", train), ("test", test)):
            if (constant := (targets[part] == targets[part][0]).all(axis=0)).any():
                which = f" for the class {classes[constant.argmax()]!r}" if classes else ""
                raise InputError(f"the {name} levels all have the same answer{which}: use more examples")
        frames = torch.from_numpy(self.frames[order])
        source = {**self.source, "seed": seed}
        return Split(
            frames, torch.from_numpy(targets), self.levels[order], train, validation, test, task, classes, source
        )


def _encode(labels: np.ndarray) -> tuple[str, tuple[str, ...], Float[np.ndarray, "example output"]]:
    if labels.dtype.kind == "U":
        classes = np.unique(labels)
        check_range("the number of classes", len(classes), 2, MAX_CLASSES)
        return "classes", tuple(classes.tolist()), np.where(labels[:, None] == classes, 1.0, -1.0)
    if np.isin(labels, (0, 1)).all():
        return "binary", (), np.where(labels[:, None], 1.0, -1.0)
    return "number", (), labels[:, None].astype(float)
