"""A behaviour as a question: the mean of a measure over many frames, whose gradient is one tensor however many."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from bimpala.dual.core.layers import Weights
from bimpala.dual.core.passes import logits_and_value, pass_through
from bimpala.dual.core.questions import PathQuestion, Point, Values, check_covered, statistics_of
from bimpala.errors import InputError

_BATCH = 256
# A measure is called on all the frames' outputs, once for each group of batches. A group's activations are this many
# times the size of those outputs, so the number of calls does not grow with the frames.
_HELD = 64


class Term(NamedTuple):
    frames: Tensor
    measure: Callable[[Tensor, Tensor], Tensor]
    sign: float


class BehaviourMean(PathQuestion):
    """Σ sign · mean(measure), as a function of one layer's weights or of all.

    With one layer, the rest of the network is held at its final weights, and one gradient serves every step.

    Attributes:
        every: How many optimiser steps share a gradient, if that is not left to `stride`.
    """

    every: int | None = None

    def __init__(self, agent: nn.Module, terms: Sequence[Term], names: Sequence[str], whole: bool, label: str) -> None:
        super().__init__(agent, names, [label])
        self.terms = terms
        self.fixed = not whole
        self.halvings = 3 if whole else 8  # with one layer, a single line spans the whole history
        check_covered(self, terms[0].frames[:1], whole)
        self._network = copy.deepcopy(self.model)
        own = {id(parameter): name for name, parameter in self.model.named_parameters()}
        found = (each for site in self.sites for each in site.parameters.items())
        self._parameters = {name: self._network.get_parameter(own[id(parameter)]) for name, parameter in found}
        for parameter in self._parameters.values():
            parameter.requires_grad_()
        self._seen = [self._all_outputs(term.frames) for term in terms]  # at the weights of the latest gradient
        self._final = self.point(self.weights)
        if not whole:
            self.keys = torch.stack([term.sign * self._mean_input(term.frames) for term in terms]).sum(0)[None]

    def _mean_input(self, frames: Tensor) -> Tensor:
        sums = [pass_through(self.model, self.sites[0], batch)[0].sum(0) for batch in frames.split(_BATCH)]
        return torch.stack(sums).sum(0) / len(frames)

    def statistics(self) -> Weights:
        return {} if self.fixed else statistics_of(self._network)

    def tied_to_frames(self) -> bool:
        """Whether the first measure holds something for each of its frames, such as the right move."""
        measure = self.terms[0].measure
        outputs = self._seen[0]
        turned = measure(*(x.roll(1, 0) for x in outputs))
        plain = measure(*outputs).roll(1, 0)
        return bool((turned - plain).abs().max() > 1e-4 * plain.abs().max())

    def move(self, device: torch.device) -> None:
        self._network.to(device)
        self._start = None

    def stride(self, samples: int) -> int:
        # Two gradients serve a line, so they cost as much as training on its steps did.
        return self.every or math.ceil(2 * sum(len(term.frames) for term in self.terms) / samples)

    def value(self, weights: Weights) -> Values:
        self._load(weights)
        total = 0.0
        with torch.no_grad():
            for term in self.terms:
                total += term.sign * float(term.measure(*self._all_outputs(term.frames)).double().mean())
        return torch.tensor([total], dtype=torch.float64)

    def measure(self, state: Weights) -> Values:
        self._network.load_state_dict(state)
        try:
            return self.value({name: parameter.detach().clone() for name, parameter in self._parameters.items()})
        finally:
            self._network.load_state_dict(self.state)

    def identity(self) -> list[Tensor]:
        every = [torch.tensor(self.every)] if self.every else []
        return [*(term.frames for term in self.terms), *self._final.gradient.values(), *every]

    def point(self, weights: Weights) -> Point:
        self._load(weights)
        self._network.zero_grad()
        total = sum(self._add_gradient(term, outputs) for term, outputs in zip(self.terms, self._seen, strict=True))
        gradient = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self._parameters.items()}
        values = torch.tensor([total], dtype=torch.float64)
        return Point(weights, values, {name: own[None] for name, own in gradient.items()})

    @torch.enable_grad()
    def _add_gradient(self, term: Term, outputs: list[Tensor]) -> float:
        """Returns the term's value, and updates `outputs`. Only one group's activations are held at a time.

        Each group is differentiated beside the other frames' outputs as last seen. If the measure relates frames to
        each other, that gives the wrong slopes, and a second pass adds what they lacked.
        """
        used = [torch.empty_like(seen) for seen in outputs]
        for group in self._groups(term.frames, _HELD * sum(seen.nbytes for seen in outputs)):
            for rows, fresh in group:
                for seen, x in zip(outputs, fresh, strict=True):
                    seen[rows] = x.detach()
            value, slopes = _slopes(term, outputs)
            for rows, fresh in group:
                _backward(fresh, [slope[rows] for slope in slopes])
                for taken, slope in zip(used, slopes, strict=True):
                    taken[rows] = slope[rows]
        lacking = [slope - taken for slope, taken in zip(slopes, used, strict=True)]
        for rows in _batches(term.frames):
            if any(x[rows].any() for x in lacking):
                _backward(self._outputs(term.frames[rows]), [x[rows] for x in lacking])
        return value

    def _groups(self, frames: Tensor, size: int) -> Iterator[list[tuple[slice, Sequence[Tensor]]]]:
        """Batches and their outputs, as many at a time as keep about `size` bytes for the backward pass."""
        group: list[tuple[slice, Sequence[Tensor]]] = []
        held = 0

        def count(activation: Tensor) -> Tensor:
            nonlocal held
            held += activation.nbytes
            return activation.detach()

        for rows in _batches(frames):
            with saved_tensors_hooks(count, lambda activation: activation):
                group.append((rows, self._outputs(frames[rows])))
            if held >= size or rows.stop >= len(frames):
                yield group
                group = []
                held = 0

    def _outputs(self, frames: Tensor) -> list[Tensor]:
        """On the CPU wherever the network is: a measure was checked there, and may hold tensors of its own."""
        device = next(iter(self._parameters.values())).device
        logits, value = logits_and_value(self._network, frames.to(device))
        return [logits.cpu(), torch.full((len(logits),), torch.nan) if value is None else value.cpu()]

    @torch.no_grad()
    def _all_outputs(self, frames: Tensor) -> list[Tensor]:
        return [torch.cat(parts) for parts in zip(*map(self._outputs, frames.split(_BATCH)), strict=True)]

    @torch.no_grad()
    def _load(self, weights: Weights) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name])


def _batches(frames: Tensor) -> list[slice]:
    return [slice(start, start + _BATCH) for start in range(0, len(frames), _BATCH)]


def _slopes(term: Term, outputs: Sequence[Tensor]) -> tuple[float, Sequence[Tensor]]:
    """A term's value, and its gradient with respect to the logits and the values."""
    outputs = [x.detach().requires_grad_() for x in outputs]
    value = term.sign * term.measure(*outputs).double().mean()
    if not value.requires_grad:
        raise InputError("the measure has no gradient here: use probabilities, and no argmax or NumPy")
    return value.item(), torch.autograd.grad(value, outputs, materialize_grads=True)


def _backward(outputs: Sequence[Tensor], slopes: Sequence[Tensor]) -> None:
    torch.stack([(x * slope).sum() for x, slope in zip(outputs, slopes, strict=True)]).sum().backward()
