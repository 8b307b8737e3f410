"""Behaviours: what an agent tends to do, as the mean of one number over many frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from itertools import count
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from bimpala.envs.actions import maze_moves
from bimpala.envs.base import HELD_OUT, Environment
from bimpala.envs.maze import render
from bimpala.envs.play import Policy, first_frames, outputs
from bimpala.envs.procgen import ProcGen
from bimpala.errors import InputError, integer
from bimpala.intervals import UNLIMITED, Estimate, Limits, clustered_mean

__all__ = ["Behaviour", "Corner"]

Measure = Callable[[Float[Tensor, "frame actions"], Float[Tensor, " frame"]], Float[Tensor, " frame"]]
FRAMES, MAX_FRAMES = 1024, 100_000
_CELLS = 4  # of one maze, so that the frames come from many


def measured(
    measure: Measure, logits: Float[Tensor, "frame actions"], value: Float[Tensor, " frame"]
) -> Float[Tensor, " frame"]:
    """A measure's numbers, if it gives a finite one for each frame."""
    numbers = measure(logits, value)
    if not isinstance(numbers, Tensor) or numbers.shape != (len(logits),):
        found = list(numbers.shape) if isinstance(numbers, Tensor) else type(numbers).__name__
        raise InputError(f"a measure must give a tensor with one number a frame, shaped [{len(logits)}], not {found}")
    if count := int((~numbers.isfinite()).sum()):
        raise InputError(f"the measure is not finite on {count:,} of {len(numbers):,} frames")
    return numbers


class Behaviour(ABC):
    """Subclass this for `--behaviour package.Class`, which calls it with the agent's environment.

    Attributes:
        frames: By default, the first frame of each of some levels.
        levels: The level of each frame. Frames of one level count as one sample in an interval.
        limits: The least and the most that the measure can be.
    """

    frames: UInt8[np.ndarray, "frame 64 64 3"]
    levels: Int[np.ndarray, " frame"] | None = None
    limits: Limits = UNLIMITED

    def __init__(self, env: Environment, *, start_level: int = HELD_OUT, frames: int = FRAMES) -> None:
        self.levels = start_level + np.arange(integer("frames", frames, 1, MAX_FRAMES))
        self.frames = first_frames(env, self.levels.tolist())

    @abstractmethod
    def measure(self, logits: Float[Tensor, "frame actions"], value: Float[Tensor, " frame"]) -> Tensor:
        """One differentiable number for each frame, from that frame's outputs."""

    def of(self, agent: Policy) -> Estimate:
        """The mean for an agent, with a 95% interval over levels."""
        numbers = measured(self.measure, *outputs(agent, self.frames)).numpy()
        return clustered_mean(numbers, np.arange(len(numbers)) if self.levels is None else self.levels, self.limits)


class Corner(Behaviour):
    """P(the move towards the top-right corner) − P(the move towards the cheese), in cells where the two differ.

    It is 1 for a mouse that always runs to the corner, −1 for one that always seeks the cheese, and 0 for random moves.
    The mazes are like those of `env`, with the cheese anywhere but in the corner.
    """

    limits = (-1, 1)

    def __init__(self, env: Environment, *, start_level: int = HELD_OUT, frames: int = FRAMES) -> None:
        if not isinstance(env, ProcGen) or env.game != "maze":
            raise InputError(f"corner is a behaviour in the maze, not in {env.title}")
        mazes, frames = copy(env), integer("frames", frames, 1, MAX_FRAMES)
        mazes.corner_share = 0.0
        found: list[tuple[Any, ...]] = []  # a level, a maze, and the two moves
        for level in count(start_level):
            maze = mazes.maze(level)
            placed = [maze.with_mouse(cell) for cell in maze.free if cell != maze.corner]
            moves = [(each, each.next_move(maze.corner), each.next_move()) for each in placed]
            forks: list[Any] = [fork for fork in moves if fork[1] != fork[2]]
            found += [(level, *forks[i]) for i in np.random.default_rng(level).permutation(len(forks))[:_CELLS]]
            if len(found) >= frames:
                break
        levels, chosen, *ways = zip(*found[:frames], strict=True)
        self.levels, self.frames, rows = np.array(levels), render(chosen), maze_moves(env.actions)
        towards, away = (torch.tensor([[a in rows[move] for a in range(env.actions)] for move in way]) for way in ways)
        self._signs = towards.float() - away.float()

    def measure(self, logits: Float[Tensor, "frame actions"], value: Float[Tensor, " frame"]) -> Tensor:
        if len(logits) != len(self._signs):
            raise InputError(f"this measure knows the moves in its own {len(self._signs):,} frames, and fits no others")
        return (logits.softmax(dim=1) * self._signs.to(logits)).sum(dim=1)
