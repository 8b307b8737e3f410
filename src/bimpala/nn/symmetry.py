"""Weights that are tied under the eight turns and mirrorings of a square, so that one maze teaches all its images.

Channels come in fours, one for each of the moves left, down, up and right. Turning a maze turns every map, and passes
each channel's role to another of its four. A layer respects that if each weight equals its images: the weights whose
output, input and place in the kernel are its own, turned alike (Cohen and Welling, 2016).

A tied layer stores every weight, and computes what any layer does, so analyses read it as usual. Its weights begin
equal to their images, and stay so because each gets the mean of their gradients.
"""

import itertools
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

#: Which of a layer's channels come in fours. A stem's inputs do not, nor does the value. Kernels turn with the inputs.
Tie = Literal["outputs", "inputs", "both"]
_MOVES = ((0, -1), (1, 0), (-1, 0), (0, 1))  # left, down, up and right, as steps of row and column
_IMAGES: dict[tuple[int, int, int], Tensor] = {}  # torch.compile can read a dict, but it looks past functools.cache


def tied_mean(weight: Float[Tensor, "out ..."], tie: Tie) -> Float[Tensor, "out ..."]:
    """The mean of each entry's images, in a layer's weight or bias, or in a gradient of either."""
    return _over_images(weight, tie, images=8)


def tied_copy(weight: Float[Tensor, "out ..."], tie: Tie) -> Float[Tensor, "out ..."]:
    """With each entry replaced by the first of its images. Unlike their mean, that keeps the spread of new weights."""
    return _over_images(weight, tie, images=1)


def _over_images(weight: Tensor, tie: Tie, images: int) -> Tensor:
    outputs = 1 if tie == "inputs" else 4
    inputs = 1 if tie == "outputs" or weight.ndim == 1 else 4
    kernel = weight.shape[-1] if inputs == 4 and weight.ndim == 4 else 1
    groups = weight.reshape(len(weight) // outputs, outputs, -1, inputs * kernel**2).transpose(1, 2)
    chosen = _images(outputs, inputs, kernel)[:images].to(weight.device)
    mean = groups.flatten(2)[:, :, chosen].mean(dim=2)
    return mean.reshape(groups.shape).transpose(1, 2).reshape(weight.shape)


def _images(outputs: int, inputs: int, kernel: int) -> Int[Tensor, "8 entry"]:
    sizes = outputs, inputs, kernel
    if sizes not in _IMAGES:
        _IMAGES[sizes] = torch.from_numpy(_sorted_images(*sizes))
    return _IMAGES[sizes]


def _sorted_images(outputs: int, inputs: int, kernel: int) -> Int[np.ndarray, "8 entry"]:
    """Of each entry of [outputs, inputs, kernel²]. They are sorted, so that tied entries round their sums alike."""
    reach = range(-(kernel // 2), kernel // 2 + 1)
    axes: list[tuple[tuple[int, int], ...]] = [_MOVES if count == 4 else ((0, 0),) for count in (outputs, inputs)]
    axes.append(tuple(itertools.product(reach, reach)))
    entries = np.arange(outputs * inputs * kernel**2).reshape(outputs, inputs, kernel**2)
    images = []
    for down, across, order in itertools.product((1, -1), repeat=3):
        turned = [[steps.index((down * row, across * column)[::order]) for row, column in steps] for steps in axes]
        images.append(entries[np.ix_(*turned)].ravel())
    return np.sort(images, axis=0)


def with_tied_gradient(weight: Tensor | None, tie: Tie | None) -> Any:
    """The same numbers, through which the gradient comes back as its `tied_mean`."""
    if tie is None or weight is None or not (weight.requires_grad and torch.is_grad_enabled()):
        return weight
    return _TiedGradient.apply(weight, tie)


class _TiedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tie: Tie) -> Tensor:
        ctx.tie = tie
        return weight.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return tied_mean(gradients[0], ctx.tie), None


@torch.no_grad()
def tie_weights(layer: nn.Module, tie: Tie) -> None:
    """Make a layer's weights equal to their images, and have it keep them so. It is a gate, or one of those below."""
    setattr(layer, "tie", tie)  # noqa: B010 (nn.Module declares no such attribute)
    for weight in layer.parameters():
        if not weight.is_meta:
            weight.copy_(tied_copy(weight, tie))


class TiedLinear(nn.Linear):
    tie: Tie

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, with_tied_gradient(self.weight, self.tie), with_tied_gradient(self.bias, self.tie))


class TiedConv2d(nn.Conv2d):
    tie: Tie

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (with_tied_gradient(each, self.tie) for each in (self.weight, self.bias))
        return F.conv2d(x, weight, bias, self.stride, self.padding)
