"""Catching a layer's keys and errors as the backward pass goes by.

The hook is an identity whose backward is a custom operator. torch.compile keeps such an operator in its graph without
looking inside, so a hooked model compiles to one graph, as any other does.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_receivers: dict[int, Callable[..., None]] = {}


class Uncopied:
    """A hook on a module that copies and pickles of the module do not get."""

    def __init__(self, module: nn.Module, handle: RemovableHandle) -> None:
        self._module = module
        self._handle = handle
        # Both `pickle` and `copy` look for this method on the instance.
        self._hidden: set[int] = vars(module).setdefault("__getstate__", partial(_state, module, set())).args[1]
        self._hidden.add(handle.id)

    def remove(self) -> None:
        self._handle.remove()
        self._hidden.discard(self._handle.id)
        if not self._hidden:
            vars(self._module).pop("__getstate__", None)


def _state(module: nn.Module, hidden: set[int]) -> dict[str, Any]:
    """A module's state without some of its hooks."""
    state = type(module).__getstate__(module).copy()
    del state["__getstate__"]
    for kind in ("_forward_hooks", "_forward_pre_hooks"):
        for table in (kind, f"{kind}_with_kwargs"):
            state[table] = OrderedDict((key, value) for key, value in state[table].items() if key not in hidden)
    return state


class BackwardHook:
    """Calls `receive(keys, errors, output)` for each backward pass through `module`. It must copy what it keeps.

    If `tag` gives a tensor in the forward pass, `receive` gets that too, after the others.
    """

    def __init__(
        self, module: nn.Module, receive: Callable[..., None] | None, tag: Callable[[], Tensor | None] | None = None
    ) -> None:
        number = -1
        if receive is not None:
            number = next(free for free in itertools.count() if free not in _receivers)
            _receivers[number] = receive
        self._number = number

        def hook(_: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Tensor], output: Tensor) -> Tensor | None:
            if not output.requires_grad:
                return None
            keys = (inputs or [*named.values()])[0].detach().to(output.dtype)  # as autocast rounded them
            return _Identity.apply(output, keys, None if tag is None else tag(), number)

        self._handle = Uncopied(module, module.register_forward_hook(hook, with_kwargs=True))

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
