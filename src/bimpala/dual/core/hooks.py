"""Catching a layer's keys and errors as the backward pass goes by.

The hook is an identity whose backward is a custom operator. torch.compile keeps such an operator in its graph without
looking inside, so a hooked model compiles to one graph, as any other does.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_receivers: dict[int, Callable[..., None]] = {}


class BackwardHook:
    """Calls `receive(keys, errors, output)` for each backward pass through `module`. It must copy what it keeps.

    If `tag` gives a tensor in the forward pass, `receive` gets that too, after the others.
    """

    def __init__(
        self, module: nn.Module, receive: Callable[..., None] | None, tag: Callable[[], Tensor | None] | None = None
    ) -> None:
        number = self._number = -1 if receive is None else next(n for n in itertools.count() if n not in _receivers)
        if receive is not None:
            _receivers[number] = receive

        def hook(own: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Tensor], output: Tensor) -> Tensor | None:
            if own is not module or not output.requires_grad:  # a copy of a module has its hooks too
                return None
            keys = (inputs or [*named.values()])[0].detach().to(output.dtype)  # as autocast rounded them
            return _Identity.apply(output, keys, None if tag is None else tag(), number)

        self._handle = module.register_forward_hook(hook, with_kwargs=True)

    def remove(self) -> None:
        self._handle.remove()
        _receivers.pop(self._number, None)


def _deliver(errors: Tensor, keys: Tensor, output: Tensor, tag: Tensor | None, number: int) -> Tensor:
    if number in _receivers:
        _receivers[number](keys, errors.detach(), output, *([] if tag is None else [tag]))
    return errors.clone()  # an operator whose result goes unused would be optimised away


_operator = torch.library.custom_op("bimpala::deliver", _deliver, mutates_args=())


@_operator.register_fake
def _(errors: Tensor, keys: Tensor, output: Tensor, tag: Tensor | None, number: int) -> Tensor:
    return errors.clone()


_operator.register_autograd(lambda _, gradient: (gradient, None, None, None, None))  # for a penalty on a gradient


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, keys: Tensor, tag: Tensor | None, number: int) -> Tensor:
        ctx.save_for_backward(keys, output.detach(), tag)
        ctx.compiled = torch.compiler.is_compiling()
        ctx.number = number
        return output.clone()  # a view could not be changed in place by the next layer

    @staticmethod
    def backward(ctx: Any, *errors: Tensor) -> tuple[Tensor, None, None, None]:
        deliver = _operator if ctx.compiled else _deliver  # an operator's dispatch costs more than a small layer
        keys, output, tag = ctx.saved_tensors
        return deliver(errors[0], keys, output, tag, ctx.number), None, None, None
