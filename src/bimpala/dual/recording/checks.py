"""The three things that the dual form assumes of a layer at an optimiser step.

1. `check_output`: its output is W·x + b for the input that is kept. If it is not, the layer is refused.
2. `check_gradient`: the kept errors and inputs sum to the gradient that the optimiser used, but for one factor.
3. `check_update`: its weights moved by what the optimiser gains say, and by nothing else.

What 2 and 3 leave over belongs to no sample. It is kept, and becomes an answer's `unattributed`.

These are the checks in full. `screening` asks the same of many steps at once, and sends here whatever it doubts.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from bimpala.dual.core.history import Record
from bimpala.dual.core.layers import Layer, Weights
from bimpala.dual.core.optimiser import Coefficients
from bimpala.dual.core.passes import not_linear, output_error
from bimpala.dual.recording.observing import Layout, Look, Observed, Pass
from bimpala.errors import InputError

#: What rounding may leave, as a share. By whether products were rounded to bfloat16 or TF32.
OUTPUT_ROUNDING = {False: 1e-4, True: 3e-2}
GRADIENT_ROUNDING = {False: 3e-5, True: 2**-6}
SUM_ROUNDING = 1e-6  # of Σ|e||x|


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
    unattributed: dict[str, Weights] = field(default_factory=lambda: {"momentum": {}, "variance": {}, "weight": {}})
    causes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def unattributed_bytes(self) -> int:
        return sum(x.nbytes for each in self.unattributed.values() for x in each.values())

    def note(self, layer: str, cause: str, kind: str, name: str, change: Tensor) -> None:
        self.unattributed[kind][name] = self.unattributed[kind].get(name, 0) + change
        self.causes = self.causes | {layer: sorted({*self.causes.get(layer, ()), cause})}

    def set_clip(self, name: str, clip: float) -> None:
        self.coefficients[name] = self.coefficients[name]._replace(clip=clip)


# 1. The output


def check_output(layer: Layer, step: Observed, layout: Layout) -> None:
    """Refuse a layer whose output is not W·x + b."""
    passes = step.passes_of(layer.name)
    weight, _ = layer.stack(layout.shaped(step.before[0]))
    for each in (each for each in passes if each.fault is None):
        keys = each.record.keys[each.rows].to(weight.dtype)
        if output_error(weight, keys, each.output, each.expected) > OUTPUT_ROUNDING[step.coarse(passes)]:
            raise not_linear(layer.name, f" at optimiser step {step.number:,}" if step.number else "")


# 2. The gradient


class Products(NamedTuple):
    """The inner products of a gradient at two times."""

    before_now: float
    before_before: float
    now_now: float

    def factor(self) -> float | None:
        """By what the gradient was multiplied, if that is all that happened to it."""
        if self.now_now == 0:
            return float(self.before_before == 0)
        if self.before_before == 0:
            return None
        factor = self.before_now / self.before_before
        return factor if self.now_now - factor * self.before_now <= 1e-10 * self.now_now else None


class Sizes(NamedTuple):
    """How large some records of a layer are. Rounding grows with these."""

    terms: float  # a bound on Σ|e||x|
    errors: float  # a bound on Σ|e|
    error_norm: float

    @classmethod
    def of(cls, layer: Layer, records: list[Record], norms: list[tuple[float, float]]) -> "Sizes":
        """`norms` has those of each record's keys and errors."""
        uses = math.prod(layer.conv["kernel"]) if layer.conv else 1
        terms = errors = squares = 0.0
        for record, (key_norm, error_norm) in zip(records, norms, strict=True):
            places = record.errors.numel() / record.errors.shape[layer.axis]
            terms += error_norm * math.sqrt(uses * key_norm**2 + places)
            errors += error_norm * math.sqrt(places)
            squares += error_norm**2
        return cls(terms, errors, math.sqrt(squares))

    def tolerance(self, gradient_norm: float, coarse: bool) -> float:
        """By how much rounding can part a gradient from the sum of its records."""
        return GRADIENT_ROUNDING[coarse] * gradient_norm + SUM_ROUNDING * self.terms

    def bias_noise(self, coarse: bool) -> float:
        """What rounding can leave of a bias's gradient where the errors cancel exactly."""
        return SUM_ROUNDING * self.errors + coarse * GRADIENT_ROUNDING[True] * self.error_norm


def check_gradient(layer: Layer, step: Observed, layout: Layout, checked: Checked, distributed: bool) -> bool:
    """Add the layer's records and factors to `checked`, and what they leave over. Says whether they missed the sum."""
    passes = step.passes_of(layer.name)
    records = _records_as_they_count(layer, passes, step, layout)
    clips, edited = _closing_factors(layer, step, layout)
    missed = False
    if step.used.isfinite().all():  # otherwise training has diverged, and there is nothing to account for
        parts = [layer.gradient(each.keys.to(step.used), each.errors.to(step.used)) for each in records]
        if not all(x.isfinite().all() for part in parts for x in part.values()):  # someone has mended the gradient
            records = []
            parts = []
            clips = dict.fromkeys(clips, 0.0)
            edited = set(clips)
        norms = [(_norm(each.keys), _norm(each.errors)) for each in records]
        account = _Account(layer, step, layout, checked, clips, Sizes.of(layer, records, norms), step.coarse(passes))
        for name in layer.parameters:
            if step.coefficients[name].intake:
                account.settle(name, [part[name] for part in parts], name in edited, distributed)
        missed = account.missed
    checked.records += records
    for name, clip in clips.items():
        checked.set_clip(name, clip)
    return missed


def _records_as_they_count(layer: Layer, passes: list[Pass], step: Observed, layout: Layout) -> list[Record]:
    """A factor on the gradient between two backward passes goes into the earlier records. A zero drops them."""
    factors = []
    for look in step.between + step.closing:
        by_parameter = _products(look, layer, layout).values()
        factor = Products(*map(sum, zip(*by_parameter, strict=True))).factor()
        factors.append(1.0 if factor is None else factor)
    records = []
    for each in passes:
        if all(factors[each.next_look :]):
            if each.fault is not None:
                raise InputError(each.fault)
            factor = math.prod(factors[each.next_look : len(step.between)])
            records.append(each.record if factor == 1 else each.record._replace(errors=factor * each.record.errors))
    return records


def _closing_factors(layer: Layer, step: Observed, layout: Layout) -> tuple[dict[str, float], set[str]]:
    """Each parameter's factor since the last backward pass, and the parameters that were changed in other ways."""
    clips = dict.fromkeys(layer.parameters, 1.0)
    edited = set()
    for look in step.closing:
        factors = {name: products.factor() for name, products in _products(look, layer, layout).items()}
        for name, factor in factors.items():
            # Any change of a single number looks like a factor, so there the rest of the layer decides.
            if factor is None or (layout.shapes[name].numel() == 1 and None in factors.values()):
                edited.add(name)
            else:
                clips[name] *= factor
    return clips, edited


def _products(look: Look, layer: Layer, layout: Layout) -> dict[str, Products]:
    before = layout.shaped(look.before)
    now = layout.shaped(look.now)
    products = {}
    for name in layer.parameters:
        pair = torch.stack([before[name], now[name]]).flatten(1).double()
        (before_before, before_now), (_, now_now) = (pair @ pair.T).tolist()
        products[name] = Products(before_now, before_before, now_now)
    return products


@dataclass
class _Account:
    """Sets a layer's records against its gradient, one parameter after another. It corrects `clips`."""

    layer: Layer
    step: Observed
    layout: Layout
    checked: Checked
    clips: dict[str, float]
    sizes: Sizes
    coarse: bool
    missed: bool = False
    unexplained: bool = False

    def settle(self, name: str, parts: list[Tensor], edited: bool, distributed: bool) -> None:
        local, summed, used = (self.layout.shaped(x)[name] for x in (self.step.local, self.step.summed, self.step.used))
        clip = self.clips[name]
        if clip and not edited and self._is_noise(name, local):
            self.clips[name] = 0.0
            self._leave_over("rounding", name, used)
            return
        if edited:
            self._refuse_a_mask(used, summed)
            self._leave_over("edit", name, used - clip * summed if clip else used)

        recorded = sum(parts, torch.zeros_like(local))
        tolerance = self.sizes.tolerance(_norm(local), self.coarse)
        if not (clip and _norm(local - recorded) > tolerance):
            return
        self.missed = True
        factor = float((local * recorded).sum() / recorded.square().sum())
        is_scaled = _norm(local - factor * recorded) <= tolerance
        if is_scaled and not distributed and not (self.unexplained and recorded.numel() == 1):
            self.clips[name] *= factor  # a hook on the parameter has scaled its gradient
        else:
            self._refuse_a_mask(local, recorded)
            self._leave_over("gradient", name, clip * (local - recorded))
            self.unexplained = True

    def _is_noise(self, name: str, gradient: Tensor) -> bool:
        """Whether a bias has had no gradient but rounding's, which the optimiser scales up to steps of full size."""
        coefficients = self.step.coefficients[name]
        if not can_follow_noise(name, gradient.numel(), coefficients):
            return False
        variance = self.layout.shaped(self.step.after[2])[name]
        usual = math.sqrt(float(variance.sum()) / coefficients.correction)
        return max(_norm(gradient), usual) < self.sizes.bias_noise(self.coarse)

    def _leave_over(self, cause: str, name: str, gradient: Tensor) -> None:
        self.checked.note(self.layer.name, cause, "momentum", name, self.step.coefficients[name].intake * gradient)

    def _refuse_a_mask(self, changed: Tensor, gradient: Tensor) -> None:
        """Masking or clamping changes what each sample did, and that is no term beside the samples'."""
        slack = 1e-5 * gradient.abs().max()
        between_zero_and_it = (changed - gradient / 2).abs() <= gradient.abs() / 2 + slack
        if self.step.number == 0 and gradient.numel() > 1 and between_zero_and_it.all():
            raise InputError(
                f"the gradient of {self.layer.name} is masked or clipped by value, which the dual form does not cover"
            )


def can_follow_noise(name: str, values: int, coefficients: Coefficients) -> bool:
    """A single number may vanish by chance, and SGD does not scale a gradient up."""
    return name.endswith(".bias") and values > 1 and coefficients.beta2 != 1


def _norm(tensor: Tensor) -> float:
    return float(vector_norm(tensor, dtype=torch.float64))


# 3. The update


class Miss(NamedTuple):
    """By how much each value differs from the optimiser's equation, and how much of that rounding can explain."""

    difference: Tensor
    tolerance: Tensor

    def excess(self) -> Tensor:
        return self.difference.abs().sub_(self.tolerance).sub_(1e-36)

    def beyond_rounding(self) -> Tensor:
        return self.difference.where(self.excess() > 0, 0)


class Misses(NamedTuple):
    weight: Miss
    momentum: Miss
    variance: Miss


def update_misses(
    before: Tensor, after: Tensor, used: Tensor, gain: Tensor, c: Coefficients, unbuffered: Tensor | float
) -> Misses:
    """Set a step against the equations in `optimiser`. `before` and `after` hold w, m and v along their first axis."""
    w0, m0, v0 = before
    w, m, v = after
    rounding = 8 * torch.finfo(w.dtype).eps
    taken = c.intake * used
    m = m + unbuffered * taken
    change = gain * m
    return Misses(
        weight=Miss(w - c.shrink * w0 + change, w0.abs().mul_(rounding).add_(change.abs(), alpha=1e-3)),
        momentum=Miss(m - c.momentum * m0 - taken, m0.abs().add_(used.abs()).mul_(rounding)),
        variance=Miss(v - c.beta2 * v0 - (1 - c.beta2) * used.square(), 1e-3 * v),
    )


def check_update(layer: Layer, step: Observed, layout: Layout, checked: Checked) -> None:
    """Add to `checked` whatever else changed the layer's weights or the optimiser's state."""
    before, after, used = (layout.shaped(x) for x in (step.before, step.after, step.used))
    for name in layer.parameters:
        c = step.coefficients[name]
        misses = update_misses(before[name], after[name], used[name], checked.gains[name], c, name in step.unbuffered)
        if (push := misses.momentum.beyond_rounding()).any():
            checked.note(layer.name, "state", "momentum", name, push)
        if (jump := misses.weight.beyond_rounding()).any():
            checked.note(layer.name, "weights", "weight", name, jump)
        records_imply_it = name not in checked.unattributed["momentum"] and not misses.variance.beyond_rounding().any()
        if c.beta2 != 1 and not records_imply_it:
            checked.unattributed["variance"][name] = after[name][2].clone()
