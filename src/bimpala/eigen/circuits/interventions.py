"""Testing a circuit: the real network, not the held one, runs with some of its nodes set to zero."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from bimpala.eigen.circuits.decision import Policy
from bimpala.eigen.circuits.graph import Node
from bimpala.eigen.circuits.layers import Nodes
from bimpala.eigen.circuits.tracer import Frames, Tracer

Masks = Mapping[str, Bool[Tensor, "batch channel term h w"]]
DRAWS = 8  # of random nodes: at least this many, and one for each frame
KNOCKED_OUT = 20
AT_A_TIME = 5


@dataclass(frozen=True)
class Outcome:
    """Means over the frames, and over the draws of random nodes.

    Attributes:
        output: The number that the circuit explains.
        unchanged: How often the likeliest action is still that of the intact agent.
    """

    output: float
    unchanged: float

    @classmethod
    def of(cls, outputs: Float[Tensor, " run"], unchanged: Bool[Tensor, " run"]) -> "Outcome":
        return cls(float(outputs.mean()), float(unchanged.double().mean()))


@dataclass(frozen=True)
class Interventions:
    """The decision with only a circuit's `nodes`, and without them; and the same for as many random ones a layer.

    Only the layers in `sites` are changed. The skip path and `fc` stay whole, unless `fc` is the only layer.
    """

    nodes: int
    sites: list[str]
    only: Outcome
    only_random: Outcome
    without: Outcome
    without_random: Outcome


@torch.no_grad()
def run_masked(tracer: Tracer, frames: Frames, kept: Masks) -> tuple[Float[Tensor, " batch"], Policy]:
    """The decision and the policy when, in the layers that have a mask, only the kept nodes remain."""
    trace = tracer.run(frames, change=partial(_masked, kept))
    return tracer.output(trace), Policy.of(tracer.network, trace.heads["logits"])


def intervene(tracer: Tracer, frames: Frames, policy: Policy, nodes: Sequence[Node], seed: int) -> Interventions:
    """Test a circuit on the frames on which the intact agent has this `policy`."""
    random = np.random.default_rng(seed)
    sites = tracer.inner_sites
    tested = [node for node in nodes if node.site in sites]
    circuit = {site: _mask(tracer, site, tested) for site in sites}

    def outcome(*, keep: bool, drawn: bool) -> Outcome:
        rows = torch.arange(len(frames)).repeat(-(-DRAWS // len(frames)) if drawn else 1)
        outputs = []
        choices = []
        for batch in tracer.batches(rows, "testing"):
            chosen = {site: _like(tracer, site, tested, len(batch), random) for site in sites} if drawn else circuit
            output, changed = run_masked(tracer, frames[batch], {site: chosen[site] == keep for site in sites})
            outputs.append(output)
            choices.append(changed.choices)
        return Outcome.of(torch.cat(outputs), torch.cat(choices) == policy.choices[rows])

    return Interventions(
        nodes=len(tested),
        sites=sites,
        only=outcome(keep=True, drawn=False),
        only_random=outcome(keep=True, drawn=True),
        without=outcome(keep=False, drawn=False),
        without_random=outcome(keep=False, drawn=True),
    )


def knock_out(tracer: Tracer, frames: Frames, count: int, *, held: bool = True) -> Masks:
    """What is kept after removing, on each frame, the `count` nodes that add most.

    A removed node often has a stand-in, such as the next cell of a max pool, which had no score while it was hidden.
    So the scores are found again after every few.
    """
    sites = tracer.inner_sites
    sizes = [tracer.shapes[site].numel() for site in sites]
    kept = torch.ones(len(frames), sum(sizes), dtype=torch.bool)
    parts = zip(sites, kept.split(sizes, dim=1), strict=True)
    masks = {site: part.unflatten(1, tracer.shapes[site]) for site, part in parts}
    for done in range(0, count, AT_A_TIME):
        trace = tracer.run(frames, held=held, change=partial(_masked, masks))
        gradients = tracer.parts(trace, tracer.output(trace)).gradients
        scores = torch.cat([(trace.nodes[site].detach() * gradients[site]).flatten(1) for site in sites], dim=1)
        top = scores.masked_fill(~kept, -torch.inf).topk(min(AT_A_TIME, count - done), dim=1).indices
        kept.scatter_(1, top, False)
    return masks


def _masked(kept: Masks, site: str, nodes: Nodes) -> Nodes:
    return nodes * kept[site] if site in kept else nodes


def _mask(tracer: Tracer, site: str, nodes: Sequence[Node]) -> Bool[Tensor, "1 channel term h w"]:
    mask = torch.zeros(1, *tracer.shapes[site], dtype=torch.bool)
    for node in nodes:
        if node.site == site:
            node.of(mask).fill_(True)
    return mask


def _like(
    tracer: Tracer, site: str, nodes: Sequence[Node], draws: int, random: np.random.Generator
) -> Bool[Tensor, "draw channel term h w"]:
    """As many random nodes as the circuit has in a layer. If its nodes are whole maps, so are these."""
    own = [node for node in nodes if node.site == site]
    places = tracer.shapes[site][2:] if own and own[0].place is not None else (1, 1)
    exists = tracer.layers[site].exists[..., None, None].expand(-1, -1, *places)
    candidates = exists.flatten().nonzero()[:, 0].numpy()
    masks = torch.zeros(draws, exists.numel(), dtype=torch.bool)
    for mask in masks:
        mask[random.choice(candidates, len(own), replace=False)] = True
    return masks.view(draws, *exists.shape)
