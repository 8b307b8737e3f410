"""Reading and writing a maze in ProcGen's saved state.

The mouse is the first entity, and the state ends with the grid and three more words. Here a maze is its `Cells`:
one byte for each cell of the world, row by row, with y upward.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bimpala.envs import procgen_state
from bimpala.envs.procgen_game import ProcGenGame
from bimpala.errors import InputError

Cells = bytes | bytearray
OPEN, WALL, CHEESE, MOUSE_LEFT, MOUSE_RIGHT = CONTENTS = range(5)
WORLD_SIZES = {"easy": 15, "hard": 25}  # in cells
STEPS = {"left": (-1, 0), "down": (0, -1), "up": (0, 1), "right": (1, 0)}
_IN_GRID = np.array([procgen_state.OPEN, 51, 2, procgen_state.OPEN, procgen_state.OPEN])  # ProcGen's code for each
_HEADER = struct.pack("<ii4s", 0, 4, b"maze")
_REFLECTED = 15  # the word of an entity
_TAIL = 3


class _Views(NamedTuple):
    grid: Int[np.ndarray, " cell"]
    position: Float[np.ndarray, " 2"]  # the mouse's centre, (x, y)
    faces_right: Int[np.ndarray, " 1"]


def mouse_in(cells: Cells) -> int:
    return max(cells.find(MOUSE_LEFT), cells.find(MOUSE_RIGHT))


def check_world(cells: Cells, world: int) -> None:
    """Refuse a maze that does not fit a game whose world has this side."""
    if len(cells) != world**2:
        raise InputError(f"this maze's world is {math.isqrt(len(cells))} cells wide, but the game's is {world}")


def read(state: bytearray) -> bytearray:
    views = _views(state)
    cells = np.select([views.grid == _IN_GRID[WALL], views.grid == _IN_GRID[CHEESE]], [WALL, CHEESE], OPEN)
    x, y = views.position.astype(int)
    cells[y * math.isqrt(len(cells)) + x] = MOUSE_RIGHT if views.faces_right[0] else MOUSE_LEFT
    return bytearray(cells.astype(np.uint8))


def put(state: bytearray, cells: Cells) -> None:
    views = _views(state)
    world = math.isqrt(len(views.grid))
    check_world(cells, world)
    y, x = divmod(mouse_in(cells), world)
    views.grid[:] = _IN_GRID[np.frombuffer(cells, np.uint8)]
    views.position[:] = x + 0.5, y + 0.5
    views.faces_right[0] = MOUSE_RIGHT in cells


def write(game: ProcGenGame, cells: Cells, state: bytearray | None = None) -> None:
    """Put a maze into a running game. Give its `state` where that is known, since asking takes as long as two steps."""
    state = game.raw_state() if state is None else state
    put(state, cells)
    game.set_raw_state(procgen_state.without_generators(state))


def _views(state: bytearray) -> _Views:
    if not state.startswith(_HEADER):
        raise InputError("the maze editor needs a game of maze, from ProcGen 0.10.7")
    mouse = procgen_state.entities_offset(state)
    count = procgen_state.word(state, mouse - 8)
    return _Views(
        grid=np.frombuffer(state, "<i4", count, len(state) - 4 * (count + _TAIL)),
        position=np.frombuffer(state, "<f4", 2, mouse),
        faces_right=np.frombuffer(state, "<i4", 1, mouse + 4 * _REFLECTED),
    )
