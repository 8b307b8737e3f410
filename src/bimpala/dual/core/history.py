"""What attribution needs of a history, recorded or replayed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Int
from torch import Tensor

from bimpala.dual.core.layers import Errors, Keys, Weights
from bimpala.dual.core.optimiser import Coefficients


class Record(NamedTuple):
    """One backward pass through one layer."""

    layer: str
    ids: Int[Tensor, " sample"]
    keys: Keys
    errors: Errors

    def float(self, device: torch.device | None = None) -> "Record":
        return Record(self.layer, self.ids, self.keys.to(device).float(), self.errors.to(device).float())


@dataclass(frozen=True)
class Step:
    """One optimiser step, from either kind of history. Only replay knows the weights `before` and `after` it."""

    number: int
    coefficients: dict[str, Coefficients]
    gains: Weights
    records: list[Record]
    ranks: int
    before: Weights | None = None
    after: Weights | None = None


class Settled(NamedTuple):
    """Said between steps: none of those still to come has an id over `above`."""

    above: int


class History(Protocol):
    """Optimiser steps in segments, each beginning with stored weights.

    Attributes:
        edges: The optimiser steps at which the segments begin and end.
        total: The optimiser step of the weights asked about.
        drift: See `Attribution.drift`.
    """

    edges: list[int]
    total: int
    drift: float | None
    device: torch.device

    def initial(self) -> Weights:
        """The weights with which the history began, before any folding."""

    def weights(self, edge: int) -> Weights:
        """The stored weights at `edges[edge]`."""

    def momenta(self) -> Weights:
        """The optimiser's momentum at the first edge."""

    def backward(self, segment: int) -> Iterator[Step | Settled]:
        """The steps of a segment, last first."""
