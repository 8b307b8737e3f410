"""Eigenvectors that recur between agents.

Two agents order and mix their channels differently, so their eigenvectors cannot be compared as vectors. Their
activations f·x on the same frames can. Eigenvectors are paired one to one for the greatest total |correlation|.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from bimpala import eigen
from bimpala.display.progress import progress
from bimpala.eigen.survey import moves_and_value
from bimpala.envs import Environment, play, random_policy
from bimpala.envs.levels import HELD_OUT
from bimpala.envs.origins import can_make, environment_of
from bimpala.errors import InputError, check_range
from bimpala.nn import Agent
from bimpala.nn.agent import Frames
from bimpala.nn.file import read_description
from bimpala.run import Run, load

TOP = 4
LEVELS = 512
MAX_AGENTS = 32
MAX_TOP = 16
MIN_FRAMES = 16
MAX_FRAMES = 10_000
STRONG = 0.5
_DRAWS = 200  # of random vectors
_BATCH = 32
_WANDER = 16  # steps


@dataclass(frozen=True)
class Match:
    """An eigenvector of `fc` in one agent, and its partner among another agent's for the same direction.

    Attributes:
        agent: Its agent's place in the list of agents, and `other` that of the partner's.
        eigenvector: Its place in its spectrum, and `partner` that of the partner; 0 has the largest |λ|.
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
    agents: Sequence[Agent], frames: Frames | None = None, *, top: int = TOP, seed: int = 0
) -> list[Match]:
    """Match the top eigenvectors of each move (centred) and of the value, for every ordered pair of bilinear agents.

    Args:
        agents: Two or more bilinear agents.
        frames: By default, one frame of random play from each of 512 levels of the agents' game.
        top: How many eigenvectors of each direction to match.
        seed: For those frames, and for the random vectors that measure chance.
    """
    from scipy.optimize import linear_sum_assignment

    check_range("the number of agents to match", len(agents), 2, MAX_AGENTS)
    check_range("top", top, 1, MAX_TOP)
    check_range("seed", seed, 0, 2**63)
    if frames is None:
        if len({repr(environment_of(agent).as_task()) for agent in agents}) > 1:
            raise InputError("these agents do not share a game and its options: pass the frames to match them on")
        frames = wandering_frames(environment_of(agents[0]), LEVELS, seed)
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
                r = float(correlations[d, i, j])
                chance = float(lucky[d, i])
                effect = float(effects[d, i, j])
                recurs = r > max(chance, STRONG) and effect > 0
                matches.append(Match(direction, agent, other, i, j, r, chance, effect, recurs))
    return matches


def can_match(seeds: Sequence[Path]) -> bool:
    """Whether these runs of one experiment are several, of a bilinear agent, in an environment that we can make."""
    run = Run(seeds[0])
    if len(seeds) < 2 or not run.agent_file.exists() or not can_make(run.task):
        return False
    about = read_description(run.agent_file)
    return about.get("kind") in (None, "Agent", "MLP") and (about["network"] or {}).get("gate") == "bilinear"


def match_runs(seeds: Sequence[Path], *, top: int, levels: int, seed: int, device: torch.device) -> tuple[Match, ...]:
    """Match the latest agents of some runs of one experiment."""
    check_range("the number of seeds to match (--top 0 skips that)", len(seeds), 2, MAX_AGENTS)
    agents = [load(folder).to(device) for folder in seeds]
    frames = wandering_frames(environment_of(agents[0]), levels, seed)
    return tuple(match_eigenvectors(agents, frames, top=top, seed=seed))


def wandering_frames(env: Environment, levels: int, seed: int) -> UInt8[np.ndarray, "level 64 64 3"]:
    """The last frame of a short random walk in each level, which favours no agent."""
    chosen = range(HELD_OUT, HELD_OUT + levels)
    frames = []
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
