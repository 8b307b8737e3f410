"""Passes through a frozen model that catch what its layers take in and give out."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from bimpala.dual.layers import Errors, Keys, Site
from bimpala.errors import InputError
from bimpala.nn.agent import is_hooked


def private_copy(model: nn.Module) -> nn.Module:
    """A frozen copy on the CPU. A LightningModule's trainer is not copied with it."""
    if is_hooked(model):
        raise InputError("the agent has hooks on, and was not trained with them: ask outside the `with` block")
    return copy.deepcopy(model).cpu().eval().requires_grad_(False)


def backpropagate(chosen: Sequence[Site], loss: Callable[[], Tensor]) -> list[list[tuple[Keys, Errors]]]:
    """The keys and errors of each call of each site, in a frozen model. Only the backward work they need is done."""
    calls: list[tuple[int, Keys, Any]] = []

    def hook(i: int) -> Callable[..., Tensor]:
        def keep(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            output = output if output.requires_grad else output.requires_grad_().clone()
            calls.append((i, inputs[0].detach().to(output.dtype), get_gradient_edge(output)))
            return output

        return keep

    with ExitStack() as stack, torch.enable_grad():
        for i, site in enumerate(chosen):
            stack.enter_context(site.mapper.register_forward_hook(hook(i)))
        total = loss()
    errors = torch.autograd.grad(total, [edge for *_, edge in calls])
    found: list[list[tuple[Keys, Errors]]] = [[] for _ in chosen]
    for (i, keys, _), error in zip(calls, errors, strict=True):
        found[i].append((keys.float(), error.float()))
    return found


def pass_through(model: nn.Module, site: Site, inputs: Any) -> tuple[Keys, Tensor]:
    """A layer's input and output."""
    seen: list[tuple[Keys, Tensor]] = []
    with site.module.register_forward_hook(lambda _, x, y: seen.append((x[0].clone(), y.clone()))), torch.no_grad():
        model(inputs)
    if len(seen) != 1:
        raise InputError(f"{site.layer.name} is called {len(seen)} times in a forward pass, so it has no one output")
    return seen[0]
