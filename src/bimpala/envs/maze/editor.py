"""The maze editor. A `Maze` is checked when it is made, so ProcGen only ever receives one that it can play.

A cell is (x, y), with x to the right and y upward from the bottom left corner of the world.
"""

import math
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import groupby, product
from typing import Any

import numpy as np
from jaxtyping import UInt8

from bimpala.envs import procgen_state
from bimpala.envs.actions import FOUR_MOVES, MOVES
from bimpala.envs.base import Game
from bimpala.envs.geometry import WHOLE_FRAME, Geometry, Landmarks
from bimpala.envs.levels import MAX_SEED, Draws
from bimpala.envs.maze import state
from bimpala.envs.maze.layouts import Layouts
from bimpala.envs.maze.state import CHEESE, MOUSE_LEFT, MOUSE_RIGHT, OPEN, STEPS, WALL, WORLD_SIZES, Cells
from bimpala.envs.maze.tile_game import TileGame
from bimpala.envs.maze.tiles import draw_mazes
from bimpala.envs.procgen_game import ProcGenGame, Rules
from bimpala.errors import InputError, check_range, choice, integer

Cell = tuple[int, int]
_ACTION_STEPS = {action: STEPS[move] for move, actions in MOVES.items() for action in actions}
_WORLDS = {mode: frozenset(product(range(size), repeat=2)) for mode, size in WORLD_SIZES.items()}


@dataclass(frozen=True)
class Maze:
    """Open cells, a mouse, and at most one cheese. Edits return a new maze.

    >>> maze = Maze.from_text("M.#\\n#.C")
    >>> maze.mouse, maze.cheese, maze.next_move(), maze.distance()
    ((6, 7), (8, 6), 'right', 3)

    Attributes:
        floor: The open cells; all others are walls.
        mode: easy (a world of 15×15) or hard (25×25).
        level: The level of plain ProcGen whose background picture is drawn.
        backgrounds: Whether to draw that picture, which needs ProcGen to be installed.
        facing: left or right. The mouse's picture turns with its last sideways move.
    """

    floor: frozenset[Cell] = field(repr=False)
    mouse: Cell
    cheese: Cell | None
    _: KW_ONLY
    mode: str = "easy"
    level: int = 0
    backgrounds: bool = True
    facing: str = "left"

    def __post_init__(self) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        settle("mode", choice("mode", self.mode, WORLD_SIZES))
        settle("facing", choice("facing", self.facing, ("left", "right")))
        check_range("level", self.level, 0, MAX_SEED - 1)
        if not (isinstance(self.floor, frozenset) and self.floor <= _WORLDS[self.mode]):
            settle("floor", frozenset(check_cell(cell, self.mode) for cell in self.floor))
        for name in ("mouse",) if self.cheese is None else ("mouse", "cheese"):
            settle(name, check_cell(getattr(self, name), self.mode))
            if getattr(self, name) not in self.floor:
                raise InputError(f"the {name} at {getattr(self, name)} would be inside a wall")
        if self.mouse == self.cheese:
            raise InputError(f"the mouse and the cheese cannot share {self.mouse}: the game would be over")

    @classmethod
    def from_level(cls, level: int, *, mode: str = "easy", backgrounds: bool = True) -> "Maze":
        """A ProcGen level as it begins.

        Args:
            level: The level's number.
            mode: easy or hard.
            backgrounds: Whether it is drawn with its background picture.
        """
        level = integer("level", level, 0, MAX_SEED - 1)
        return cls.from_cells(Layouts(choice("mode", mode, WORLD_SIZES)).cells(level), level, backgrounds)

    @classmethod
    def of(cls, game: Game) -> "Maze":
        """The maze that a running game shows now."""
        game = _checked(game)
        if isinstance(game, TileGame):
            return cls.from_cells(game.cells, game.source, backgrounds=False)
        raw = game.raw_state()
        return cls.from_cells(state.read(raw), game.source, procgen_state.has_backgrounds(raw))

    @classmethod
    def from_cells(cls, cells: Cells, level: int, backgrounds: bool) -> "Maze":
        world = math.isqrt(len(cells))

        def cell(index: int) -> Cell:
            return index % world, index // world

        return cls(
            frozenset(cell(index) for index, content in enumerate(cells) if content != WALL),
            cell(state.mouse_in(cells)),
            cell(cells.index(CHEESE)) if CHEESE in cells else None,
            mode="easy" if world == WORLD_SIZES["easy"] else "hard",
            level=level,
            backgrounds=bool(backgrounds),
            facing="right" if MOUSE_RIGHT in cells else "left",
        )

    def to_cells(self) -> Cells:
        contents = dict.fromkeys(self.floor, OPEN)
        contents[self.mouse] = MOUSE_RIGHT if self.facing == "right" else MOUSE_LEFT
        if self.cheese is not None:
            contents[self.cheese] = CHEESE
        world = self.size
        cells = bytearray([WALL]) * world**2
        for (x, y), content in contents.items():
            cells[y * world + x] = content
        return cells

    @classmethod
    def from_text(cls, text: str, *, mode: str | None = None, level: int = 0, backgrounds: bool = True) -> "Maze":
        """Read rows of `#` (wall), `.` (open), `M` (mouse) and `C` (cheese), and centre them in a world of walls.

        Args:
            text: The rows, top row first.
            mode: easy or hard. By default the world is the easy one if the rows fit in it.
            level: The level whose background picture is drawn.
            backgrounds: Whether to draw that picture.
        """
        rows = _rows(text)
        width = len(rows[0])
        height = len(rows)
        mode = choice("mode", mode or ("easy" if max(width, height) <= WORLD_SIZES["easy"] else "hard"), WORLD_SIZES)
        if max(width, height) > (size := WORLD_SIZES[mode]):
            raise InputError(f"this maze is {width}×{height}, but the {mode} world is {size}×{size}")
        left = (size - width) // 2
        bottom = (size - height) // 2
        marks = {(left + x, bottom + y): mark for y, row in enumerate(reversed(rows)) for x, mark in enumerate(row)}
        mice, cheeses = ([cell for cell, mark in marks.items() if mark == wanted] for wanted in "MC")
        if len(mice) != 1 or len(cheeses) > 1:
            raise InputError(f"a maze needs one M and at most one C, but this has {len(mice)} and {len(cheeses)}")
        floor = frozenset(cell for cell, mark in marks.items() if mark != "#")
        return cls(floor, mice[0], next(iter(cheeses), None), mode=mode, level=level, backgrounds=backgrounds)

    def to_text(self) -> str:
        """The whole world, top row first, as `from_text` reads it."""
        marks = dict.fromkeys(self.floor, ".") | {self.mouse: "M", self.cheese: "C"}
        return "\n".join("".join(marks.get((x, y), "#") for x in range(self.size)) for y in range(self.size)[::-1])

    @property
    def size(self) -> int:
        """The side of the world, in cells."""
        return WORLD_SIZES[self.mode]

    @property
    def free(self) -> list[Cell]:
        """The cells where the mouse can stand, in order: those that are open and hold no cheese."""
        return sorted(self.floor - {self.cheese})

    @property
    def corner(self) -> Cell:
        """The top-right corner: of the open cells furthest right, the highest."""
        return max(self.floor)

    def with_mouse(self, cell: Cell) -> "Maze":
        return replace(self, mouse=cell)

    def with_cheese(self, cell: Cell | None) -> "Maze":
        """Move the cheese, or with None remove it."""
        return replace(self, cheese=cell)

    def with_walls(self, *cells: Cell) -> "Maze":
        return replace(self, floor=self.floor - {check_cell(cell, self.mode) for cell in cells})

    def without_walls(self, *cells: Cell) -> "Maze":
        return replace(self, floor=self.floor | {check_cell(cell, self.mode) for cell in cells})

    def path(self, goal: Cell | None = None) -> list[Cell] | None:
        """A shortest path from the mouse to `goal` (by default the cheese), ends included; None if there is none.

        Among equally short paths it prefers left, then down, up and right.
        """
        cell = self.cheese if goal is None else check_cell(goal, self.mode)
        paths = {self.mouse: [self.mouse]}
        waiting = deque([self.mouse])
        while waiting and cell not in paths:
            x, y = waiting.popleft()
            for dx, dy in STEPS.values():
                if (near := (x + dx, y + dy)) in self.floor and near not in paths:
                    paths[near] = [*paths[x, y], near]
                    waiting.append(near)
        return None if cell is None else paths.get(cell)

    def distance(self) -> int | None:
        """The fewest steps to the cheese; None if it cannot be reached."""
        path = self.path()
        return None if path is None else len(path) - 1

    def next_move(self, goal: Cell | None = None) -> str | None:
        """The first move of `path`: left, down, up or right."""
        if (path := self.path(goal)) is None or len(path) < 2:
            return None
        return next(move for move, (dx, dy) in STEPS.items() if (path[0][0] + dx, path[0][1] + dy) == path[1])

    def walk(self, actions: Iterable[int], *, four_moves: bool = False) -> list[Cell]:
        """The mouse's cell at the start and after each action, until it reaches the cheese."""
        trail = [self.mouse]
        for action in (FOUR_MOVES[move] for move in actions) if four_moves else actions:
            if trail[-1] == self.cheese:
                break
            x, y = trail[-1]
            dx, dy = _ACTION_STEPS.get(int(action), (0, 0))
            trail.append((x + dx, y + dy) if (x + dx, y + dy) in self.floor else (x, y))
        return trail

    @property
    def landmarks(self) -> Landmarks:
        """Where the mouse, and the cheese if there is one, are in the frame."""
        cells = {name: cell for name, cell in (("mouse", self.mouse), ("cheese", self.cheese)) if cell is not None}
        side = 64 / self.size
        return {name: ((x + 0.5) * side - 0.5, 63.5 - (y + 0.5) * side) for name, (x, y) in cells.items()}

    def pixels(self, cell: Cell, *, side: int = 64, geometry: Geometry = WHOLE_FRAME) -> tuple[slice, slice]:
        """The rows and columns that a cell touches in a frame, or in a feature map of `side` × `side`.

        For the map of an agent with a crop or a stride, pass its `geometry`. A cell that it cannot see touches none.
        """
        x, y = check_cell(cell, self.mode)
        check_range("side", side, 1, 64)
        first, step = geometry.centres(side)

        def span(index: int) -> slice:
            left, right = (edge * 64 / self.size for edge in (index, index + 1))
            if right <= geometry.margin or left >= 64 - geometry.margin:
                return slice(0, 0)
            start, stop = ((edge - 0.5 - first) / step + 0.5 for edge in (left, right))
            return slice(min(max(int(start), 0), side - 1), min(math.ceil(stop), side))

        return span(self.size - 1 - y), span(x)

    def cell_at(self, row: int, column: int, *, side: int = 64, geometry: Geometry = WHOLE_FRAME) -> Cell:
        """The cell under the centre of a pixel, or of a feature map's entry."""
        check_range("row", row, 0, side - 1)
        check_range("column", column, 0, side - 1)
        first, step = geometry.centres(side)
        across, down = (int((first + index * step + 0.5) * self.size / 64) for index in (column, row))
        return across, self.size - 1 - down

    def game(self, *, four_moves: bool = False) -> Game:
        """A game that begins in this maze. Its later episodes are the unedited level."""
        rules = Rules("maze", self.mode, self.backgrounds, four_moves)
        game: Game
        if self.backgrounds:
            game = ProcGenGame(rules, self.level)
        else:
            game = TileGame(rules, Draws(0, self.level, 1), Layouts(self.mode))
        self.write(game)
        return game

    def write(self, game: Game) -> None:
        """Put the walls, the mouse and the cheese into a running game, which keeps its background and its clock."""
        game = _checked(game)
        if isinstance(game, TileGame):
            game.write(self.to_cells())
        else:
            state.write(game, self.to_cells())


def landmarks_along(game: Game, actions: Iterable[int]) -> list[Landmarks]:
    """Those of a maze as it is now, and after each action. Other games have none."""
    if not isinstance(game, ProcGenGame | TileGame) or game.game != "maze":
        return [{} for _ in (None, *actions)]
    maze = Maze.of(game)
    trail = maze.walk(actions, four_moves=game.actions == len(FOUR_MOVES))
    return [maze.landmarks | maze.with_cheese(None).with_mouse(cell).landmarks for cell in trail]


def render(mazes: Sequence[Maze]) -> UInt8[np.ndarray, "maze 64 64 3"]:
    """Each maze as ProcGen draws it.

    Args:
        mazes: The mazes to draw. Only those with backgrounds need ProcGen to be installed.
    """
    frames = np.empty((len(mazes), 64, 64, 3), np.uint8)
    start = 0
    for (mode, background), group in groupby(mazes, lambda maze: (maze.mode, maze.level if maze.backgrounds else None)):
        cells = [maze.to_cells() for maze in group]
        if background is None:
            frames[start : start + len(cells)] = draw_mazes(mode, cells)
        else:  # starting a game costs more than drawing one, so mazes of one background share it
            game = ProcGenGame(Rules("maze", mode, backgrounds=True), background)
            raw = game.raw_state()
            for i, each in enumerate(cells, start):
                state.write(game, each, raw)
                frames[i] = game.frame
        start += len(cells)
    return frames


def check_cell(cell: Any, mode: str | None) -> Cell:
    """A cell as two plain integers, refused if it lies outside the world of `mode`."""
    try:
        x, y = map(operator.index, cell)
    except (TypeError, ValueError):
        raise InputError(f"a cell is two whole numbers (x, y), not {cell!r}") from None
    if mode is not None and (x, y) not in _WORLDS[mode]:
        raise InputError(
            f"the cell {(x, y)} is outside the {mode} world, where x and y run from 0 to {WORLD_SIZES[mode] - 1}"
        )
    return x, y


def _checked(game: Game) -> ProcGenGame | TileGame:
    if not isinstance(game, ProcGenGame | TileGame):
        raise InputError(f"the maze editor needs a ProcGen game, not a {type(game).__name__}")
    return game


def _rows(text: str) -> list[str]:
    lines = enumerate(text.removeprefix("\ufeff").splitlines(), 1)
    rows = {number: line.strip() for number, line in lines if line.strip()}
    if not rows:
        raise InputError("the maze's text is empty")
    width = len(next(iter(rows.values())))
    for number, row in rows.items():
        if strange := [mark for mark in row if mark not in "#.MCmc"]:
            raise InputError(f"line {number} has {strange[0]!r}; use # (wall), . (open), M (mouse) and C (cheese)")
        if len(row) != width:
            raise InputError(f"line {number} has {len(row)} cells, but the maze's first row has {width}")
    return [row.upper() for row in rows.values()]
