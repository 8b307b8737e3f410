"""Connections across layers: what an eigenfilter reads, split among the eigenfilters of the gate before it.

A later filter's pre-activation at one position is a = o + ⟨G, X + gate(X)⟩, where X is the earlier gate's input.
G is the filter laid over that position and, across a pool, carried back to the cells that the pool took on this
frame; across a normalisation, G includes this frame's factor. For orthonormal channel directions uⱼ
that span G, with maps gⱼ = uⱼᵀG, it is exactly

    a = o + ⟨G, X⟩ + Σⱼ Σᵢ λⱼᵢ ⟨gⱼ, (fⱼᵢ∗X + oⱼᵢ)²⟩
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from bimpala.eigen.activations import layer_input
from bimpala.eigen.directions import Direction, as_direction
from bimpala.eigen.layers import as_float64, bilinear_sites, find_gate
from bimpala.eigen.spectrum import Spectrum, decompose
from bimpala.envs.base import Frame
from bimpala.envs.geometry import WHOLE_FRAME, Geometry
from bimpala.errors import InputError, check_range, choice
from bimpala.nn import Agent
from bimpala.nn.agent import Normalise

Position = tuple[int, int]


@dataclass(frozen=True)
class Split:
    """One number on one frame, as `total = offset + skip + terms.sum()`.

    Attributes:
        site: The gate whose eigenfilters give the terms.
        total: The number, from the agent's own forward pass.
        offset: The later filter's bias.
        skip: What came round the gate, through the skip path.
        directions: The directions uⱼ in the gate's output.
        spectrum: Their eigenfilters.
        terms: What each eigenfilter gave.
        peaks: The (row, column) in the gate's map at which each gave most.
        grid: That map's height and width; (1, 1) for fc.
        geometry: Where the map lies in the frame.
    """

    site: str
    total: float
    offset: float
    skip: float
    directions: Float[Tensor, "direction out"]
    spectrum: Spectrum
    terms: Float[Tensor, "direction term"]
    peaks: Int[Tensor, "direction term 2"]
    grid: tuple[int, int]
    geometry: Geometry = WHOLE_FRAME

    @property
    def residual(self) -> float:
        """|total − offset − skip − Σ terms| / |total|, with a divisor of at least 1e-30."""
        return abs(self.total - self.offset - self.skip - float(self.terms.sum())) / max(abs(self.total), 1e-30)

    def strongest(self, count: int) -> list[tuple[int, int]]:
        """The (direction, term) of the `count` terms of largest size."""
        check_range("count", count, 1, 10**9)
        order = self.terms.abs().flatten().argsort(descending=True, stable=True)[:count]
        return [divmod(flat, self.terms.shape[1]) for flat in order.tolist()]

    def record(self, count: int) -> dict[str, Any]:
        """Its sums and its `count` strongest terms, as `result.json` has them."""
        strongest = [
            {"direction": j, "eigenfilter": i, "term": float(self.terms[j, i]), "peak": self.peaks[j, i].tolist()}
            for j, i in self.strongest(count)
        ]
        sums = {"total": self.total, "offset": self.offset, "skip": self.skip, "gate": float(self.terms.sum())}
        return {"site": self.site, **sums, "residual": self.residual, "strongest": strongest}


def split(
    agent: Agent,
    site: str,
    spectrum: Spectrum,
    index: int,
    frame: Frame | Tensor,
    *,
    position: Position | None = None,
    basis: str = "singular",
) -> Split:
    """Split the pre-activation of eigenfilter `index` of `site` into the skip path and the previous gate's terms.

    Args:
        agent: A bilinear `Agent`.
        site: Any of its gates but the first.
        spectrum: Of one direction at `site`.
        index: The eigenfilter's place in that spectrum.
        frame: One frame, uint8 [64, 64, 3].
        position: (row, column) in the map of `site`. By default, where the pre-activation is largest in size.
        basis: The earlier gate's directions: singular (those of G, as for a probe) or channels. Only channels name
            the same eigenfilters on every frame.
    """
    sites = _sites(agent)
    site = find_gate(agent, site)[0]
    basis = choice("basis", basis, ("singular", "channels"))
    if site == sites[0]:
        raise InputError(f"{site} is the first gate, so no eigenfilters come before it")
    if spectrum.values.ndim != 1:
        raise InputError("split takes the spectrum of one direction: index the batch")
    check_range("an eigenfilter's index", index, 0, len(spectrum.values) - 1)
    earlier = sites[sites.index(site) - 1]
    one = Spectrum(spectrum.values[index, None], spectrum.filters[index, None], spectrum.offsets[index, None])
    activations = _as_maps(one.activations(layer_input(agent, site, frame[None]))[0, 0], 0)
    row, column = _position(activations, position)

    x = layer_input(agent, earlier, frame[None])
    reader = _reader(agent, earlier, x, site, one, (row, column))
    directions = _singular_directions(reader) if basis == "singular" else torch.eye(len(reader), dtype=torch.float64)
    spectra = decompose(agent, earlier, directions)
    maps = spectra.contributions(x)[0] * torch.einsum("dc,chw->dhw", directions, reader)[:, None]
    total = float(activations[row, column])
    skip = float((reader * as_float64(x)[0]).sum())
    return _summed(agent, earlier, total, float(one.offsets[0]), skip, directions, spectra, maps)


def trace(
    agent: Agent, site: str, direction: Direction, frame: Frame | Tensor, *, basis: str = "singular"
) -> list[Split]:
    """Follow the strongest connection back from a layer's output along one direction, as far as the first gate.

    The first split is of that output, at the position where it is largest in size. Each later one is of the
    pre-activation of the strongest term in the split before, at that term's peak.

    Args:
        agent: A bilinear `Agent`.
        site: The gate to start from.
        direction: One direction in its output, as for `as_direction`.
        frame: One frame, uint8 [64, 64, 3].
        basis: The earlier gates' directions, as for `split`.
    """
    sites = _sites(agent)
    site, gate = find_gate(agent, site)
    directions = as_direction(agent, site, direction)[None]
    if directions.ndim != 2:
        raise InputError("trace takes one direction, not a batch")
    spectra = decompose(agent, site, directions)
    x = layer_input(agent, site, frame[None])
    with torch.no_grad():
        output = _as_maps(torch.tensordot(directions[0], as_float64(gate(x))[0], dims=1), 0)
    row, column = _position(output, None)
    here = torch.zeros_like(output)
    here[row, column] = 1
    maps = _as_maps(spectra.contributions(x)[0], 2) * here
    splits = [_summed(agent, site, float(output[row, column]), 0.0, 0.0, directions, spectra, maps)]
    while (last := splits[-1]).site != sites[0]:
        ((j, i),) = last.strongest(1)
        row, column = last.peaks[j, i].tolist()
        splits.append(split(agent, last.site, last.spectrum[j], i, frame, position=(row, column), basis=basis))
    return splits


def _reader(
    agent: Agent, earlier: str, x: Tensor, site: str, one: Spectrum, position: Position
) -> Float[Tensor, "channel h w"]:
    """G: the weights with which one eigenfilter of `site` reads the output of the earlier gate's block."""
    with torch.no_grad():
        stream = as_float64(agent.get_submodule(earlier.removesuffix(".gate"))(x))
    with torch.enable_grad():  # the way from here on is linear for this frame, so its gradient is the whole map
        read = stream.requires_grad_()
        if site.endswith("block0.gate"):
            read = _linear_here(agent.get_submodule(site.replace("block0.gate", "pool")), read)
        if site == "fc":
            read = _linear_here(agent.readout, read)[0] @ one.filters[0]
        else:
            read = F.conv2d(read, one.filters, padding=one.filters.shape[2] // 2)[0, 0][position]
        return torch.autograd.grad(read, stream)[0][0]


def _linear_here(between: nn.Module, x: Tensor) -> Tensor:
    """What lies between two stages, with any normalisation's factor held at this frame's."""
    for part in between if isinstance(between, nn.Sequential) else [between]:
        x = x * part.scale(x).detach() if isinstance(part, Normalise) else part(x)
    return x


def _sites(agent: Agent) -> list[str]:
    if not isinstance(agent, Agent):
        raise InputError(f"connections follow the wiring of a bimpala Agent, which a {type(agent).__name__} is not")
    return bilinear_sites(agent)


def _as_maps(values: Tensor, leading: int) -> Float[Tensor, "... h w"]:
    """A fully connected layer has one position."""
    return values[..., None, None] if values.ndim == leading else values


def _position(values: Float[Tensor, "h w"], position: Position | None) -> Position:
    if position is None:
        return divmod(int(values.abs().argmax()), values.shape[1])
    check_range("the position's row", position[0], 0, values.shape[0] - 1)
    check_range("the position's column", position[1], 0, values.shape[1] - 1)
    return position


def _singular_directions(reader: Float[Tensor, "channel h w"]) -> Float[Tensor, "direction channel"]:
    """The channel directions that span G, each signed so that the largest entry of its map is positive."""
    directions, sizes, maps = torch.linalg.svd(reader.flatten(1), full_matrices=False)
    signs = torch.where(maps.amax(dim=1) >= -maps.amin(dim=1), 1, -1)
    return (directions * signs).T[sizes >= 1e-12 * sizes[0]]


def _summed(
    agent: Agent,
    site: str,
    total: float,
    offset: float,
    skip: float,
    directions: Float[Tensor, "direction out"],
    spectra: Spectrum,
    maps: Float[Tensor, "direction term h w"],
) -> Split:
    height, width = maps.shape[2:]
    peaks = torch.stack(torch.unravel_index(maps.abs().flatten(2).argmax(dim=2), (height, width)), dim=2)
    return Split(
        site, total, offset, skip, directions, spectra, maps.sum(dim=(2, 3)), peaks, (height, width), agent.geometry
    )
