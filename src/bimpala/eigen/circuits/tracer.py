"""Passes through a network in which its nodes can be read and changed, and in which it can be held linear."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from bimpala.display.progress import progress
from bimpala.eigen.circuits.decision import Decision, NoCircuit
from bimpala.eigen.circuits.layers import Eigenfilters, Layer, Nodes, node_layers, weighted_layers
from bimpala.eigen.layers import check_size
from bimpala.envs.geometry import geometry_of
from bimpala.errors import InputError
from bimpala.nn.agent import Normalise
from bimpala.nn.sites import Network, part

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
        self.frame_shape = frame.shape
        self.dtype = dtype
        self.geometry = geometry_of(agent)
        self.heads = {head: part(agent, head) for head in ("logits", decision.head)}
        self.layers: dict[str, Layer] = node_layers(agent, decision)
        self.network = copy.deepcopy(agent).to("cpu", dtype).eval().requires_grad_(False)
        self.weighted = list(weighted_layers(self.network).values())
        biases = [bias for name, bias in self.network.named_parameters() if name.endswith("bias")]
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
        self._check_placement(frame, trace.entry)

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

        def hold(normalise: Normalise, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
            return inputs[0] * normalise.scale(inputs[0].detach())

        with ExitStack() as hooks:
            for layer in self.weighted:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
            for site in self.layers:  # before any hooks of the user's, which then see what the nodes give
                layer = self.network.get_submodule(site)
                hooks.enter_context(layer.register_forward_hook(partial(through_nodes, site), prepend=True))
            for head, site in self.heads.items():
                keep = partial(_keep, trace.heads, head)
                hooks.enter_context(self.network.get_submodule(site).register_forward_hook(keep))
            for layer in self.network.modules():
                if held and isinstance(layer, Normalise):
                    hooks.enter_context(layer.register_forward_hook(hold, prepend=True))
            self.network(frames)
        return trace

    def output(self, trace: Trace) -> Float[Tensor, " batch"]:
        return trace.heads[self.decision.head] @ self.decision.weights.to(self.dtype)

    def parts(self, trace: Trace, number: Tensor) -> Parts:
        """Split a sum of numbers that a held pass computed."""
        sources = [trace.entry, *self.biases, *trace.nodes.values()]
        by_entry, *others = torch.autograd.grad(number.sum(), sources, retain_graph=True, allow_unused=True)
        by_biases = zip(self.biases, others[: len(self.biases)], strict=True)
        by_nodes = zip(trace.nodes, others[len(self.biases) :], strict=True)
        entry = trace.entry.detach()
        return Parts(
            pixels=self._placed(torch.zeros_like(entry) if by_entry is None else entry * by_entry),
            biases=sum(float((bias.detach() * slope).sum()) for bias, slope in by_biases if slope is not None),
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
        size = abs(parts.biases) + float(parts.pixels.abs().sum())
        if not abs(whole - found) <= _TOLERANCE[self.dtype] * size:
            raise NoCircuit(
                f"this {type(self.network).__name__} has no exact circuit: its inputs and biases account for "
                f"{found:.6g} of {whole:.6g}. The frame must enter through one layer, and then pass only through "
                "convolutions, linear and bilinear layers, ReLUs, pools and sums"
            )
        return trace, parts

    def _placed(self, entry: Tensor) -> Float[Tensor, "batch ..."]:
        """Numbers shaped like the first layer's input, laid over the frame. A pixel's colours add up."""
        margin = self.geometry.margin
        if entry.ndim == 4 and [side + 2 * margin for side in entry.shape[2:]] == list(self.frame_shape[:2]):
            return F.pad(entry.sum(dim=1), [margin] * 4)
        if entry.shape[1:].numel() == self.frame_shape.numel():
            return entry.reshape(-1, *self.frame_shape)
        raise NoCircuit(
            f"the network's first layer reads {list(entry.shape[1:])}, "
            f"which cannot be laid over a frame of {list(self.frame_shape)}"
        )

    def _check_layers(self, trace: Trace) -> None:
        """A subclass of a gate may compute something else than its weights say."""
        for site, (_, y) in trace.layers.items():
            rebuilt = self.layers[site].output(trace.nodes[site], y)
            if (rebuilt - y).norm() > 1e-4 * (y.norm() + trace.nodes[site].norm()) + 1e-12:
                raise NoCircuit(f"the output of {site} is not the sum of its eigenfilters' terms")

    @torch.no_grad()
    def _check_placement(self, frame: Tensor, entry: Tensor) -> None:
        """A network may turn or mix its frames before the first layer. So change one pixel, and see where it lands."""
        shape = self._placed(entry).shape[1:]
        margin = self.geometry.margin
        place = tuple(min(margin + axis + 1, side - 1) for axis, side in enumerate(shape))
        other = frame.clone()
        other[place] = frame[place] == 0
        moved = self._placed((self.run(other[None]).entry - entry).abs())[0]
        moved[place] = 0
        if moved.any():
            raise NoCircuit("the network moves or mixes a frame's pixels before its first layer, so they have no map")


def _keep(outputs: dict[str, Tensor], name: str, _: nn.Module, __: object, output: Tensor) -> None:
    outputs[name] = output
