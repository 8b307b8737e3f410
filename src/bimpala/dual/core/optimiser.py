"""SGD, momentum, RMSprop, Adam and AdamW in one form. With g the gradient before clipping, a step is

    m ← momentum · m + intake · clip · g
    v ← beta2 · v + (1 − beta2) · (clip · g)²
    W ← shrink · W − D ⊙ m,    with the optimiser gain D = rate / (√(v / correction) + eps).

For SGD, v stays 0 and eps is 1, so that D is the learning rate. RMSprop has no momentum and no correction.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

REPLAYED = (SGD, Adam, AdamW)
RECORDED = (SGD, RMSprop, Adam, AdamW)


class Coefficients(NamedTuple):
    """One step of one parameter. The defaults are a step in which it had no gradient."""

    momentum: float = 1.0
    intake: float = 0.0
    beta2: float = 1.0
    rate: float = 0.0
    correction: float = 1.0
    eps: float = 1.0
    shrink: float = 1.0
    clip: float = 1.0

    def gain(self, variance: Tensor) -> Tensor:
        return (variance / self.correction).sqrt_().add_(self.eps).reciprocal_().mul_(self.rate)

    def next_variance(self, variance: Tensor, gradient: Tensor) -> Tensor:
        return torch.addcmul(self.beta2 * variance, gradient, gradient, value=(1 - self.beta2) * self.clip**2)


def obstacle(trainer: Any, known: Sequence[type] = REPLAYED) -> str | None:
    """Why the dual form cannot account for this trainer's steps, if it cannot."""
    if not trainer.lightning_module.automatic_optimization or len(trainer.optimizers) != 1:
        return "manual optimisation"
    if trainer.precision not in ("32-true", "64-true", "bf16-mixed"):
        return f"precision {trainer.precision}"
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        return "clipping by value (clip by norm instead)"
    return optimiser_obstacle(trainer.optimizers[0], known)


def optimiser_obstacle(optimizer: Optimizer, known: Sequence[type]) -> str | None:
    """Why the equations above are not this optimiser's, if they are not."""
    if type(optimizer) not in known:
        *others, last = (kind.__name__ for kind in known)
        return f"the optimiser {type(optimizer).__name__} (use {', '.join(others)} or {last})"
    for group in optimizer.param_groups:
        if group["weight_decay"] and not group.get("decoupled_weight_decay"):
            return "coupled weight decay (use AdamW)"
        for option in ("nesterov", "amsgrad", "maximize", "centered"):
            if group.get(option):
                return f"the optimiser option {option}"
        if isinstance(optimizer, RMSprop) and group["momentum"]:
            return "RMSprop with momentum"
        if group.get("eps") == 0:
            return f"{type(optimizer).__name__} with eps 0"
    return None


class OptimiserSteps:
    """Follows an optimiser's steps on some parameters, without ever waiting for the device."""

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = dict(parameters)
        self.follow(optimizer)

    def follow(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.recount()

    def recount(self) -> None:
        """Ask the optimiser how many steps each parameter has had. This does wait for the device."""
        states = {name: self.optimizer.state.get(parameter, {}) for name, parameter in self.parameters.items()}
        self._counts = {name: int(state.get("step", "momentum_buffer" in state)) for name, state in states.items()}

    def notice_resets(self) -> None:
        for name, parameter in self.parameters.items():
            if not self.optimizer.state.get(parameter):
                self._counts[name] = 0

    def skipped(self) -> bool:
        """Whether a GradScaler has had a fused optimiser skip the step just taken. With one, this waits."""
        return bool(getattr(self.optimizer, "found_inf", False))

    def unbuffered(self, name: str) -> bool:
        """Whether m is the gradient itself, and so is not kept: RMSprop, or SGD without momentum."""
        return not self.optimizer.state.get(self.parameters[name], {}).keys() & {"exp_avg", "momentum_buffer"}

    def coefficients(self) -> dict[str, Coefficients]:
        """Those of the step just taken, but for `clip`. Call this once a step."""
        groups = {id(parameter): group for group in self.optimizer.param_groups for parameter in group["params"]}
        coefficients = dict.fromkeys(self.parameters, Coefficients())
        if self.skipped():
            return coefficients
        counts = dict(self._counts)
        for name, parameter in self.parameters.items():
            if id(parameter) in groups and parameter.grad is not None:
                counts[name] += 1
                coefficients[name] = _coefficients(groups[id(parameter)], counts[name])
        self._counts = counts
        return coefficients

    def before_clipping(self) -> None:
        self._norms = self._gradient_norms()

    def after_step(self) -> tuple[list[Coefficients], Float[Tensor, " parameter"]]:
        """Each parameter's coefficients but for `clip`, which is returned beside them, on the device."""
        # The factor is measured, so that it is right for any code that scales gradients, not only for Lightning's.
        clips = torch.where(self._norms > 0, self._gradient_norms() / self._norms, 1)
        return list(self.coefficients().values()), clips

    def state(self, name: str) -> tuple[Tensor, Tensor]:
        """A parameter's m and v. They are the optimiser's own tensors: copy them to keep them."""
        parameter = self.parameters[name]
        state = self.optimizer.state.get(parameter, {})
        moments = (state.get("exp_avg", state.get("momentum_buffer")), state.get("exp_avg_sq", state.get("square_avg")))
        m, v = (torch.zeros_like(parameter) if moment is None else moment for moment in moments)
        return m, v

    def _gradient_norms(self) -> Float[Tensor, " parameter"]:
        gradients = (p.new_zeros(()) if p.grad is None else p.grad for p in self.parameters.values())
        return torch.stack([torch.linalg.vector_norm(gradient, dtype=torch.float64) for gradient in gradients])


def _coefficients(group: dict[str, Any], count: int) -> Coefficients:
    """Those of a parameter's step number `count`, from 1."""
    lr = float(group["lr"])
    is_first = count == 1
    if "alpha" in group:  # RMSprop
        return Coefficients(momentum=0.0, intake=1.0, beta2=group["alpha"], rate=lr, eps=group["eps"])
    if "betas" not in group:  # SGD
        if is_first or not group["momentum"]:
            return Coefficients(momentum=0.0, intake=1.0, rate=lr)
        return Coefficients(momentum=group["momentum"], intake=1 - group["dampening"], rate=lr)
    beta1, beta2 = map(float, group["betas"])
    return Coefficients(
        momentum=0.0 if is_first else beta1,
        intake=1 - beta1,
        beta2=beta2,
        rate=lr / (1 - beta1**count),
        correction=1 - beta2**count,
        eps=group["eps"],
        shrink=1 - lr * group["weight_decay"],
    )
