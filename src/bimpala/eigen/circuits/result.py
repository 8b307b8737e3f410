"""A circuit, and what can be asked of its nodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike
from torch import Tensor

from bimpala import viz
from bimpala.display import Parts, Shown, Table
from bimpala.eigen.circuits.decision import Decision, Policy
from bimpala.eigen.circuits.graph import OUTPUT, REMAINDER, Edge, Node, part_of_output
from bimpala.eigen.circuits.interventions import KNOCKED_OUT, Interventions, Outcome, knock_out, run_masked
from bimpala.eigen.circuits.tracer import Tracer, differentiating
from bimpala.envs.geometry import Geometry
from bimpala.errors import InputError, choice, integer
from bimpala.nn import MLP
from bimpala.nn.sites import as_tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

NODE_COLUMNS = ("node", "filter", "site", "channel", "index", "eigenvalue", "row", "column", "score")
EDGE_COLUMNS = ("source", "target", "score")


@dataclass(frozen=True)
class Peaks:
    """The frames on which a filter gives most in size, best first.

    Attributes:
        indices: Into the frames that were searched.
        values: What it gives at its peak: λa², or a channel's output.
        places: The peak's row and column in the layer's map.
    """

    indices: Int[Tensor, " rank"]
    values: Float[Tensor, " rank"]
    places: Int[Tensor, "rank 2"]


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Shown):
    """An exact account of one decision, or the mean account over many frames. Every number is in the output's units.

    Attributes:
        output: The number explained, in float64. It is `base + pixels.sum()`.
        base: What the biases give.
        pixels: What each pixel gives, [64, 64]; or each input, if an observation is no picture.
        kept: The nodes that were kept, largest in size first. `nodes` has them as a table.
        flows: The edges into them and into the output. `edges` has them as a table.
        counts: How many nodes each layer has, from the first to the last.
        interventions: The circuit's test, unless it was skipped.
    """

    decision: Decision
    frames: Shaped[Tensor, "frame ..."]
    policy: Policy
    output: float
    base: float
    pixels: Float[Tensor, "..."]
    kept: list[Node]
    flows: dict[Edge, float]
    counts: dict[str, int]
    interventions: Interventions | None
    tracer: Tracer

    def __repr__(self) -> str:
        return (
            f"Circuit({self.decision.label} = {self.output:+.4g}: pixels {self.pixels.sum():+.4g}, "
            f"biases {self.base:+.4g}; {len(self.kept)} of {sum(self.counts.values()):,} nodes)"
        )

    def summary(self) -> Parts:
        yield (
            f"{self.decision.label.replace('the', 'The', 1)} is {self.output:+.4g}: "
            f"the {'pixels' if self.is_picture else 'inputs'} give {self.pixels.sum():+.4g} "
            f"and the biases {self.base:+.4g}."
        )
        rows = [(node.name, f"{node.score:+.3g}") for node in self.kept[:10]]
        yield Table(f"The strongest of {sum(self.counts.values()):,} nodes", ("node", "carries"), rows)

    def table(self) -> "DataFrame":
        """The `nodes`."""
        return self.nodes

    def plot(self) -> "Figure":
        """The figure of `viz.plot_circuit`."""
        return viz.plot_circuit(self)

    @property
    def residual(self) -> float:
        """|output − base − Σ pixels| / |output|, with a divisor of at least 1e-30."""
        return abs(self.output - self.base - float(self.pixels.sum())) / max(abs(self.output), 1e-30)

    @property
    def geometry(self) -> Geometry:
        return self.tracer.geometry

    @property
    def is_picture(self) -> bool:
        """Whether the frames are pictures like ProcGen's, with a number for each pixel."""
        return self.frames.shape[1:] == (64, 64, 3) and self.pixels.ndim == 2

    @cached_property
    def mean_frame(self) -> Shaped[np.ndarray, "..."]:
        """Of one decision, its frame."""
        frames = self.frames.numpy()
        return frames.mean(axis=0).astype(frames.dtype)

    def inputs(self, most: int, pixels: ArrayLike | None = None) -> dict[str, float]:
        """A vector's `pixels` by name: the largest in size, and then all the others as one."""
        parts = np.ravel(self.pixels.numpy() if pixels is None else pixels)
        network = self.tracer.network
        names = network.input_names if isinstance(network, MLP) else None
        order = np.argsort(-np.abs(parts), kind="stable")
        found = {names[i] if names else f"input {i}": float(parts[i]) for i in order[:most]}
        if len(order) > most:
            found[f"{len(order) - most:,} more"] = float(parts[order[most:]].sum())
        return found

    @cached_property
    def nodes(self) -> "DataFrame":
        """A row for each kept node. `score` is how much of the output passes through it."""
        import pandas as pd

        whole = dict.fromkeys(("channel", "index", "row", "column"), "Int64")
        return pd.DataFrame(self.node_rows(), columns=NODE_COLUMNS).astype(whole | {"eigenvalue": float})

    @cached_property
    def edges(self) -> "DataFrame":
        """A source is a node, `pixels`, `biases`, or `remainder`: all pruned nodes. A target is a node or `output`."""
        import pandas as pd

        return pd.DataFrame(self.edge_rows(), columns=EDGE_COLUMNS)

    def node_rows(self) -> list[dict[str, Any]]:
        rows = []
        for node in self.kept:
            row, column = node.place or (None, None)
            own = {"node": node.name, "filter": node.filter.name, **vars(node.filter)}
            rows.append(own | {"row": row, "column": column, "score": node.score})
        return rows

    def edge_rows(self) -> list[dict[str, Any]]:
        return [{"source": source, "target": target, "score": x} for (source, target), x in self.flows.items()]

    def node(self, name: str) -> Node:
        named = {node.name: node for node in self.kept}
        return named[choice("node", name, named)]

    def inflow(self, name: str) -> dict[str, float]:
        """What feeds a node, or the `output`, by source and largest in size first."""
        name = name if name == OUTPUT else self.node(name).name
        found = {source: score for (source, target), score in self.flows.items() if target == name}
        return dict(sorted(found.items(), key=lambda item: -abs(item[1])))

    def pruned(self, kept: Sequence[Node]) -> "Circuit":
        """With only some of its nodes. What the others gave joins the remainder, and the test no longer applies."""
        gone = {node.name for node in self.kept} - {node.name for node in kept}
        flows: dict[Edge, float] = defaultdict(float)
        for (source, target), flow in self.flows.items():
            if target not in gone:
                flows[REMAINDER if source in gone else source, target] += flow
        return replace(self, kept=list(kept), flows=dict(flows), interventions=None)

    def centre(self, site: str, place: Sequence[int]) -> tuple[float, float]:
        """The column and row of the pixel on which a place of a layer's map is centred."""
        (top, height), (left, width) = map(self.geometry.centres, self.tracer.shapes[site][2:])
        return left + place[1] * width, top + place[0] * height

    def spacing(self, site: str) -> float:
        """The pixels from one place of a layer's map to the next."""
        return self.geometry.centres(self.tracer.shapes[site][2])[1]

    @differentiating()
    def pixels_of(self, names: Sequence[str]) -> dict[str, Float[Tensor, "..."]]:
        """Where each node looks: what each pixel gives it, by every path. With its biases' part, that is its score."""
        nodes = [self.node(name) for name in _several(names)]
        maps = {node.name: torch.zeros_like(self.pixels) for node in nodes}
        for batch in self.tracer.batches(self.frames, "mapping"):
            trace, whole = self.tracer.account(batch)
            for node in nodes:
                parts = self.tracer.parts(trace, part_of_output(self.tracer, trace, node, whole.gradients))
                maps[node.name] += parts.pixels.sum(dim=0) / len(self.frames)
        return maps

    @torch.no_grad()
    def top_frames(self, names: Sequence[str], frames: Any, *, count: int = 6) -> Mapping[str, Peaks]:
        """For each node, the frames that excite its filter most, at any place."""
        count = integer("count", count, 1, 10**9)
        if not len(frames):
            raise InputError("there are no frames")
        nodes = [self.node(name) for name in _several(names)]
        maps: dict[str, list[Tensor]] = {node.name: [] for node in nodes}
        for batch in self.tracer.batches(as_tensor(frames).cpu(), "reading frames"):
            values = self.tracer.run(batch).nodes
            for node in nodes:
                maps[node.name].append(values[node.site][:, node.slot[0], node.slot[1]].clone())
        return {name: _peaks(torch.cat(own), count) for name, own in maps.items()}

    @differentiating()
    def knock_out(self, count: int = KNOCKED_OUT) -> Outcome:
        """The decision without the `count` nodes that add most to each frame's, and any that then stand in for them."""
        count = integer("count", count, 1, sum(self.tracer.count(site) for site in self.tracer.inner_sites))
        batches = self.tracer.batches(self.frames, "knocking out")
        runs = [run_masked(self.tracer, batch, knock_out(self.tracer, batch, count)) for batch in batches]
        choices = torch.cat([policy.choices for _, policy in runs])
        return Outcome.of(torch.cat([outputs for outputs, _ in runs]), choices == self.policy.choices)


def _several(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _peaks(maps: Float[Tensor, "frame h w"], count: int) -> Peaks:
    sizes, places = maps.abs().flatten(1).max(dim=1)
    best = sizes.argsort(descending=True, stable=True)[:count]
    rows, columns = torch.unravel_index(places[best], maps.shape[1:])
    return Peaks(best, maps[best, rows, columns], torch.stack([rows, columns], dim=1))
