"""What attribution needs of a history, recorded or replayed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Int
from torch import Tensor

from bimpala.dual.core.layers import Errors, Keys, Weights
from bimpala.dual.core.optimiser import Coefficients

#: What can change a layer's weights beside its samples.
CAUSES = {
    "gradient": "its gradient had a part that is no sample's, as from a penalty on weights or on gradients",
    "edit": "its gradient was changed other than by one factor, as by noise, a mask or clipping by value",
    "rounding": "its bias has no true gradient, as before BatchNorm, and the optimiser moves it on rounding noise",
    "state": "the optimiser's momentum was changed from outside",
    "weights": "its weights were changed outside the optimiser, as by clamping, averaging or loading",
    "refused": "its weights were changed by steps that the recorder refused",
}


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
    """One optimiser step, from either kind of history.

    Attributes:
        path: Where a question needs them: the weights before each step of this one's segment, and after the last.
        place: This step's place in its segment.
        pushes, jumps: What belongs to no sample: additions to the momentum, and to the weights.
        causes: For each layer with such a part, the keys of `CAUSES` that apply.
    """

    number: int
    coefficients: dict[str, Coefficients]
    gains: Weights
    records: list[Record]
    ranks: int
    path: Sequence[Weights] = ()
    place: int = 0
    pushes: Weights = field(default_factory=dict)
    jumps: Weights = field(default_factory=dict)
    causes: dict[str, list[str]] = field(default_factory=dict)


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

    def initial(self) -> Weights | None:
        """The weights with which training began, if the history began with it."""

    def weights(self, edge: int) -> Weights:
        """The stored weights at `edges[edge]`."""

    def momenta(self) -> Weights:
        """The optimiser's momentum at the first edge."""

    def backward(self, segment: int) -> Iterator[Step | Settled]:
        """The steps of a segment, last first."""
