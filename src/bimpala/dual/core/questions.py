"""Questions. Each is a function of the weights, with a gradient G such that a change ΔW moves it by ⟨G, ΔW⟩.

A question holds a batch of queries, and a private copy of the model whose weights it asks about.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from bimpala.dual.core.layers import Keys, Layer, Site, Weights, find, sites
from bimpala.dual.core.passes import (
    backpropagate,
    logits_and_value,
    not_linear,
    output_error,
    pass_through,
    private_copy,
)
from bimpala.errors import InputError, check_range
from bimpala.nn import Gate
from bimpala.nn.gates import ACTIVATIONS

MAX_QUERIES = 256
_ROUNDING = 1e-6  # of a value that was computed in float32
Values = Float[Tensor, " query"]


class Question(ABC):
    """What to attribute. Make one with `behaviour`, `decision`, `layer_output` or `eigenvalue`."""

    #: The layer input of each query, where there is one to compare training inputs with.
    keys: Keys | None = None
    #: Whether one gradient serves every step, so that the weights along the way are not needed.
    fixed = False

    def __init__(self, model: nn.Module, names: Sequence[str], labels: list[str]) -> None:
        check_range("the number of queries", len(labels), 1, MAX_QUERIES)
        self.model = private_copy(model)
        self.labels = labels
        self.sites = [find(self.model, name) for name in names]
        self.layers: list[Layer] = [site.layer for site in self.sites]
        self.state = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.weights = {name: weight.clone() for site in self.sites for name, weight in site.parameters.items()}

    @abstractmethod
    def value(self, weights: Weights) -> Values:
        """The quantity asked about, in float64."""

    @abstractmethod
    def identity(self) -> list[Tensor]:
        """With the weights, these tell this question from any other."""

    @abstractmethod
    def mean_gradient(self, first: Weights, last: Weights, tolerance: Values) -> Weights:
        """Each query's G, along a new first axis, for which ⟨G, last − first⟩ is its change to within `tolerance`."""

    def rows(self) -> Int[Tensor, " row"] | None:
        """The outputs that some query reads, if the others can be left out. In their rows every gradient is zero."""
        return None

    def stride(self, samples: int) -> int:
        """How many optimiser steps of this many samples share a gradient."""
        return 1

    def move(self, device: torch.device) -> None:  # noqa: B027 (most questions are too small to gain)
        """Work on this device from now on."""

    def measure(self, state: Weights) -> Values:
        """The quantity in a network with this whole state, where nothing is held fixed but the query itself."""
        return self.value(state)

    def statistics(self) -> Weights:
        """For a question about the whole network, its buffers, such as running means. `value` reads these very ones."""
        return {}

    def value_with(self, weights: Weights, statistics: Weights) -> Values:
        """The quantity with other `statistics` than the final ones."""
        own = self.statistics()
        final = {name: buffer.clone() for name, buffer in own.items()}
        try:
            for name, buffer in own.items():
                buffer.copy_(statistics[name])
            return self.value(weights)
        finally:
            for name, buffer in own.items():
                buffer.copy_(final[name])


class LayerOutput(Question):
    """u · layer(x), with the input x held at its final value."""

    fixed = True

    def __init__(self, model: nn.Module, site: str, inputs: Any, direction: Tensor, labels: list[str]) -> None:
        super().__init__(model, [site], labels)
        self.inputs = inputs
        self.direction = direction.double()
        self.keys, output = pass_through(self.model, self.sites[0], inputs)
        module = self.sites[0].module
        self.activation = ACTIVATIONS[module.kind if isinstance(module, Gate) else "bilinear"]
        if not output.isfinite().all():
            raise InputError(f"the output of {site} is not finite for these inputs")
        left, right = self._halves(self.weights)
        expected = self.activation(left) * right
        rounding = max(1e-3, 16 * torch.finfo(output.dtype).eps)
        if expected.shape != output.shape or (expected - output).norm() > rounding * expected.norm() + 1e-6:
            raise not_linear(site)

    def value(self, weights: Weights) -> Values:
        left, right = self._halves(weights)
        return (self.direction * self.activation(left) * right).flatten(1).sum(1)

    def mean_gradient(self, first: Weights, last: Weights, tolerance: Values) -> Weights:
        """Exact between these two sets of weights: Δ(ab) = Δa·b̄ + ā·Δb, and σ is replaced by its secant."""
        assert self.keys is not None
        (left0, right0), (left1, right1) = self._halves(first), self._halves(last)
        run = torch.where((left1 - left0).abs() < 1e-8, 1e-8, left1 - left0)
        secant = (self.activation(left0 + run) - self.activation(left0)) / ((left0 + run) - left0)
        halves = [secant * (right0 + right1) / 2, (self.activation(left0) + self.activation(left1)) / 2]
        layer = self.layers[0]
        errors = torch.cat([self.direction * half for half in halves[: len(layer.parts)]], layer.axis)
        return {name: gradient.float() for name, gradient in layer.sample_gradients(self.keys.double(), errors).items()}

    def measure(self, state: Weights) -> Values:
        with _holding(self.model, state, self.state):
            return (self.direction * pass_through(self.model, self.sites[0], self.inputs)[1]).flatten(1).sum(1)

    def identity(self) -> list[Tensor]:
        assert self.keys is not None
        return [self.keys, self.direction]

    def rows(self) -> Int[Tensor, " row"] | None:
        layer = self.layers[0]
        read = self.direction.movedim(layer.axis, 0).flatten(1).any(dim=1)
        grouped = layer.conv is not None and layer.conv["groups"] > 1
        return None if grouped or layer.tie or read.all() or not read.any() else read.nonzero()[:, 0]

    def _halves(self, weights: Weights) -> tuple[Tensor, Tensor | float]:
        assert self.keys is not None
        layer = self.layers[0]
        stacked = layer.stack({name: weights[name].cpu().double() for name in layer.parameters})
        left, *right = layer.apply(self.keys.double(), *stacked).chunk(len(layer.parts), layer.axis)
        return left, right[0] if right else 1.0


class Point(NamedTuple):
    """Some weights, with each query's value and gradient there."""

    weights: Weights
    values: Values
    gradient: Weights


class PathQuestion(Question):
    """A quantity whose gradient changes as training goes, so that it needs each step's weights."""

    #: How often a line may be halved.
    halvings = 0
    _start: Point | None = None

    @abstractmethod
    def point(self, weights: Weights) -> Point:
        """The gradients lie along a new first axis."""

    def mean_gradient(self, first: Weights, last: Weights, tolerance: Values) -> Weights:
        """By Simpson's rule along the straight line, which is halved for the queries whose change the rule misses."""
        end = self._start if self._start and self._start.weights is last else self.point(last)
        self._start = self.point(first)  # the next line ends where this one starts
        return self._along(self._start, end, tolerance, self.halvings)

    def _along(self, start: Point, end: Point, tolerance: Values, halvings: int) -> Weights:
        device = next(iter(start.gradient.values())).device
        a, b = ({name: point.weights[name].to(device) for name in self.weights} for point in (start, end))
        middle = self.point({name: (a[name] + b[name]) / 2 for name in a})
        mean = {k: start.gradient[k].add(middle.gradient[k], alpha=4).add_(end.gradient[k]).div_(6) for k in a}
        if not halvings:
            return mean
        change = sum((mean[k].flatten(1) @ (b[k] - a[k]).flatten().to(mean[k])).cpu().double() for k in a)
        missed = (end.values - start.values - change).abs() > tolerance + _ROUNDING * end.values.abs()
        if missed.any():
            finer = (tolerance / 2**0.5).where(missed, torch.inf)
            first, second = (self._along(*ends, finer, halvings - 1) for ends in ((start, middle), (middle, end)))
            for name in a:
                mean[name][missed] = (first[name][missed] + second[name][missed]) / 2
        return mean


class NetworkOutput(PathQuestion):
    """A linear reading of the logits and the value, as a function of every weight."""

    halvings = 6  # one frame's gradient jumps at each kink of a ReLU or a pool

    def __init__(
        self, agent: nn.Module, frames: Tensor, reading: Float[Tensor, "query output"], labels: list[str]
    ) -> None:
        super().__init__(agent, list(sites(agent)), labels)
        self.frames = frames
        self.reading = reading
        check_covered(self, frames[:1], whole=True)

    def value(self, weights: Weights) -> Values:
        return self._read(weights).double()

    def point(self, weights: Weights) -> Point:
        read: list[Values] = []

        def total() -> Tensor:
            read.append(self._read(weights))
            return read[0].sum()

        found = backpropagate(self.sites, total)
        gradients = [site.layer.sample_gradients(*calls[0]) for site, calls in zip(self.sites, found, strict=True)]
        if any(len(calls) > 1 for calls in found):
            raise InputError("a layer of this network is called twice: ask about one layer")
        gradient = {name: own for each in gradients for name, own in each.items()}
        return Point(weights, read[0].detach().double(), gradient)

    def identity(self) -> list[Tensor]:
        return [self.frames, self.reading]

    def statistics(self) -> Weights:
        return statistics_of(self.model)

    def measure(self, state: Weights) -> Values:
        with _holding(self.model, state, self.state):
            return read_outputs(self.model, self.frames, self.reading).double()

    def _read(self, weights: Weights) -> Values:
        for site in self.sites:
            for name, parameter in site.parameters.items():
                parameter.copy_(weights[name])
        return read_outputs(self.model, self.frames, self.reading)


class Eigenvalue(PathQuestion):
    """fᵀQf = Σₘ uₘ (Lf)ₘ (Rf)ₘ, with f held at its final value. For an action, u is a row of a head, and moves.

    It is a cubic in the weights, so Simpson's rule is exact.
    """

    def __init__(
        self, model: nn.Module, site: str, head: str | None, mix: Tensor, filters: Tensor, labels: list[str]
    ) -> None:
        super().__init__(model, [site, *filter(None, [head])], labels)
        self.head = head
        self.mix = mix
        self.filters = filters  # a filter's last entry is its offset

    def value(self, weights: Weights) -> Values:
        direction, left, right = self._factors(weights)
        return (direction * left * right).sum(1)

    def point(self, weights: Weights) -> Point:
        direction, left, right = self._factors(weights)
        values = (direction * left * right).sum(1)
        direction, left, right = (factor.float() for factor in (direction, left, right))
        filters = self.filters.float()
        gradients = {}
        for part, other in zip(self.layers[0].parts, (right, left), strict=True):
            shape = (len(filters), *weights[f"{part}.weight"].shape)
            gradients[f"{part}.weight"] = ((direction * other)[:, :, None] * filters[:, None, :-1]).view(shape)
            gradients[f"{part}.bias"] = direction * other * filters[:, -1:]
        if self.head:
            gradients[f"{self.head}.weight"] = self.mix.float()[:, None] * (left * right)[:, None]
            gradients[f"{self.head}.bias"] = torch.zeros(len(filters), len(self.mix))
        return Point(weights, values, {name: gradients[name] for name in self.weights})

    def identity(self) -> list[Tensor]:
        return [self.mix, self.filters]

    def _factors(self, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
        weight, bias = self.layers[0].stack({name: weights[name].cpu() for name in self.layers[0].parameters})
        both = self.filters[:, :-1] @ weight.flatten(1).double().T
        left, right = (both if bias is None else both + self.filters[:, -1:] * bias).chunk(2, dim=1)
        return self.mix @ weights[f"{self.head}.weight"].cpu().double() if self.head else self.mix, left, right


def statistics_of(model: nn.Module) -> Weights:
    """The real-valued buffers that are saved with a model, named as its layers are."""
    saved = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved and buffer.is_floating_point()}
    return {name.removeprefix("network."): buffer for name, buffer in buffers.items()}


def check_covered(question: Question, frames: Tensor, whole: bool) -> None:
    """Refuse layers that are not W·x + b and, for the `whole` network, weights that are in no layer."""

    def check(site: Site, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        weight, bias = site.layer.stack(site.parameters)
        if output_error(weight, inputs[0], output, site.layer.apply(inputs[0], weight, bias)) > 1e-3:
            raise not_linear(site.layer.name)

    covered = {id(parameter) for site in question.sites for parameter in site.parameters.values()}
    others = [name for name, own in question.model.named_parameters() if id(own) not in covered]
    if whole and others:
        raise InputError(f"{others[0]} is not part of a linear layer, a convolution or a gate: ask about one layer")
    with ExitStack() as stack:
        for site in question.sites:
            stack.enter_context(site.mapper.register_forward_hook(partial(check, site)))
        question.model(frames)


def read_outputs(agent: nn.Module, frames: Tensor, reading: Float[Tensor, "query output"]) -> Values:
    logits, value = logits_and_value(agent, frames)
    if value is None:
        if reading[:, -1].any():
            raise InputError("this network gives only logits, so it has no value to ask about")
        value = logits.new_zeros(len(logits))
    outputs = torch.cat([logits, value[:, None]], dim=1)
    return (outputs.where(reading != 0, 0) * reading).sum(1)  # a masked action's logit is −inf


@contextmanager
def _holding(model: nn.Module, state: Weights, own: Weights) -> Iterator[None]:
    model.load_state_dict(state)
    try:
        yield
    finally:
        model.load_state_dict(own)
