"""Gated layers: σ(left(x)) ⊙ right(x). A bilinear layer has no σ; the ReLU baseline has no `right`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.errors import InputError, choice
from bimpala.nn.symmetry import Tie, with_tied_gradient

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


class Edit(nn.Module):
    """What `bimpala.eigen` adds to a gate whose output y it edits: y ↦ mix · [y; (filters∗x + offsets)²]."""

    def __init__(self, filters: Float[Tensor, "term ..."], offsets: Tensor, mix: Float[Tensor, "out all"]) -> None:
        super().__init__()
        self.filters, self.offsets, self.mix = nn.Parameter(filters), nn.Parameter(offsets), nn.Parameter(mix)
        self.stacked = Stacked()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        linear = self.filters.ndim == 2
        if len(self.filters):
            y = torch.cat([y, self.stacked(x, self.filters, self.offsets).square()], dim=-1 if linear else -3)
        return self.stacked(y, self.mix if linear else self.mix[..., None, None], None)


class Gate(nn.Module):
    """What `GatedLinear` and `GatedConv2d` share. `left` and `right` hold the weights, but run as one map."""

    tie: Tie | None = None

    def __init__(self, make: Callable[[], nn.Linear | nn.Conv2d], gate: str) -> None:
        super().__init__()
        self.kind = choice("gate", gate, ACTIVATIONS)
        self.left = make()
        self.right = None if self.kind == "relu" else make()
        self.stacked = Stacked()
        self.edit: Edit | None = None

    def forward(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.kind]
        if self.right is None:
            return activation(self._mapped(x, self.left.weight, self.left.bias))
        weight = torch.cat([self.left.weight, self.right.weight])
        bias = (
            None if self.left.bias is None or self.right.bias is None else torch.cat([self.left.bias, self.right.bias])
        )
        left, right = self._mapped(x, weight, bias).chunk(2, dim=-1 if weight.ndim == 2 else -3)
        y = activation(left) * right
        return y if self.edit is None else self.edit(x, y)

    def _mapped(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.stacked(x, with_tied_gradient(weight, self.tie), with_tied_gradient(bias, self.tie))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Only the weights say that a gate was edited, so make room for the edit before torch fills it.
        if self.kind == "bilinear" and (filters := state_dict.get(f"{prefix}edit.filters")) is not None:
            self._make_room(terms=filters.numel() // self.left.weight.shape[1:].numel())
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _make_room(self, terms: int) -> None:
        if self.edit is not None and len(self.edit.filters) == terms:
            return  # an optimiser or a CUDA graph may hold these very parameters
        outputs, *patch = self.left.weight.shape
        zeros = self.left.weight.new_zeros
        self.edit = Edit(zeros(terms, *patch), zeros(terms), zeros(outputs, outputs + terms))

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
