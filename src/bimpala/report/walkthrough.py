"""Play, step by step, with what explains each step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from bimpala import dual
from bimpala.analyses.subject import Device
from bimpala.display.progress import progress
from bimpala.dual.core.questions import MAX_QUERIES
from bimpala.dual.recording.history import Recorded
from bimpala.eigen import Circuit
from bimpala.eigen.circuits.finding import find, make_tracer
from bimpala.envs import Environment, Episode
from bimpala.envs.actions import action_groups, action_names
from bimpala.envs.base import Frame
from bimpala.envs.maze import Maze
from bimpala.envs.pictures import shown
from bimpala.envs.play import outputs
from bimpala.envs.visits import last_frame, steps_of
from bimpala.errors import InputError
from bimpala.nn.sites import Network
from bimpala.run import Run

NODES = 10
SAMPLES = 3


@dataclass(frozen=True)
class View:
    """A distinct frame that the agent met. `shown` is what to draw for it."""

    frame: Frame
    shown: Frame
    maze: Maze | None


@dataclass(frozen=True)
class Walkthrough:
    """Episodes, without repeats: a decision is the number of a view, with the action taken on it.

    Attributes:
        steps: For each episode, the number of the decision at each step that is shown.
        ends: For each episode, what to draw for the frame after its last step, if there is one.
        actions: The names of the columns of `probabilities`.
        circuits: One for each decision's centred logit; or none, and `no_circuit` says why.
    """

    episodes: list[Episode]
    steps: list[dict[int, int]]
    ends: list[Frame | None]
    views: list[View]
    decisions: list[tuple[int, str]]
    actions: dict[str, list[int]]
    probabilities: Float[Tensor, "view action"]
    values: Float[Tensor, " view"]
    circuits: list[Circuit]
    no_circuit: str | None


@torch.no_grad()
def walk_through(agent: Network, episodes: Sequence[Episode], most: int, env: Environment) -> Walkthrough:
    """Explain at most `most` steps of each episode."""
    names = action_names(env.actions, agent.origin)
    views: list[View] = []
    view_numbers: dict[bytes, int] = {}
    decisions: dict[tuple[int, str], int] = {}
    steps: list[dict[int, int]] = [{} for _ in episodes]
    for episode, own in zip(episodes, steps, strict=True):
        for step, view in _views(env, episode, shown_steps(len(episode.actions), most)).items():
            number = view_numbers.setdefault(view.frame.tobytes(), len(views))
            if number == len(views):
                views.append(view)
            own[step] = decisions.setdefault((number, names[episode.actions[step]]), len(decisions))

    logits, values = outputs(agent, np.stack([view.frame for view in views]))
    actions = action_groups(env.actions, agent.origin)
    circuits = []
    no_circuit = None
    try:
        circuits = _circuits(agent, views, list(decisions))
    except InputError as error:
        no_circuit = str(error)
    return Walkthrough(
        episodes=list(episodes),
        steps=steps,
        ends=[last_frame(env, episode) for episode in episodes],
        views=views,
        decisions=list(decisions),
        actions=actions,
        probabilities=torch.stack([logits.softmax(dim=1)[:, rows].sum(dim=1) for rows in actions.values()], dim=1),
        values=values,
        circuits=circuits,
        no_circuit=no_circuit,
    )


def shown_steps(length: int, most: int) -> list[int]:
    """All the steps of an episode or, if they are too many, its beginning and its end.

    >>> shown_steps(3, most=6), shown_steps(500, most=6)
    ([0, 1, 2], [0, 1, 2, 3, 498, 499])
    """
    last = most // 3
    return [step for step in range(length) if step < most - last or step >= length - last]


def training_frames(
    run: Run, agent: Network, walk: Walkthrough, replay: bool | None, device: Device, env: Environment | None
) -> list[dual.Attribution]:
    """For each decision, the training samples behind its action's logit, from one pass through the history.

    If `replay` is None, the run is not replayed, and records that leave out the start of training are refused.
    """
    by_action = defaultdict(list)
    for i, (_, action) in enumerate(walk.decisions):
        by_action[action].append(i)
    chunks = [(a, own[i : i + MAX_QUERIES]) for a, own in by_action.items() for i in range(0, len(own), MAX_QUERIES)]
    frames = np.stack([walk.views[view].frame for view, _ in walk.decisions])
    questions = [dual.decision(agent, frames[own], action=action) for action, own in chunks]
    if replay is None and Recorded(run, questions, "cpu").edges[0] > 0:
        raise InputError(
            "the run's records leave out the start of training. With `--replay` the page finds them by training again "
            "from the tape, and with `--no_replay` among the steps that were recorded"
        )
    answers = dual.attribute(run, questions, top=SAMPLES, tables=False, replay=bool(replay), device=device, env=env)
    return [answers[i] for i in np.argsort([i for _, own in chunks for i in own])]


def _views(env: Environment, episode: Episode, steps: Sequence[int]) -> dict[int, View]:
    frames = {}
    mazes = {}
    wanted = set(steps)
    for step, game in enumerate(steps_of(env, episode)):
        if step in wanted:
            frames[step] = game.frame.copy()
            mazes[step] = Maze.of(game) if getattr(game, "game", None) == "maze" else None
    pictures = shown(env, episode.level, episode.actions.tolist(), frames)
    return {step: View(frames[step], picture, mazes[step]) for step, picture in zip(steps, pictures, strict=True)}


def _circuits(agent: Network, views: Sequence[View], decisions: Sequence[tuple[int, str]]) -> list[Circuit]:
    frames = torch.from_numpy(np.stack([view.frame for view in views]))
    actions = dict.fromkeys(action for _, action in decisions)
    tracers = {action: make_tracer(agent, frames, action, centred=True, dtype=torch.float32) for action in actions}
    circuits = []
    for view, action in progress(decisions, "circuits", unit="decision"):
        found = find(tracers[action], frames[view, None], places=True, nodes=NODES, seed=None)
        maze = views[view].maze
        circuits.append(found.in_maze(maze) if maze and found.is_picture else found)
    return circuits
