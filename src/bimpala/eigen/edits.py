"""Edited copies of a model, with chosen eigenfilters kept or removed.

An edit to the readings U·y of a layer's output y is written back as y + U⁺·change. That is the least change of y
which gives each direction exactly its own remaining terms, and it leaves what is orthogonal to them all as it was.
"""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from bimpala.eigen.directions import Direction, action_weights, as_direction
from bimpala.eigen.layers import as_float64, bilinear_sites, find_gate, last_gate
from bimpala.eigen.spectrum import Spectrum, decompose
from bimpala.errors import InputError, check_range, choice
from bimpala.nn import Gate, GatedConv2d
from bimpala.nn.gates import Edit
from bimpala.nn.sites import Network, lacks
from bimpala.policies.contract import copy_network

Model = TypeVar("Model", bound=nn.Module)
Chosen = Sequence[int] | Tensor | np.ndarray
Mask = Bool[Tensor, "direction term"]
BASES = ("channels", "actions")
RANKINGS = ("size", "signed", "random")
_LEAST_SINGULAR_VALUE = 1e-4  # of unit directions; U⁺ multiplies the layer's rounding by its inverse


def keep(model: Model, site: str, direction: Direction, chosen: Chosen) -> Model:
    """A copy of the model in which the layer's output along each direction is only the chosen terms.

    Args:
        model: An agent, or any module that holds a bilinear layer.
        site: The layer's name in the model, or "" if the model is the layer.
        direction: One direction, or a linearly independent batch, as for `as_direction`.
        chosen: Indices into each direction's spectrum, or a boolean mask shaped like its `values`.
    """
    return _edited(model, site, direction, chosen, keeping=True)


def remove(model: Model, site: str, direction: Direction, chosen: Chosen) -> Model:
    """A copy of the model in which the layer's output along each direction lacks the chosen terms.

    Args:
        model: An agent, or any module that holds a bilinear layer.
        site: The layer's name in the model, or "" if the model is the layer.
        direction: One direction, or a linearly independent batch, as for `as_direction`.
        chosen: Indices into each direction's spectrum, or a boolean mask shaped like its `values`.
    """
    return _edited(model, site, direction, chosen, keeping=False)


def truncate(
    model: Model,
    k: int,
    *,
    basis: str = "channels",
    sites: str | Sequence[str] | None = None,
    rank_by: str = "size",
    centred: bool = False,
    seed: int = 0,
) -> Model:
    """A copy of the model with only the top k eigenfilters of each channel, or of each action.

    Args:
        model: An agent, or any module that holds a bilinear layer.
        k: How many terms to keep for each direction.
        basis: The directions to decompose: each of a layer's channels, or at fc each action's logit (actions). The
            second changes only the policy, and not the value.
        sites: The layers to edit: their names, "all" convolutions, or the "last" one. By default, all convolutions
            for channels, and fc for actions.
        rank_by: size (|λ|), signed (λ, the most positive first) or random (a control).
        centred: For actions, decompose each logit less their mean, so that no term is spent on what all actions share.
        seed: For the random ranking.
    """
    rank_by = choice("ranking", rank_by, RANKINGS)
    check_range("k", k, 0, 10**9)
    check_range("seed", seed, 0, 2**63)
    return Truncator(model, basis, sites, centred)(k, rank_by, seed)


class Truncator(Generic[Model]):
    """`truncate` with the decompositions done once, for a study that makes many copies."""

    def __init__(self, model: Model, basis: str | None, sites: str | Sequence[str] | None, centred: bool) -> None:
        self.model = model
        usual = "channels" if sites or _convolutions(model) else "actions"  # an MLP has no convolution
        self.basis = choice("basis", basis or usual, BASES)
        self.centred = centred
        if centred and self.basis != "actions":
            raise InputError("only the basis of actions can be centred")
        self.layers: dict[str, tuple[Tensor, Tensor, Spectrum]] = {}
        for site in _chosen_sites(model, self.basis, sites):
            if self.basis == "actions":
                directions, writes = _action_basis(model, site, centred)
            else:
                directions = writes = torch.eye(len(find_gate(model, site)[1].left.weight), dtype=torch.float64)
            self.layers[site] = directions, writes, decompose(model, site, directions)
        self.most_terms = max(spectra.values.shape[1] for _, _, spectra in self.layers.values())

    def __call__(self, k: int, rank_by: str, seed: int) -> Model:
        edited = copy_network(self.model)
        random = np.random.default_rng(seed)
        for site, (directions, writes, spectra) in self.layers.items():
            gate = find_gate(edited, site)[1]
            kept = _top(spectra.values, k, rank_by, random)
            if self.basis == "channels" and gate.edit is None:
                _refactor(gate, spectra, kept)
            else:
                _attach(gate, directions, writes, spectra, kept)
        return edited


def _action_basis(model: nn.Module, site: str, centred: bool) -> tuple[Tensor, Tensor]:
    """Each logit's direction, and how to write to it without changing another logit or the value."""
    rows = range(len(action_weights(model, 0)))
    directions = torch.stack([as_direction(model, site, action=row, centred=centred) for row in rows])
    heads: list[str | int] = [*rows] if lacks(model, "value") else [*rows, "value"]
    readings = torch.stack([as_direction(model, site, action=head) for head in heads])
    return directions, _writes(readings)[:, : len(rows)]


def _convolutions(model: nn.Module) -> list[str]:
    """The gated ones, in the order in which they run if the model has sites."""
    declared = [name for name, module in model.named_modules() if isinstance(module, GatedConv2d)]
    return [site for site in model.sites if site in declared] if isinstance(model, Network) else declared


def _chosen_sites(model: nn.Module, basis: str, sites: str | Sequence[str] | None) -> list[str]:
    """The exact names of the layers that `truncate` edits, in the model's order."""
    if sites is None:
        sites = "fc" if basis == "actions" else "all"
    groups = {"all": _convolutions(model), "last": _convolutions(model)[-1:]}
    words = [sites] if isinstance(sites, str) else sites
    names = {find_gate(model, site)[0] for word in words for site in groups.get(word.lower(), [word])}
    if basis == "actions" and names != {last_gate(model)}:
        raise InputError("actions read only fc linearly, so the basis of actions can edit no other layer")
    if not names:
        raise InputError("there is no layer to edit: name one in `sites`")
    return [site for site in bilinear_sites(model) if site in names]


def _edited(model: Model, site: str, direction: Direction, chosen: Chosen, keeping: bool) -> Model:
    directions = torch.atleast_2d(as_direction(model, site, direction))
    writes = _writes(directions)
    spectra = decompose(model, site, directions)
    mask = _mask(chosen, spectra.values.shape)
    edited = copy_network(model)
    _attach(find_gate(edited, site)[1], directions, writes, spectra, mask if keeping else ~mask)
    return edited


def _mask(chosen: Chosen, shape: torch.Size) -> Mask:
    given = chosen.cpu() if isinstance(chosen, Tensor) else torch.tensor(np.array(chosen))
    if given.dtype == torch.bool and given.shape in (shape, shape[1:]):
        return given.expand(shape)
    if given.dtype == torch.bool or given.ndim > 1 or (given.numel() and given.is_floating_point()):
        raise InputError(
            f"choose eigenfilters by a list of indices or a boolean mask of shape {list(shape)}, "
            f"not {given.dtype} {list(given.shape)}"
        )
    for index in given.flatten().tolist():
        check_range("an eigenfilter's index", index, 0, shape[1] - 1)
    return torch.isin(torch.arange(shape[1]), given.long()).expand(shape)


def _top(values: Float[Tensor, "direction term"], k: int, rank_by: str, random: np.random.Generator) -> Mask:
    if rank_by == "random":
        scores = torch.from_numpy(random.random(values.shape)) + (values != 0)  # a zero is no term to keep
    else:
        scores = values if rank_by == "signed" else values.abs()
    return scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < k


def _writes(directions: Float[Tensor, "direction out"]) -> Float[Tensor, "out direction"]:
    """U⁺: column j changes the reading along direction j by 1, and no other direction's."""
    lengths = directions.norm(dim=1).clamp(min=1e-300)
    units = directions / lengths[:, None]
    if len(units) > units.shape[1] or torch.linalg.svdvals(units)[-1] < _LEAST_SINGULAR_VALUE:
        raise InputError(
            f"these {len(units)} directions in {units.shape[1]} outputs are zero or (nearly) linearly dependent, "
            "so no layer can give each its own terms"
        )
    return torch.linalg.pinv(units) / lengths


def _attach(
    gate: Gate,
    directions: Float[Tensor, "direction out"],
    writes: Float[Tensor, "out direction"],
    spectra: Spectrum,
    kept: Mask,
) -> None:
    """Subtract the terms that go; or, where fewer stay, subtract the whole reading and add those."""
    rebuilt = kept.sum(dim=1) < (~kept).sum(dim=1)
    stored = (kept == rebuilt[:, None]) & (spectra.values != 0)
    signed = spectra.values * torch.where(rebuilt, 1, -1)[:, None]
    readout = torch.eye(len(writes), dtype=torch.float64) if gate.edit is None else as_float64(gate.edit.mix)
    readout = readout - writes[:, rebuilt] @ directions[rebuilt] @ readout
    mix = torch.cat([readout, writes[:, stored.nonzero()[:, 0]] * signed[stored]], dim=1)
    weight = gate.left.weight
    filters, offsets = spectra.filters[stored].to(weight), spectra.offsets[stored].to(weight)
    if gate.edit is not None:
        filters, offsets = torch.cat([gate.edit.filters, filters]), torch.cat([gate.edit.offsets, offsets])
    gate.edit = Edit(filters.detach(), offsets.detach(), mix.to(weight)).train(gate.training)


@torch.no_grad()
def _refactor(gate: Gate, channels: Spectrum, kept: Mask) -> None:
    """A channel has at most one term of each sign, and a² − b² = (a + b)(a − b): it is a plain gate again."""
    roots = channels.values.abs().sqrt() * kept
    for half, scales in ((gate.left, roots), (gate.right, roots * channels.values.sign())):
        assert half is not None
        half.weight = nn.Parameter(torch.einsum("ct,ct...->c...", scales, channels.filters).to(half.weight))
        if half.bias is not None:
            half.bias = nn.Parameter((scales * channels.offsets).sum(dim=1).to(half.bias))
