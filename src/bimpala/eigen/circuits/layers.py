"""A network's layers as nodes. A layer's nodes are a tensor [batch, channel, term, h, w], whose terms add up."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from bimpala.eigen.circuits.decision import Decision, NoCircuit
from bimpala.eigen.layers import as_float64, as_maps, last_gate
from bimpala.eigen.spectrum import Spectrum, decompose
from bimpala.nn import Gate, Impala
from bimpala.nn.impala import Residual
from bimpala.nn.sites import Network, part

Nodes = Float[Tensor, "batch channel term h w"]
ALL = slice(None)


@dataclass(frozen=True)
class Filter:
    """What a node is, wherever it lies. It depends only on the weights.

    Attributes:
        channel: None for an eigenvector of `fc`, whose direction is the decision's.
        index: Its place in the spectrum. Like `eigenvalue`, None where a whole channel is the node.
    """

    site: str
    channel: int | None
    index: int | None
    eigenvalue: float | None

    @property
    def name(self) -> str:
        """
        >>> Filter("stage1.block0.gate", 3, 0, 1.5).name, Filter("fc", None, 2, -0.1).name
        ('stage1.block0/3.0', 'fc/2')
        """
        return f"{self.layer}/{self.number}"

    @property
    def kind(self) -> str:
        if self.channel is None:
            return "eigenvector"
        return "channel" if self.index is None else "filter"

    @property
    def layer(self) -> str:
        return self.site.removesuffix(".gate")

    @property
    def number(self) -> str:
        return ".".join(str(number) for number in (self.channel, self.index) if number is not None)


@dataclass(frozen=True)
class Layer:
    """Each output of a plain layer is a node."""

    site: str
    width: int

    def nodes(self, x: Tensor, y: Tensor, held: bool, channel: slice = ALL, term: slice = ALL) -> Nodes:
        """From the layer's input and output. If `held`, they are linear in the input."""
        return as_maps(y)[:, channel, None]

    def output(self, nodes: Nodes, y: Tensor) -> Tensor:
        """What the layer gives when its nodes have these values."""
        return nodes.sum(dim=2).view_as(y)

    def filter(self, channel: int, term: int) -> Filter:
        return Filter(self.site, channel, None, None)

    @property
    def exists(self) -> Bool[Tensor, "channel term"]:
        return torch.ones(self.width, 1, dtype=torch.bool)


@dataclass(frozen=True)
class Eigenfilters(Layer):
    """A bilinear layer. Each eigenfilter of each channel gives a node λa² at each place."""

    spectra: Spectrum

    def nodes(self, x: Tensor, y: Tensor, held: bool, channel: slice = ALL, term: slice = ALL) -> Nodes:
        values = self.spectra.values[channel, term].to(x.dtype)
        filters = self.spectra.filters[channel, term].flatten(0, 1).to(x.dtype)
        offsets = self.spectra.offsets[channel, term].flatten().to(x.dtype)
        if filters.ndim == 2:
            flat = F.linear(x, filters, offsets)
        else:
            flat = F.conv2d(x, filters, offsets, padding=filters.shape[2] // 2)
        activations = as_maps(flat).unflatten(1, values.shape)
        return values[..., None, None] * (activations.detach() if held else activations) * activations

    def filter(self, channel: int, term: int) -> Filter:
        return Filter(self.site, channel, term, float(self.spectra.values[channel, term]))

    @property
    def exists(self) -> Bool[Tensor, "channel term"]:
        """False where a spectrum is only padded with zeros."""
        return self.spectra.values != 0


@dataclass(frozen=True)
class Eigenvectors(Eigenfilters):
    """The bilinear layer that the heads read. Its one "channel" is the direction in which the decision reads it."""

    direction: Float[Tensor, " out"]

    def output(self, nodes: Nodes, y: Tensor) -> Tensor:
        """As in `eigen.remove`, what is orthogonal to the direction stays as it was."""
        direction = self.direction.to(y.dtype)
        change = nodes.flatten(1).sum(dim=1) - y.detach() @ direction
        return y.detach() + change[:, None] * direction / direction.square().sum().clamp(min=1e-30)

    def filter(self, channel: int, term: int) -> Filter:
        return Filter(self.site, None, term, float(self.spectra.values[channel, term]))


def weighted_layers(network: nn.Module) -> dict[str, nn.Module]:
    """The gates, and the convolutions and linear layers that are no part of one."""
    gates = [module for module in network.modules() if isinstance(module, Gate)]
    parts = {inner for gate in gates for inner in gate.children()}
    kinds = Gate | nn.Conv2d | nn.Linear
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, kinds) and layer not in parts}


def node_layers(network: Network, decision: Decision) -> dict[str, Layer]:
    return {site: _as_nodes(network, site, decision) for site in _node_sites(network)}


def _node_sites(network: Network) -> list[str]:
    """The gates. An IMPALA has none: there, what each block adds to the skip path, and `fc`. Else all hidden layers."""
    layers = weighted_layers(network)
    if gates := [name for name, layer in layers.items() if isinstance(layer, Gate)]:
        return gates
    if isinstance(network, Impala):
        return [*(f"{name}.conv1" for name, block in network.named_modules() if isinstance(block, Residual)), "fc"]
    heads = (part(network, "logits"), part(network, "value"))
    return [name for name in layers if name not in heads]


def _as_nodes(network: Network, site: str, decision: Decision) -> Layer:
    layer = network.get_submodule(site)
    if not isinstance(layer, Gate):
        return Layer(site, len(layer.get_parameter("weight")))
    width = len(layer.left.weight)
    if layer.kind == "relu":
        return Layer(site, width)
    if layer.kind != "bilinear":
        raise NoCircuit(
            f"{site} has a {layer.kind} gate, whose output is not a sum of parts from its inputs, "
            "so it has no exact circuit; bilinear and ReLU layers do"
        )
    if site != last_gate(network):
        return Eigenfilters(site, width, decompose(network, site, torch.eye(width)))
    direction = decision.weights @ as_float64(network.get_parameter(f"{part(network, decision.head)}.weight"))
    return Eigenvectors(site, 1, decompose(network, site, direction[None]), direction)
