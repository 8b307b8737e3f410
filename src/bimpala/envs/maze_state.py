"""Where ProcGen 0.10.7 keeps a maze in its saved state, which is a row of 4-byte words and counted strings.

version, name, 17 words of options, two random generators, 15 words of episode, the grid's length,
the number of entities, the mouse, ..., the grid (row by row, y upward), 3 words
"""

import math
import struct
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from bimpala.errors import InputError

OPEN, WALL, CHEESE = 100, 51, 2
_HEADER = struct.pack("<ii4s", 0, 4, b"maze")
_BACKGROUNDS, _LEVEL_RANGE, _OPTIONS, _EPISODE, _REFLECTED, _TAIL = 4, 13, 17, 15, 15, 3  # in words


@dataclass(frozen=True)
class Fields:
    """Writable views into one state."""

    grid: Int[np.ndarray, "y x"]
    position: np.ndarray  # the mouse's centre, (x, y)
    reflected: np.ndarray  # one word: whether the mouse faces right
    level_range: np.ndarray  # later levels are drawn from the first of these two, up to the second
    backgrounds: bool


def fields(state: bytearray) -> Fields:
    """Find the maze in a state that ProcGen wrote."""
    if not state.startswith(_HEADER):
        raise InputError("the maze editor needs a game of maze, from ProcGen 0.10.7")

    def word(offset: int) -> int:
        return struct.unpack_from("<i", state, offset)[0]

    mouse = entities_offset(state, len(_HEADER))
    cells = word(mouse - 8)
    return Fields(
        np.frombuffer(state, "<i4", cells, len(state) - 4 * (cells + _TAIL)).reshape(math.isqrt(cells), -1),
        np.frombuffer(state, "<f4", 2, mouse),
        np.frombuffer(state, "<i4", 1, mouse + 4 * _REFLECTED),
        np.frombuffer(state, "<i4", 2, len(_HEADER) + 4 * _LEVEL_RANGE),
        bool(word(len(_HEADER) + 4 * _BACKGROUNDS)),
    )


def entities_offset(state: bytearray, header: int) -> int:
    """Where any game's entities begin, after the grid's length and their number."""
    return _generators(state, header).stop + 4 * _EPISODE + 8


def without_generators(state: bytearray) -> bytearray:
    """A state that leaves a game's random generators as they are. Parsing them takes half the time of setting one."""
    span = _generators(state, len(_HEADER))
    return state[: span.start] + 2 * struct.pack("<ii", 1, 0) + state[span.stop :]


def _generators(state: bytearray, header: int) -> slice:
    start = stop = header + 4 * _OPTIONS
    for _ in range(2):  # a generator is a flag, a length and that many characters
        stop += 8 + struct.unpack_from("<i", state, stop + 4)[0]
    return slice(start, stop)
