"""A model's bilinear layers, as plain matrices: layer(x) = readout · ((left x) ⊙ (right x)).

x is a flattened input patch. A bias is one more input, fixed at 1, and comes last.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.errors import InputError, choice
from bimpala.nn import Gate
from bimpala.nn.sites import lacks, part

MAX_NUMBERS = 2**28  # 2 GiB of float64 in one result


@dataclass(frozen=True)
class Factors:
    """A layer's weights, in float64 on the CPU. Unless the layer was edited, `readout` is the identity."""

    left: Float[Tensor, "product patch"]
    right: Float[Tensor, "product patch"]
    readout: Float[Tensor, "out product"]
    filter_shape: torch.Size


def bilinear_sites(model: nn.Module) -> list[str]:
    """The names of a model's bilinear layers, in the order in which it declares them.

    Args:
        model: Any module.
    """
    return [name for name, gate in model.named_modules() if isinstance(gate, Gate) and gate.kind == "bilinear"]


def last_gate(model: nn.Module) -> str | None:
    """The bilinear layer that the heads read directly, if there is one: an agent's `fc`."""
    return None if lacks(model, "fc") or part(model, "fc") not in bilinear_sites(model) else part(model, "fc")


def find_gate(model: nn.Module, site: str) -> tuple[str, Gate]:
    """The bilinear layer that `site` spells, with its exact name. The name "" is the model itself."""
    gates = {name: module for name, module in model.named_modules() if isinstance(module, Gate)}
    if not gates:
        raise InputError(f"this {type(model).__name__} has no GatedConv2d or GatedLinear, so it has no eigenfilters")
    site = choice("gated layer", site if site in gates else part(model, site), gates)
    if (kind := gates[site].kind) != "bilinear":
        raise InputError(
            f"{site or 'this layer'} has a {kind} gate, so its output is not a quadratic form of its input "
            "and it has no eigenfilters; only bilinear layers do"
        )
    return site, gates[site]


def factors(gate: Gate) -> Factors:
    assert gate.right is not None, "find_gate gives only bilinear layers"
    biased = gate.left.bias is not None

    def rows(weight: Tensor, bias: Tensor | None) -> Float[Tensor, "row patch"]:
        flat = weight.flatten(1)
        return as_float64(torch.cat([flat, bias[:, None]], dim=1) if biased and bias is not None else flat)

    left, right = rows(gate.left.weight, gate.left.bias), rows(gate.right.weight, gate.right.bias)
    if gate.edit is None:
        check_size("this layer's readout", len(left) ** 2)
        readout = torch.eye(len(left), dtype=torch.float64)
    else:
        squared = rows(gate.edit.filters, gate.edit.offsets)
        left, right = torch.cat([left, squared]), torch.cat([right, squared])
        readout = as_float64(gate.edit.mix)
    if not (left.sum() + right.sum() + readout.sum()).isfinite():
        raise InputError("this layer has weights that are not finite")
    return Factors(left, right, readout, gate.left.weight.shape[1:])


def as_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def as_maps(values: Float[Tensor, "batch channel ..."]) -> Float[Tensor, "batch channel h w"]:
    """A fully connected layer has one place."""
    return values[..., None, None] if values.ndim == 2 else values


def check_size(what: str, numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise InputError(f"{what} would hold {numbers:,} numbers; the limit is {MAX_NUMBERS:,}")
