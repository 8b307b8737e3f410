"""Play, step by step, with what explains each step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from bimpala import dual
from bimpala.display.progress import progress
from bimpala.dual.core.questions import MAX_QUERIES
from bimpala.eigen import Circuit
from bimpala.eigen.circuits.finding import find, make_tracer
from bimpala.envs import Environment, Episode, play
from bimpala.envs.actions import action_groups, action_names
from bimpala.envs.base import Frame
from bimpala.envs.geometry import Landmarks
from bimpala.envs.maze import landmarks_along
from bimpala.envs.origins import environment_of
from bimpala.envs.play import outputs
from bimpala.envs.visits import last_frame
from bimpala.errors import InputError
from bimpala.nn.sites import Network
from bimpala.run import Run

NODES = 10
SAMPLES = 3


@dataclass(frozen=True)
class Walkthrough:
    """Episodes, without repeats: a view is a distinct frame, and a decision is a view with the action taken on it.

    Attributes:
        steps: For each episode, the decision of each step.
        landmarks: For each episode and step, in the maze. `ends` has each one's frame after its last step, if any.
        actions: The names of the columns of `probabilities`.
        circuits: One for each decision's centred logit; or none, and `no_circuit` says why.
        shown: What to draw for each view.
    """

    episodes: list[Episode]
    steps: list[list[int]]
    decisions: list[tuple[int, str]]
    views: Shaped[np.ndarray, "view ..."]
    actions: dict[str, list[int]]
    probabilities: Float[Tensor, "view action"]
    values: Float[Tensor, " view"]
    circuits: list[Circuit]
    no_circuit: str | None
    landmarks: list[list[Landmarks]]
    ends: list[Frame | None]
    shown: list[Frame]


@torch.no_grad()
def walk_through(
    agent: Network, levels: Sequence[int], max_steps: int, seed: int, env: Environment | None = None
) -> Walkthrough:
    env = env or environment_of(agent)
    episodes = play(agent, levels, max_steps=max_steps, seed=seed, env=env)
    played = np.concatenate([episode.frames for episode in episodes if episode.frames is not None])
    seen: dict[bytes, int] = {}
    view_of = [seen.setdefault(frame.tobytes(), len(seen)) for frame in played]
    first_seen = np.unique(view_of, return_index=True)[1]
    views = played[first_seen]
    pictures = [picture for episode in episodes for picture in episode.shown(env)]

    logits, values = outputs(agent, views)
    names = action_names(logits.shape[1], agent.origin)
    actions = action_groups(logits.shape[1], agent.origin)
    taken = zip(view_of, (names[row] for episode in episodes for row in episode.actions), strict=True)
    numbers: dict[tuple[int, str], int] = {}
    decision_of = iter([numbers.setdefault(decision, len(numbers)) for decision in taken])

    circuits = []
    no_circuit = None
    try:
        circuits = _circuits(agent, torch.from_numpy(views), list(numbers))
    except InputError as error:
        no_circuit = str(error)
    return Walkthrough(
        episodes=episodes,
        steps=[[next(decision_of) for _ in episode.actions] for episode in episodes],
        decisions=list(numbers),
        views=views,
        actions=actions,
        probabilities=torch.stack([logits.softmax(dim=1)[:, rows].sum(dim=1) for rows in actions.values()], dim=1),
        values=values,
        circuits=circuits,
        no_circuit=no_circuit,
        landmarks=[landmarks_along(env.make_level(episode.level), episode.actions) for episode in episodes],
        ends=[last_frame(env, episode) for episode in episodes],
        shown=[pictures[i] for i in first_seen],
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


def _circuits(agent: Network, views: Tensor, decisions: Sequence[tuple[int, str]]) -> list[Circuit]:
    actions = dict.fromkeys(action for _, action in decisions)
    tracers = {action: make_tracer(agent, views, action, centred=True, dtype=torch.float32) for action in actions}
    return [
        find(tracers[action], views[view, None], places=True, nodes=NODES, seed=None)
        for view, action in progress(decisions, "circuits", unit="decision")
    ]
