"""A circuit, and what can be asked of its nodes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from torch import Tensor
from typing_extensions import Self

from bimpala import viz
from bimpala.display import Parts
from bimpala.eigen.activations import TopFrames
from bimpala.eigen.circuits.decision import Decision, Policy
from bimpala.eigen.circuits.graph import NODE_COLUMNS, OUTPUT, REMAINDER, Edge, Node, part_of_output
from bimpala.eigen.circuits.interventions import KNOCKED_OUT, Interventions, Outcome, knock_out, run_masked
from bimpala.eigen.circuits.regions import Region, place_in_words, regions
from bimpala.eigen.circuits.summary import summarise
from bimpala.eigen.circuits.tracer import Frames, Tracer, differentiating
from bimpala.envs.geometry import Geometry
from bimpala.envs.maze import Maze
from bimpala.errors import InputError, choice, integer
from bimpala.nn.sites import as_tensor
from bimpala.results import UNSAVED, Figures, Result

if TYPE_CHECKING:
    from pandas import DataFrame

EDGE_COLUMNS = ("source", "target", "score")
_NAMED_INPUTS = 10  # in the JSON


@dataclass(frozen=True)
class Workings:
    """The network and the frames from which a circuit was computed. They are not saved with it.

    Attributes:
        counts: How many nodes each layer has, from the first to the last.
    """

    tracer: Tracer
    frames: Frames
    policy: Policy
    counts: dict[str, int]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Circuit(Result):
    """An exact account of one decision, or the mean account over many frames. Every number is in the output's units.

    A loaded circuit has all of its numbers, but no network to ask for more.

    Attributes:
        where: Which frames it is about, in words.
        frame_count: How many they are. The JSON calls it `frames`.
        probabilities: Of each action, as a mean over the frames.
        output: The number explained, in float64. It is `base + pixels.sum()`.
        base: What the biases give.
        pixels: What each pixel gives, [64, 64]; or each input, if an observation is no picture.
        kept: The nodes that were kept, largest in size first. `nodes` has them as a table.
        flows: The edges into them and into the output. `edges` has them as a table.
        all_nodes: How many nodes the network has.
        interventions: The circuit's test, unless it was skipped.
        knocked_out: What `knock_out()` gave, if it was run.
        chosen: The node whose sources `print` lists.
        regions: In a maze, how the pixels' sum is shared among its parts.
        gallery: Frames in which the figure `filters` looks for what excites each filter.
    """

    COMMAND = "circuit"

    decision: Decision
    where: str = ""
    frame_count: int
    probabilities: dict[str, float]
    output: float
    base: float
    pixels: Float[Tensor, "..."]
    is_picture: bool
    input_names: list[str] | None = None
    kept: list[Node]
    flows: dict[Edge, float] = field(default_factory=dict, metadata=UNSAVED)  # JSON has no pairs as keys: see `edges`
    all_nodes: int
    interventions: Interventions | None = None
    knocked_out: Outcome | None = None
    chosen: str | None = None
    regions: dict[str, Region] | None = None
    workings: Workings | None = field(default=None, metadata=UNSAVED)
    maze: Maze | None = field(default=None, metadata=UNSAVED)
    gallery: np.ndarray | None = field(default=None, metadata=UNSAVED)

    def __repr__(self) -> str:
        return (
            f"Circuit({self.decision.label} = {self.output:+.4g}: pixels {self.pixels.sum():+.4g}, "
            f"biases {self.base:+.4g}; {len(self.kept)} of {self.all_nodes:,} nodes)"
        )

    def summary(self) -> Parts:
        return summarise(self)

    def table(self) -> "DataFrame":
        """The `nodes`."""
        return self.nodes

    def figures(self) -> Figures:
        if self.workings is None:
            return {}
        figures: Figures = {"circuit": lambda: viz.plot_circuit(self)}
        if (gallery := self.gallery) is not None:
            figures["filters"] = lambda: viz.plot_circuit_filters(self, gallery)
        return figures

    def to_json(self) -> dict[str, Any]:
        data = super().to_json()
        data |= data.pop("decision")
        data["frames"] = data.pop("frame_count")
        data["nodes"] = data.pop("kept")
        data["edges"] = self._edge_rows()
        data["inputs"] = None if self.is_picture else self.inputs(_NAMED_INPUTS)
        return data | {"label": self.decision.label, "residual": self.residual}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        found = super().from_json({**data, "decision": data, "frame_count": data["frames"], "kept": data["nodes"]})
        return replace(found, flows={(edge["source"], edge["target"]): edge["score"] for edge in data["edges"]})

    def in_maze(self, maze: Maze) -> "Circuit":
        """With the names of the maze's parts for its pixels and its nodes' places."""
        kept = [
            replace(node, place_in_words=place_in_words(self.centre(node.site, node.place), maze))
            if node.place
            else node
            for node in self.kept
        ]
        return replace(self, kept=kept, regions=regions(self.pixels, maze, self.geometry), maze=maze)

    @property
    def _live(self) -> Workings:
        if self.workings is None:
            raise InputError("a loaded circuit has neither its network nor its frames: compute it again to ask this")
        return self.workings

    @property
    def tracer(self) -> Tracer:
        return self._live.tracer

    @property
    def frames(self) -> Frames:
        return self._live.frames

    @property
    def policy(self) -> Policy:
        return self._live.policy

    @property
    def counts(self) -> dict[str, int]:
        return self._live.counts

    @property
    def likeliest(self) -> str:
        """The action of highest mean probability."""
        return max(self.probabilities, key=self.probabilities.__getitem__)

    @property
    def residual(self) -> float:
        """|output − base − Σ pixels| / |output|, with a divisor of at least 1e-30."""
        return abs(self.output - self.base - float(self.pixels.sum())) / max(abs(self.output), 1e-30)

    @property
    def geometry(self) -> Geometry:
        return self.tracer.geometry

    @cached_property
    def mean_frame(self) -> Shaped[np.ndarray, "..."]:
        """Of one decision, its frame."""
        frames = self.frames.numpy()
        return frames.mean(axis=0).astype(frames.dtype)

    def inputs(self, most: int, pixels: ArrayLike | None = None) -> dict[str, float]:
        """A vector's `pixels` by name: the largest in size, and then all the others as one."""
        parts = np.ravel(self.pixels.numpy() if pixels is None else pixels)
        names = self.input_names
        order = np.argsort(-np.abs(parts), kind="stable")
        found = {names[i] if names else f"input {i}": float(parts[i]) for i in order[:most]}
        if len(order) > most:
            found[f"{len(order) - most:,} more"] = float(parts[order[most:]].sum())
        return found

    @cached_property
    def nodes(self) -> "DataFrame":
        """A row for each kept node. `score` is how much of the output passes through it."""
        import pandas as pd

        rows = [node.to_json() for node in self.kept]
        whole = dict.fromkeys(("channel", "index", "row", "column"), "Int64")
        return pd.DataFrame(rows, columns=NODE_COLUMNS).astype(whole | {"eigenvalue": float})

    @cached_property
    def edges(self) -> "DataFrame":
        """A source is a node, `pixels`, `biases`, or `remainder`: all pruned nodes. A target is a node or `output`."""
        import pandas as pd

        return pd.DataFrame(self._edge_rows(), columns=EDGE_COLUMNS)

    def _edge_rows(self) -> list[dict[str, Any]]:
        return [{"source": source, "target": target, "score": x} for (source, target), x in self.flows.items()]

    def node(self, name: str) -> Node:
        named = {node.name: node for node in self.kept}
        return named[choice("node", name, named)]

    def strongest(self, in_a_layer: int) -> list[Node]:
        """The kept nodes, largest in size first, with at most so many of each layer."""
        taken = Counter[str]()
        nodes = []
        for node in self.kept:
            taken[node.site] += 1
            if taken[node.site] <= in_a_layer:
                nodes.append(node)
        return nodes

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
        return replace(self, kept=list(kept), flows=dict(flows), interventions=None, chosen=None)

    def centre(self, site: str, place: Sequence[int]) -> tuple[float, float]:
        """The column and row of the pixel on which a place of a layer's map is centred."""
        return self.geometry.centre(place, self.tracer.shapes[site][2:])

    def spacing(self, site: str) -> float:
        """The pixels from one place of a layer's map to the next."""
        return abs(self.geometry.centres(self.tracer.shapes[site][2])[1])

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
    def top_frames(self, names: Sequence[str], frames: Any, *, count: int = 6) -> dict[str, TopFrames]:
        """For each node, the frames on which its filter gives most in size at any place."""
        nodes = [self.node(name) for name in _several(names)]
        maps: dict[str, list[Tensor]] = {node.name: [] for node in nodes}
        for batch in self.tracer.batches(as_tensor(frames).cpu(), "reading frames"):
            values = self.tracer.run(batch).nodes
            for node in nodes:
                maps[node.name].append(values[node.site][:, node.slot[0], node.slot[1], None].clone())
        return {name: TopFrames.among(own, count, 0, self.geometry) for name, own in maps.items()}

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
