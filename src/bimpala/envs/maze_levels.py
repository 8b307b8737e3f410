"""Mazes of some sizes, a random start or the cheese in the corner, each decided by the level's number alone.

ProcGen draws a level's size with the third number of a Mersenne Twister seeded by the level. If that size is not
allowed, the level stands for the first of a sequence of other levels, drawn with its number, whose size is.
"""

import hashlib
import itertools
import struct
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from bimpala.envs import maze_state
from bimpala.envs.maze import Maze
from bimpala.envs.procgen import MAX_SEED, WORLD_SIZES, ProcGen, ProcGenGame
from bimpala.progress import progress

_PLACE = struct.Struct("<5q")  # a game's seed, its range of levels, how many it has begun, and the steps since


def _draw(purpose: bytes, *numbers: int) -> int:
    """A random number that depends on nothing else, not even on NumPy's version."""
    digest = hashlib.blake2b(np.array(numbers, "<i8").tobytes(), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest, "little")


class MazeGame(ProcGenGame):
    """ProcGen makes, draws and plays each maze. At its start, one edit places the mouse and names the next maze.

    Its state is the last one written into ProcGen, and the actions since. So edit it by `set_raw_state`, not by `raw`.
    """

    _kind = b"edited "

    def __init__(
        self, env: ProcGen, seed: int | None, start_level: int, num_levels: int, without: Container[int]
    ) -> None:
        self._without, self._varies = without, env.vary_start and seed is not None
        self._env, self._levels, self._begun = env, (int(seed or 0), int(start_level), int(num_levels)), 0
        self._twister = np.random.MT19937(0)
        self._seed = np.random.RandomState(self._twister).seed  # the one way to seed it as C++'s std::mt19937 does
        super().__init__(env, seed, self._source(self._level(0)), 1, ())
        self._begin()

    @property
    def level(self) -> int:  # type: ignore[override]
        return self._shown

    def step(self, action: int) -> tuple[float, bool, bool]:
        reward, ended, solved = super().step(action)
        self._taken.append(action)
        if ended:
            self._begin()
        return reward, ended, solved

    def reset(self) -> None:
        super().reset()
        self._begin()

    def _level(self, episode: int) -> int:
        seed, first, count = self._levels
        # A level that is left out is drawn again, and every other episode keeps the level that it would have had.
        draws = (_draw(b"level", seed, episode, *[tries] * bool(tries)) for tries in itertools.count())
        return next(level for draw in draws if (level := first + draw % (count or MAX_SEED)) not in self._without)

    def _source(self, level: int) -> int:
        source, tries = level, 0
        smallest, largest = self._env.min_size, self._env.max_size
        while (smallest or largest) and not (smallest or 3) <= self._size(source) <= (largest or 25):
            tries += 1
            source = _draw(b"source", level, tries) % MAX_SEED
        return source

    def _size(self, source: int) -> int:
        self._seed(source)
        third = int(self._twister.random_raw(3)[2])
        return 3 + 2 * (third % (WORLD_SIZES[self._env.mode] // 2))

    def _begin(self) -> None:
        self._shown, self._begun = self._level(self._begun), self._begun + 1
        state = self.raw_state()
        found, following = maze_state.fields(state), self._source(self._level(self._begun))
        found.level_range[:] = following, following + 1
        if self._env.corner_share is not None:
            self._place_cheese(found)
        if self._env.random_start:
            cells = np.flatnonzero(found.grid == maze_state.OPEN)
            episode = (self._levels[0], self._begun) if self._varies else ()
            y, x = divmod(int(cells[_draw(b"start", self.level, *episode) % len(cells)]), len(found.grid))
            found.position[:] = x + 0.5, y + 0.5
        self.set_raw_state(maze_state.without_generators(state))

    def _place_cheese(self, found: maze_state.Fields) -> None:
        grid, x, y = found.grid.reshape(-1), *found.position.astype(int)
        floor = np.flatnonzero(grid != maze_state.WALL)
        in_corner = _draw(b"corner", self.level) / 2**64 < (self._env.corner_share or 0)
        if in_corner != (grid[floor[-1]] == maze_state.CHEESE):
            others = floor[:-1][floor[:-1] != y * len(found.grid) + x]
            grid[floor] = maze_state.OPEN
            grid[floor[-1] if in_corner else others[_draw(b"cheese", self.level) % len(others)]] = maze_state.CHEESE

    def set_raw_state(self, state: bytes | bytearray) -> None:
        super().set_raw_state(state)
        self._written, self._taken = bytes(state), bytearray()

    def _pack(self) -> bytes:
        # Asking ProcGen takes as long as two steps, and an overlapped run saves every game in every iteration.
        return _PLACE.pack(*self._levels, self._begun, len(self._taken)) + self._taken + self._written

    def _unpack(self, state: bytes) -> None:
        seed, first, count, self._begun, steps = _PLACE.unpack_from(state)
        self._levels, state = (seed, first, count), state[_PLACE.size :]
        self._shown = self._level(self._begun - 1)
        super()._unpack(state[steps:])
        for action in state[:steps]:
            self.step(action)

    def begin_level(self, level: int) -> None:
        """Start another level, in a fraction of the time that a new game takes."""
        self._levels, state = (0, level, 1), self.raw_state()
        maze_state.fields(state).level_range[:] = (source := self._source(level)), source + 1
        self.set_raw_state(maze_state.without_generators(state))
        self.reset()


def maze_facts(env: ProcGen, levels: Sequence[int]) -> dict[str, list[Any]]:
    game, rows = MazeGame(env, None, 0, 1, ()), []
    for level in progress(levels, "describing levels", unit="level"):
        game.begin_level(level)
        maze = Maze.of(game)
        side = maze.corner[0] - min(maze.floor)[0] + 1
        rows.append((maze.cheese == maze.corner, side, *(maze.cheese or ()), maze.distance(), *maze.mouse))
    start = () if env.vary_start else ("distance", "mouse_x", "mouse_y")  # which would differ from episode to episode
    names = ("cheese_in_corner", "size", "cheese_x", "cheese_y", *start)
    return {name: [row[i] for row in rows] for i, name in enumerate(names)}
