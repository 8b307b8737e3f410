"""Dense quadratic forms. Along a direction u, a layer is u·layer(x) = xᵀQx with Q = sym(Lᵀ diag(u) R).

x is a patch flattened as (channel, row, column), followed by a 1 if the layer has biases.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.eigen.directions import Direction, as_direction
from bimpala.eigen.layers import check_size, factors, find_gate


def quadratic_form(model: nn.Module, site: str, direction: Direction) -> Float[Tensor, "*direction patch patch"]:
    """The symmetric Q of each direction, in float64. `decompose` never needs it.

    Args:
        model: An agent, or any module that holds a bilinear layer.
        site: The layer's name in the model, or "" if the model is the layer.
        direction: One direction or a batch, as for `as_direction`.
    """
    layer = factors(find_gate(model, site)[1])
    weights = as_direction(model, site, direction) @ layer.readout
    products, patch = layer.left.shape
    check_size("these quadratic forms", weights.shape[:-1].numel() * patch * max(patch, products))
    return symmetric_form(layer.left, layer.right, weights)


def interaction_tensor(model: nn.Module, site: str) -> Float[Tensor, "out patch patch"]:
    """The symmetric B with `layer(x)[c] == x @ B[c] @ x`, in float64.

    Args:
        model: An agent, or any module that holds a bilinear layer.
        site: The layer's name in the model, or "" if the model is the layer.
    """
    return quadratic_form(model, site, torch.eye(len(find_gate(model, site)[1].left.weight)))


def symmetric_form(
    left: Float[Tensor, "... product n"], right: Float[Tensor, "... product n"], weights: Float[Tensor, "... product"]
) -> Float[Tensor, "... n n"]:
    form = (left * weights[..., None]).mT @ right
    return (form + form.mT).div_(2)
