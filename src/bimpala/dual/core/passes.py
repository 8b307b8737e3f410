"""Passes through a frozen model that catch what its layers take in and give out."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from bimpala.dual.core.layers import Errors, Keys, Site
from bimpala.errors import InputError
from bimpala.nn.sites import is_hooked
from bimpala.policies.contract import Reader, copy_network

Model = TypeVar("Model", bound=nn.Module)


def private_copy(model: Model) -> Model:
    """A frozen copy on the CPU, and not compiled. A LightningModule's trainer is not copied with it."""
    if is_hooked(model):
        raise InputError("the agent has hooks on, and was not trained with them: ask outside the `with` block")
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    copied = copy_network(model)
    twins = {id(own): twin for own, twin in zip(model.modules(), copied.modules(), strict=True)}
    for module in twins.values():
        for name, method in list(vars(module).items()):  # a compiled method would still run the original's weights
            if inspect.isfunction(method) and inspect.ismethod(bare := inspect.unwrap(method)):
                vars(module)[name] = MethodType(bare.__func__, twins.get(id(bare.__self__), bare.__self__))
    return copied.cpu().eval().requires_grad_(False)


def backpropagate(
    chosen: Sequence[Site], loss: Callable[[], Tensor], create_graph: bool = False
) -> list[list[tuple[Keys, Errors]]]:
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
        errors = torch.autograd.grad(total, [edge for *_, edge in calls], create_graph=create_graph)
        found: list[list[tuple[Keys, Errors]]] = [[] for _ in chosen]
        for (i, keys, _), error in zip(calls, errors, strict=True):
            found[i].append((keys.float(), error.float()))
    return found


def pass_through(model: nn.Module, site: Site, inputs: Any) -> tuple[Keys, Tensor]:
    """A layer's input and output."""
    seen: list[tuple[Keys, Tensor]] = []

    def keep(_: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor], output: Tensor) -> None:
        seen.append(((given or [*named.values()])[0].clone(), output.clone()))

    with site.module.register_forward_hook(keep, with_kwargs=True), torch.no_grad():
        model(inputs)
    if len(seen) != 1:
        raise InputError(f"{site.layer.name} is called {len(seen)} times in a forward pass, so it has no one output")
    return seen[0]


def logits_and_value(agent: nn.Module, frames: Tensor) -> tuple[Tensor, Tensor | None]:
    """Of a network that `admit` has let in, so that any probabilities are logits by now."""
    return Reader(agent, probabilities=False)(agent(frames), len(frames))


def output_error(weight: Tensor, keys: Keys, output: Tensor, expected: Tensor) -> Tensor:
    """How far a layer's output is from the `expected` W·x + b, as a share of that sum's usual size."""
    usual = expected.norm() + weight.norm() * keys.norm() / weight.shape[1] ** 0.5
    return (output - expected).norm() / usual if output.shape == expected.shape else usual + torch.inf


def not_linear(layer: str, when: str = "") -> InputError:
    return InputError(
        f"the output of {layer}{when} is not W·x + b for its own weights and input, so the dual form does not cover "
        "it: a subclass, a hook or a reparametrisation changes it"
    )
