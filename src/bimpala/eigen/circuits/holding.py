"""Holding a network's normalising factors at their values on this frame, which makes each normalisation linear.

Whatever the network divides by is held. Torch's own norm layers hide their division, so they are written out here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DIVISIONS = ("div", "div_", "divide", "true_divide")
_INVERSES = ("rsqrt", "reciprocal", "__rdiv__")


class Holding(TorchFunctionMode):
    """Within this, outputs are as usual, but no gradient passes through a divisor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in _DIVISIONS and torch.is_tensor(args[-1]):
            args = (*args[:-1], args[-1].detach())
        output = _NORMS.get(function, function)(*args, **(kwargs or {}))
        return output.detach() if name in _INVERSES else output


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    squares = x.detach().square().mean(dim=tuple(range(-len(shape), 0)), keepdim=True)
    eps = torch.finfo(torch.float32).eps if eps is None else eps  # as in the float32 network of which this is a copy
    return _affine(x * (squares + eps).rsqrt(), weight, None)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    centred = x - x.mean(dim=tuple(range(-len(shape), 0)), keepdim=True)
    return _affine(_rms_norm(centred, shape, None, eps), weight, bias)


def _group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    standard = _layer_norm(grouped, grouped.shape[2:], None, None, eps).view(x.shape)
    return _affine(standard.movedim(1, -1), weight, bias).movedim(-1, 1)


def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any
) -> Tensor:
    """In eval mode it is linear already, but torch gives no gradient by the running mean, which is one more bias."""
    return _affine((x.movedim(1, -1) - mean) * (variance + eps).rsqrt(), weight, bias).movedim(-1, 1)


def _normalize(x: Tensor, p: float, dim: int, eps: float, **_: Any) -> Tensor:
    return x / x.detach().norm(p, dim, keepdim=True).clamp(min=eps)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


_NORMS: dict[Any, Callable[..., Tensor]] = {
    F.rms_norm: _rms_norm,
    F.layer_norm: _layer_norm,
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    F.normalize: _normalize,
}
