"""Watching some layers from each backward pass to the optimiser's step. This only copies; `checks` judges."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.optim import Optimizer

from bimpala.dual.core.history import Record
from bimpala.dual.core.layers import Errors, Keys, Site, Weights
from bimpala.dual.core.optimiser import Coefficients, OptimiserSteps
from bimpala.dual.recording.columns import Batch
from bimpala.hardware.tf32 import TF32

FULL_STEPS = 3  # the first steps are checked in full, and at once
Flat = Float[Tensor, " value"]  # a number for each value of each watched parameter
State = Float[Tensor, "3 value"]  # the weights, the momentum and the variance
Ids = Int[Tensor, " sample"]
#: Gives the ids and the `fault` of a pass through a layer, from its keys and any ids that came with it.
Identify = Callable[[str, Keys, Ids | None], tuple[Ids, str | None]]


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
        fault: Why it cannot be recorded. That matters only if its gradient is not zeroed before the step.
    """

    record: Record
    rows: slice
    output: Tensor
    expected: Tensor
    next_look: int
    fault: str | None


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
        batches: What the user said about samples since the step before.
    """

    number: int
    passes: list[Pass]
    between: list[Look]
    closing: list[Look]
    local: Flat
    coefficients: dict[str, Coefficients]
    before: State
    after: State
    unbuffered: set[str]
    tf32: bool
    batches: list[Batch]

    @property
    def is_urgent(self) -> bool:
        """Whether it is checked in full, and at once."""
        return self.number < FULL_STEPS or any(each.fault for each in self.passes)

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


@dataclass
class Current:
    """What has been seen of the step under way. The fields that `Observed` has too mean the same."""

    number: int
    before: State
    passes: list[Pass] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    looks: list[Look] = field(default_factory=list)
    looks_between: int = 0  # how many of them came before the last backward pass
    backward: int | None = None  # autograd's number for that pass
    local: Flat | None = None
    is_stepping: bool = False
    coefficients: dict[str, Coefficients] | None = None


class Observer:
    """Adds an `Observed` to `finished` for each optimiser step, without ever waiting for the device."""

    @torch.no_grad()
    def __init__(self, sites: Mapping[str, Site], optimizer: Optimizer, distributed: bool, identify: Identify) -> None:
        self.sites = sites
        self.distributed = distributed
        self.parameters = {name: site.parameters[name] for site in sites.values() for name in site.layer.parameters}
        self.layout = Layout(self.parameters)
        self.steps = OptimiserSteps(optimizer, self.parameters)
        self.current = Current(0, self._state())
        self.finished: list[Observed] = []
        self._identify = identify
        self._handles: dict[str, Any] = {}
        self._arrivals: dict[str, list[_Arrival]] = {}
        self._seen = torch.zeros_like(self.current.before[0])  # the gradient, as of the last look or backward pass
        self._seen_parts = self.layout.shaped(self._seen)
        self._zeros = self.layout.shaped(torch.zeros_like(self._seen))

    def inherit_momentum(self, momentum: Flat | None) -> None:
        """Start from a history's last momentum, so that the checks see if an optimiser was restored to another."""
        if momentum is not None and self.current.before[1].any():  # a new optimiser carries nothing over
            self.current.before[1] = momentum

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
        current = self.current
        is_averaging = self.distributed and current.local is None
        if current.passes and backward != current.backward and not is_averaging:
            self.look()  # the gradient may have been scaled or zeroed since the last pass
        current.backward = backward
        row = current.number % len(keys)
        rows = slice(None) if current.number < FULL_STEPS else slice(row, row + 1)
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
        self.current.looks_between = len(self.current.looks)
        self.current.local = None

    def _count(self, layer: str, arrival: _Arrival) -> None:
        ids, fault = self._identify(layer, arrival.keys, arrival.ids)
        site = self.sites[layer]
        weight, bias = site.layer.stack(site.parameters)
        expected = arrival.output
        if fault is None:
            with torch.autocast(weight.device.type, enabled=False):
                expected = site.layer.apply(arrival.keys[arrival.rows].to(weight.dtype), weight, bias)
        record = Record(layer, ids, arrival.keys, arrival.errors)
        self.current.passes.append(Pass(record, arrival.rows, arrival.output, expected, len(self.current.looks), fault))

    @torch.no_grad()
    def after_averaging(self) -> None:
        """The ranks' gradients have just been averaged."""
        self.current.local = self._seen.clone()
        self._seen.copy_(self._gradient())

    @torch.no_grad()
    def look(self) -> None:
        """Note what has become of the gradient. Changes that a look separates are told apart."""
        look = Look(self._seen.clone(), self._gradient())
        self.current.looks.append(look)
        self._seen.copy_(look.now)

    def before_step(self) -> None:
        self.steps.notice_resets()
        self.current.is_stepping = True

    @torch.no_grad()
    def after_step(self) -> None:
        """If this is interrupted, calling it again completes it."""
        if not self.finished or self.finished[-1].number != self.current.number:
            self.finished.append(self._observed())
        self._arrivals.clear()
        self._seen.zero_()
        self.current = Current(self.current.number + 1, self.finished[-1].after)

    def finish_interrupted_step(self) -> None:
        """Take a step that moved the weights before an exception came. The checks will find what it left undone."""
        if self.current.is_stepping and not self.weights().to(self._seen).equal(self.current.before[0]):
            self.after_step()

    @torch.no_grad()
    def weights(self) -> Flat:
        return self.layout.flat(self.parameters.values())

    def _observed(self) -> Observed:
        current = self.current
        if current.coefficients is None:
            current.coefficients = self.steps.coefficients()
        between = current.looks[: current.looks_between]
        closing = [*current.looks[current.looks_between :], Look(self._seen.clone(), self._gradient())]
        passes = current.passes
        if self.steps.skipped():  # its gradient overflowed, and none of it was used
            nothing = torch.zeros_like(self._seen)
            between = []
            closing = [Look(nothing, nothing)]
            passes = []
        return Observed(
            number=current.number,
            passes=passes,
            between=between,
            closing=closing,
            local=closing[0].before if current.local is None else current.local,
            coefficients=current.coefficients,
            before=current.before,
            after=self._state(),
            unbuffered={name for name in self.parameters if self.steps.unbuffered(name)},
            tf32=TF32.current().rounds(self._seen.device),
            batches=current.batches,
        )

    def _gradient(self) -> Flat:
        gradients = [(name, parameter.grad) for name, parameter in self.parameters.items()]
        return self.layout.flat(self._zeros[name] if gradient is None else gradient for name, gradient in gradients)

    def _state(self) -> State:
        momenta, variances = zip(*map(self.steps.state, self.parameters), strict=True)
        return self.layout.flat([*self.parameters.values(), *momenta, *variances]).view(3, -1)
