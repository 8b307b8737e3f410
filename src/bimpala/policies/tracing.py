"""Finding a network's sites by running it once."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from bimpala.policies.contract import Answer, Reader


@dataclass(frozen=True)
class Trace:
    """What one forward pass shows.

    Attributes:
        sites: The layers that give a tensor with a row for each frame, as they finish. A second call is `name#2`.
        parts: The sites that are the `logits` head, the `value` head, and the gate `fc` that both read.
    """

    sites: tuple[str, ...]
    parts: dict[str, str]


@dataclass(frozen=True)
class _Call:
    layer: nn.Module
    inputs: tuple[Any, ...]
    output: Tensor


def numbered(name: str, call: int) -> str:
    return name if call == 1 else f"{name}#{call}"


@torch.no_grad()
def trace(network: nn.Module, frames: Shaped[Tensor, "batch ..."], gate: type[nn.Module]) -> Trace:
    """Run a network, and leave hooks on it: so pass a copy. A layer of the class `gate` is one site, not several."""
    counts = Counter[str]()
    calls: dict[str, _Call] = {}

    def keep(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        counts[name] += 1
        if isinstance(output, Tensor) and output.shape[:1] == frames.shape[:1]:
            calls[numbered(name, counts[name])] = _Call(layer, inputs, output.clone())

    gates = [layer for layer in network.modules() if isinstance(layer, gate)]
    inside_gates = {part for layer in gates for part in layer.modules() if part is not layer}
    for name, layer in network.named_modules():
        if name and layer not in inside_gates:
            layer.register_forward_hook(functools.partial(keep, name))
    outputs = network(frames)

    reader = Reader(network)
    if not reader.fits(outputs, len(frames)):
        return Trace(tuple(calls), {})
    once = {name: call for name, call in calls.items() if counts[name] == 1}
    return Trace(tuple(calls), _parts(once, reader(outputs, len(frames)), gate))


def _parts(calls: Mapping[str, _Call], answer: Answer, gate: type[nn.Module]) -> dict[str, str]:
    """A head is a linear layer that gives the network's own output, whatever it is called."""
    logits, value = answer
    parts = {}
    for name, call in calls.items():
        if not isinstance(call.layer, nn.Linear):
            continue
        if call.output.shape == logits.shape and _same_policy(call.output, logits):
            parts["logits"] = name
        if value is not None and call.output.equal(value[:, None]):
            parts["value"] = name
    if len(parts) < (1 if value is None else 2):
        return parts
    read = [calls[head].inputs[0] for head in parts.values()]
    for name, call in calls.items():
        if isinstance(call.layer, gate) and all(call.output.equal(each) for each in read):
            parts["fc"] = name
    return parts


def _same_policy(first: Tensor, second: Tensor) -> bool:
    return first.log_softmax(1).allclose(second.to(first).log_softmax(1), 1e-6, 1e-6)
