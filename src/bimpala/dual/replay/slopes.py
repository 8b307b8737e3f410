"""The gradient of PPO's loss at the network's outputs, split into the terms of that loss.

A sample's score is linear in that gradient: score = g · d, where d says what a unit of gradient at each output would
have scored. A `probe` of zeros is added to g on its way back, so that d is the derivative of the score by the probe.

With Â = (A − mean) / deviation over the minibatch, and ρ the probability ratio, the policy term's gradient is

    (A − mean) · per_advantage,    per_advantage = −ρ ∇log π(a) / deviation, or 0 where ρ is clipped.

That and the entropy's gradient are written out here, and must add up to the gradient that the loss really gave.
"""

from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from bimpala.ppo import PPO

Gradient = Float[Tensor, "sample actions+1"]  # at the logits, and last at the value


class NoCredit(Exception):
    """Why an answer's change cannot be split among the rewards."""


class LossSlopes:
    """One minibatch's pass through the loss, in an optimiser step that takes the mean of `accumulate` minibatches."""

    def __init__(self, module: PPO, batch: dict[str, Tensor], accumulate: int) -> None:
        self.batch = batch
        self._module = module
        self._weight = 1 / (len(batch["id"]) * accumulate)  # of one sample's loss
        self._outputs: Float[Tensor, "sample actions+1"] | None = None

    def watching(self) -> RemovableHandle:
        """Run the forward pass inside this, and the backward pass with `create_graph`."""
        return self._module.network.register_forward_hook(self._tap)

    def _tap(self, _: Any, __: Any, outputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor] | None:
        if self._outputs is not None:  # an extra loss has called the network again
            return None
        joined = torch.cat([outputs[0].float(), outputs[1].float()[:, None]], dim=1)
        self._outputs = joined.detach()
        self._gradient: Gradient = torch.zeros_like(self._outputs)
        self.probe: Gradient = torch.zeros_like(joined, requires_grad=True)
        if joined.requires_grad:
            joined.register_hook(partial(_catch, self._gradient, self.probe))  # no method: that would be a cycle
        return joined[:, :-1].contiguous(), joined[:, -1].contiguous()

    @cached_property
    def terms(self) -> Float[Tensor, "3 sample actions+1"]:
        """`per_advantage`, and the gradients of the value loss and the entropy."""
        assert self._outputs is not None
        log_probs = self._outputs[:, :-1].log_softmax(dim=1).clamp(min=-1e4)  # a masked action's is −∞
        probs = log_probs.exp()
        entropy_weight = self._module.loss_settings.get("entropy_weight", 0.0) * self._weight
        entropy = entropy_weight * probs * (log_probs - (probs * log_probs).sum(dim=1, keepdim=True))
        centred = self.batch["advantage"] - self.batch["advantage"].mean()
        per_advantage = self._per_advantage(log_probs, centred)

        gradient = self._gradient - self._of_extra_loss()
        policy = centred[:, None] * per_advantage
        rounding = 1e-4 * (policy.norm() + entropy.norm() + self._gradient[:, :-1].norm()) + 1e-5 * self._weight
        if not (gradient[:, :-1] - policy - entropy).norm() <= rounding:
            raise NoCredit("the policy or entropy term of this run's loss is not the usual one of PPO")
        value_loss = F.pad(gradient[:, -1:], (log_probs.shape[1], 0))  # whatever form it has
        return torch.stack([F.pad(per_advantage, (0, 1)), value_loss, F.pad(entropy, (0, 1))])

    def _per_advantage(self, log_probs: Tensor, centred: Tensor) -> Float[Tensor, "sample actions"]:
        taken = F.one_hot(self.batch["action"].long(), log_probs.shape[1])
        ratio = ((log_probs * taken).sum(dim=1) - self.batch["log_prob"]).exp()
        deviation = self.batch["advantage"].std() + 1e-8
        clip = self._module.loss_settings.get("clip", torch.inf)
        clipped = ratio.clamp(1 - clip, 1 + clip)
        advantage = centred / deviation
        # Where rounding makes both sides of the minimum equal, autograd gives each half.
        unclipped = torch.where(ratio == clipped, 1, ((clipped * advantage - ratio * advantage).sign() + 1) / 2)
        slope = -self._weight * unclipped * ratio / deviation * centred.any()
        return slope[:, None] * (taken - log_probs.exp())

    @torch.enable_grad()
    def _of_extra_loss(self) -> Gradient | float:
        if self._outputs is None or not self._module.overrides("extra_loss"):
            return 0.0
        outputs = self._outputs.clone().requires_grad_()
        extra = self._weight * self._module.extra_loss(self.batch, outputs[:, :-1], outputs[:, -1]).sum()
        return torch.autograd.grad(extra, outputs, materialize_grads=True)[0] if extra.requires_grad else 0.0


def _catch(kept: Gradient, probe: Gradient, gradient: Gradient) -> Gradient:
    return kept.copy_(gradient.detach()) + probe
