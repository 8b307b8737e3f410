"""How a level of the maze begins, without asking ProcGen.

ProcGen seeds a Mersenne Twister with the level. Its first two numbers choose a background, and the third the size.
The next ones order the walls for Kruskal's algorithm, and the last choose the cheese among the cells in the order in
which they were opened.

Limits of size, a random start and the cheese in the corner are each decided by the level's number alone. A level
whose size is not allowed stands for the first of a sequence of other levels, drawn with its number, whose size is.
"""

import functools
import hashlib
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bimpala.envs.levels import MAX_SEED, draw
from bimpala.envs.maze.state import CHEESE, MOUSE_LEFT, OPEN, WALL, WORLD_SIZES


class Twister:
    """C++'s std::mt19937."""

    def __init__(self) -> None:
        self.generator = np.random.MT19937(0)
        self.seed = np.random.RandomState(self.generator).seed  # the one way to seed it as C++ does
        self.numbers = self.generator.random_raw


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.twister = Twister()


_scratch = _Scratch()


@dataclass(frozen=True)
class Layouts:
    """The options of `ProcGen` that decide what each level is."""

    mode: str = "easy"
    min_size: int | None = None
    max_size: int | None = None
    corner_share: float | None = None
    random_start: bool = False

    @property
    def edited(self) -> bool:
        """Whether any level differs from plain ProcGen's."""
        return self != Layouts(self.mode)

    def source(self, level: int) -> int:
        """The level of plain ProcGen whose walls this one has."""
        return self._seed(level, _scratch.twister)[0]

    def cells(self, level: int, visit: tuple[int, ...] = ()) -> bytearray:
        """The level as it begins. Each `visit` to it has a random start of its own."""
        plan = _plan(self, level)
        mouse = plan.free[draw(b"start", level, *visit) % len(plan.free)] if self.random_start else plan.free[0]
        cells = bytearray(plan.cells)
        cells[mouse] = MOUSE_LEFT
        return cells

    def content(self, level: int) -> int:
        """A signed 64-bit hash of the level's walls and cheese."""
        digest = hashlib.blake2b(_plan(self, level).cells, digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    def _seed(self, level: int, twister: Twister) -> tuple[int, int]:
        """The level's source and its side. The twister is left where ProcGen's is after choosing that side."""
        world = WORLD_SIZES[self.mode]
        source = level
        tries = 0
        while True:
            twister.seed(source)
            side = 3 + 2 * (twister.numbers(3).item(2) % (world // 2))
            if (self.min_size or 3) <= side <= (self.max_size or world):
                return source, side
            tries += 1
            source = draw(b"source", level, tries) % MAX_SEED


class _Plan(NamedTuple):
    """A level without its mouse."""

    cells: bytes
    free: tuple[int, ...]  # the open cells without the cheese, in rising order


@functools.lru_cache(4096)  # training asks for the content of levels that it has just played
def _plan(layouts: Layouts, level: int) -> _Plan:
    twister = _scratch.twister
    side = layouts._seed(level, twister)[1]
    cells, floor, cheese = _generate(twister, side, WORLD_SIZES[layouts.mode])
    corner = floor[-1]
    if layouts.corner_share is not None:
        in_corner = draw(b"corner", level) / 2**64 < layouts.corner_share
        if in_corner != (cheese == corner):
            cheese = corner if in_corner else floor[1 + draw(b"cheese", level) % (len(floor) - 2)]
    cells[cheese] = CHEESE
    floor.remove(cheese)
    return _Plan(bytes(cells), tuple(floor))


def _generate(twister: Twister, side: int, world: int) -> tuple[bytearray, list[int], int]:
    """The walls, the open cells in rising order, and ProcGen's cell for the cheese."""
    walls = list(_walls(side, world))
    cells = bytearray([WALL]) * world**2
    groups = bytes(range((side // 2 + 1) ** 2))  # for each room, a mark that it shares with those that it is joined to
    opened = []
    for number in twister.numbers(len(walls)).tolist():
        room, other_room, passage = walls.pop(number % len(walls))
        if groups[room] != groups[other_room]:
            groups = groups.replace(groups[room : room + 1], groups[other_room : other_room + 1])
            for cell in passage:
                if cells[cell] == WALL:
                    cells[cell] = OPEN
                    opened.append(cell)
    floor = sorted(opened)
    cheese = floor[0]
    while cheese == floor[0]:  # where the mouse starts
        cheese = opened[twister.numbers() % len(opened)]
    return cells, floor, cheese


@functools.cache
def _walls(side: int, world: int) -> tuple[tuple[int, int, tuple[int, ...]], ...]:
    """In ProcGen's order, each wall that may open: the two rooms that it parts, and the three cells of that way."""
    margin = (world - side) // 2
    rooms = range(0, side, 2)
    between = range(1, side, 2)
    ways = [[(x - 1, y), (x, y), (x + 1, y)] for x in between for y in rooms]
    ways += [[(x, y - 1), (x, y), (x, y + 1)] for x in rooms for y in between]

    def room(x: int, y: int) -> int:
        return y // 2 * len(rooms) + x // 2

    return tuple(
        (room(*way[0]), room(*way[2]), tuple((margin + y) * world + margin + x for x, y in way)) for way in ways
    )
