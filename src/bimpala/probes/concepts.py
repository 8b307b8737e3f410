"""Concepts in the maze and in heist. Each level gives a pair of scenes that share its walls and its background."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np

from bimpala.display.progress import progress
from bimpala.display.words import concept_name
from bimpala.envs import Environment, ProcGen
from bimpala.envs.heist import QUADRANTS, TARGETS, Heist
from bimpala.envs.levels import HELD_OUT
from bimpala.envs.maze import STEPS, Cell, Maze, check_cell
from bimpala.envs.origins import environment_of
from bimpala.errors import InputError, check_range, choice
from bimpala.nn.sites import Network
from bimpala.probes.examples import MAX_EXAMPLES, MIN_LEVELS, Examples
from bimpala.probes.scenes import Pair, render

_OF_HEIST = ("keys_held", "next_target", "gem_quadrant")
CONCEPTS = ("cheese_at", "mouse_at", "next_move", "distance", *_OF_HEIST)
_CLASSES = {"next_move": STEPS, "next_target": TARGETS, "gem_quadrant": QUADRANTS}
DEFAULT_CELL = (8, 14)
PAIRS = 2000
_PATIENCE = 2_000  # levels in a row that give no pair


def environment(agent: Network, given: Environment | None = None) -> ProcGen:
    """Where the built-in concepts are asked: in the environment that is given, or else in the agent's own game."""
    if given is None and agent.origin.game:
        given = environment_of(agent)
    if given is None and agent.origin.task is None:
        raise InputError("this agent names no game: give `game` (maze or heist), or frames and labels as `examples`")
    if not isinstance(given, ProcGen):
        raise InputError("the built-in concepts are of the maze and of heist: bring frames and labels as `examples`")
    given.check_in_view(agent)
    return given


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
            function of a `Maze` or a `Heist`, which returns a boolean, a string for a class, a number, or None to
            leave that level out.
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
        }
        self._built_in = None if callable(question) else choice("concept", question, CONCEPTS)
        self.name: str = self._built_in or getattr(question, "__name__", "function")
        self.answer = question if callable(question) else known.get(self.name, attrgetter(self.name))
        self.cell: Cell | None = None
        if self._built_in in ("cheese_at", "mouse_at"):
            self.cell = check_cell(_default_cell(env) if cell is None else cell, None)
        elif cell is not None:
            raise InputError(f"{self.name} takes no cell; cheese_at and mouse_at do")

    @property
    def classes(self) -> tuple[str, ...]:
        """The answers of a built-in concept that has classes."""
        return tuple(_CLASSES.get(self._built_in or "", ()))

    def __str__(self) -> str:
        return concept_name(self.name, self.cell)

    @property
    def words(self) -> list[str]:
        """Its name and its cell, for the name of a folder."""
        return [self.name, *map(str, self.cell or ())]

    def choose_label(self, label: str | None) -> str | None:
        """One of `classes`, however it was typed. A concept without classes takes None."""
        if label is None and self.classes:
            raise InputError(f"{self.name} needs a --label ({', '.join(self.classes)})")
        if label is not None and not self.classes:
            raise InputError(f"{self.name} takes no --label")
        return None if label is None else choice("label", label.replace("_", " "), self.classes)

    def source(self, env: ProcGen, pairs: int) -> dict[str, Any]:
        """What its examples, and so their probes, say of where they came from."""
        return {
            "concept": self.name,
            "cell": self.cell,
            "pairs": pairs,
            "mode": env.mode,
            "backgrounds": env.backgrounds,
        }

    def examples(self, env: ProcGen, *, pairs: int = PAIRS, seed: int = 0) -> Examples:
        """Labelled frames, to fit a probe on.

        Args:
            env: The game, whose mode and look the frames have.
            pairs: How many levels to draw, each of which gives two frames.
            seed: For the levels, and for what is placed at random in them.
        """
        check_range("pairs", pairs, MIN_LEVELS, MAX_EXAMPLES // 2)
        drawn = islice(self._draw(env, 0, seed, lambda first, second: True), pairs)
        mazes = [maze for pair in progress(drawn, "drawing levels", total=pairs, unit="pair") for maze in pair]
        labels = [self.answer(maze) for maze in mazes]
        if len({isinstance(label, str) for label in labels}) > 1:
            raise InputError(f"{self} answers with strings for some mazes and not for others")
        levels = np.array([maze.level for maze in mazes])
        return Examples(render(mazes), np.array(labels), levels, source=self.source(env, pairs))

    def contrasts(
        self, env: ProcGen, *, pairs: int = 100, label: str | None = None, unlike: Examples | None = None, seed: int = 0
    ) -> list[Pair]:
        """Pairs (with the concept, without) from levels that `examples` never uses.

        Args:
            env: The game, whose mode and look the pairs have.
            pairs: How many. For a concept that is a number, the first of each has more of it.
            label: For a concept with classes, the one that the first of each is in, and the second is not.
            unlike: The examples that a probe was fitted on, whose frames no pair will have. Without backgrounds,
                small mazes recur under other level numbers.
            seed: For the levels, and for what is placed at random in them.
        """
        check_range("pairs", pairs, 1, MAX_EXAMPLES // 2)

        def amount(maze: Maze) -> Any:
            answer = self.answer(maze)
            if isinstance(answer, str) != (label is not None):
                raise InputError(f"{self} has no classes" if label else f"{self} has classes, so it needs a label")
            return answer if label is None else answer == label

        fitted_on = set() if unlike is None else {hash(frame.tobytes()) for frame in unlike.frames}

        def wanted(first: Maze, second: Maze) -> bool:
            if amount(first) == amount(second):
                return False
            return not fitted_on or fitted_on.isdisjoint(hash(frame.tobytes()) for frame in render([first, second]))

        drawn = islice(self._draw(env, HELD_OUT, seed, wanted), pairs)
        return [(a, b) if amount(a) > amount(b) else (b, a) for a, b in drawn]

    def _check_game(self, env: ProcGen) -> None:
        games: tuple[str, ...] = ("maze", "heist")
        if self._built_in:
            games = ("heist",) if self.name in _OF_HEIST else ("maze",)
        if env.game not in games:
            home = " or ".join(games).replace("maze", "the maze")
            own = f"use {', '.join(_OF_HEIST)}, or " if env.game == "heist" else ""
            raise InputError(f"{self.name} is a concept of {home}; for {env.game}, {own}bring frames and labels")
        if self.cell is not None:
            check_cell(self.cell, env.mode)
            span = env.maze_span
            if not set(self.cell) <= set(span):
                raise InputError(
                    f"the cell {self.cell} is outside these mazes, where x and y run from {span[0]} to {span[-1]}"
                )

    def _draw(self, env: ProcGen, start: int, seed: int, wanted: Callable[[Maze, Maze], bool]) -> Iterator[Pair]:
        self._check_game(env)
        levels = copy(env)
        levels.start_level = start
        levels.num_levels = HELD_OUT  # probes learn on the levels below the held-out ones
        playing = levels.make(seed)
        random = np.random.default_rng(seed)
        misses = 0
        seen: set[int] = set()
        shown: set[Any] = set()
        while misses < _PATIENCE:
            scene = (Maze if env.game == "maze" else Heist).of(playing)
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
            return self._vary_heist(maze, random)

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

    def _vary_heist(self, scene: Heist, random: np.random.Generator) -> Pair | None:
        """Two stages of the level; or one stage, with the gem in two cells. The player stays at its start."""
        stages = 2 * scene.keys + 1
        if self._built_in == "gem_quadrant":
            scene = scene.at_stage(int(random.integers(stages)))
            first, second = random.choice(len(scene.free), 2, replace=False)
            return replace(scene, gem=scene.free[first]), replace(scene, gem=scene.free[second])
        if not scene.keys:
            return None
        first, second = random.choice(stages, 2, replace=False).tolist()
        return scene.at_stage(first), scene.at_stage(second)
