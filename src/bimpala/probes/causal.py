"""Tests of whether the agent uses what a probe reads: removing eigenfilters, patching and steering.

Each takes pairs of scenes (with the concept, without), and sets the intervention against a random one of the same
size. Every level draws its own, so the intervals cover the luck of the draw too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from bimpala import eigen
from bimpala.display.progress import progress
from bimpala.envs.play import Policy
from bimpala.errors import InputError, check_range, choice
from bimpala.nn.agent import Frames, Outputs
from bimpala.nn.sites import Network, wrap
from bimpala.policies.contract import Player
from bimpala.probes import scenes
from bimpala.probes.probe import Probe
from bimpala.probes.protocol import Decomposition, check_probe, read
from bimpala.probes.scenes import Pair, Scene, render
from bimpala.probes.verdicts import CARRIES, CAUSAL, DOES_NOT_CARRY, RIVALLED, UNUSED, Effect, judge

MIN_PAIRS = 2
MAX_STRENGTH = 1000
_SHARE_MARGIN = 0.05
_DISTANCE: dict[str, Any] = {"margin": 0.01, "limits": (0, 1)}  # between two policies
_NEAREST = 32  # in size, among which a removed eigenfilter's stand-in is drawn
_RIVALS = 19  # a random set beats 19 others at most one time in 20
_RIVAL_LEVELS = 20


def removal(
    agent: Network,
    probe: Probe,
    decomposition: Decomposition,
    pairs: Sequence[Pair],
    *,
    k: int = 8,
    by: str = "contribution",
    label: str | None = None,
    max_steps: int | None = None,
    seed: int = 0,
) -> list[Effect]:
    """Remove the top k eigenfilters: the effects on the probe's output, on the policy and on reaching the cheese.

    Args:
        agent: The agent that the probe was fitted to.
        probe: The probe whose output is measured.
        decomposition: Its eigenfilters, from `decompose_probe` on other mazes than `pairs`.
        pairs: Mazes (with the concept, without), as from `Concept.contrasts`.
        k: How many eigenfilters to remove.
        by: Their ranking: contribution or importance.
        label: For a probe of classes, the class whose output is measured.
        max_steps: Steps allowed in each maze. By default as in the run's own tests, or the game's timeout.
        seed: For the actions and the random controls.
    """
    _check(agent, probe, pairs)
    removed = _Removal(agent, decomposition, top_terms(decomposition, k, by))
    max_steps = scenes.step_limit(agent, pairs[0][0], max_steps)
    random = np.random.default_rng(seed)
    gaps = []
    distances = []
    lucky = []
    for pair in progress(pairs, "removing eigenfilters", unit="level"):
        frames = render(pair)
        views = scenes.views(pair, random)[0]
        agents = agent, removed.edited, removed.control(frames, random)
        gaps.append([-float(read(each, probe, frames, label).diff()) for each in agents])
        moves = [scenes.moves(each, views, pair[0]) for each in agents]
        distances.append([_distance(each, moves[0]) for each in moves])
        lucky += scenes.arrivals(agents[2], [pair[0]], [pair[0]], max_steps, seed)
    mazes = [present for present, _ in pairs]
    before, after = (scenes.arrivals(each, mazes, mazes, max_steps, seed) for each in (agent, removed.edited))

    names = ("removal", f"top {k}")
    margin = _SHARE_MARGIN * abs(decomposition.gap)
    gap = judge((*names, "probe_output"), *np.transpose(gaps), rises=False, margin=margin, decodable=False)
    # If most of the gap is still there, an unmoved policy says only that these filters are unused, not the concept.
    decodable = probe.decodable and abs(gap.treated.mean) < abs(gap.baseline.mean) / 2
    effects = [replace(gap, verdict={CAUSAL: CARRIES, UNUSED: DOES_NOT_CARRY}.get(gap.verdict, gap.verdict))]
    for effect in (
        judge((*names, "policy"), *np.transpose(distances), rises=True, **_DISTANCE, decodable=decodable),
        judge((*names, "solved"), before, after, lucky, rises=False, margin=_SHARE_MARGIN, decodable=decodable),
    ):
        if effect.verdict == CAUSAL and removed.is_rivalled(pairs[:_RIVAL_LEVELS], effect.measure, max_steps, seed):
            effect = replace(effect, verdict=RIVALLED)
        effects.append(effect)
    return effects


@torch.no_grad()
def patch(agent: Network, site: str, source: Frames, target: Frames, *, mask: Any = None) -> Outputs:
    """Run the agent on `target` with a site's activations from `source`: all of them, or those where `mask` is true.

    Args:
        agent: Any network.
        site: Where to patch.
        source: The frames whose activations are copied.
        target: As many frames, which the agent sees.
        mask: It broadcasts against the activations: [h, w] chooses positions, and [channel, 1, 1] channels.
    """
    if not isinstance(agent, Network):
        agent = wrap(agent, example=target[:2])
    site = choice("site", site, agent.sites)
    if len(source) != len(target):
        raise InputError(f"patching needs frames in pairs, not {len(source)} sources and {len(target)} targets")
    donated = agent.run_with_cache(source, [site])[1][site]
    chosen = torch.as_tensor(True if mask is None else mask, device=donated.device).bool()
    try:
        chosen = chosen.broadcast_to(donated.shape)
    except RuntimeError:
        raise InputError(f"a mask of {list(chosen.shape)} does not fit {site}, {list(donated.shape)}") from None
    with agent.hooks({site: lambda x: donated.where(chosen, x)}):
        return agent(target)


@torch.no_grad()
def patching(
    agent: Network, where: str | Probe, pairs: Sequence[Pair], *, label: str | None = None, seed: int = 0
) -> Effect:
    """Give the maze without the concept its counterfactual's activations, and measure how far their policies differ.

    Args:
        agent: Any network that plays the pairs' game.
        where: A site, to copy all of it; or a probe, to copy only the part that lies along its weights.
        pairs: Mazes (with the concept, without), as from `Concept.contrasts`.
        label: For a probe of classes, the class whose weights to use.
        seed: For the cells at which policies are compared, and for the random control.
    """
    probe = where if isinstance(where, Probe) else None
    _check(agent, probe, pairs)
    if probe is None and label is not None:
        raise InputError("`label` chooses among a probe's classes, and a whole site has none")
    site = where.site if isinstance(where, Probe) else choice("site", where, agent.sites)
    weight = None if probe is None else probe.linear_map(label)[0]
    random = np.random.default_rng(seed)
    distances = []
    for pair in progress(pairs, f"patching {site}", unit="level"):
        present, absent = scenes.views(pair, random)
        wanted, donated = _moves_and_site(agent, present, site, pair[0])
        plain, own = _moves_and_site(agent, absent, site, pair[0])
        change = donated - own
        if weight is not None:
            change = _along(weight, change.flatten(1).cpu().double() @ weight.flatten()).to(own)
        patched = [
            scenes.moves(_adding(agent, site, each), absent, pair[0]) for each in (change, _turn(change, random))
        ]
        distances.append([_distance(moves, wanted) for moves in (plain, *patched)])
    names = ("patching", f"all of {site}" if probe is None else "probe's direction", "policy")
    decodable = probe is not None and probe.decodable
    return judge(names, *np.transpose(distances), rises=False, **_DISTANCE, decodable=decodable)


@torch.no_grad()
def steering(
    agent: Network,
    probe: Probe,
    reference: Sequence[Pair],
    pairs: Sequence[Pair],
    *,
    label: str | None = None,
    strength: float = 1.0,
    max_steps: int | None = None,
    seed: int = 0,
) -> list[Effect]:
    """Write the cheese into mazes that have none, at every step, and count how often the mouse goes to its cell.

    Two vectors are tried: the mean difference that the cheese makes to the probe's site in the `reference` pairs,
    and the part of it that lies along the probe's weights. Both move the probe's output equally.

    Args:
        agent: The agent that the probe was fitted to.
        probe: Its site is where the vectors are added.
        reference: Mazes (with a cheese, without), from which the vectors are taken.
        pairs: Other such mazes, in which they are tested.
        label: For a probe of classes, the class whose weights to use.
        strength: A factor on the vectors.
        max_steps: Steps allowed in each maze. By default as in the run's own tests, or the game's timeout.
        seed: For the actions and the random control.
    """
    _check(agent, probe, pairs)
    check_range("strength", strength, -MAX_STRENGTH, MAX_STRENGTH)
    if not reference or not can_steer([*reference, *pairs]):
        raise InputError("steering needs pairs of mazes with a cheese and without")
    limit = scenes.step_limit(agent, pairs[0][0], max_steps)
    site = probe.site
    weight = probe.linear_map(label)[0]
    random = np.random.default_rng(seed)
    twins = (agent.run_with_cache(render(pair), [site])[1][site].cpu().double() for pair in reference)
    difference = sum((twin[:1] - twin[1:] for twin in twins), torch.zeros(())) * strength / len(reference)
    vectors = {
        "probe's direction": _along(weight, difference.flatten(1) @ weight.flatten()),
        "mean difference": difference,
    }

    def arrivals(vector: Tensor, chosen: Sequence[Pair]) -> list[bool]:
        present, absent = zip(*chosen, strict=True)
        return scenes.arrivals(_adding(agent, site, vector), absent, present, limit, seed)

    before = arrivals(torch.zeros(()), pairs)
    mazes = [present for present, _ in pairs]
    real = float(np.mean(scenes.arrivals(agent, mazes, mazes, limit, seed)))  # a written cheese should do no better
    decodable = probe.decodable and strength >= 1
    effects = []
    for name, vector in vectors.items():
        lucky = [arrivals(_turn(vector, random), [pair])[0] for pair in progress(pairs, "steering", unit="level")]
        samples = before, arrivals(vector, pairs), lucky
        names = ("steering", name, "reached")
        effects.append(judge(names, *samples, rises=True, margin=_SHARE_MARGIN, decodable=decodable, ceiling=real))
    return effects


def can_steer(pairs: Sequence[Pair]) -> bool:
    return all(getattr(present, "cheese", None) is not None and absent.cheese is None for present, absent in pairs)


def top_terms(decomposition: Decomposition, k: int, by: str) -> Bool[Tensor, "component term"]:
    check_range("the number of eigenfilters to remove", k, 1, decomposition.sizes.numel() // 2)  # half, for the control
    chosen = torch.zeros_like(decomposition.sizes, dtype=torch.bool)
    chosen[tuple(decomposition.ranking(by)[:k].T)] = True
    return chosen


def without(agent: Network, decomposition: Decomposition, chosen: Bool[Tensor, "component term"]) -> Network:
    """A copy of the agent that lacks the chosen eigenfilters."""
    return eigen.remove(agent, decomposition.gate, decomposition.channels, chosen)


class _Removal:
    """An agent without its `top` eigenfilters, and the random removals that it is set against."""

    def __init__(self, agent: Network, decomposition: Decomposition, top: Bool[Tensor, "component term"]) -> None:
        self.agent = agent
        self.decomposition = decomposition
        self.top = top
        self.edited = without(agent, decomposition, top)

    @torch.no_grad()
    def control(self, frames: Frames, random: np.random.Generator) -> Network:
        """The agent without as many others, scaled to change the gate's output exactly as much on these frames."""
        other = without(self.agent, self.decomposition, _stand_ins(self.decomposition.sizes, self.top, random))
        gate = self.decomposition.gate
        x = eigen.layer_input(self.agent, gate, frames)
        intact = self.agent.get_submodule(gate)
        wanted, found = (float((each.get_submodule(gate)(x) - intact(x)).norm()) for each in (self.edited, other))
        scale = wanted / found if found else 0.0  # zero only if no other term writes anything
        other.get_submodule(gate).register_forward_hook(lambda _, inputs, output: intact(*inputs).lerp(output, scale))
        return other

    def is_rivalled(self, pairs: Sequence[Pair], measure: str, max_steps: int, seed: int) -> bool:
        """Whether one of some random sets does as much harm. Sets differ so widely that many beat their mean."""
        random = np.random.default_rng([seed, 1])
        mazes = [present for present, _ in pairs]
        frames = render([maze for pair in pairs for maze in pair])
        views = np.concatenate([scenes.views(pair, random)[0] for pair in pairs])
        intact = scenes.moves(self.agent, views, mazes[0])

        def harm(model: Network) -> float:
            if measure == "policy":
                return _distance(scenes.moves(model, views, mazes[0]), intact)
            return scenes.arrivals(model, mazes, mazes, max_steps, seed).count(False)

        done = harm(self.edited)
        draws = progress(range(_RIVALS), "trying random sets", unit="set")
        return any(harm(self.control(frames, random)) >= done for _ in draws)


def _stand_ins(
    sizes: Float[Tensor, "component term"], top: Bool[Tensor, "component term"], random: np.random.Generator
) -> Bool[Tensor, "component term"]:
    """For each top term, another drawn from those that write about as much."""
    logs = sizes.flatten().clamp(min=1e-300).log()
    taken = top.flatten().clone()
    for size in logs[top.flatten()]:
        writing = ~taken & (sizes.flatten() > 1e-6 * sizes.max())
        others = (writing if writing.any() else ~taken).nonzero()[:, 0]
        taken[random.choice(others[(logs[others] - size).abs().argsort(stable=True)[:_NEAREST]].numpy())] = True
    return taken.view_as(top) & ~top


def _turn(change: Float[Tensor, "batch channel ..."], random: np.random.Generator) -> Tensor:
    """A change of the same size at every position, in a random direction among the channels."""
    q, r = np.linalg.qr(random.normal(size=(change.shape[1],) * 2))
    return torch.einsum("dc,bc...->bd...", torch.from_numpy(q * np.sign(r.diagonal())).to(change), change)


def _along(weight: Float[Tensor, "..."], readings: Float[Tensor, " batch"]) -> Float[Tensor, "batch ..."]:
    """The least changes that move a probe's output by these amounts."""
    return torch.tensordot(readings, weight / weight.square().sum().clamp(min=1e-300), dims=0)


def _adding(agent: Network, site: str, change: Tensor) -> Policy:
    def policy(frames: Frames) -> Outputs:
        with agent.hooks({site: lambda x: x + change.to(x)}):
            return agent(frames)

    return Player(policy, examined=True)


def _moves_and_site(agent: Network, frames: np.ndarray, site: str, like: Scene) -> tuple[np.ndarray, Tensor]:
    seen: list[Tensor] = []
    with agent.hooks({site: seen.append}):
        return scenes.moves(Player(agent, examined=True), frames, like), torch.cat(seen)


def _distance(first: Float[np.ndarray, "cell move"], second: Float[np.ndarray, "cell move"]) -> float:
    """The mean total variation: the share of moves that must change to turn one policy into the other."""
    return float(np.abs(first - second).sum(axis=1).mean() / 2)


def _check(agent: Network, probe: Probe | None, pairs: Sequence[Pair]) -> None:
    if len(pairs) < MIN_PAIRS:
        raise InputError(f"an interval needs {MIN_PAIRS} pairs of mazes or more, not {len(pairs)}")
    if probe is not None:
        check_probe(agent, probe)
