"""Putting every step through the three `checks`, at little cost.

Steps are screened many at a time, since for small layers the cost is in the number of operations. Check 1 looks at one
sample of each pass, check 2 along one random direction, and check 3 at every weight. A layer goes to the checks in full
at the first steps, and wherever this leaves a doubt. A GPU's numbers are read late, so that training does not wait.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vector_norm

from bimpala.dual.core.layers import Layer, Site, Weights
from bimpala.dual.core.optimiser import Coefficients
from bimpala.dual.recording import checks
from bimpala.dual.recording.checks import Checked, Products, Sizes
from bimpala.dual.recording.observing import Observed, Observer, Pass
from bimpala.nn.symmetry import tied_copy

_WINDOW_STEPS = 32
_WINDOW_VALUES = 2**16  # steps × weights at a time, so that they stay in the cache
_WINDOW_BYTES = 2**25  # of records


class PassNumbers(NamedTuple):
    output_miss: float
    output_norm: float
    projection: float  # of Σ eᵢxᵢᵀ, on the random direction
    key_norm: float
    error_norm: float


class GradientNumbers(NamedTuple):
    """Of one parameter."""

    summed_used: float
    summed_summed: float
    used_used: float
    projection: float  # of this rank's gradient, on the random direction
    local_local: float


class Window(NamedTuple):
    """Steps whose numbers may still be on their way from the device."""

    steps: list[Observed]
    gains: Float[Tensor, "step value"]
    passes: Float[Tensor, "pass 5"]
    gradients: Float[Tensor, "step parameter 5"]
    excess: Float[Tensor, " step"]  # of the update's largest miss over rounding
    changed: Float[Tensor, " step"]  # how much the gradient was changed between backward passes
    arrival: "torch.cuda.Event | None"


class _Direction:
    """A random direction in a layer's weights: signs across its outputs times signs along its inputs."""

    def __init__(self, site: Site) -> None:
        self.layer = site.layer
        weight = site.layer.stack(site.parameters)[0].detach()
        random = torch.Generator().manual_seed(0)
        groups = site.layer.conv["groups"] if site.layer.conv else 1
        across = (2 * torch.randint(2, (len(weight),), generator=random) - 1).to(weight)
        self._along = (2 * torch.randint(2, (groups, *weight.shape[1:]), generator=random) - 1).to(weight)
        if tie := site.layer.tie:  # only along such a direction do the records sum to a gradient that is tied
            across = across if tie == "inputs" else tied_copy(across, "outputs")
            self._along = self._along if tie == "outputs" else tied_copy(self._along, "inputs")
        self._across = across.view(groups, -1)
        self._ones = weight.new_ones(groups) if site.layer.bias else None
        product = self._along.repeat_interleave(len(weight) // groups, 0) * across.view(-1, *[1] * (weight.ndim - 1))
        self.signs: Weights = site.layer.unstack(product, across if site.layer.bias else None, dim=0)

    def measure(self, each: Pass) -> list[Tensor]:
        """The fields of `PassNumbers`. The projection is found without forming the gradient."""
        if each.fault is not None:  # its shape may be anything, and it goes to the checks in full
            return list(self._along.new_zeros(5))
        keys = each.record.keys.to(self._along.dtype)
        errors = each.record.errors.to(self._along.dtype)
        mapped = self.layer.apply(keys, self._along, self._ones)
        if self.layer.conv is None:
            projection = (errors @ self._across.T).mul_(mapped).sum()
        else:
            by_group = errors.unflatten(1, self._across.shape) * self._across[:, :, None, None]
            projection = by_group.sum(dim=2).mul_(mapped).sum()
        fits = each.output.shape == each.expected.shape
        miss = vector_norm(each.output - each.expected) if fits else keys.new_full((), math.inf)
        return [miss, vector_norm(each.expected), projection, vector_norm(keys), vector_norm(errors)]


class Checker:
    """Measures a window of steps on their device, and later judges them on the host."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._layout = observer.layout
        self._layers = [site.layer for site in observer.sites.values()]
        self._directions = {name: _Direction(site) for name, site in observer.sites.items()}
        signs = {name: x for direction in self._directions.values() for name, x in direction.signs.items()}
        self._signs = self._layout.flat(signs[name] for name in observer.parameters)
        self._sizes = torch.tensor(self._layout.sizes, device=self._signs.device)
        self._window_steps = max(1, min(_WINDOW_STEPS, _WINDOW_VALUES // len(self._signs)))
        self._doubted: set[str] = set()  # layers whose records once failed to sum to their gradient

    def fills_a_window(self, steps: list[Observed]) -> bool:
        latest = sum(each.record.keys.nbytes + each.record.errors.nbytes for each in steps[-1].passes)
        return len(steps) >= self._window_steps or len(steps) * latest > _WINDOW_BYTES

    # On the device

    @torch.no_grad()
    def measure(self, steps: list[Observed]) -> Window:
        device = self._signs.device
        with torch.autocast(device.type, enabled=False):
            used = _stack([step.used for step in steps])
            gains, excess = self._measure_updates(steps, used)
            numbers = [self._measure_passes(steps), self._measure_gradients(steps, used), excess, _changes(steps)]
        passes, gradients, excess, changed = (x.to("cpu", non_blocking=x.is_cuda) for x in numbers)
        arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        return Window(steps, gains, passes, gradients, excess, changed, arrival)

    def _measure_passes(self, steps: list[Observed]) -> Float[Tensor, "pass 5"]:
        passes = (each for step in steps for each in step.passes)
        numbers = [x for each in passes for x in self._directions[each.record.layer].measure(each)]
        return torch.stack(numbers).view(-1, 5) if numbers else torch.zeros(0, 5)

    def _measure_gradients(
        self, steps: list[Observed], used: Float[Tensor, "step value"]
    ) -> Float[Tensor, "step parameter 5"]:
        """The fields of `GradientNumbers`."""
        summed = _stack([step.summed for step in steps]).double()
        local = _stack([step.local for step in steps]).double() if self._observer.distributed else summed
        used = used.double()
        products = summed.new_empty(5, *summed.shape)
        pairs = [(summed, used), (summed, summed), (used, used), (local, self._signs), (local, local)]
        for (a, b), product in zip(pairs, products, strict=True):
            torch.mul(a, b, out=product)
        sums = [part.sum(dim=2) for part in products.split(self._layout.sizes, dim=2)]
        return torch.stack(sums).permute(2, 0, 1)

    def _measure_updates(
        self, steps: list[Observed], used: Float[Tensor, "step value"]
    ) -> tuple[Float[Tensor, "step value"], Float[Tensor, " step"]]:
        """The optimiser gains, and by how much each step's largest miss exceeds rounding."""
        *columns, unbuffered = self._coefficients(steps)
        coefficients = Coefficients(*columns)  # type: ignore[arg-type]
        before = _stack([step.before for step in steps]).transpose(0, 1)
        after = _stack([step.after for step in steps]).transpose(0, 1)
        gains = coefficients.gain(after[2])
        misses = checks.update_misses(before, after, used, gains, coefficients, unbuffered)
        return gains, torch.stack([miss.excess().amax(dim=1) for miss in misses]).amax(dim=0)

    def _coefficients(self, steps: list[Observed]) -> list[Tensor | float]:
        """Each coefficient, and then whether the momentum is unbuffered: as one number where all agree on it."""
        rows = [(*c, float(name in step.unbuffered)) for step in steps for name, c in step.coefficients.items()]
        return [self._spread(column, len(steps)) for column in zip(*rows, strict=True)]

    def _spread(self, column: tuple[float, ...], steps: int) -> Tensor | float:
        """As a number, or for each step, or for each step and value."""
        if len(set(column)) == 1:
            return column[0]
        table = torch.tensor(column, dtype=self._signs.dtype).view(steps, -1)
        if table.equal(table[:, :1].expand_as(table)):
            return table[:, :1].to(self._signs.device, non_blocking=True)
        table = table.to(self._signs.device, non_blocking=True)
        return table.repeat_interleave(self._sizes, dim=1, output_size=len(self._signs))

    # On the host

    def judge(self, window: Window) -> Iterator[Checked]:
        """Its steps in order, up to any that is refused."""
        if window.arrival is not None:
            window.arrival.synchronize()
        pass_rows = iter(window.passes.tolist())
        gains = {name: each.unbind() for name, each in self._layout.shaped(window.gains).items()}
        by_step = zip(window.gradients.tolist(), window.excess.tolist(), window.changed.tolist(), strict=True)
        for t, (step, (gradient_rows, excess, changed)) in enumerate(zip(window.steps, by_step, strict=True)):
            numbers: dict[str, list[PassNumbers]] = {layer.name: [] for layer in self._layers}
            for each in step.passes:
                numbers[each.record.layer].append(PassNumbers(*next(pass_rows)))
            gradients = {name: GradientNumbers(*row) for name, row in zip(gains, gradient_rows, strict=True)}
            checked = Checked([], dict(step.coefficients), {name: each[t] for name, each in gains.items()})
            with torch.autocast(self._signs.device.type, enabled=False):
                for layer in self._layers:
                    self._check(layer, step, checked, numbers[layer.name], gradients, changed != 0, not excess <= 0)
            if checked.causes:
                self._observer.steps.recount()
            yield checked

    def _check(
        self,
        layer: Layer,
        step: Observed,
        checked: Checked,
        numbers: list[PassNumbers],
        gradients: dict[str, GradientNumbers],
        changed_between_passes: bool,
        update_missed: bool,
    ) -> None:
        passes = step.passes_of(layer.name)
        coarse = step.coarse(passes)
        if any(each.output_miss > checks.OUTPUT_ROUNDING[coarse] * each.output_norm for each in numbers):
            checks.check_output(layer, step, self._layout)

        in_doubt = step.is_urgent or layer.name in self._doubted or changed_between_passes
        clips = None if in_doubt else self._plain_factors(layer, step, passes, numbers, gradients)
        if clips is None:
            if checks.check_gradient(layer, step, self._layout, checked, self._observer.distributed):
                self._doubted.add(layer.name)
        else:
            checked.records += [each.record for each in passes]
            for name, clip in clips.items():
                checked.set_clip(name, clip)

        if update_missed or layer.name in checked.causes:
            checks.check_update(layer, step, self._layout, checked)

    def _plain_factors(
        self,
        layer: Layer,
        step: Observed,
        passes: list[Pass],
        numbers: list[PassNumbers],
        gradients: dict[str, GradientNumbers],
    ) -> dict[str, float] | None:
        """Each parameter's factor, if the records sum to the gradient and nothing but that factor happened to it."""
        coarse = step.coarse(passes)
        sizes = Sizes.of(layer, [each.record for each in passes], [(n.key_norm, n.error_norm) for n in numbers])
        miss = sum(each.projection for each in numbers)
        tolerance = 0.0
        clips = {}
        for name in layer.parameters:
            gradient = gradients[name]
            norm = math.sqrt(gradient.local_local)
            factor = Products(gradient.summed_used, gradient.summed_summed, gradient.used_used).factor()
            values = self._layout.shapes[name].numel()
            is_faint = norm < sizes.bias_noise(coarse) and checks.can_follow_noise(
                name, values, step.coefficients[name]
            )
            if not factor or is_faint:
                return None
            clips[name] = factor
            miss -= gradient.projection
            tolerance += sizes.tolerance(norm, coarse)
        return clips if abs(miss) <= tolerance else None


def _changes(steps: list[Observed]) -> Float[Tensor, " step"]:
    changes = steps[0].used.new_zeros(len(steps))
    for t, step in enumerate(steps):
        for look in step.between:
            changes[t] += (look.now - look.before).abs().sum()
    return changes


def _stack(tensors: list[Tensor]) -> Tensor:
    """Without a copy where there is only one."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
