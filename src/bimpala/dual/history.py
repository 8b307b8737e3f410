"""What attribution needs of a history, recorded or replayed."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from bimpala.dual.layers import Weights
from bimpala.dual.sweep import Step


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
