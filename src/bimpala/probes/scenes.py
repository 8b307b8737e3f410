"""What the causal tests need of a game's editable moments: a `Maze` or a `Heist`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from bimpala.envs import ProcGen, heist, maze, testing
from bimpala.envs.actions import FOUR_MOVES
from bimpala.envs.maze import Maze
from bimpala.envs.play import Policy, outputs, play_games
from bimpala.envs.policy_map import ask
from bimpala.nn.sites import Network

Scene = Any
Pair = tuple[Scene, Scene]
_CELLS = 16  # of a maze, at which two policies are compared


def render(scenes: Sequence[Scene]) -> UInt8[np.ndarray, "scene 64 64 3"]:
    return maze.render(scenes) if isinstance(scenes[0], Maze) else heist.render(scenes)


def step_limit(agent: Network, scene: Scene, given: int | None) -> int:
    """The steps that play from a scene is allowed: those given, or as in the agent's own run, or the game's timeout."""
    game = "maze" if isinstance(scene, Maze) else "heist"
    if given is None and agent.origin.game == game and agent.origin.max_steps:
        given = agent.origin.max_steps()
    return testing.step_limit(ProcGen(game), given)


def views(pair: Pair, random: np.random.Generator) -> list[np.ndarray]:
    """Both mazes with the mouse in the same few random cells. If the mouse differs, and in heist: as they are."""
    if not isinstance(pair[0], Maze) or pair[0].mouse != pair[1].mouse:
        return [render([scene]) for scene in pair]
    cells = sorted(set(pair[0].free) & set(pair[1].free))
    chosen = random.permutation(len(cells))[:_CELLS]
    return np.split(render([scene.with_mouse(cells[i]) for scene in pair for i in chosen]), 2)


def moves(agent: Policy, frames: np.ndarray, like: Scene) -> Float[np.ndarray, "frame move"]:
    """The probability of each move. In heist, diagonals are moves of their own."""
    return ask(agent, frames)[0] if isinstance(like, Maze) else outputs(agent, frames)[0].softmax(dim=1).numpy()


def arrivals(agent: Policy, scenes: Sequence[Scene], twins: Sequence[Scene], max_steps: int, seed: int) -> list[bool]:
    """Whether play from each scene comes to the cell of its counterfactual's cheese; in heist, to the gem."""
    four_moves = outputs(agent, np.zeros((1, 64, 64, 3), np.uint8))[0].shape[1] == len(FOUR_MOVES)
    games = (scene.game(four_moves=four_moves) for scene in scenes)
    episodes = play_games(agent, games, len(scenes), max_steps=max_steps, seed=seed, keep_frames=False)
    if not isinstance(scenes[0], Maze):
        return [bool(played.solved) for played in episodes]
    walks = (scene.walk(played.actions, four_moves=four_moves) for scene, played in zip(scenes, episodes, strict=True))
    return [twin.cheese in walk for twin, walk in zip(twins, walks, strict=True)]
