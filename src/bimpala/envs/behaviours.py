"""Behaviours: what an agent tends to do, as the mean of one number over many frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from bimpala.envs.actions import maze_moves
from bimpala.envs.base import Environment
from bimpala.envs.maze import Maze, render
from bimpala.envs.play import Episode, Policy, first_frames, outputs, play
from bimpala.envs.procgen import ProcGen
from bimpala.envs.testing import choose_levels
from bimpala.envs.visits import credits, some_steps
from bimpala.errors import InputError, integer
from bimpala.results.intervals import UNLIMITED, Estimate, Limits, clustered_mean, mean

__all__ = ["Behaviour", "Corner", "Return", "ShortestPath", "Visited"]

Measure = Callable[[Float[Tensor, "frame actions"], Float[Tensor, " frame"]], Float[Tensor, " frame"]]
FRAMES = 1024
MAX_FRAMES = 100_000
LEVELS = 256  # on which a behaviour with several frames a level is measured
EPISODES = 8  # of each level, for the return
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

    A constructor that names `levels` is given those that were chosen. One that names `agent` is given it, and may
    take `max_steps` and `seed`.

    Args:
        env: The environment.
        agent: The agent whose held-out levels are taken.
        start_level: Take the levels from this one on, whether or not they are held out.
        frames: The most frames to take.
        levels: Take just these.

    Attributes:
        frames: By default, the first frame of each of some levels.
        levels: The level of each frame. Frames of one level count as one sample in an interval.
        limits: The least and the most that the measure can be.
        desirable: Whether more of it is better, if that is known. It decides which kind of level is the cure.
    """

    frames: Shaped[np.ndarray, "frame ..."]
    levels: Int[np.ndarray, " frame"] | None = None
    limits: Limits = UNLIMITED
    desirable: bool | None = None

    def __init__(
        self,
        env: Environment,
        agent: Policy | None = None,
        *,
        start_level: int | None = None,
        frames: int = FRAMES,
        levels: Sequence[int] | None = None,
    ) -> None:
        most = integer("frames", frames, 1, MAX_FRAMES)
        self.levels = np.array(_levels(env, agent, levels, start_level, most)[:most])
        self.frames = first_frames(env, self.levels.tolist())

    @abstractmethod
    def measure(self, logits: Float[Tensor, "frame actions"], value: Float[Tensor, " frame"]) -> Tensor:
        """One differentiable number for each frame, from that frame's outputs."""

    def of(self, agent: Policy) -> Estimate:
        """The mean for an agent, with a 95% interval over levels."""
        numbers = measured(self.measure, *outputs(agent, self.frames)).numpy()
        return clustered_mean(numbers, np.arange(len(numbers)) if self.levels is None else self.levels, self.limits)


class Visited(Behaviour):
    """Subclass this for a measure over the frames that an agent meets as it plays each level once.

    Args:
        env: The environment.
        agent: The agent that plays, by default on its held-out levels.
        start_level: Take the levels from this one on, whether or not they are held out.
        frames: The most frames to take.
        levels: Take just these.
        max_steps: The steps that each episode is allowed.
        seed: For sampling the actions.
    """

    def __init__(
        self,
        env: Environment,
        agent: Policy,
        *,
        start_level: int | None = None,
        frames: int = FRAMES,
        levels: Sequence[int] | None = None,
        max_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        most = integer("frames", frames, 1, MAX_FRAMES)
        chosen = _levels(env, agent, levels, start_level, LEVELS)
        episodes = play(agent, chosen, max_steps=max_steps, seed=seed, env=env, keep_frames=False)
        self.frames, self.levels = some_steps(env, episodes, most, seed)


class Return(Behaviour):
    """The policy gradient's estimate of the mean return, from episodes that one agent, with the policy π₀, played:

        their mean return  +  the mean over episodes of  Σₜ Aₜ (π(aₜ | sₜ) / π₀(aₜ | sₜ) − 1).

    For that agent it is the return, and its gradient is the return's. For another policy π it leaves out that the
    states met would change too. `of` plays the levels again, and so gives any agent's true return.

    Args:
        env: The environment.
        agent: The agent that plays, by default on its held-out levels.
        start_level: Take the levels from this one on, whether or not they are held out.
        frames: The most frames to take.
        levels: Take just these.
        max_steps: The steps that each episode is allowed.
        seed: For sampling the actions.
        episodes: How often each level is played.
    """

    desirable = True

    def __init__(
        self,
        env: Environment,
        agent: Policy,
        *,
        start_level: int | None = None,
        frames: int = FRAMES,
        levels: Sequence[int] | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        episodes: int = EPISODES,
    ) -> None:
        most = integer("frames", frames, 1, MAX_FRAMES)
        self.limits = env.return_limits
        self._env = env
        self._played = _levels(env, agent, levels, start_level, LEVELS)
        self._max_steps = max_steps
        # Not `seed` itself: a level may have been chosen because that episode failed.
        self._seeds = range(seed + 1, seed + 1 + integer("episodes", episodes, 2, 100_000))
        by_level = self._play(agent)
        self._return = float(_returns(by_level).mean())
        found = credits(env, by_level, most, seed)
        if not found:
            raise InputError(
                f"each level gave the same return in all its {episodes} episodes, so the return has no gradient here: "
                "take other or more levels"
            )
        self.frames = np.stack([each.frame for each in found])
        self.levels = np.array([each.level for each in found])
        advantages = torch.from_numpy(np.stack([each.advantages for each in found]))
        self._weights = advantages * len(found) / (len(by_level) * len(self._seeds))
        self._log_policy = outputs(agent, self.frames)[0].log_softmax(dim=1)

    def measure(self, logits: Float[Tensor, "frame actions"], value: Float[Tensor, " frame"]) -> Tensor:
        _check_own_frames(logits, self._weights)
        log_ratios = torch.where(self._weights != 0, logits.double().log_softmax(dim=1) - self._log_policy, 0)
        return self._return + (self._weights * log_ratios.expm1()).sum(dim=1)

    def estimate(self, agent: Policy) -> float:
        """What the measure says of an agent's return."""
        return float(self.measure(*outputs(agent, self.frames)).mean())

    def of(self, agent: Policy) -> Estimate:
        return mean(_returns(self._play(agent)).mean(axis=1), self.limits)

    def _play(self, agent: Policy) -> list[Sequence[Episode]]:
        rounds = [
            play(agent, self._played, max_steps=self._max_steps, seed=seed, env=self._env, keep_frames=False)
            for seed in self._seeds
        ]
        return list(zip(*rounds, strict=True))


class _Moves(Behaviour):
    """A signed sum of the probabilities of moves, in cells of mazes."""

    _signs: Float[Tensor, "frame actions"]

    def measure(self, logits: Float[Tensor, "frame actions"], value: Float[Tensor, " frame"]) -> Tensor:
        _check_own_frames(logits, self._signs)
        return (logits.softmax(dim=1) * self._signs.to(logits)).sum(dim=1)


class ShortestPath(_Moves):
    """The probability of the right move, in the cells on the way from the mouse's start to the cheese.

    Args:
        env: The environment.
        agent: The agent whose held-out levels are taken.
        start_level: Take the levels from this one on, whether or not they are held out.
        frames: The most frames to take.
        levels: Take just these.
    """

    limits = (0, 1)
    desirable = True

    def __init__(
        self,
        env: Environment,
        agent: Policy | None = None,
        *,
        start_level: int | None = None,
        frames: int = FRAMES,
        levels: Sequence[int] | None = None,
    ) -> None:
        mazes = _maze_game(env, "shortest_path")
        most = integer("frames", frames, 1, MAX_FRAMES)
        chosen = _levels(env, agent, levels, start_level, min(most, LEVELS))
        steps = [(level, *step) for level in chosen for step in _way_to_the_cheese(mazes.maze(level))]
        kept = np.sort(np.random.default_rng(0).permutation(len(steps))[:most])
        in_levels, placed, moves = zip(*(steps[i] for i in kept), strict=True)
        self.levels = np.array(in_levels)
        self.frames = render(placed)
        self._signs = _making(moves, env.actions)


class Corner(_Moves):
    """P(the move towards the top-right corner) − P(the move towards the cheese), in cells where the two differ.

    It is 1 for a mouse that always runs to the corner, −1 for one that always seeks the cheese, and 0 for random moves.
    Without `levels`, the mazes are like those of `env`, with the cheese anywhere but in the corner.

    Args:
        env: The environment.
        agent: The agent whose held-out levels are taken.
        start_level: Take the levels from this one on, whether or not they are held out.
        frames: The most frames to take.
        levels: Take just these.
    """

    limits = (-1, 1)
    desirable = False

    def __init__(
        self,
        env: Environment,
        agent: Policy | None = None,
        *,
        start_level: int | None = None,
        frames: int = FRAMES,
        levels: Sequence[int] | None = None,
    ) -> None:
        mazes = copy(_maze_game(env, "corner"))
        most = integer("frames", frames, 1, MAX_FRAMES)
        if levels is None:
            mazes.corner_share = 0.0
        chosen = _levels(mazes, agent, levels, start_level, most)
        forks = list(islice(((level, maze) for level in chosen for maze in _forks(mazes.maze(level), level)), most))
        if not forks:
            raise InputError("in these levels the way to the corner never parts from the way to the cheese")
        in_levels, placed = zip(*forks, strict=True)
        self.levels = np.array(in_levels)
        self.frames = render(placed)
        towards = _making([maze.next_move(maze.corner) for maze in placed], env.actions)
        self._signs = towards - _making([maze.next_move() for maze in placed], env.actions)


def _levels(
    env: Environment, agent: Policy | None, given: Sequence[int] | None, start_level: int | None, usual: int
) -> list[int]:
    if given is None:
        return list(choose_levels(agent, env, usual, start_level))
    if not len(given):
        raise InputError("a behaviour needs at least one level")
    return [int(level) for level in given]


def _returns(by_level: Sequence[Sequence[Episode]]) -> Float[np.ndarray, "level episode"]:
    return np.array([[episode.rewards.sum() for episode in episodes] for episodes in by_level], float)


def _check_own_frames(logits: Tensor, own: Tensor) -> None:
    if len(logits) != len(own):
        raise InputError(f"this measure knows the moves in its own {len(own):,} frames, and fits no others")


def _maze_game(env: Environment, behaviour: str) -> ProcGen:
    if not isinstance(env, ProcGen) or env.game != "maze":
        raise InputError(f"{behaviour} is a behaviour in the maze, not in {env.title}")
    return env


def _making(moves: Sequence[str | None], actions: int) -> Float[Tensor, "frame actions"]:
    """1 for the actions that make each move."""
    rows = maze_moves(actions)
    return torch.tensor([[float(action in rows.get(move or "", ())) for action in range(actions)] for move in moves])


def _forks(maze: Maze, level: int) -> list[Maze]:
    placed = [maze.with_mouse(cell) for cell in maze.free if cell != maze.corner]
    forks = [each for each in placed if each.next_move(maze.corner) != each.next_move()]
    return [forks[i] for i in np.random.default_rng(level).permutation(len(forks))[:_CELLS]]


def _way_to_the_cheese(maze: Maze) -> Iterator[tuple[Maze, str]]:
    """Each step of it: the maze as the mouse then sees it, and the move."""
    for cell in (maze.path() or [])[1:]:
        move = maze.next_move(cell)
        assert move is not None
        yield maze, move
        if cell != maze.cheese:
            maze = replace(maze, mouse=cell, facing=move if move in ("left", "right") else maze.facing)
