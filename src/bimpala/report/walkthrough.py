"""Play, step by step, with what explains each step.

An action's centred logit is exactly  bias + Σᵢ λᵢ aᵢ²,  with aᵢ = fᵢ·x + oᵢ  for the eigenvectors of `fc`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from bimpala import dual, eigen
from bimpala.dual.core.questions import MAX_QUERIES
from bimpala.eigen.layers import as_float64, last_gate
from bimpala.eigen.survey import principal_direction
from bimpala.envs import Environment, Episode, play
from bimpala.envs.actions import action_groups, action_names
from bimpala.envs.base import Frame
from bimpala.envs.maze import Maze, landmarks_along, render
from bimpala.envs.origins import environment_of
from bimpala.geometry import Landmarks
from bimpala.nn import GatedConv2d
from bimpala.nn.sites import Network, part
from bimpala.progress import progress
from bimpala.run import Run

TERMS, FILTERS, SAMPLES = 5, 4, 3
_BATCH = 32


@dataclass(frozen=True)
class Carriers:
    """The eigenvectors that add most, in size, to one action's centred logit on one frame.

    Attributes:
        logit: From the network's own forward pass; `residual` is its distance from bias + contributions + rest.
        indices: Places in the action's spectrum.
        maps: λᵢaᵢ × each cell's part of fᵢ·x. Without biases, a map sums to its contribution.
        rest: What the `others` add together.
    """

    logit: float
    bias: float
    indices: list[int]
    values: list[float]
    contributions: list[float]
    maps: Float[Tensor, "term h w"]
    rest: float
    others: int
    residual: float


@dataclass(frozen=True)
class Filters:
    """A gate's top eigenfilters along its principal direction, and their activations on every view."""

    values: Float[Tensor, " term"]
    activations: Float[Tensor, "view term h w"]


@dataclass(frozen=True)
class Walkthrough:
    """Episodes, without repeats: a view is a distinct frame, and a decision is a view with the action taken on it.

    Attributes:
        steps: For each episode, the decision of each step.
        landmarks: For each episode and step, in the maze. `ends` has each one's frame after its last step, if any.
        actions: The names of the columns of `probabilities`.
        carriers: One for each decision. Like `filters`, empty unless the agent is bilinear.
    """

    episodes: list[Episode]
    steps: list[list[int]]
    decisions: list[tuple[int, str]]
    views: Shaped[np.ndarray, "view ..."]
    actions: dict[str, list[int]]
    probabilities: Float[Tensor, "view action"]
    values: Float[Tensor, " view"]
    carriers: list[Carriers]
    filters: dict[str, Filters]
    landmarks: list[list[Landmarks]]
    ends: list[Frame | None]


@torch.no_grad()
def walk_through(
    agent: Network, levels: Sequence[int], max_steps: int, seed: int, env: Environment | None = None
) -> Walkthrough:
    env = env or environment_of(agent)
    episodes = play(agent, levels, max_steps=max_steps, seed=seed, env=env)
    played = np.concatenate([episode.frames for episode in episodes if episode.frames is not None])
    count = agent(torch.from_numpy(played[:1]))[0].shape[1]
    names, actions = action_names(count, agent.origin), action_groups(count, agent.origin)
    seen: dict[bytes, int] = {}
    view_of = [seen.setdefault(frame.tobytes(), len(seen)) for frame in played]
    views = played[np.unique(view_of, return_index=True)[1]]
    taken = zip(view_of, (names[row] for episode in episodes for row in episode.actions), strict=True)
    numbers: dict[tuple[int, str], int] = {}
    flat = iter([numbers.setdefault(decision, len(numbers)) for decision in taken])
    steps, decisions = [[next(flat) for _ in episode.actions] for episode in episodes], list(numbers)

    batches = torch.from_numpy(views).split(_BATCH)
    logits, values = (as_float64(torch.cat(part)) for part in zip(*map(agent, batches), strict=True))
    probabilities = torch.stack([logits.softmax(dim=1)[:, rows].sum(dim=1) for rows in actions.values()], dim=1)
    sites = [site for site in eigen.bilinear_sites(agent) if isinstance(agent.get_submodule(site), GatedConv2d)]
    sites = [site for site in sites if f"{site}#2" not in agent.sites and views.shape[1:] == (64, 64, 3)]
    filters = {site: _filters(agent, site, batches) for site in progress(sites, "eigenfilters")}
    carriers = _carriers(agent, batches, logits, decisions) if last_gate(agent) else []
    marks = [landmarks_along(env.make_level(episode.level), episode.actions) for episode in episodes]
    ends = [_end(env, episode) for episode in episodes]
    return Walkthrough(
        episodes, steps, decisions, views, actions, probabilities, values, carriers, filters, marks, ends
    )


def training_frames(run: Run, agent: Network, walk: Walkthrough, **options: Any) -> list[dual.Attribution]:
    """For each decision, the training samples behind its action's logit, from one pass through the history."""
    by_action = defaultdict(list)
    for i, (_, action) in enumerate(walk.decisions):
        by_action[action].append(i)
    chunks = [(a, own[i : i + MAX_QUERIES]) for a, own in by_action.items() for i in range(0, len(own), MAX_QUERIES)]
    questions = [dual.decision(agent, walk.views[[walk.decisions[i][0] for i in own]], action=a) for a, own in chunks]
    answers = dual.attribute(run, questions, top=SAMPLES, tables=False, **options)
    return [answers[i] for i in np.argsort([i for _, own in chunks for i in own])]


def _end(env: Environment, episode: Episode) -> Frame | None:
    """A game that ends begins anew at once, and shows no last frame. A solved maze's can be drawn."""
    game = env.make_level(episode.level)
    if episode.solved and landmarks_along(game, [])[0]:
        maze = Maze.of(game)
        return render([maze.with_cheese(None).with_mouse(maze.cheese or maze.mouse)])[0]
    ended = [game.step(int(action))[1] for action in episode.actions]
    return game.cut if ended[-1] else game.frame.copy()


def _filters(agent: Network, site: str, batches: Sequence[Tensor]) -> Filters:
    top = eigen.decompose(agent, site, principal_direction(agent, site)).top(FILTERS)
    return Filters(top.values, torch.cat([top.activations(eigen.layer_input(agent, site, x)) for x in batches]))


def _carriers(
    agent: Network, batches: Sequence[Tensor], logits: Float[Tensor, "view row"], decisions: Sequence[tuple[int, str]]
) -> list[Carriers]:
    inputs = as_float64(torch.cat([eigen.layer_input(agent, "fc", x) for x in batches]))
    spectra = {
        action: eigen.decompose(agent, "fc", eigen.as_direction(agent, "fc", action, centred=True))
        for action in {action for _, action in decisions}
    }
    found, biases = [], getattr(agent.get_submodule(part(agent, "logits")), "bias", None)
    shape = getattr(agent, "fc_input_shape", (1, 1, inputs.shape[1]))  # without a place in the frame, one row
    for view, action in decisions:
        spectrum, x, weights = spectra[action], inputs[view], eigen.action_weights(agent, action, centred=True)
        activations = spectrum.activations(x[None])[0]
        terms = spectrum.values * activations**2
        top, rest = terms.abs().argsort(descending=True, stable=True).tensor_split([TERMS])
        cells = (spectrum.filters[top] * x).unflatten(1, shape).sum(dim=1)
        logit, bias = float(weights @ logits[view]), 0.0 if biases is None else float(weights @ as_float64(biases))
        found.append(
            Carriers(
                logit=logit,
                bias=bias,
                indices=top.tolist(),
                values=spectrum.values[top].tolist(),
                contributions=terms[top].tolist(),
                maps=(spectrum.values * activations)[top, None, None] * cells,
                rest=float(terms[rest].sum()),
                others=len(rest),
                residual=abs(logit - bias - float(terms.sum())),
            )
        )
    return found
