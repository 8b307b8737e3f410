"""Concepts in the maze and in heist. Each level gives a pair of scenes that share its walls and its background."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from bimpala.display.progress import progress
from bimpala.envs import ProcGen
from bimpala.envs.base import HELD_OUT
from bimpala.envs.heist import Heist
from bimpala.envs.maze import STEPS, Cell, Maze, check_cell
from bimpala.errors import InputError, check_range, choice
from bimpala.nn.sites import Network
from bimpala.probes import heist
from bimpala.probes.examples import MAX_EXAMPLES, MIN_LEVELS, Examples
from bimpala.probes.scenes import Pair, render

CONCEPTS = ("cheese_at", "mouse_at", "next_move", "distance", *heist.ANSWERS)
DEFAULT_CELL, PAIRS = (8, 14), 2000
NOT_BUILT_IN = "the built-in concepts are of the maze and of heist: bring frames and labels as `examples`"
_PATIENCE = 2_000  # levels in a row that give no pair


def environment(agent: Network) -> ProcGen:
    """The agent's own game; or, if it names none, the easy maze."""
    if agent.origin.task and not agent.origin.game:
        raise InputError(NOT_BUILT_IN)
    env = ProcGen("maze") if agent.origin.game is None else ProcGen.of(agent)
    env.check_in_view(agent)
    return env


def default_concept(env: ProcGen) -> str:
    return "keys_held" if env.game == "heist" else "cheese_at"


def _default_cell(env: ProcGen | None) -> Cell:
    if env is None or env.max_size is None:
        return DEFAULT_CELL
    span = env.maze_span
    return span[(len(span) + 1) // 4 * 2], span[-1]  # cells at even offsets are never walls


class Concept:
    """A question about a maze, and a way to draw mazes on which its answer varies.

    >>> Concept("cheese_at", cell=(7, 7)).answer(Maze.from_text("MC."))
    True

    Args:
        question: cheese_at, mouse_at, next_move or distance; in heist, keys_held, next_target or gem_quadrant. Or a
            function of a `Maze` or a `Heist`, which returns a boolean,
            a string for a class, a number, or None to leave that level out.
        cell: For cheese_at and mouse_at; by default (8, 14).
        env: If its mazes have a largest size, the default cell is the like of (8, 14) in their top row.
    """

    def __init__(
        self,
        question: str | Callable[[Any], Any] = "cheese_at",
        *,
        cell: Cell | None = None,
        env: ProcGen | None = None,
    ) -> None:
        known: dict[str, Callable[[Maze], Any]] = {
            "cheese_at": lambda maze: maze.cheese == self.cell,
            "mouse_at": lambda maze: maze.mouse == self.cell,
            "next_move": Maze.next_move,
            "distance": Maze.distance,
            **heist.ANSWERS,
        }
        self._built_in = None if callable(question) else choice("concept", question, CONCEPTS)
        self.name: str = self._built_in or getattr(question, "__name__", "function")
        self.answer = question if callable(question) else known[self.name]
        self.cell: Cell | None = None
        if self._built_in in ("cheese_at", "mouse_at"):
            self.cell = check_cell(_default_cell(env) if cell is None else cell, None)
        elif cell is not None:
            raise InputError(f"{self.name} takes no cell; cheese_at and mouse_at do")

    @property
    def classes(self) -> tuple[str, ...]:
        """The answers of a built-in concept that has classes."""
        return tuple({"next_move": STEPS, **heist.CLASSES}.get(self._built_in or "", ()))

    def __str__(self) -> str:
        return self.name if self.cell is None else f"{self.name} {self.cell}"

    def examples(self, env: ProcGen, *, pairs: int = PAIRS, seed: int = 0) -> Examples:
        """Two labelled frames from each of `pairs` levels that are not held out, in the mode and look of `env`."""
        check_range("pairs", pairs, MIN_LEVELS, MAX_EXAMPLES // 2)
        drawn = islice(self._draw(env, 0, seed, lambda first, second: True), pairs)
        mazes = [maze for pair in progress(drawn, "drawing levels", total=pairs, unit="pair") for maze in pair]
        labels = [self.answer(maze) for maze in mazes]
        if len({isinstance(label, str) for label in labels}) > 1:
            raise InputError(f"{self} answers with strings for some mazes and not for others")
        source = {
            "concept": self.name,
            "cell": self.cell,
            "pairs": pairs,
            "mode": env.mode,
            "backgrounds": env.backgrounds,
        }
        return Examples(render(mazes), np.array(labels), np.array([maze.level for maze in mazes]), source=source)

    def contrasts(self, env: ProcGen, *, pairs: int = 100, label: str | None = None, seed: int = 0) -> list[Pair]:
        """Pairs (with the concept, without) from levels that `examples` never uses.

        For a number the first has more of it. For classes the first is in the class `label`, and the second is not.
        """
        check_range("pairs", pairs, 1, MAX_EXAMPLES // 2)

        def amount(maze: Maze) -> Any:
            answer = self.answer(maze)
            if isinstance(answer, str) != (label is not None):
                raise InputError(f"{self} has no classes" if label else f"{self} has classes, so it needs a label")
            return answer if label is None else answer == label

        drawn = islice(self._draw(env, HELD_OUT, seed, lambda first, second: amount(first) != amount(second)), pairs)
        return [(a, b) if amount(a) > amount(b) else (b, a) for a, b in drawn]

    def _draw(self, env: ProcGen, start: int, seed: int, wanted: Callable[[Maze, Maze], bool]) -> Iterator[Pair]:
        game = "heist" if self.name in heist.ANSWERS or (env.game, self._built_in) == ("heist", None) else "maze"
        if env.game != game:
            own = f"use {', '.join(heist.ANSWERS)}, or " * (env.game == "heist")
            words = f"{self.name} is a concept of {game.replace('maze', 'the maze')}"
            raise InputError(f"{words}; for {env.game}, {own}bring frames and labels")
        if self.cell is not None:
            check_cell(self.cell, env.mode)
            if not set(self.cell) <= set(span := env.maze_span):
                raise InputError(
                    f"the cell {self.cell} is outside these mazes, where x and y run from {span[0]} to {span[-1]}"
                )
        levels = copy(env)
        levels.start_level, levels.num_levels = start, HELD_OUT  # probes learn on the levels below the held-out ones
        playing = levels.make(seed)
        random, seen, misses = np.random.default_rng(seed), set(), 0
        shown: set[Any] = set()
        while misses < _PATIENCE:
            scene = (Maze if game == "maze" else Heist).of(playing)
            pair = None if playing.level in seen else self._vary(scene, random)
            seen.add(playing.level)
            playing.reset()
            misses += 1
            if pair is not None and all(self.answer(maze) is not None for maze in pair) and wanted(*pair):
                # Without backgrounds, small mazes recur under other numbers, and would be on both sides of a split.
                looks = {maze if env.backgrounds else replace(maze, level=0) for maze in pair}
                if looks.isdisjoint(shown):
                    shown |= looks
                    misses = 0
                    yield pair
        raise InputError(f"none of {_PATIENCE:,} levels in a row gives a new pair of mazes for {self}")

    def _vary(self, maze: Any, random: np.random.Generator) -> Pair | None:
        if isinstance(maze, Heist):
            return heist.vary(self.name, maze, random)

        def scattered() -> Maze:
            cells = sorted(maze.floor)
            mouse, cheese = (cells[i] for i in random.choice(len(cells), 2, replace=False))
            return maze.with_cheese(None).with_mouse(mouse).with_cheese(cheese)

        if self.cell is None:
            return scattered(), scattered()
        if self.cell not in maze.floor:
            return None  # negatives from such levels would teach the probe a maze's size
        if self._built_in == "cheese_at":
            return None if self.cell == maze.mouse else (maze.with_cheese(self.cell), maze.with_cheese(None))
        if self.cell == maze.cheese:
            return None
        others = [cell for cell in maze.free if cell != self.cell]
        return maze.with_mouse(self.cell), maze.with_mouse(others[random.integers(len(others))])
