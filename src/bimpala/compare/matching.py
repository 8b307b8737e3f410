"""Eigenvectors that recur between agents.

Two agents order and mix their channels differently, so their eigenvectors cannot be compared as vectors. Their
activations f·x on the same frames can. Eigenvectors are paired one to one for the greatest total |correlation|.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from bimpala import eigen
from bimpala.display.progress import progress
from bimpala.eigen.survey import moves_and_value
from bimpala.envs import Environment, play, random_policy
from bimpala.envs.base import HELD_OUT
from bimpala.envs.origins import environment_of
from bimpala.errors import InputError, check_range
from bimpala.nn import Agent
from bimpala.nn.agent import Frames

MAX_AGENTS, MAX_TOP, MIN_FRAMES, MAX_FRAMES = 32, 16, 16, 10_000
STRONG = 0.5
_DRAWS, _BATCH, _WANDER = 200, 32, 16


@dataclass(frozen=True)
class Match:
    """An eigenvector of `fc` in one agent, and its partner among another agent's for the same direction.

    Attributes:
        agent, other: Places in the list of agents.
        eigenvector, partner: Places in their spectra; 0 has the largest |λ|.
        correlation: |r| between their activations over the frames.
        chance: What the best of as many random vectors in the other agent's layer stays under, 95 times in 100.
        effect: r between what they add to the output, λ(f·x)². It is negative if they use one feature oppositely.
        recurs: Whether `correlation` is over `chance` and over 0.5, and `effect` is positive.
    """

    direction: str
    agent: int
    other: int
    eigenvector: int
    partner: int
    correlation: float
    chance: float
    effect: float
    recurs: bool


@dataclass(frozen=True)
class _Responses:
    """Each is standardised over frames, so that an inner product is a correlation."""

    activations: Float[Tensor, "direction term frame"]
    contributions: Float[Tensor, "direction term frame"]
    random: Float[Tensor, "draw term frame"]


def match_eigenvectors(
    agents: Sequence[Agent], frames: Frames | None = None, *, top: int = 4, seed: int = 0
) -> list[Match]:
    """Match the top eigenvectors of each move (centred) and of the value, for every ordered pair of bilinear agents.

    Args:
        frames: By default, one frame of random play from each of 512 levels of the agents' game.
    """
    from scipy.optimize import linear_sum_assignment

    check_range("the number of agents to match", len(agents), 2, MAX_AGENTS)
    check_range("top", top, 1, MAX_TOP)
    check_range("seed", seed, 0, 2**63)
    if frames is None:
        if len({repr(environment_of(agent).as_task()) for agent in agents}) > 1:
            raise InputError("these agents do not share a game and its options: pass the frames to match them on")
        frames = wandering_frames(environment_of(agents[0]), 512, seed)
    check_range("the number of frames", len(frames), MIN_FRAMES, MAX_FRAMES)
    top = min(top, *(min(2 * agent.options["hidden"], agent.fc.left.weight.shape[1]) for agent in agents))
    responses = [_responses(agent, frames, top, seed) for agent in progress(agents, "matching", unit="agent")]

    matches = []
    for (agent, own), (other, theirs) in permutations(enumerate(responses), 2):
        correlations = (own.activations @ theirs.activations.mT).abs().clamp(max=1)
        effects = own.contributions @ theirs.contributions.mT
        lucky = torch.einsum("dif,rjf->dirj", own.activations, theirs.random).abs().amax(dim=3).quantile(0.95, dim=2)
        for d, direction in enumerate(moves_and_value(agents[0])):
            for i, j in np.transpose(linear_sum_assignment(correlations[d], maximize=True)).tolist():
                r, chance, effect = float(correlations[d, i, j]), float(lucky[d, i]), float(effects[d, i, j])
                recurs = r > max(chance, STRONG) and effect > 0
                matches.append(Match(direction, agent, other, i, j, r, chance, effect, recurs))
    return matches


def wandering_frames(env: Environment, levels: int, seed: int) -> UInt8[np.ndarray, "level 64 64 3"]:
    """The last frame of a short random walk in each level, which favours no agent."""
    chosen, frames = range(HELD_OUT, HELD_OUT + levels), []
    for start in progress(range(0, levels, _BATCH), "collecting frames", unit="batch"):
        episodes = play(random_policy(env), chosen[start : start + _BATCH], env=env, max_steps=_WANDER, seed=seed)
        frames += [episode.frames[-1].copy() for episode in episodes if episode.frames is not None]
    return np.stack(frames)


def _responses(agent: Agent, frames: Frames, top: int, seed: int) -> _Responses:
    spectra = eigen.decompose(agent, "fc", torch.stack(list(moves_and_value(agent).values()))).top(top)
    x = torch.cat([eigen.layer_input(agent, "fc", frames[i : i + _BATCH]) for i in range(0, len(frames), _BATCH)])
    vectors = torch.from_numpy(np.random.default_rng(seed).normal(size=(_DRAWS, top, x.shape[1])))
    return _Responses(
        _standardised(spectra.activations(x).permute(1, 2, 0)),
        _standardised(spectra.contributions(x).permute(1, 2, 0)),
        _standardised(vectors @ x.cpu().double().T),
    )


def _standardised(values: Float[Tensor, "... frame"]) -> Float[Tensor, "... frame"]:
    """What does not vary beyond rounding correlates with nothing."""
    centred = values - values.mean(dim=-1, keepdim=True)
    length = centred.norm(dim=-1, keepdim=True)
    return (centred / length).where(length > 1e-6 * values.norm(dim=-1, keepdim=True), 0)
