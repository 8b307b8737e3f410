"""The levels that a training met, and what they held. A level that holds the same as one of those is not held out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from bimpala.envs.base import Environment

FORMAT = 1


def _nothing() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Met:
    """Both arrays rise, and hold each number once.

    Attributes:
        levels: Their numbers.
        contents: Their hashes from `Environment.contents`, where the environment has those.
    """

    levels: Int[np.ndarray, " level"] = field(default_factory=_nothing)
    contents: Int[np.ndarray, " content"] = field(default_factory=_nothing)

    def plus(self, env: Environment, levels: Iterable[int] | np.ndarray) -> "Met":
        """These, and more levels of an environment."""
        given = np.unique(levels if isinstance(levels, np.ndarray) else list(levels)).astype(np.int64)
        contents = np.unique(np.array(env.contents(given.tolist()) or [], np.int64))
        return self.union(Met(given, contents))

    def union(self, other: "Met") -> "Met":
        return Met(_merged(self.levels, other.levels), _merged(self.contents, other.contents))

    def includes(self, env: Environment, levels: Sequence[int]) -> Bool[np.ndarray, " level"]:
        """Whether training met each of these levels: by its content if levels can be compared, or else its number."""
        contents = env.contents(levels)
        return _among(self.levels, levels) if contents is None else _among(self.contents, contents)

    def save(self, path: Path) -> None:
        import torch  # importing `envs` does not load it

        from bimpala.storage.tensors import write_tensors

        write_tensors(path, {name: torch.from_numpy(array) for name, array in vars(self).items()}, {"format": FORMAT})

    @classmethod
    def load(cls, path: Path) -> "Met":
        from bimpala.storage.tensors import read_tensors

        tensors, _ = read_tensors(path, "file of training levels", FORMAT, ["levels", "contents"])
        return cls(tensors["levels"].numpy().copy(), tensors["contents"].numpy().copy())


def _among(rising: Int[np.ndarray, " known"], numbers: Sequence[int] | np.ndarray) -> Bool[np.ndarray, " number"]:
    return np.searchsorted(rising, numbers, "left") < np.searchsorted(rising, numbers, "right")


def _merged(first: Int[np.ndarray, " old"], second: Int[np.ndarray, " new"]) -> Int[np.ndarray, " both"]:
    """Without sorting again, since a long run adds a few levels to millions."""
    new = second[~_among(first, second)]
    return np.insert(first, np.searchsorted(first, new), new)
