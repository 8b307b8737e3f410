"""Choosing a circuit's nodes, and finding the edges into them. The other edges are never formed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from bimpala.eigen.circuits.layers import Filter, Nodes
from bimpala.eigen.circuits.tracer import Trace, Tracer

PIXELS, BIASES, REMAINDER, OUTPUT = "pixels", "biases", "remainder", "output"
NODE_COLUMNS = (
    "node",
    "filter",
    "site",
    "channel",
    "index",
    "eigenvalue",
    "row",
    "column",
    "score",
    "place",
    "attribute",
)
Edge = tuple[str, str]  # the names of its source and its target
Scores = Float[Tensor, "channel term h w"]


@dataclass(frozen=True)
class Node:
    """A filter at one place of its layer's map, or at all of them, and what it adds to the decision.

    Attributes:
        place: Its row and column. None in a fully connected layer, and in a mean circuit.
        place_in_words: In a maze, where that is from the mouse or the cheese.
        attribute: The command that finds the training experience which built its filter, if its run kept a tape.
    """

    filter: Filter
    place: tuple[int, int] | None
    score: float
    place_in_words: str | None = None
    attribute: str | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Node":
        own = Filter(data["site"], data["channel"], data["index"], data["eigenvalue"])
        place = None if data["row"] is None else (data["row"], data["column"])
        return cls(own, place, data["score"], data["place"], data["attribute"])

    def to_json(self) -> dict[str, Any]:
        """Its row in a circuit's table, whose columns are `NODE_COLUMNS`."""
        row, column = self.place or (None, None)
        where = {"row": row, "column": column, "place": self.place_in_words}
        names = {"node": self.name, "filter": self.filter.name}
        return names | vars(self.filter) | where | {"score": self.score, "attribute": self.attribute}

    @property
    def slot(self) -> tuple[int, int]:
        """Its channel and term among the layer's nodes."""
        return self.filter.channel or 0, self.filter.index or 0

    @property
    def site(self) -> str:
        return self.filter.site

    @property
    def name(self) -> str:
        return self.filter.name + ("" if self.place is None else "@{},{}".format(*self.place))

    def of(self, nodes: Nodes) -> Tensor:
        """A view of its entries in a tensor shaped like its layer's nodes."""
        return self.at(nodes[:, self.slot[0], self.slot[1]])

    def at(self, maps: Float[Tensor, "batch h w"]) -> Tensor:
        return maps if self.place is None else maps[:, self.place[0], self.place[1]]


def strongest(tracer: Tracer, scores: Mapping[str, Scores], count: int) -> list[Node]:
    """The `count` nodes of these layers whose scores are largest in size. A map of one score has no places."""
    found = []
    for site, own in scores.items():
        top = own.abs().flatten().topk(min(count, own.numel())).indices
        for channel, term, row, column in torch.stack(torch.unravel_index(top, own.shape), dim=1).tolist():
            place = None if own.shape[2:] == (1, 1) else (row, column)
            score = float(own[channel, term, row, column])
            found.append(Node(tracer.layers[site].filter(channel, term), place, score))
    return sorted((node for node in found if node.score), key=lambda node: -abs(node.score))[:count]


def part_of_output(tracer: Tracer, trace: Trace, node: Node, gradients: Mapping[str, Nodes]) -> Tensor:
    """A node's score as a function of its layer's input in a held pass. Only its own filter is run."""
    channel, term = node.slot
    x, y = trace.layers[node.site]
    maps = tracer.layers[node.site].nodes(x, y, True, slice(channel, channel + 1), slice(term, term + 1))
    return node.at(maps[:, 0, 0]) * node.of(gradients[node.site])


def edges(tracer: Tracer, frames: Tensor, nodes: Sequence[Node]) -> dict[Edge, float]:
    """All that flows into each node and into the output, by source and target, and summed over the frames."""
    gradients = tracer.account(frames)[1].gradients
    # With every node cut loose from its inputs, a gradient finds only the paths that pass through no other.
    trace = tracer.run(frames, held=True, change=lambda _, values: values.detach().requires_grad_())
    targets = {node.name: part_of_output(tracer, trace, node, gradients) for node in nodes}
    targets[OUTPUT] = tracer.output(trace)
    found: dict[Edge, float] = {}
    for target, number in targets.items():
        parts = tracer.parts(trace, number)
        flows = {site: trace.nodes[site].detach() * gradient for site, gradient in parts.gradients.items()}
        found[PIXELS, target] = float(parts.pixels.sum())
        found[BIASES, target] = parts.biases
        for source in nodes:
            if source.site in flows:
                flow = source.of(flows[source.site])
                found[source.name, target] = float(flow.sum())
                flow.zero_()
        found[REMAINDER, target] = sum(float(pruned.sum()) for pruned in flows.values())
    return found
