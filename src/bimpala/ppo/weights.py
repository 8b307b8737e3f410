"""A module's weights: their names on a tape, their layout, and the size of their gradient."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

BESIDE = "module/"


def _renamed(name: str) -> str:
    return name.removeprefix("network.") if name.startswith("network.") else f"{BESIDE}{name}"


def module_state(module: nn.Module) -> dict[str, Tensor]:
    """The network's state under its own names, and whatever else a subclass holds under names that begin `BESIDE`."""
    return {_renamed(name): tensor for name, tensor in module.state_dict().items()}


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {_renamed(name): parameter for name, parameter in module.named_parameters()}


def channels_last(network: nn.Module) -> None:
    """Lay convolution kernels out as the fastest kernels want them. Their values do not change."""
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)


def clip_norm(network: nn.Module, limit: float | None) -> Float[Tensor, ""]:
    """Scale the gradient down to a norm of `limit`, if there is one, and return its norm from before."""
    if limit:
        return nn.utils.clip_grad_norm_(network.parameters(), limit)
    return nn.utils.get_total_norm([weight.grad for weight in network.parameters() if weight.grad is not None])
