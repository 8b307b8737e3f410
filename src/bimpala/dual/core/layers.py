"""Linear layers, convolutions and gates as one kind of thing: a linear map from keys x, with errors e = ∂loss/∂output.

The gradient of its weight is Σᵢ eᵢxᵢᵀ, summed over positions for a convolution. A bias is an input of 1, and a gate is
its two halves stacked.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from bimpala.errors import InputError, choice
from bimpala.nn import Gate
from bimpala.nn.symmetry import Tie, tied_mean

Weights = dict[str, Tensor]  # by parameter, such as "fc.left.weight"
Keys = Float[Tensor, "sample ..."]
Errors = Float[Tensor, "sample ..."]
_CHUNK_VALUES = 2**21  # work on about this many values at a time, so that they stay in the cache


@dataclass(frozen=True)
class Layer:
    """A layer's geometry, as plain data.

    Attributes:
        parts: The names of the modules whose weights are stacked: the layer's own, or a gate's halves.
        conv: For a convolution: kernel, stride, dilation, groups, and padding with its mode.
        tie: Which weights share the mean of their gradients, in a symmetric agent.
    """

    name: str
    parts: list[str]
    bias: bool
    conv: dict[str, Any] | None
    tie: Tie | None = None

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("weight", "bias") if self.bias else ("weight",)

    @cached_property
    def parameters(self) -> list[str]:
        return [f"{part}.{kind}" for kind in self.kinds for part in self.parts]

    @property
    def axis(self) -> int:
        """Where the outputs lie in errors."""
        return -1 if self.conv is None else 1

    def stack(self, tensors: Mapping[str, Tensor], dim: int = 0) -> tuple[Tensor, Tensor | None]:
        """The parts' weights as one, and their biases as one. With one part, they are the tensors given."""
        if len(self.parts) == 1:
            return tensors[self.parameters[0]], tensors[self.parameters[1]] if self.bias else None
        weight, *bias = (torch.cat([tensors[f"{part}.{kind}"] for part in self.parts], dim) for kind in self.kinds)
        return weight, bias[0] if bias else None

    def apply(self, keys: Keys, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.conv is None:
            return F.linear(keys, weight, bias)
        keys, options = self._padded(keys)
        return F.conv2d(keys, weight, bias, **options)

    def gradient(self, keys: Keys, errors: Errors) -> Weights:
        """Σᵢ eᵢxᵢᵀ, as the optimiser gets it."""
        return self.tied(self._summed(keys, errors), dim=0)

    def tied(self, gradients: Weights, dim: int) -> Weights:
        """This layer's gradients, of which tied weights share the mean. Its outputs lie along `dim`."""
        own = {name: gradients[name] for name in self.parameters}
        if self.tie is None:
            return own
        return {name: tied_mean(x.flatten(0, dim), self.tie).reshape(x.shape) for name, x in own.items()}

    def _summed(self, keys: Keys, errors: Errors) -> Weights:
        if self.conv is None:
            errors = errors.flatten(0, -2)
            return self.unstack(errors.T @ keys.flatten(0, -2), errors.sum(0) if self.bias else None, dim=0)
        keys, options = self._padded(keys)
        shape = (errors.shape[1], keys.shape[1] // self.conv["groups"], *self.conv["kernel"])
        weight = conv2d_weight(keys, shape, errors, **options)
        return self.unstack(weight, errors.sum((0, 2, 3)) if self.bias else None, dim=0)

    def sample_gradients(self, keys: Keys, errors: Errors) -> Weights:
        """eᵢxᵢᵀ for each sample i, along a new first axis."""
        if self.conv is None:
            keys, errors = (x.reshape(len(x), -1, x.shape[-1]) for x in (keys, errors))
            return self.unstack(errors.mT @ keys, errors.sum(1) if self.bias else None, dim=1)
        # Patches as a strided view, copied once: several times faster than unfold, or a grouped convolution.
        patches = rearrange(self._pad(keys), "n c h w -> n h w c").contiguous()
        for axis in (0, 1):
            side, stride, dilation = (self.conv[key][axis] for key in ("kernel", "stride", "dilation"))
            patches = patches.unfold(1 + axis, dilation * (side - 1) + 1, stride)[..., ::dilation]
        groups, (height, _) = self.conv["groups"], self.conv["kernel"]
        patches = rearrange(patches, "n h w (g c) i j -> n g (h w) (i j c)", g=groups)
        weight = rearrange(errors, "n (g o) h w -> n g o (h w)", g=groups) @ patches
        weight = rearrange(weight, "n g o (i j c) -> n (g o) c i j", i=height, c=keys.shape[1] // groups)
        return self.unstack(weight, errors.sum((2, 3)) if self.bias else None, dim=1)

    def scores(self, keys: Keys, errors: Errors, maps: Weights) -> Float[Tensor, "query sample"]:
        """eᵢᵀ S xᵢ, for each query's S."""
        if self.conv is None:
            weight, bias = self.stack(maps, dim=1)
            mapped = weight @ keys.flatten(0, -2).T
            mapped = mapped if bias is None else mapped.add_(bias[..., None])
            return (mapped * errors.flatten(0, -2).T).reshape(*weight.shape[:2], len(keys), -1).sum((1, 3))
        if len(maps[self.parameters[0]]) == 1:
            return self.scores_by_position(keys, errors, maps).sum((2, 3))
        # Forming each sample's gradient costs the same for any number of queries.
        scores = []
        for x, e in self._chunks(keys, errors, keys[0].numel() * self.conv["kernel"][0] * self.conv["kernel"][1]):
            gradients = self.sample_gradients(x, e)
            scores.append(sum(maps[name].flatten(1) @ gradients[name].flatten(1).T for name in gradients))
        return torch.cat(scores, dim=1)  # type: ignore[arg-type]

    def scores_by_position(self, keys: Keys, errors: Errors, maps: Weights) -> Float[Tensor, "query sample h w"]:
        """A convolution's `scores`, before the sum over positions."""
        weights, biases = self.stack(maps, dim=1)
        scores = []
        for q, weight in enumerate(weights):
            bias = None if biases is None else biases[q]
            chunks = self._chunks(keys, errors, errors[0].numel())
            scores.append(torch.cat([(self.apply(x, weight, bias) * e).sum(1) for x, e in chunks]))
        return torch.stack(scores)

    def _chunks(self, keys: Keys, errors: Errors, values_each: int) -> "zip[tuple[Keys, Errors]]":
        size = max(1, _CHUNK_VALUES // values_each)
        return zip(keys.split(size), errors.split(size), strict=True)

    def unstack(self, weight: Tensor, bias: Tensor | None, dim: int) -> Weights:
        pieces = [piece for whole in (weight, bias) if whole is not None for piece in whole.chunk(len(self.parts), dim)]
        return dict(zip(self.parameters, pieces, strict=True))

    def _pad(self, keys: Keys) -> Keys:
        assert self.conv is not None
        return F.pad(keys, self.conv["padding"], self.conv["mode"].replace("zeros", "constant"))

    def _padded(self, keys: Keys) -> tuple[Keys, dict[str, Any]]:
        """Keys and options for conv2d, which can itself pad only evenly and with zeros."""
        assert self.conv is not None
        options = {key: self.conv[key] for key in ("stride", "dilation", "groups")}
        left, right, top, bottom = self.conv["padding"]
        if self.conv["mode"] == "zeros" and (left, top) == (right, bottom):
            return keys, options | {"padding": (top, left)}
        return self._pad(keys), options


@dataclass(frozen=True)
class Site:
    """A layer in a live model: the module that it is, the one that applies its map, and its parameters."""

    layer: Layer
    module: nn.Module
    mapper: nn.Module
    parameters: Weights


def sites(model: nn.Module) -> dict[str, nn.Module]:
    """A model's linear layers, convolutions and gates. Those under `network.` go without that prefix."""
    found: dict[str, nn.Module] = {}
    halves = {half for gate in model.modules() if isinstance(gate, Gate) for half in gate.children()}
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, nn.Linear | nn.Conv2d | Gate) and module not in halves:
            short = name.removeprefix("network.")
            found[(name if short in modules else short).replace("_orig_mod.", "")] = module
    return found


def _padding(conv: nn.Conv2d, axis: int) -> tuple[int, int]:
    if not isinstance(conv.padding, str):
        return conv.padding[axis], conv.padding[axis]
    total = conv.dilation[axis] * (conv.kernel_size[axis] - 1) * (conv.padding == "same")
    return total // 2, total - total // 2


def find(model: nn.Module, name: str) -> Site:
    known = sites(model)
    name = choice("layer with weights", name, known)
    module = known[name]
    if isinstance(module, Gate) and module.edit is not None:
        raise InputError(f"{name} has edited eigenfilters, which the dual form does not cover")
    halves = {".left": module.left, ".right": module.right} if isinstance(module, Gate) else {"": module}
    parts = {name + suffix: half for suffix, half in halves.items() if half is not None}
    first = next(iter(parts.values()))
    conv = None
    if isinstance(first, nn.Conv2d):
        conv = {
            "kernel": list(first.kernel_size),
            "stride": list(first.stride),
            "dilation": list(first.dilation),
            "groups": first.groups,
            "padding": [side for axis in (1, 0) for side in _padding(first, axis)],  # in F.pad's order
            "mode": first.padding_mode,
        }
    layer = Layer(name, list(parts), first.bias is not None, conv, getattr(module, "tie", None))
    parameters = {f"{part}.{kind}": getattr(half, kind) for part, half in parts.items() for kind in layer.kinds}
    owners = [p for owner in model.modules() for p in owner.parameters(recurse=False)]
    for parameter in parameters.values():
        if sum(parameter is p for p in owners) != 1:
            raise InputError(f"{name} has shared or reparametrised weights, which the dual form does not cover")
    return Site(layer, module, module.stacked if isinstance(module, Gate) else module, parameters)
