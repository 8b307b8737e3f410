"""Eigenfilters on real inputs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from bimpala.display.progress import progress
from bimpala.eigen.directions import Direction, as_direction
from bimpala.eigen.layers import as_float64, as_maps, find_gate
from bimpala.eigen.spectrum import Spectrum, decompose
from bimpala.envs.geometry import WHOLE_FRAME, Geometry, geometry_of
from bimpala.errors import InputError, integer
from bimpala.policies.contract import evaluating

_BATCH = 32


@dataclass(frozen=True)
class TopFrames:
    """For each eigenfilter, the frames on which |activation| peaks highest, best first.

    Attributes:
        indices: Into the frames that were searched.
        activations: The signed activation at the peak.
        positions: The peak's (row, column) in the layer's map; (0, 0) for a fully connected layer.
        grid: The map's height and width; (1, 1) for a fully connected layer.
        geometry: Where the map lies in a frame.
    """

    indices: Int[Tensor, "term rank"]
    activations: Float[Tensor, "term rank"]
    positions: Int[Tensor, "term rank 2"]
    grid: tuple[int, int]
    geometry: Geometry = WHOLE_FRAME

    @classmethod
    def among(
        cls, batches: Iterable[Float[Tensor, "batch term h w"]], count: int, sign: int, geometry: Geometry
    ) -> "TopFrames":
        """The `count` highest peaks of each term's maps. `sign` is as for `top_frames`."""

        def size(activations: Tensor) -> Tensor:
            return activations * sign if sign else activations.abs()

        count = integer("count", count, 1, math.inf)
        peaks = []
        places = []
        for maps in batches:
            height, width = maps.shape[2:]
            places.append(size(maps).flatten(2).argmax(dim=2))
            peaks.append(maps.flatten(2).gather(2, places[-1][..., None])[..., 0])
        if not peaks:
            raise InputError("there are no frames")
        peak = torch.cat(peaks).T
        best = size(peak).argsort(dim=1, descending=True, stable=True)[:, :count]
        place = torch.cat(places).T.gather(1, best)
        positions = torch.stack([place // width, place % width], dim=2)
        return cls(best, peak.gather(1, best), positions, (height, width), geometry)


def layer_input(model: nn.Module, site: str, frames: Any) -> Float[Tensor, "batch ..."]:
    """What a bilinear layer receives when the model runs on `frames`. Eigenfilters read this.

    Args:
        model: An agent, or any module that holds a bilinear layer.
        site: The layer's name in the model, or "" if the model is the layer.
        frames: A batch of the model's inputs.
    """
    site, gate = find_gate(model, site)
    seen: list[Tensor] = []
    keeping = gate.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    with keeping, torch.no_grad(), evaluating(model):
        model(frames)
    if len(seen) != 1:
        raise InputError(f"the model runs {site} {len(seen)} times a call, so that layer has no one input")
    return seen[0]


def residual(model: nn.Module, site: str, direction: Direction, frames: Any) -> float:
    """‖Σ contributions − u·layer‖ / ‖u·layer‖ over all frames and positions, against the layer's own forward pass.

    The divisor is at least 1e-30.

    Args:
        model: An agent, or any module that holds a bilinear layer.
        site: The layer's name in the model, or "" if the model is the layer.
        direction: One direction or a batch, as for `as_direction`.
        frames: A batch of the model's inputs.
    """
    gate = find_gate(model, site)[1]
    directions = torch.atleast_2d(as_direction(model, site, direction))
    spectra = decompose(model, site, directions)
    missed = total = 0.0
    for x in _inputs(model, site, frames):
        with torch.no_grad():
            actual = torch.einsum("bc...,dc->bd...", as_float64(gate(x)), directions)
        missed += float((spectra.contributions(x).sum(dim=2) - actual).square().sum())
        total += float(actual.square().sum())
    return missed**0.5 / max(total**0.5, 1e-30)


def top_frames(
    model: nn.Module, site: str, spectrum: Spectrum, frames: Any, *, count: int = 6, sign: int = 0
) -> TopFrames:
    """The frames that activate each eigenfilter most.

    Args:
        model: An agent, or any module that holds a bilinear layer.
        site: The layer's name in the model, or "" if the model is the layer.
        spectrum: Of one direction at that layer.
        frames: Those to search.
        count: How many to find for each eigenfilter.
        sign: 1 for the most positive activations, -1 for the most negative, and 0 for the largest in size.
    """
    if spectrum.values.ndim != 1:
        raise InputError("top_frames takes the spectrum of one direction: index the batch")
    maps = (as_maps(spectrum.activations(x)) for x in _inputs(model, site, frames))
    return TopFrames.among(maps, count, sign, geometry_of(model))


def _inputs(model: nn.Module, site: str, frames: Any) -> Iterator[Float[Tensor, "batch ..."]]:
    if not len(frames):
        raise InputError("there are no frames")
    for start in progress(range(0, len(frames), _BATCH), "reading frames", unit="batch"):
        yield layer_input(model, site, frames[start : start + _BATCH])
