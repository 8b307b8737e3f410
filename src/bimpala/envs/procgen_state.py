"""What every game's saved state has in ProcGen 0.10.7. A state is a row of 4-byte words and counted strings:

version, name, 17 words of options, two random generators, 15 words of episode, the grid's length,
the number of entities, the entities, and what the game itself adds
"""

import struct

import numpy as np
from jaxtyping import Int

OPEN = 100  # a cell of the grid that holds nothing
_BACKGROUNDS = 4  # this and the next two: places among the options
_LEVEL_RANGE = 13
_OPTIONS = 17
_LEVEL = 5  # this and the next two: places among the words of the episode
_CLOCK = 13
_EPISODE = 15


def word(state: bytearray, offset: int) -> int:
    return struct.unpack_from("<i", state, offset)[0]


def has_backgrounds(state: bytearray) -> bool:
    return bool(word(state, _options(state) + 4 * _BACKGROUNDS))


def level_range(state: bytearray) -> Int[np.ndarray, " 2"]:
    """A writable view. Later levels are drawn from the first of these two, up to the second."""
    return np.frombuffer(state, "<i4", 2, _options(state) + 4 * _LEVEL_RANGE)


def level_generator(state: bytearray) -> list[int]:
    """The Mersenne Twister that draws those levels: its 624 words, and its place among them."""
    start = _generators(state).start
    return [int(number) for number in state[start + 8 : start + 8 + word(state, start + 4)].split()]


def level(state: bytearray) -> int:
    """The level that is being played."""
    return word(state, _generators(state).stop + 4 * _LEVEL)


def clock(state: bytearray) -> int:
    """The steps that the episode has had."""
    return word(state, _generators(state).stop + 4 * _CLOCK)


def entities_offset(state: bytearray) -> int:
    return _generators(state).stop + 4 * _EPISODE + 8


def without_generators(state: bytearray) -> bytearray:
    """A state that leaves a game's random generators as they are. Parsing them takes half the time of setting one."""
    span = _generators(state)
    return state[: span.start] + 2 * struct.pack("<ii", 1, 0) + state[span.stop :]


def _options(state: bytearray) -> int:
    return 8 + word(state, 4)


def _generators(state: bytearray) -> slice:
    start = stop = _options(state) + 4 * _OPTIONS
    for _ in range(2):  # a generator is a flag, a length and that many characters
        stop += 8 + word(state, stop + 4)
    return slice(start, stop)
