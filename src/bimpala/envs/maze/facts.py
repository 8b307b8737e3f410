"""What can be said of a level of the maze, for many levels at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt8

from bimpala.display.progress import progress
from bimpala.envs.maze.layouts import Layouts
from bimpala.envs.maze.state import CHEESE, MOUSE_LEFT, WALL, WORLD_SIZES

#: Facts that differ from episode to episode where the start varies.
OF_THE_START = ("distance", "mouse_x", "mouse_y")
_AT_ONCE = 2048


def maze_facts(layouts: Layouts, levels: Sequence[int]) -> dict[str, list[Any]]:
    world = WORLD_SIZES[layouts.mode]
    margin = (world - (layouts.max_size or world)) // 2
    columns: dict[str, list[Any]] = {}
    with progress(None, "describing levels", total=len(levels), unit="level") as bar:
        for start in range(0, max(len(levels), 1), _AT_ONCE):
            some = [layouts.cells(int(level)) for level in levels[start : start + _AT_ONCE]]
            cells = np.frombuffer(b"".join(some), np.uint8).reshape(len(some), world, world)
            inside = cells[:, margin : world - margin, margin : world - margin]
            for name, column in _facts(np.ascontiguousarray(inside.transpose(1, 2, 0)), margin).items():
                columns.setdefault(name, []).extend(column.tolist())
            bar.update(len(some))
    return columns


def _facts(cells: UInt8[np.ndarray, "y x level"], margin: int) -> dict[str, np.ndarray]:
    floor = cells != WALL
    exits = _neighbours(floor) * floor
    size = floor.any(axis=0).sum(axis=0)
    corner = (len(cells) + size) // 2 - 1
    levels = np.arange(cells.shape[2])
    cheese_y, cheese_x = _place(cells == CHEESE)
    mouse_y, mouse_x = _place(cells == MOUSE_LEFT)
    distances = _distances(floor, cells == CHEESE)
    return {
        "cheese_in_corner": (cheese_x == corner) & (cheese_y == corner),
        "size": size,
        "cheese_x": margin + cheese_x,
        "cheese_y": margin + cheese_y,
        "distance": distances[mouse_y, mouse_x, levels],
        "mouse_x": margin + mouse_x,
        "mouse_y": margin + mouse_y,
        "dead_ends": (exits == 1).sum(axis=(0, 1)),
        "junctions": (exits > 2).sum(axis=(0, 1)),
        "cheese_exits": exits[cheese_y, cheese_x, levels].astype(int),
        "longest_way": distances.max(axis=(0, 1)),
    }


def _place(marked: Bool[np.ndarray, "y x level"]) -> tuple[Int[np.ndarray, " level"], Int[np.ndarray, " level"]]:
    return marked.any(axis=1).argmax(axis=0), marked.any(axis=0).argmax(axis=0)


def _neighbours(marked: Bool[np.ndarray, "y x level"]) -> UInt8[np.ndarray, "y x level"]:
    """How many of the four cells beside each are marked."""
    padded = np.pad(marked, [(1, 1), (1, 1), (0, 0)]).view(np.uint8)
    return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]


def _distances(
    floor: Bool[np.ndarray, "y x level"], goal: Bool[np.ndarray, "y x level"]
) -> Int[np.ndarray, "y x level"]:
    """The fewest steps from each open cell to the goal, which all of them can reach."""
    distances = np.zeros(floor.shape, np.int16)
    waiting = floor & ~goal
    while waiting.any():
        distances += waiting
        waiting &= _neighbours(floor & ~waiting) == 0
    return distances.astype(int)
