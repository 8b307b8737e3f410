"""Checking, at every optimiser step, the three things that the dual form assumes.

1. A layer's output is W·x + b for the input that is kept. If it is not, the layer is refused.
2. The kept errors and inputs sum to the gradient that the optimiser used, but for one factor.
3. The weights moved by what the optimiser gains say, and by nothing else.

What 2 and 3 leave over belongs to no sample. It is kept, and becomes an answer's `unattributed`.

After the first steps, 1 is checked on one sample and 2 along one random direction, and a step is looked at in full only
if that fails. A GPU's numbers are read a few steps late, so that training never waits for them.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim import Optimizer

from bimpala.dual.core.history import Record
from bimpala.dual.core.layers import Layer, Site, Weights
from bimpala.dual.core.optimiser import Coefficients, OptimiserSteps
from bimpala.dual.core.passes import not_linear, output_error
from bimpala.errors import InputError
from bimpala.tf32 import TF32

FULL_STEPS, _MOST_WAITING = 3, 8
State = dict[str, tuple[Tensor, ...]]  # each parameter's weight, momentum and variance
Sums = Float[np.ndarray, "3 parameter"]  # now·before, before·before and now·now, of two looks at the gradient


@dataclass
class Checked:
    """One step, as it is stored.

    Attributes:
        unattributed: By "momentum", "variance" or "weight", and then by parameter: what was added to the momentum or
            the weight beside the samples' part, and the variance where the records do not imply it.
        causes: For each layer with such a part, the keys of `CAUSES` that apply.
    """

    records: list[Record]
    coefficients: dict[str, Coefficients]
    gains: Weights
    state: State
    unattributed: dict[str, Weights] = field(default_factory=lambda: {"momentum": {}, "variance": {}, "weight": {}})
    causes: dict[str, list[str]] = field(default_factory=dict)

    def note(self, layer: str, cause: str, kind: str, name: str, change: Tensor) -> None:
        self.unattributed[kind][name] = self.unattributed[kind].get(name, 0) + change
        self.causes[layer] = sorted({*self.causes.get(layer, ()), cause})


class _Waiting(NamedTuple):
    """A step whose numbers may still be on their way from the device. Its tensors are flat, over all parameters."""

    number: int
    records: list[Record]
    looks: list[int]  # how many records there were at each look at the gradient
    last_pass: int  # how many of the looks came before the last backward pass
    rows: list[Coefficients]
    tensors: dict[str, Tensor]
    numbers: Tensor
    arrival: Any


class Checker:
    """Follows the gradients of some layers from each backward pass to the optimiser's step."""

    def __init__(self, sites: Mapping[str, Site], optimizer: Optimizer, distributed: bool) -> None:
        self.sites, self.distributed, self.handles = sites, distributed, dict[str, Any]()
        self.parameters = {name: site.parameters[name] for site in sites.values() for name in site.layer.parameters}
        self.steps, self._sizes = (
            OptimiserSteps(optimizer, self.parameters),
            [p.numel() for p in self.parameters.values()],
        )
        self._columns = {
            name: [list(self.parameters).index(p) for p in s.layer.parameters] for name, s in sites.items()
        }
        self._state, self._number = self._flat_state(), 0
        self._zeros = dict(zip(self.parameters, torch.zeros_like(self._state[0]).split(self._sizes), strict=True))
        self._directions = {name: _direction(site) for name, site in sites.items()}
        self._direction = self._flat({k: x for *_, each in self._directions.values() for k, x in each.items()})
        self._doubted: set[str] = set()  # layers whose records once failed to sum to their gradient
        self._waiting: deque[_Waiting] = deque()
        self._arrived: list[tuple[Record, Tensor]] = []
        self.misfits: dict[str, InputError] = {}  # passes that cannot be recorded, which matters if they train
        self._start_step()

    def _start_step(self) -> None:
        self.records: list[Record] = []
        self._measures: list[Tensor] = []
        self._looks: list[tuple[int, Tensor]] = []
        self._seen, self._last_pass = dict(self._zeros), 0
        self._local: Tensor | None = None
        self._whole: Tensor | None = None

    def watch_gradients(self) -> None:
        """Call this before each batch, since a layer may be unfrozen at any time."""
        for layer, site in self.sites.items():
            for name, parameter in site.parameters.items():
                if parameter.requires_grad and name not in self.handles:
                    self.handles[name] = parameter.register_post_accumulate_grad_hook(partial(self._added, layer, name))

    @torch.no_grad()
    def receive(self, layer: str, ids: Int[Tensor, " sample"], keys: Tensor, errors: Tensor, output: Tensor) -> None:
        """A backward pass went through a layer. It counts only once it reaches the layer's weights."""
        site, (across, along, _) = self.sites[layer], self._directions[layer]
        some = slice(None) if self._number < FULL_STEPS else slice(at := self._number % len(keys), at + 1)
        with torch.autocast(keys.device.type, enabled=False):
            x, e = keys.to(along.dtype), errors.to(along.dtype)
            mapped = site.layer.apply(x, along, along.new_ones(len(along)) if site.layer.bias else None)
            mapped = mapped.repeat_interleave(len(across) // len(along), 1) if len(along) > 1 else mapped
            projection = (e * mapped).movedim(site.layer.axis, -1).mul_(across).sum()
            measures = torch.stack([output_error(site, x[some], output[some]), projection, *map(vector_norm, (x, e))])
        self._arrived.append((Record(layer, ids, keys.clone(), errors.clone()), measures))

    def _added(self, layer: str, name: str, parameter: Tensor) -> None:
        if layer in self.misfits:
            raise self.misfits[layer]
        for record, measures in self._arrived:
            if record.layer == layer:
                self.records.append(record)
                self._measures.append(measures)
        self._arrived = [each for each in self._arrived if each[0].layer != layer]
        if parameter.grad is not None:
            self._seen[name] = parameter.grad.detach().flatten().clone()

    def before_backward(self) -> None:
        self._arrived.clear()  # from a gradient that was taken for another purpose
        self.misfits.clear()
        if self.records:
            self._look()
        self._last_pass, self._local, self._whole = len(self._looks), None, None

    def after_backward(self) -> None:
        if self.distributed:  # the ranks' gradients have just been averaged
            self._local, self._seen = self._flat(self._seen), self._gradients()

    def before_step(self) -> None:
        self.steps.notice_resets()
        self._look()

    def _gradients(self) -> Weights:
        return {
            name: self._zeros[name] if p.grad is None else p.grad.detach().clone()
            for name, p in self.parameters.items()
        }

    @torch.no_grad()
    def _look(self) -> Tensor:
        before = self._flat(self._seen)
        now = self._flat({name: self._zeros[name] if p.grad is None else p.grad for name, p in self.parameters.items()})
        self._whole = before if self._whole is None else self._whole
        a, b = now.double(), before.double()
        self._looks.append((len(self.records), self._by_parameter(torch.stack([a * b, b * b, a * a]))))
        self._seen = dict(zip(self.parameters, now.split(self._sizes), strict=True))
        return now

    @torch.no_grad()
    def after_step(self) -> None:
        used, rows = self._look(), self.steps.coefficients()
        assert self._whole is not None
        local = self._whole if self._local is None else self._local
        (w0, m0, v0), (w, m, v) = self._state, self._flat_state()
        *values, unbuffered = self._spread([(*row, row.intake * self.steps.unbuffered(k)) for k, row in rows.items()])
        c, rounding = Coefficients(*values), 8 * torch.finfo(w.dtype).eps
        gain, momentum = c.gain(v), m + unbuffered * used
        change = gain * momentum
        off = {
            "momentum": (momentum - c.momentum * m0 - c.intake * used, rounding * (m0.abs() + used.abs())),
            "variance": (v - c.beta2 * v0 - (1 - c.beta2) * used.square(), 1e-3 * v),
            "weight": (w - c.shrink * w0 + change, rounding * w0.abs() + 1e-3 * change.abs()),
        }
        tensors = {kind: miss.where(miss.abs() > limit + 1e-36, 0) for kind, (miss, limit) in off.items()}
        totals = self._by_parameter(torch.stack([local * self._direction, local.square(), *map(abs, tensors.values())]))
        numbers = torch.cat(
            [x.flatten().double() for x in (totals, *(sums for _, sums in self._looks), *self._measures)]
        )
        tensors |= {"local": local, "whole": self._whole, "used": used, "gain": gain, "w": w, "m": m, "v": v}
        arrival, numbers = (
            torch.cuda.Event() if numbers.is_cuda else None,
            numbers.to("cpu", non_blocking=numbers.is_cuda),
        )
        if arrival is not None:
            arrival.record(torch.cuda.current_stream(w.device))
        looks = [count for count, _ in self._looks]
        step = _Waiting(
            self._number, self.records, looks, self._last_pass, list(rows.values()), tensors, numbers, arrival
        )
        self._waiting.append(step)
        self._state, self._number = (w, m, v), self._number + 1
        self._start_step()

    def finished(self, wait: bool = False) -> Iterator[Checked]:
        """The steps whose numbers have arrived, in order."""
        while self._waiting:
            step = self._waiting[0]
            if step.arrival is not None:
                if not (wait or step.number < FULL_STEPS or len(self._waiting) > _MOST_WAITING or step.arrival.query()):
                    return
                step.arrival.synchronize()
            yield self._check(self._waiting.popleft())

    @torch.no_grad()
    def catch_up(self, last: Checked) -> bool:
        """Add to a step whatever has moved the weights since it was taken, and say whether anything has."""
        now = self._flat(self.parameters).to(self._state[0])
        moves, self._state = self._shaped((now - self._state[0]).nan_to_num()), (now, *self._state[1:])
        moved = [(layer, name) for layer, site in self.sites.items() for name in site.parameters if moves[name].any()]
        for layer, name in moved:
            last.note(layer, "weights", "weight", name, moves[name])
        last.state = self.state()
        return bool(moved)

    def state(self, flat: tuple[Tensor, ...] | None = None) -> State:
        moments = [self._shaped(moment) for moment in flat or self._state]
        return {name: tuple(moment[name] for moment in moments) for name in self.parameters}

    @torch.no_grad()
    def _check(self, step: _Waiting) -> Checked:
        count, names = len(self.parameters), list(self.parameters)
        totals, sums, measures = np.split(step.numbers.numpy(), [5 * count, (5 + 3 * len(step.looks)) * count])
        totals, sums, measures = totals.reshape(5, count), sums.reshape(-1, 3, count), measures.reshape(-1, 4)
        state = self.state(tuple(step.tensors[moment] for moment in "wmv"))
        checked = Checked([], dict(zip(names, step.rows, strict=True)), self._shaped(step.tensors["gain"]), state)
        for layer, columns in self._columns.items():
            own, looks = [i for i, record in enumerate(step.records) if record.layer == layer], sums[:, :, columns]
            coarse = any(_coarse(step.records[i]) for i in own)
            if any(measures[i, 0] > (3e-2 if coarse else 1e-4) for i in own):
                raise not_linear(layer, f" at optimiser step {step.number:,}" * bool(step.number))
            # Between backward passes a factor goes into the records; after the last, into each parameter's `clip`.
            whole = [float(_factors(look.sum(axis=1, keepdims=True))[0][0]) for look in looks]
            later = {i: [j for j, records in enumerate(step.looks) if i < records] for i in own}
            kept = {
                i: math.prod(whole[j] for j in js if j < step.last_pass)
                for i, js in later.items()
                if all(whole[j] for j in js)
            }
            records = [
                step.records[i] if f == 1 else step.records[i]._replace(errors=f * step.records[i].errors)
                for i, f in kept.items()
            ]
            single = np.array([self._sizes[column] == 1 for column in columns])
            factors, plain = zip(*(_factors(look, single) for look in looks[step.last_pass :]), strict=True)
            clips, edited = np.prod(factors, axis=0), ~np.all(plain, axis=0)

            size = sum(
                abs(f) * _size(self.sites[layer].layer, step.records[i], *measures[i, 2:]) for i, f in kept.items()
            )
            limits = (2**-6 if coarse else 3e-5) * np.sqrt(totals[1, columns]) + 1e-6 * size
            missed = abs(sum(f * measures[i, 1] for i, f in kept.items()) - totals[0, columns].sum())
            doubtful = step.number < FULL_STEPS or layer in self._doubted or edited.any() or not missed <= limits.sum()
            if doubtful and step.tensors["used"].isfinite().all():
                records = self._compare(step, checked, layer, records, clips, edited, limits)
            checked.records += records
            for column, clip in zip(columns, clips.tolist(), strict=True):
                name = names[column]
                checked.coefficients[name] = checked.coefficients[name]._replace(clip=clip)
                for kind, cause, total in (("momentum", "state", totals[2]), ("weight", "weights", totals[4])):
                    if total[column]:
                        checked.note(layer, cause, kind, name, self._shaped(step.tensors[kind])[name])
                if (totals[3, column] or name in checked.unattributed["momentum"]) and step.rows[column].beta2 != 1:
                    checked.unattributed["variance"][name] = state[name][2]
        if checked.causes:
            self.steps.recount()
        return checked

    def _compare(
        self,
        step: _Waiting,
        checked: Checked,
        layer: str,
        records: list[Record],
        clips: Float[np.ndarray, " parameter"],
        edited: np.ndarray,
        limits: Float[np.ndarray, " parameter"],
    ) -> list[Record]:
        """Set the records' whole sum against the gradient. It corrects `clips`, and returns the records to keep."""
        geometry = self.sites[layer].layer
        local, whole, used = (self._shaped(step.tensors[name]) for name in ("local", "whole", "used"))
        parts = [geometry.gradient(*(x.to(self._direction.dtype) for x in record[2:])) for record in records]
        if not all(x.isfinite().all() for part in parts for x in part.values()):  # someone has mended the gradient
            records, parts, edited, clips[:] = [], [], np.ones_like(edited), 0
        unexplained = False
        for i, name in enumerate(geometry.parameters):
            intake, summed = checked.coefficients[name].intake, sum((part[name] for part in parts), 0 * used[name])
            if intake and edited[i]:
                _refuse_a_mask(layer, step.number, used[name], whole[name])
                checked.note(
                    layer, "edit", "momentum", name, intake * (used[name] - (clips[i] and clips[i] * whole[name]))
                )
            if intake and clips[i] and vector_norm(local[name] - summed) > limits[i]:
                factor = float((local[name] * summed).sum() / summed.square().sum())
                scaled = vector_norm(local[name] - factor * summed) <= limits[i]
                if scaled and not self.distributed and not (unexplained and summed.numel() == 1):
                    clips[i] *= factor  # a hook on the parameter has scaled its gradient
                else:
                    _refuse_a_mask(layer, step.number, local[name], summed)
                    checked.note(layer, "gradient", "momentum", name, intake * clips[i] * (local[name] - summed))
                    unexplained = True
                self._doubted.add(layer)
        return records

    def _flat(self, tensors: Mapping[str, Tensor]) -> Float[Tensor, " value"]:
        return torch.cat([tensors[name].detach().flatten() for name in self.parameters])

    def _flat_state(self) -> tuple[Tensor, ...]:
        states = [(parameter, *self.steps.state(name)) for name, parameter in self.parameters.items()]
        return tuple(torch.cat([x.detach().flatten() for x in moment]) for moment in zip(*states, strict=True))

    def _shaped(self, flat: Float[Tensor, " value"]) -> Weights:
        parts = zip(self.parameters.items(), flat.split(self._sizes), strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in parts}

    def _by_parameter(self, rows: Float[Tensor, "row value"]) -> Float[Tensor, "row parameter"]:
        return torch.stack([part.sum(dim=1) for part in rows.split(self._sizes, dim=1)], dim=1)

    def _spread(self, rows: list[tuple[float, ...]]) -> list[Any]:
        """Each column as one number if all parameters agree on it, and otherwise as one for each of their values."""
        return [
            column[0]
            if len(set(column)) == 1
            else torch.cat([zeros + x for zeros, x in zip(self._zeros.values(), column, strict=True)])
            for column in zip(*rows, strict=True)
        ]


def _direction(site: Site) -> tuple[Tensor, Tensor, Weights]:
    """Random signs across a layer's outputs and along its inputs, and their outer product by parameter."""
    weight, random = site.layer.stack(site.parameters)[0].detach(), torch.Generator().manual_seed(0)
    groups = site.layer.conv["groups"] if site.layer.conv else 1
    across, along = (
        (2 * torch.randint(2, shape, generator=random) - 1).to(weight)
        for shape in ((len(weight),), (groups, *weight.shape[1:]))
    )
    product = along.repeat_interleave(len(weight) // groups, 0) * across.view(-1, *[1] * (weight.ndim - 1))
    return across, along, site.layer.unstack(product, across if site.layer.bias else None, dim=0)


def _factors(sums: Sums, single: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """By how much each gradient was multiplied between two looks, and whether that is all that happened to it."""
    dot, before, now = sums
    with np.errstate(all="ignore"):
        factor = np.where(now == 0, before == 0, dot / before)
        plain = (now == 0) | (now - factor * dot <= 1e-10 * now)
    if single is not None and not plain.all():  # any change of one number looks like a factor
        plain &= ~single
    return np.where(plain, factor, 1.0), plain


def _size(layer: Layer, record: Record, keys: float, errors: float) -> float:
    """A bound on Σ|e||x|, which is what rounding grows with."""
    uses = math.prod(layer.conv["kernel"]) if layer.conv else 1
    return errors * math.sqrt(uses * keys**2 + record.errors.numel() / record.errors.shape[layer.axis])


def _coarse(record: Record) -> bool:
    """Whether products were rounded to bfloat16, or to TF32."""
    return record.errors.dtype == torch.bfloat16 or TF32.current().rounds(record.keys.device)


def _refuse_a_mask(layer: str, number: int, changed: Tensor, gradient: Tensor) -> None:
    """Masking or clamping changes what each sample did, and that is no term beside the samples'."""
    slack = 1e-5 * gradient.abs().max()
    if number == 0 and gradient.numel() > 1 and ((changed - gradient / 2).abs() <= gradient.abs() / 2 + slack).all():
        raise InputError(f"the gradient of {layer} is masked or clipped by value, which the dual form does not cover")
