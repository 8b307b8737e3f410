"""The frames that an agent met in episodes that it played.

Long episodes have too many frames to keep, so they are played without, and then again from their actions.
"""

import heapq
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from bimpala.display.progress import progress
from bimpala.envs.base import Environment, Frame, Game
from bimpala.envs.maze import Maze, landmarks_along, render
from bimpala.envs.pictures import shown
from bimpala.envs.play import Episode


class Visits(NamedTuple):
    frames: Shaped[np.ndarray, "frame ..."]
    levels: Int[np.ndarray, " frame"]


class Credit(NamedTuple):
    """A frame of a level, and the sum of the advantages of the steps that took each action in it."""

    frame: Frame
    level: int
    advantages: Float[np.ndarray, " action"]


def steps_of(env: Environment, episode: Episode) -> Iterator[Game]:
    """The game as it was before each of an episode's actions."""
    game = env.make_level(episode.level)
    for action in episode.actions.tolist():
        yield game
        game.step(action)


def last_frame(env: Environment, episode: Episode) -> Frame | None:
    """A game that ends begins anew at once, and shows no last frame. A solved maze's can be drawn."""
    game = env.make_level(episode.level)
    if episode.solved and landmarks_along(game, [])[0]:
        maze = Maze.of(game)
        return render([maze.with_cheese(None).with_mouse(maze.cheese or maze.mouse)])[0]
    ended = [game.step(int(action))[1] for action in episode.actions]
    last = game.cut if ended[-1] else game.frame.copy()
    return None if last is None else shown(env, episode.level, episode.actions.tolist(), {len(ended): last})[0]


def some_steps(env: Environment, episodes: Sequence[Episode], most: int, seed: int) -> Visits:
    """The frames of all the steps or, if they are more than `most`, of a random choice."""
    lengths = [len(episode.actions) for episode in episodes]
    chosen = np.random.default_rng(seed).permutation(sum(lengths)) < most
    frames = []
    for episode, wanted in zip(episodes, np.split(chosen, np.cumsum(lengths)[:-1]), strict=True):
        if wanted.any():
            frames += [game.frame.copy() for game, kept in zip(steps_of(env, episode), wanted, strict=True) if kept]
    return Visits(np.stack(frames), np.repeat([episode.level for episode in episodes], lengths)[chosen])


def credits(env: Environment, by_level: Sequence[Sequence[Episode]], most: int, seed: int) -> list[Credit]:
    """At most `most` frames, whose advantages are scaled so that any sum over them is unbiased for that over all.

    This is priority sampling (Duffield, Lund and Thorup, 2007): frames with large advantages are always kept.
    """
    random = np.random.default_rng(seed)
    kept: list[tuple[float, int, Credit]] = []
    met = (each for episodes in progress(by_level, "weighing", unit="level") for each in _credits(env, episodes))
    for number, credit in enumerate(met):
        heapq.heappush(kept, (_size(credit) / (1 - random.random()), number, credit))
        if len(kept) > most + 1:
            heapq.heappop(kept)
    threshold = heapq.heappop(kept)[0] if len(kept) > most else 0.0
    in_order = [credit for _, _, credit in sorted(kept, key=lambda each: each[1])]
    return [each._replace(advantages=each.advantages * max(1, threshold / _size(each))) for each in in_order]


def _size(credit: Credit) -> float:
    return float(np.abs(credit.advantages).sum())


def _credits(env: Environment, episodes: Sequence[Episode]) -> list[Credit]:
    """For one level. A step's advantage is its return to come, less the mean of the other episodes' at that step."""
    to_come = np.zeros((len(episodes), max(len(episode.rewards) for episode in episodes)))
    for row, episode in zip(to_come, episodes, strict=True):
        row[: len(episode.rewards)] = episode.rewards[::-1].cumsum()[::-1]
    gaps = to_come - to_come[0]  # exactly 0 where the episodes agree
    advantages = (gaps - gaps.mean(axis=0)) * len(episodes) / (len(episodes) - 1)
    if not advantages.any():
        return []
    found: dict[Hashable, Credit] = {}
    for episode, row in zip(episodes, advantages, strict=True):
        for step, game in enumerate(steps_of(env, episode)):
            view = game.frame_key()
            if view not in found:
                found[view] = Credit(game.frame.copy(), episode.level, np.zeros(env.actions))
            found[view].advantages[episode.actions[step]] += row[step]
    return [credit for credit in found.values() if credit.advantages.any()]
