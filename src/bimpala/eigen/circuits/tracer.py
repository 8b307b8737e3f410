"""Passes through a network in which its nodes can be read and changed, and in which it can be held linear."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from bimpala.display.progress import progress
from bimpala.eigen.circuits.decision import Decision, NoCircuit
from bimpala.eigen.circuits.holding import Holding
from bimpala.eigen.circuits.layers import Eigenfilters, Layer, Nodes, node_layers, weighted_layers
from bimpala.eigen.layers import check_size
from bimpala.envs.geometry import UNPLACED, geometry_of
from bimpala.envs.pictures import is_image
from bimpala.errors import InputError
from bimpala.nn.sites import Network, part
from bimpala.policies.contract import copy_network
from bimpala.policies.places import CONSTANT, sources

Frames = Shaped[Tensor, "batch ..."]
Change = Callable[[str, Nodes], Nodes]
_NODES_A_BATCH = 2**20
_LARGEST_BATCH = 256
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}  # of the parts' total size: far more than rounding


@contextmanager
def differentiating() -> Iterator[None]:
    """Gradients are on, whatever the caller has turned off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@dataclass
class Trace:
    """What one pass saw.

    Attributes:
        entry: The frames as the first layer reads them.
        heads: The output of `logits`, and of the decision's head.
        layers: The input and the output of each layer of nodes, in the order in which they ran.
        nodes: Their nodes, as the later layers read them.
    """

    entry: Tensor = field(default_factory=lambda: torch.empty(0))
    heads: dict[str, Float[Tensor, "batch row"]] = field(default_factory=dict)
    layers: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    nodes: dict[str, Nodes] = field(default_factory=dict)


@dataclass(frozen=True)
class Parts:
    """A number of a held pass, summed over the batch, and split by where it comes from.

    Attributes:
        pixels: For each frame. A vector's inputs are its pixels.
        gradients: By each layer's nodes, if the number depends on them.
    """

    pixels: Float[Tensor, "batch ..."]
    biases: float
    gradients: dict[str, Nodes]


class Tracer:
    """A private copy of an agent, on the CPU, with the layers of nodes for one decision."""

    def __init__(self, agent: Network, decision: Decision, frame: Tensor, dtype: torch.dtype) -> None:
        self.decision = decision
        self.dtype = dtype
        self.geometry = geometry_of(agent)
        self.heads = {head: part(agent, head) for head in ("logits", decision.head)}
        self.layers: dict[str, Layer] = node_layers(agent, decision)
        self.network = copy_network(agent).to("cpu", dtype).eval().requires_grad_(False)
        self.weighted = list(weighted_layers(self.network).values())
        tensors = self.network.state_dict(keep_vars=True)
        biases = dict.fromkeys(bias for name, bias in tensors.items() if name.endswith(("bias", "running_mean")))
        offsets = [layer.spectra.offsets for layer in self.layers.values() if isinstance(layer, Eigenfilters)]
        self.biases = [bias.requires_grad_() for bias in (*biases, *offsets) if bias.any()]
        with torch.no_grad():
            trace = self.run(frame[None])
        self.shapes = {site: nodes.shape[1:] for site, nodes in trace.nodes.items()}
        if not self.shapes:
            raise NoCircuit(f"this {type(agent).__name__} has no hidden layer, so it has no nodes")
        size = sum(shape.numel() for shape in self.shapes.values())
        self.batch_size = min(max(_NODES_A_BATCH // size, 1), _LARGEST_BATCH)
        self._check_layers(trace)
        self._find_pixels(frame)

    def count(self, site: str, *, places: bool = True) -> int:
        """How many nodes a layer has, or without `places` how many filters."""
        return int(self.layers[site].exists.sum()) * (self.shapes[site][2:].numel() if places else 1)

    @property
    def inner_sites(self) -> list[str]:
        """The layers whose nodes are counted and tested: all but the last, through which everything passes."""
        return list(self.shapes)[:-1] or list(self.shapes)

    def batches(self, frames: Frames, work: str) -> Iterator[Frames]:
        yield from progress(frames.split(self.batch_size), work, unit="batch")

    def run(self, frames: Frames, *, held: bool = False, change: Change | None = None) -> Trace:
        """One pass. If `held`, its gradients are those of the linear network. `change` replaces each layer's nodes."""
        trace = Trace()

        def enter(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            x = inputs[0].to(self.dtype)
            if not trace.entry.numel():
                x = trace.entry = x.detach().requires_grad_()
            return x

        def through_nodes(site: str, _: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
            if site in trace.nodes:
                raise NoCircuit(f"the network runs {site} more than once, so its nodes have no one value")
            if y.ndim not in (2, 4):
                raise NoCircuit(f"{site} gives {list(y.shape)}, which is neither a batch of vectors nor of maps")
            check_size(f"the nodes of {site}", self.layers[site].exists.numel() * y.shape[2:].numel())
            nodes = self.layers[site].nodes(inputs[0], y, held)
            trace.layers[site] = (inputs[0], y)
            trace.nodes[site] = nodes if change is None else change(site, nodes)
            return self.layers[site].output(trace.nodes[site], y)

        with ExitStack() as hooks:
            for layer in self.weighted:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
            for site in self.layers:  # before any hooks of the user's, which then see what the nodes give
                layer = self.network.get_submodule(site)
                hooks.enter_context(layer.register_forward_hook(partial(through_nodes, site), prepend=True))
            for head, site in self.heads.items():
                keep = partial(_keep, trace.heads, head)
                hooks.enter_context(self.network.get_submodule(site).register_forward_hook(keep))
            if held:
                hooks.enter_context(Holding())
            self.network(frames)
        return trace

    def output(self, trace: Trace) -> Float[Tensor, " batch"]:
        return trace.heads[self.decision.head] @ self.decision.weights.to(self.dtype)

    def parts(self, trace: Trace, number: Tensor) -> Parts:
        """Split a sum of numbers that a held pass computed."""
        inputs = [trace.entry, *self.biases, *trace.nodes.values()]
        by_entry, *others = torch.autograd.grad(number.sum(), inputs, retain_graph=True, allow_unused=True)
        by_biases = zip(self.biases, others[: len(self.biases)], strict=True)
        by_nodes = zip(trace.nodes, others[len(self.biases) :], strict=True)
        biases = sum(float((bias.detach() * slope).sum()) for bias, slope in by_biases if slope is not None)

        entering = trace.entry.detach().flatten(1) * (0 if by_entry is None else by_entry.flatten(1))
        totals = entering.new_zeros(len(entering), self._places.numel() + 1).index_add_(1, self._sources, entering)
        return Parts(
            pixels=totals[:, :-1].reshape(-1, *self._places),
            biases=biases + float(totals[:, -1].sum()),
            gradients={site: gradient for site, gradient in by_nodes if gradient is not None},
        )

    def account(self, frames: Frames) -> tuple[Trace, Parts]:
        """A held pass and the parts of its decision, which are checked to add up."""
        trace = self.run(frames, held=True)
        outputs = self.output(trace)
        if not outputs.isfinite().all():
            raise InputError(f"{self.decision.label} is not finite, so it has no circuit")
        parts = self.parts(trace, outputs)
        whole = float(outputs.detach().sum())
        found = parts.biases + float(parts.pixels.sum())
        read = trace.heads[self.decision.head].detach()[:, self.decision.weights != 0]  # equal logits cancel wholly
        size = abs(parts.biases) + float(parts.pixels.abs().sum()) + float(read.abs().sum())
        if not abs(whole - found) <= _TOLERANCE[self.dtype] * size:
            raise NoCircuit(
                f"this {type(self.network).__name__} has no exact circuit: its inputs and biases account for "
                f"{found:.6g} of {whole:.6g}. The frame must enter through one layer, and then pass only through "
                "convolutions, linear and bilinear layers, ReLUs, pools, sums and normalisations"
            )
        return trace, parts

    def _check_layers(self, trace: Trace) -> None:
        """A subclass of a gate may compute something else than its weights say."""
        for site, (_, y) in trace.layers.items():
            rebuilt = self.layers[site].output(trace.nodes[site], y)
            if (rebuilt - y).norm() > 1e-4 * (y.norm() + trace.nodes[site].norm()) + 1e-12:
                raise NoCircuit(f"the output of {site} is not the sum of its eigenfilters' terms")

    def _find_pixels(self, frame: Tensor) -> None:
        """The pixel behind each number that the first layer reads. A constant gets one more slot, and is a bias."""
        image = is_image(frame.numpy())
        found = sources(self._entry, frame, image)
        if found is None:
            raise NoCircuit("the network mixes a frame's pixels before its first layer, so none has a part of its own")
        if not self.geometry.placed:
            raise NoCircuit(f"the nodes have no places, since {UNPLACED}")
        self._places = frame.shape[:2] if image else frame.shape
        self._sources = found.flatten().where(found.flatten() != CONSTANT, self._places.numel())

    def _entry(self, frames: Frames) -> Tensor:
        """What the first layer reads. The layers themselves are not run."""

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _Entered(inputs[0])

        with ExitStack() as hooks:
            for layer in self.weighted:
                hooks.enter_context(layer.register_forward_pre_hook(stop))
            try:
                return self.network(frames)
            except _Entered as entered:
                return entered.args[0]


class _Entered(Exception):
    """Ends a pass at its first layer."""


def _keep(outputs: dict[str, Tensor], name: str, _: nn.Module, __: object, output: Tensor) -> None:
    outputs[name] = output
