"""Testing that row i of a layer's input belongs to sample i of the batch. Otherwise scores would go to the wrong ids.

A copy of the network runs on the first batch twice, the second time with one sample replaced by another. That sample's
row must change, and no other axis may look more like the batch.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from bimpala.dual.core.layers import Keys, find
from bimpala.dual.core.passes import private_copy
from bimpala.dual.recording.observing import Pass
from bimpala.errors import InputError

_TRIED_SAMPLES = 32
#: Runs a network on a batch, which is any collection of tensors.
Forward = Callable[[Any, Any], object]


class BatchAxis:
    """Tests each recorded layer once, at the first batch of several samples that trains it."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        self._model = model
        self._forward = forward
        self._tested: set[str] = set()

    def test(self, passes: list[Pass], batch: Any) -> None:
        """Refuse a layer whose rows are not the samples. `batch` is what the network was run on, or None if unknown."""
        usable = (each.record for each in passes if each.fault is None)
        records = {each.layer: each for each in usable if each.layer not in self._tested and len(each.ids) > 1}
        if not records:
            return
        size = len(next(iter(records.values())).ids)
        ambiguous = [layer for layer, record in records.items() if self._is_ambiguous(layer, record.keys)]
        tried = size if ambiguous else min(size, _TRIED_SAMPLES)
        changes = {} if batch is None else self._changes(list(records), batch, size, tried)
        for layer, record in records.items():
            if layer in changes and not _is_in_first_row(changes[layer], layer in ambiguous):
                raise InputError(
                    f"the first axis of the input of {layer} does not follow the batch's samples in their order: "
                    "a recorded layer's input must have the batch on its first axis, in the order of its ids"
                )
            if layer not in changes and layer in ambiguous:
                raise InputError(
                    f"the input of {layer}, of shape {list(record.keys.shape)}, has two axes of the batch's size, and "
                    "the network could not be run again to tell which is the batch: begin with a batch of another size"
                )
            self._tested.add(layer)

    def _is_ambiguous(self, layer: str, keys: Keys) -> bool:
        """Whether a linear layer's input has a further axis, such as time, that is as long as the batch."""
        return find(self._model, layer).layer.conv is None and len(keys) in keys.shape[1:-1]

    def _changes(self, layers: list[str], batch: Any, size: int, tried: int) -> dict[str, Keys]:
        """How each layer's input changes with the first sample, in a batch of the first `tried`, where it does."""
        try:
            copy = private_copy(self._model)
        except Exception:  # a user's model may hold anything
            return {}
        batch = apply_to_collection(batch, Tensor, lambda x: x[:tried] if x.ndim and len(x) == size else x)
        usual = self._inputs(copy, layers, apply_to_collection(batch, Tensor, _on_cpu))
        changed = self._inputs(copy, layers, apply_to_collection(batch, Tensor, _with_another_first_sample, tried))
        changes = {
            layer: (changed[layer].double() - keys.double()).nan_to_num()
            for layer, keys in usual.items()
            if layer in changed and changed[layer].shape == keys.shape and len(keys) == tried
        }
        return {layer: change for layer, change in changes.items() if change.any()}

    def _inputs(self, copy: nn.Module, layers: list[str], batch: Any) -> dict[str, Keys]:
        """Each layer's first input. A user's code may fail on a copy: what it has reached by then still counts."""
        inputs: dict[str, Keys] = {}

        def keep(layer: str, _: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
            inputs.setdefault(layer, (given or [*named.values()])[0].clone())
            if len(inputs) == len(layers):
                raise StopIteration  # no more of the user's code needs to run

        with ExitStack() as stack, isolate_rng(include_cuda=False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for layer in layers:
                mapper = find(copy, layer).mapper
                stack.enter_context(mapper.register_forward_pre_hook(partial(keep, layer), with_kwargs=True))
            with torch.compiler.set_stance("force_eager"), torch.no_grad(), suppress(Exception):
                self._forward(copy, batch)
        return inputs


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _with_another_first_sample(tensor: Tensor, size: int) -> Tensor:
    tensor = _on_cpu(tensor)
    if tensor.ndim and len(tensor) == size:
        differs = (tensor != tensor[0]).reshape(size, -1).any(dim=1)
        tensor[0] = tensor[differs.int().argmax()]
    return tensor


def _is_in_first_row(change: Keys, is_ambiguous: bool) -> bool:
    """Other rows may change too, as under mixup or where the batch's mean is subtracted."""
    squares = change.square()
    first_row = squares[0].sum()
    other_axes = [axis for axis in range(1, change.ndim - 1) if is_ambiguous and change.shape[axis] == len(change)]
    beats_other_axes = all(first_row >= 0.99 * squares.select(axis, 0).sum() for axis in other_axes)
    return beats_other_axes and bool(first_row > 1e-8 * squares.sum())
