"""Gated layers: σ(left(x)) ⊙ right(x). A bilinear layer has no σ; the ReLU baseline has no `right`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.errors import InputError, choice

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: x,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "silu": F.silu,
}


class Stacked(nn.Module):
    """Applies a gate's stacked weights as one map. It is a module so that a hook can see both halves."""

    def forward(self, x: Tensor, weight: Float[Tensor, "out ..."], bias: Float[Tensor, " out"] | None) -> Tensor:
        if weight.ndim == 2:
            return F.linear(x, weight, bias)
        return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)


class Gate(nn.Module):
    """What `GatedLinear` and `GatedConv2d` share. `left` and `right` hold the weights, but run as one map."""

    def __init__(self, make: Callable[[], nn.Linear | nn.Conv2d], gate: str) -> None:
        super().__init__()
        self.kind = choice("gate", gate, ACTIVATIONS)
        self.left = make()
        self.right = None if self.kind == "relu" else make()
        self.stacked = Stacked()

    def forward(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.kind]
        if self.right is None:
            return activation(self.stacked(x, self.left.weight, self.left.bias))
        weight = torch.cat([self.left.weight, self.right.weight])
        bias = (
            None if self.left.bias is None or self.right.bias is None else torch.cat([self.left.bias, self.right.bias])
        )
        left, right = self.stacked(x, weight, bias).chunk(2, dim=-1 if weight.ndim == 2 else -3)
        return activation(left) * right

    def extra_repr(self) -> str:
        return self.kind


class GatedLinear(Gate):
    """A gated fully connected layer, [..., inputs] → [..., outputs]."""

    def __init__(self, inputs: int, outputs: int, *, gate: str = "bilinear", bias: bool = False) -> None:
        super().__init__(lambda: nn.Linear(inputs, outputs, bias=bias), gate)


class GatedConv2d(Gate):
    """A gated convolution that keeps the image's size, [B, inputs, h, w] → [B, outputs, h, w]."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 3, *, gate: str = "bilinear", bias: bool = False
    ) -> None:
        if kernel < 1 or kernel % 2 == 0:
            raise InputError(f"kernel must be odd and positive, not {kernel}")
        super().__init__(lambda: nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias), gate)
