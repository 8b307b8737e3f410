"""Spectra: u·layer(X) = Σᵢ λᵢ (fᵢ∗X + oᵢ)², with orthonormal eigenfilters (fᵢ, oᵢ).

The form of m products lies in the span of their 2m weight rows. So one QR of those rows turns each direction into a
2m × 2m problem, and the dense form is never built.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from bimpala import viz
from bimpala.display import Parts, Shown, Table
from bimpala.eigen.directions import Direction, as_direction
from bimpala.eigen.forms import symmetric_form
from bimpala.eigen.layers import Factors, as_float64, check_size, factors, find_gate
from bimpala.errors import InputError, check_range

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_LISTED = 8


@dataclass(frozen=True)
class Spectrum(Shown):
    """The eigenfilters of one direction, or of a batch, by falling |λ|. All is float64, on the CPU.

    Attributes:
        values: The eigenvalues λ. There are two for each output that the direction uses, or as many as a patch has
            numbers if that is fewer. All others are zero, and left out.
        filters: [*direction, term, C, K, K], or [*direction, term, inputs]. The largest entry of each, its offset
            included, is positive.
        offsets: Each filter's bias; zero if the layer has none.
    """

    values: Float[Tensor, "*direction term"]
    filters: Float[Tensor, "..."]
    offsets: Float[Tensor, "*direction term"]

    def __getitem__(self, direction: int) -> "Spectrum":
        """The spectrum of one direction of a batch."""
        if self.values.ndim == 1:
            raise InputError("this spectrum has one direction; index its values, filters or offsets instead")
        return Spectrum(self.values[direction], self.filters[direction], self.offsets[direction])

    def top(self, k: int) -> "Spectrum":
        """Each direction's k eigenfilters of largest |λ|, or all if it has fewer."""
        check_range("k", k, 1, 10**9)
        first = (slice(None),) * (self.values.ndim - 1) + (slice(k),)
        return Spectrum(self.values[first], self.filters[first], self.offsets[first])

    @property
    def rank(self) -> Int[Tensor, "*direction"]:
        """How many |λ| exceed 2⁻²³ of the largest. Float32 weights leave a removed term smaller, but not zero."""
        sizes = self.values.abs()
        return (sizes > torch.finfo(torch.float32).eps * sizes[..., :1]).sum(dim=-1)

    @property
    def effective_rank(self) -> Float[Tensor, "*direction"]:
        """exp of the entropy of |λ| / Σ|λ|: n for n eigenvalues of one size, and 0 if all are zero."""
        return effective_rank(self.values)

    def activations(self, x: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch ..."]:
        """fᵢ∗x + oᵢ on the input x of `layer_input`: [batch, *direction, term], then [h, w] for a convolution."""
        if not self.filters.numel():
            raise InputError("a loaded spectrum has only its eigenvalues: the filters are in spectrum.safetensors")
        filters = self.filters.flatten(0, self.values.ndim - 1)
        offsets = self.offsets.flatten()
        linear = filters.ndim == 2
        inputs = filters.shape[1]
        if not (torch.is_tensor(x) and x.is_floating_point() and x.ndim == filters.ndim and x.shape[1] == inputs):
            raise InputError(
                f"these filters read their layer's input, a float tensor [batch, {inputs}{'' if linear else ', h, w'}]"
                f", not {x.dtype} {list(x.shape)}; `layer_input` gives it for frames"
            )
        check_size("these activations", len(x) * len(filters) * x.shape[2:].numel())
        x = as_float64(x)
        flat = F.linear(x, filters, offsets) if linear else F.conv2d(x, filters, offsets, padding=filters.shape[2] // 2)
        return flat.unflatten(1, self.values.shape)

    def contributions(self, x: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch ..."]:
        """λᵢ (fᵢ∗x + oᵢ)². Summed over terms, they are the layer's output along the direction."""
        squares = self.activations(x).square_()
        return squares.mul_(self.values if x.ndim == 2 else self.values[..., None, None])

    def summary(self) -> Parts:
        term = "eigenvector" if self.filters.ndim == self.values.ndim + 1 else "eigenfilter"
        terms = f"{self.values.shape[-1]:,} {term}s of shape {list(self.filters.shape[self.values.ndim :])}"
        if self.values.ndim == 1:
            yield largest_values(terms, term, self.values.tolist(), _LISTED)
            yield f"Rank {self.rank}; effective rank {self.effective_rank:.1f}."
            return
        rows = [
            (i, f"{self.values[i, 0]:+.4g}", int(self.rank[i]), f"{self.effective_rank[i]:.1f}")
            for i in range(min(len(self.values), _LISTED))
        ]
        yield Table(
            f"{len(self.values):,} directions, each with {terms}", ("direction", "λ₀", "rank", "effective rank"), rows
        )
        if len(self.values) > _LISTED:
            yield f"These are the first {_LISTED}: table() has all, and spectrum[i] is one."

    def table(self) -> "DataFrame":
        """A row for each term: its `value` λ, and the `share` of Σ|λ| that it and those before it hold."""
        import pandas as pd

        if self.values.ndim == 1:
            return eigenvalue_table(self.values.tolist())
        tables = dict(enumerate(map(eigenvalue_table, self.values.tolist())))
        return pd.concat(tables, names=["direction"]).reset_index("direction").reset_index(drop=True)

    def plot(self) -> "Figure":
        """The eigenvalues, and how quickly they add up. Of a batch, the first eight directions'."""
        if self.values.ndim == 1:
            return viz.plot_spectra({"eigenvalues": self})
        count = len(self.values)
        return viz.plot_spectra({f"direction {i} of {count}": self[i] for i in range(min(count, _LISTED))})


def largest_values(title: str, term: str, values: Sequence[float], count: int) -> Table:
    shares = _shares(values)
    rows = [(i, f"{value:+.4g}", f"{shares[i]:.1%}") for i, value in enumerate(values[:count])]
    return Table(title, (term, "λ", "share of Σ|λ| so far"), rows)


def eigenvalue_table(values: Sequence[float]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame({"term": range(len(values)), "value": values, "share": _shares(values)})


def _shares(values: Sequence[float]) -> Float[np.ndarray, " term"]:
    sizes = np.abs(values)
    return sizes.cumsum() / (sizes.sum() or 1)


def decompose(
    model: nn.Module,
    site: str,
    direction: Direction | None = None,
    *,
    action: str | int | None = None,
    channel: int | None = None,
    centred: bool = False,
) -> Spectrum:
    """The spectrum of a bilinear layer along a direction, or along each of a batch.

    >>> from bimpala import load
    >>> spectrum = decompose(load("maze"), "stage1.block0.gate", channel=3)
    >>> spectrum.values.shape, spectrum.filters.shape
    (torch.Size([2]), torch.Size([2, 32, 3, 3]))

    Args:
        model: An agent, or any module that holds a `GatedConv2d` or `GatedLinear`.
        site: The layer's name in the model, or "" if the model is the layer.
        direction: A name, a file, a vector or a batch, as for `as_direction`. Or else give `action` or `channel`.
        action: An action's name or number, or "value".
        channel: The number of one of the layer's outputs.
        centred: For actions, subtract the mean of all the policy head's rows, on which no policy depends.
    """
    layer = factors(find_gate(model, site)[1])
    directions = as_direction(model, site, direction, action=action, channel=channel, centred=centred)
    rows, weights = _used_products(layer, directions)
    basis, coordinates = _qr(rows.mT)
    values, vectors = torch.linalg.eigh(_reduced_forms(coordinates, weights))
    values, order = _tidy(values, coordinates, weights)
    filters = vectors.mT.take_along_dim(order[..., None], dim=1) @ basis.mT
    filters *= torch.where(filters.amax(dim=2) >= -filters.amin(dim=2), 1, -1)[..., None]
    size = layer.filter_shape.numel()
    spectra = Spectrum(values, filters[..., :size].unflatten(2, layer.filter_shape), filters[..., size:].sum(dim=2))
    return spectra if directions.ndim == 2 else spectra[0]


def eigenvalues(model: nn.Module, site: str, direction: Direction) -> Float[Tensor, "*direction term"]:
    """`decompose(...).values`, without the cost of the filters."""
    directions = as_direction(model, site, direction)
    rows, weights = _used_products(factors(find_gate(model, site)[1]), directions)
    _, coordinates = _qr(rows.mT)
    values, _ = _tidy(torch.linalg.eigvalsh(_reduced_forms(coordinates, weights)), coordinates, weights)
    return values if directions.ndim == 2 else values[0]


def effective_rank(values: Float[Tensor, "... term"]) -> Float[Tensor, "..."]:
    """exp of the entropy of |λ| / Σ|λ|.

    >>> effective_rank(torch.tensor([[3.0, -3.0, 0.0], [0.0, 0.0, 0.0]]))
    tensor([2., 0.])
    """
    total = values.abs().sum(dim=-1, keepdim=True)
    return torch.special.entr(values.abs() / total).sum(dim=-1).exp().where(total[..., 0] > 0, 0)


def overlap(first: Spectrum, second: Spectrum) -> Float[Tensor, "..."]:
    """|cosine| between each eigenfilter of `first` and each of `second`: [*first.values.shape, *second.values.shape].

    A filter's sign means nothing, so it is dropped. Offsets count as one more entry.

    Args:
        first: A spectrum, of one direction or a batch.
        second: Another, whose filters have the same shape.
    """
    shapes = [list(spectrum.filters.shape[spectrum.values.ndim :]) for spectrum in (first, second)]
    if shapes[0] != shapes[1]:
        raise InputError(f"filters of shapes {shapes[0]} and {shapes[1]} cannot be compared")
    check_size("this overlap", first.values.numel() * second.values.numel())
    a, b = (torch.cat([s.filters.flatten(s.values.ndim), s.offsets[..., None]], dim=-1) for s in (first, second))
    return torch.inner(a, b).abs_().clamp_(max=1)


def _used_products(
    layer: Factors, directions: Float[Tensor, "... out"]
) -> tuple[Float[Tensor, "... row patch"], Float[Tensor, "direction product"]]:
    """The left and then the right rows of the products that the directions weigh, and those weights."""
    weights = torch.atleast_2d(directions) @ layer.readout
    used = weights != 0
    patch = layer.left.shape[1]
    most = max(int(used.sum(dim=1).max()), 1)
    check_size("these spectra", len(weights) * 2 * most * patch)
    if int(used.any(dim=0).sum()) == most:  # one set of rows serves all directions, and so does one QR
        chosen = used.any(dim=0).nonzero()[:, 0]
        weights = weights[:, chosen]
    else:
        chosen = used.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
        weights = weights.gather(1, chosen)
    return torch.cat([layer.left[chosen], layer.right[chosen]], dim=-2), weights


def _qr(columns: Float[Tensor, "... patch row"]) -> tuple[Tensor, Tensor]:
    """By Cholesky, which is several times faster; by reflections if the columns are too dependent for that."""
    patch, count = columns.shape[-2:]
    if count <= patch:
        triangle, failed = torch.linalg.cholesky_ex(columns.mT @ columns, upper=True)
        basis = torch.linalg.solve_triangular(triangle, columns, upper=True, left=False)
        if not failed.any() and (basis.mT @ basis - torch.eye(count)).abs().max() < 1e-13:
            return basis, triangle
    return torch.linalg.qr(columns)


def _reduced_forms(
    coordinates: Float[Tensor, "... term row"], weights: Float[Tensor, "direction product"]
) -> Float[Tensor, "direction term term"]:
    left, right = coordinates.mT.chunk(2, dim=-2)
    return symmetric_form(left, right, weights)


def _tidy(
    rising: Float[Tensor, "direction term"], coordinates: Float[Tensor, "... term row"], weights: Tensor
) -> tuple[Float[Tensor, "direction term"], Tensor]:
    """Zero what is only rounding and sort by |λ|, the positive one first in a tie. Also returns the order."""
    left, right = coordinates.norm(dim=-2).chunk(2, dim=-1)
    rounding = 16 * torch.finfo(torch.float64).eps * (weights.abs() * left * right).sum(dim=1, keepdim=True)
    values = rising.where(rising.abs() > rounding, 0)
    order = (values.abs() + rounding * (values > 0)).argsort(dim=1, descending=True, stable=True)
    return values.gather(1, order), order
