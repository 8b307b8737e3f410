"""A pixel map in a maze's words: how much of it lies on the mouse, the cheese and the path between them."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from bimpala.envs.geometry import Geometry
from bimpala.envs.maze import Cell, Maze


@dataclass(frozen=True)
class Region:
    """Part of a frame.

    Attributes:
        score: The sum of the map over it.
        share: Its part of the map's total size, Σ|pixel|.
        area: Its part of the pixels that the agent sees.
    """

    score: float
    share: float
    area: float


def regions(pixels: Float[Tensor, "64 64"], maze: Maze, geometry: Geometry) -> dict[str, Region]:
    """Five regions that together cover the frame. A pixel belongs to the cell under its centre."""
    path = set(maze.path() or []) - {maze.mouse, maze.cheese}
    cheese = set() if maze.cheese is None else {maze.cheese}
    cells = {"mouse": {maze.mouse}, "cheese": cheese, "path": path}
    cells["other floor"] = set(maze.floor) - path - cheese - {maze.mouse}
    masks = {name: _mask(own, maze.size) for name, own in cells.items()}
    masks["walls"] = ~_mask(set(maze.floor), maze.size)
    seen = slice(geometry.margin, 64 - geometry.margin)
    values = pixels.numpy()
    total = np.abs(values).sum() or 1
    return {
        name: Region(float(values[on].sum()), float(np.abs(values[on]).sum() / total), float(on[seen, seen].mean()))
        for name, on in masks.items()
    }


def place_in_words(centre: tuple[float, float], maze: Maze) -> str:
    """Where a pixel (column, row) lies, in cells from the mouse or the cheese, whichever is nearer.

    >>> maze = Maze.from_text("M...C")
    >>> place_in_words((23, 31), maze), place_in_words((36, 27), maze)
    ('on the mouse', '1 left, 1 up of the cheese')
    """
    x, y = maze.cell_at(min(round(centre[1]), 63), min(round(centre[0]), 63))
    things = {"mouse": maze.mouse, "cheese": maze.cheese}
    offsets = {name: (x - cell[0], y - cell[1]) for name, cell in things.items() if cell is not None}
    name = min(offsets, key=lambda name: np.hypot(*offsets[name]))
    across, up = offsets[name]
    ways = [(across, "right" if across > 0 else "left"), (up, "up" if up > 0 else "down")]
    steps = ", ".join(f"{abs(count)} {way}" for count, way in ways if count)
    return f"{steps} of the {name}" if steps else f"on the {name}"


def _mask(cells: set[Cell], size: int) -> Bool[np.ndarray, "64 64"]:
    grid = np.zeros((size, size), bool)
    for x, y in cells:
        grid[size - 1 - y, x] = True
    lines = ((np.arange(64) + 0.5) * size / 64).astype(int)
    return grid[np.ix_(lines, lines)]
