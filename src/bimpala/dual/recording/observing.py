"""Watching some layers from each backward pass to the optimiser's step. This only copies; `checks` judges."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.optim import Optimizer

from bimpala.dual.core.history import Record
from bimpala.dual.core.layers import Errors, Keys, Site, Weights
from bimpala.dual.core.optimiser import Coefficients, OptimiserSteps
from bimpala.hardware.tf32 import TF32

FULL_STEPS = 3  # the first steps are checked in full, and at once
Flat = Float[Tensor, " value"]  # a number for each value of each watched parameter
Ids = Int[Tensor, " sample"]
#: Gives the ids of a pass that trains a layer, from its keys and any ids that came with it. None leaves it out.
Identify = Callable[[str, Keys, Ids | None], Ids | None]


class Layout:
    """Several parameters end to end in one vector, so that one operation serves them all."""

    def __init__(self, parameters: Weights) -> None:
        self.shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self.sizes = [shape.numel() for shape in self.shapes.values()]

    def flat(self, tensors: Iterable[Tensor]) -> Flat:
        return torch.cat([tensor.flatten() for tensor in tensors])

    def shaped(self, flat: Float[Tensor, "... value"]) -> Weights:
        parts = zip(self.shapes.items(), flat.split(self.sizes, dim=-1), strict=True)
        return {name: part.unflatten(-1, shape) for (name, shape), part in parts}


class Pass(NamedTuple):
    """A backward pass that reached a layer's weights.

    Attributes:
        rows: The samples of which the layer's `output` is kept, beside the W·x + b that is `expected` of it.
        next_look: The first of the step's looks that came after it.
    """

    record: Record
    rows: slice
    output: Tensor
    expected: Tensor
    next_look: int


class Look(NamedTuple):
    """The gradient as it was last seen, and now. No backward pass came between: any change is the user's code's."""

    before: Flat
    now: Flat


@dataclass
class Observed:
    """One optimiser step, as it was seen.

    Attributes:
        between: The looks before the last backward pass, and `closing` those after it.
        local: What this rank's backward passes left in the gradient.
        before, after: The weight, momentum and variance, on either side of the step.
        unbuffered: The parameters whose momentum is the gradient itself, which the optimiser does not keep.
        tf32: Whether float32 products may have been rounded.
    """

    number: int
    passes: list[Pass]
    between: list[Look]
    closing: list[Look]
    local: Flat
    coefficients: dict[str, Coefficients]
    before: Float[Tensor, "3 value"]
    after: Float[Tensor, "3 value"]
    unbuffered: set[str]
    tf32: bool

    @property
    def summed(self) -> Flat:
        """What the backward passes left in the gradient, averaged over ranks."""
        return self.closing[0].before

    @property
    def used(self) -> Flat:
        """The gradient that the optimiser used."""
        return self.closing[-1].now

    def passes_of(self, layer: str) -> list[Pass]:
        return [each for each in self.passes if each.record.layer == layer]

    def coarse(self, passes: list[Pass]) -> bool:
        """Whether the products of these passes were rounded, to bfloat16 or to TF32."""
        return any(self.tf32 or each.record.errors.dtype == torch.bfloat16 for each in passes)


class _Arrival(NamedTuple):
    """A backward pass through a layer, which may only be after another gradient, such as the input's."""

    backward: int
    ids: Ids | None
    keys: Keys
    errors: Errors
    rows: slice
    output: Tensor


class Observer:
    """Gives an `Observed` for each optimiser step, without ever waiting for the device."""

    @torch.no_grad()
    def __init__(self, sites: Mapping[str, Site], optimizer: Optimizer, distributed: bool, identify: Identify) -> None:
        self.sites = sites
        self.distributed = distributed
        self.parameters = {name: site.parameters[name] for site in sites.values() for name in site.layer.parameters}
        self.layout = Layout(self.parameters)
        self.steps = OptimiserSteps(optimizer, self.parameters)
        self.state = self._state()
        self.number = 0
        self._identify = identify
        self._handles: dict[str, Any] = {}
        self._seen = torch.zeros_like(self.state[0])  # the gradient, as of the last look or backward pass
        self._seen_parts = self.layout.shaped(self._seen)
        self._zeros = self.layout.shaped(torch.zeros_like(self._seen))
        self._start_step()

    def _start_step(self) -> None:
        self.passes: list[Pass] = []
        self._arrivals: dict[str, list[_Arrival]] = {}
        self._looks: list[Look] = []
        self._looks_between = 0
        self._backward: int | None = None
        self._local: Flat | None = None
        self._seen.zero_()

    def start_batch(self) -> None:
        self._arrivals.clear()
        if len(self._handles) == len(self.parameters):
            return
        for layer, site in self.sites.items():  # a layer may be unfrozen at any time
            for name, parameter in site.parameters.items():
                if parameter.requires_grad and name not in self._handles:
                    hook = partial(self._accumulated, layer, name)
                    self._handles[name] = parameter.register_post_accumulate_grad_hook(hook)

    def detach(self) -> None:
        for handle in self._handles.values():
            handle.remove()

    @torch.no_grad()
    def receive(self, layer: str, keys: Keys, errors: Errors, output: Tensor, ids: Ids | None = None) -> None:
        """A backward pass went through a layer. It counts only if that same pass reaches the layer's weights."""
        if not len(keys):
            return
        backward = torch._C._current_graph_task_id()
        is_averaging = self.distributed and self._local is None
        if self.passes and backward != self._backward and not is_averaging:
            self.look()  # the gradient may have been scaled or zeroed since the last pass
        self._backward = backward
        row = self.number % len(keys)
        rows = slice(None) if self.number < FULL_STEPS else slice(row, row + 1)
        arrival = _Arrival(backward, ids, keys.clone(), errors.clone(), rows, output[rows].clone())
        self._arrivals.setdefault(layer, []).append(arrival)

    @torch.no_grad()
    def _accumulated(self, layer: str, name: str, parameter: Tensor) -> None:
        if arrivals := self._arrivals.get(layer):
            backward = torch._C._current_graph_task_id()
            self._arrivals[layer] = [arrival for arrival in arrivals if arrival.backward != backward]
            for arrival in arrivals:
                if arrival.backward == backward:
                    self._count(layer, arrival)
        if parameter.grad is not None:
            self._seen_parts[name].copy_(parameter.grad)
        self._looks_between = len(self._looks)
        self._local = None

    def _count(self, layer: str, arrival: _Arrival) -> None:
        ids = self._identify(layer, arrival.keys, arrival.ids)
        if ids is None:
            return
        site = self.sites[layer]
        weight, bias = site.layer.stack(site.parameters)
        with torch.autocast(weight.device.type, enabled=False):
            expected = site.layer.apply(arrival.keys[arrival.rows].to(weight.dtype), weight, bias)
        record = Record(layer, ids, arrival.keys, arrival.errors)
        self.passes.append(Pass(record, arrival.rows, arrival.output, expected, len(self._looks)))

    @torch.no_grad()
    def after_averaging(self) -> None:
        """The ranks' gradients have just been averaged."""
        self._local = self._seen.clone()
        self._seen.copy_(self._gradient())

    @torch.no_grad()
    def look(self) -> None:
        """Note what has become of the gradient. Changes that a look separates are told apart."""
        look = Look(self._seen.clone(), self._gradient())
        self._looks.append(look)
        self._seen.copy_(look.now)

    @torch.no_grad()
    def after_step(self) -> Observed:
        self.look()
        closing = self._looks[self._looks_between :]
        step = Observed(
            number=self.number,
            passes=self.passes,
            between=self._looks[: self._looks_between],
            closing=closing,
            local=closing[0].before if self._local is None else self._local,
            coefficients=self.steps.coefficients(),
            before=self.state,
            after=self._state(),
            unbuffered={name for name in self.parameters if self.steps.unbuffered(name)},
            tf32=TF32.current().rounds(self.state.device),
        )
        self.state = step.after
        self.number += 1
        self._start_step()
        return step

    @torch.no_grad()
    def catch_up(self) -> Weights:
        """By how much each parameter has moved since the last step. They are followed from here on."""
        weights = self.layout.flat(self.parameters.values()).to(self.state)
        moves = (weights - self.state[0]).nan_to_num()
        self.state = torch.cat([weights[None], self.state[1:]])
        return self.layout.shaped(moves)

    def _gradient(self) -> Flat:
        gradients = [(name, parameter.grad) for name, parameter in self.parameters.items()]
        return self.layout.flat(self._zeros[name] if gradient is None else gradient for name, gradient in gradients)

    def _state(self) -> Float[Tensor, "3 value"]:
        momenta, variances = zip(*map(self.steps.state, self.parameters), strict=True)
        return self.layout.flat([*self.parameters.values(), *momenta, *variances]).view(3, -1)
