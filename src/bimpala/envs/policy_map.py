"""What an agent would do, and what it expects, with the mouse in each cell of a maze."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, UInt8

from bimpala.envs.actions import maze_moves
from bimpala.envs.geometry import check_in_view
from bimpala.envs.maze import Cell, Maze, render
from bimpala.envs.play import Policy, outputs
from bimpala.errors import InputError

__all__ = ["PolicyMap", "policy_map"]


@dataclass(frozen=True)
class PolicyMap:
    """`moves[i]` holds the probabilities of left, down, up, right and staying, with the mouse in `cells[i]`."""

    maze: Maze
    cells: Sequence[Cell]
    moves: Float[np.ndarray, "cell 5"]
    values: Float[np.ndarray, " cell"]


def policy_map(agent: Policy, maze: Maze) -> PolicyMap:
    """Ask the agent about every cell where the mouse can stand.

    Args:
        agent: An agent that plays the maze.
        maze: The maze, whose own mouse decides only which way the mouse faces.
    """
    cells = maze.free
    check_in_view(agent, {line for cell in maze.floor for line in cell}, maze.size)
    return PolicyMap(maze, cells, *ask(agent, render([maze.with_mouse(cell) for cell in cells])))


def ask(
    agent: Policy, frames: UInt8[np.ndarray, "frame 64 64 3"]
) -> tuple[Float[np.ndarray, "frame 5"], Float[np.ndarray, " frame"]]:
    """The probabilities of each move, and the value, for each frame."""
    logits, values = outputs(agent, frames)
    if not (groups := maze_moves(logits.shape[1])):
        raise InputError(f"a maze has 15 actions, or the four moves, but this agent has {logits.shape[1]} logits")
    probabilities = logits.softmax(dim=1).numpy()
    moves = np.stack([probabilities[:, actions].sum(axis=1) for actions in groups.values()], axis=1)
    return np.column_stack([moves, (1 - moves.sum(axis=1)).clip(0)]), values.numpy()
