"""Finding the circuit of one decision, and the mean circuit of many."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.eigen.circuits.decision import Action, Decision, Policy
from bimpala.eigen.circuits.graph import Edge, Node, Scores, edges, strongest
from bimpala.eigen.circuits.interventions import intervene
from bimpala.eigen.circuits.result import Circuit, Workings
from bimpala.eigen.circuits.tracer import Frames, Tracer, differentiating
from bimpala.eigen.spectrum import Spectrum
from bimpala.envs.behaviours import MAX_FRAMES
from bimpala.envs.names import input_names
from bimpala.envs.play import outputs
from bimpala.errors import InputError, check_range, first_line, integer
from bimpala.nn.sites import Network, admit, as_tensor

NODES = 50
MEAN_NODES = 20
MAX_NODES = 1000
_TO_ONE_LAST = 5  # nodes of the inner layers, for each that is kept of the last


def circuit(
    agent: nn.Module,
    frame: Any,
    *,
    action: Action | None = None,
    versus: Action | None = None,
    centred: bool = False,
    nodes: int | None = None,
    seed: int = 0,
) -> Circuit:
    """Account for one decision: by pixel, and by a graph of the nodes that carry most of it.

    >>> from bimpala.nn import MLP
    >>> found = circuit(MLP(["angle", "speed"], actions=2), [0.3, -1.0], action=0, versus=1)
    >>> found.pixels.shape, found.residual < 1e-9
    (torch.Size([2]), True)

    Args:
        agent: A network of convolutions, linear and bilinear layers, ReLUs, pools and norms, with linear heads.
        frame: One observation, without a batch axis.
        action: A name, a number or "value". By default the likeliest action.
        versus: Another action, whose logit is subtracted.
        centred: Subtract the mean logit, on which no policy depends.
        nodes: How many to keep before the last layer: by default 50, or half of all if that is fewer. A fifth as many
            are kept of the last.
        seed: For the random nodes that the circuit is tested against.
    """
    frames = _as_frames(frame)[None]
    tracer = make_tracer(agent, frames, action, versus, centred)
    return find(tracer, frames, places=True, nodes=nodes, seed=seed)


def mean_circuit(
    agent: nn.Module,
    frames: Any,
    *,
    action: Action | None = None,
    versus: Action | None = None,
    centred: bool = False,
    nodes: int | None = None,
    seed: int = 0,
) -> Circuit:
    """The mean of the circuits on many frames. A node is a filter at all its places, and by default 20 are kept.

    Args:
        agent: As for `circuit`.
        frames: A batch of observations.
        action: A name, a number or "value". By default the action with the highest mean probability.
        versus: Another action, whose logit is subtracted.
        centred: Subtract the mean logit, on which no policy depends.
        nodes: How many to keep before the last layer. A fifth as many are kept of the last.
        seed: For the random nodes that the circuit is tested against.
    """
    frames = _as_frames(frames)
    check_range("the number of frames", len(frames) if frames.ndim else 0, 1, MAX_FRAMES)
    tracer = make_tracer(agent, frames, action, versus, centred)
    return find(tracer, frames, places=False, nodes=nodes, seed=seed)


@differentiating()
def pixel_maps(
    agent: nn.Module, frames: Any, actions: Sequence[Action], centred: bool = False
) -> Float[Tensor, "frame ..."]:
    """What each pixel of each frame gives to the logit of that frame's action."""
    frames = _as_frames(frames)
    maps: dict[int, Tensor] = {}
    for action in dict.fromkeys(actions):
        own = torch.tensor([i for i, each in enumerate(actions) if each == action])
        tracer = make_tracer(agent, frames[own], action, centred=centred, dtype=torch.float32)
        for batch in tracer.batches(own, "mapping"):
            maps.update(zip(batch.tolist(), tracer.account(frames[batch])[1].pixels, strict=True))
    return torch.stack([maps[i] for i in range(len(frames))])


@differentiating()
def activation_maps(agent: nn.Module, site: str, spectrum: Spectrum, frame: Any) -> Float[Tensor, "term ..."]:
    """What each pixel of a frame gives to the activation of each eigenvector of a fully connected layer."""
    frames = _as_frames(frame)[None]
    tracer = make_tracer(agent, frames, None)
    trace, _ = tracer.account(frames)
    x, _ = trace.layers[site]
    return torch.cat([tracer.parts(trace, x @ vector).pixels for vector in spectrum.filters])


@differentiating()
def make_tracer(
    agent: nn.Module,
    frames: Frames,
    action: Action | None,
    versus: Action | None = None,
    centred: bool = False,
    dtype: torch.dtype = torch.float64,
) -> Tracer:
    """Float32 is several times quicker, and is precise enough for pictures."""
    network: Network = admit(agent, frames[:4])
    logits = outputs(network, (frames if action is None else frames[:1]).numpy())[0]  # which also checks their shape
    chosen = Policy.of(network, logits).likeliest if action is None else action
    return Tracer(network, Decision.of(network, chosen, versus, centred), frames[0], dtype)


@differentiating()
def find(tracer: Tracer, frames: Frames, *, places: bool, nodes: int | None, seed: int | None) -> Circuit:
    """A circuit, whose nodes are filters at single `places` or at all. Without a `seed`, it is not tested."""
    counts = {site: tracer.count(site, places=places) for site in tracer.shapes}
    half = -(-sum(counts[site] for site in tracer.inner_sites) // 2)
    nodes = min(NODES if places else MEAN_NODES, half) if nodes is None else integer("nodes", nodes, 1, MAX_NODES)
    seed = None if seed is None else integer("seed", seed, 0, 2**63)

    means = _means(tracer, frames, places)
    kept = _keep(tracer, means.scores, nodes)
    policy = Policy.of(tracer.network, means.logits)
    return Circuit(
        decision=tracer.decision,
        frame_count=len(frames),
        probabilities=policy.mean,
        output=means.output,
        base=means.base,
        pixels=means.pixels,
        kept=kept,
        flows=_mean_flows(tracer, frames, kept),
        all_nodes=sum(counts.values()),
        interventions=None if seed is None else intervene(tracer, frames, policy, kept, seed),
        input_names=list(input_names(tracer.network)) or None,
        is_picture=frames.shape[1:] == (64, 64, 3) and means.pixels.ndim == 2,
        workings=Workings(tracer, frames, policy, counts),
    )


class _Means(NamedTuple):
    """Over the frames, but for the `logits` of each."""

    output: float
    base: float
    pixels: Float[Tensor, "..."]
    scores: dict[str, Scores]
    logits: Float[Tensor, "frame actions"]


def _means(tracer: Tracer, frames: Frames, places: bool) -> _Means:
    scores: dict[str, Scores] = defaultdict(lambda: torch.zeros(()))
    pixels = torch.zeros(())
    output = base = 0.0
    logits = []
    for batch in tracer.batches(frames, "scoring"):
        trace, parts = tracer.account(batch)
        for site, gradient in parts.gradients.items():
            own = (trace.nodes[site].detach() * gradient).sum(dim=0) / len(frames)
            scores[site] = scores[site] + (own if places else own.sum(dim=(2, 3), keepdim=True))
        pixels = pixels + parts.pixels.sum(dim=0) / len(frames)
        base += parts.biases / len(frames)
        output += float(tracer.output(trace).detach().sum()) / len(frames)
        logits.append(trace.heads["logits"].detach())
    return _Means(output, base, pixels, scores, torch.cat(logits))


def _mean_flows(tracer: Tracer, frames: Frames, kept: Sequence[Node]) -> dict[Edge, float]:
    flows: dict[Edge, float] = defaultdict(float)
    for batch in tracer.batches(frames, "joining"):
        for edge, flow in edges(tracer, batch, kept).items():
            flows[edge] += flow / len(frames)
    return {edge: flow for edge, flow in flows.items() if flow}


def _keep(tracer: Tracer, scores: dict[str, Scores], count: int) -> list[Node]:
    """Everything passes through the last layer, so its nodes would crowd out the others: they are chosen apart."""
    inner = {site: own for site, own in scores.items() if site in tracer.inner_sites}
    last = {site: own for site, own in scores.items() if site not in inner}
    kept = strongest(tracer, inner, count) + strongest(tracer, last, -(-count // _TO_ONE_LAST))
    return sorted(kept, key=lambda node: -abs(node.score))


@differentiating()
def _as_frames(frames: Any) -> Tensor:
    try:
        return as_tensor(frames).detach().cpu().clone()
    except (TypeError, ValueError) as error:
        raise InputError(f"a frame must be an array of numbers: {first_line(error)}") from error
