"""Mazes with a largest size or a random start. Both depend on the level's number alone, so a number names a level.

ProcGen draws a level's size with the third number of a Mersenne Twister seeded by the level. If that size is too large,
the level stands for the first of a sequence of other levels, drawn with its number, that is small enough.
"""

import hashlib
import struct

import numpy as np

from bimpala.envs import maze_state
from bimpala.envs.procgen import MAX_SEED, WORLD_SIZES, ProcGen, ProcGenGame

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

    def __init__(self, env: ProcGen, seed: int, start_level: int, num_levels: int) -> None:
        self._env, self._levels, self._begun = env, (int(seed), int(start_level), int(num_levels)), 0
        self._twister = np.random.MT19937(0)
        self._seed = np.random.RandomState(self._twister).seed  # the one way to seed it as C++'s std::mt19937 does
        super().__init__(env, seed, self._source(self._level(0)), 1)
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
        return first + _draw(b"level", seed, episode) % (count or MAX_SEED)

    def _source(self, level: int) -> int:
        source, tries = level, 0
        while self._env.max_size is not None and self._size(source) > self._env.max_size:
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
        if self._env.random_start:
            cells = np.flatnonzero(found.grid == maze_state.OPEN)
            y, x = divmod(int(cells[_draw(b"start", self.level) % len(cells)]), len(found.grid))
            found.position[:] = x + 0.5, y + 0.5
        self.set_raw_state(maze_state.without_generators(state))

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
