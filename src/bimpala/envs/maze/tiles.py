"""Drawing mazes without backgrounds, many at once, from ProcGen's own pixels.

A pixel's colour depends only on what is in the cells that cover it: one cell or, where ProcGen's tiles overlap, two or
four. So a frame is a lookup in tiles.npz, which scripts/maze_tiles.py makes and tiles.txt credits.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt8

from bimpala.envs.maze.state import CONTENTS, WALL, WORLD_SIZES, Cells

_SIDE = 64
_OVERLAP = 0.03  # in cells; ProcGen widens each tile by 0.02, so that no gap opens between two
_COLOUR = np.dtype("V3")  # the three bytes of a pixel, which then move as one
_AT_ONCE = 256


class Patches:
    """How the cells of one size of world cover a frame.

    A patch is a rectangle of pixels that the same cells cover. A tile is a patch's pixels for some contents of those.

    Attributes:
        covers: For each patch, its four cells, which need not differ.
        pixels: For each patch, its pixels.
        of_cell: For each cell, the patches that it covers.
    """

    def __init__(self, mode: str) -> None:
        self.world = world = WORLD_SIZES[mode]
        centres = (np.arange(_SIDE) + 0.5) * world / _SIDE
        lines = np.stack([centres - _OVERLAP, centres + _OVERLAP], axis=1).astype(int)
        rows = world - 1 - lines
        covers = (rows[:, None, :, None] * world + lines[None, :, None, :]).reshape(_SIDE**2, 4)
        self.covers, patch_of_pixel = np.unique(covers, axis=0, return_inverse=True)
        self.pixels = _members([np.flatnonzero(patch_of_pixel.ravel() == i) for i in range(len(self.covers))])
        self.of_cell = _members([np.flatnonzero((self.covers == cell).any(axis=1)) for cell in range(world**2)])

        # A cell that stands several times among a patch's four counts once, so most patches have only five tiles.
        distinct = np.array([[cell not in cover[:i] for i, cell in enumerate(cover)] for cover in self.covers.tolist()])
        self._digits = distinct * len(CONTENTS) ** (distinct.cumsum(axis=1) - 1)
        counts = len(CONTENTS) ** distinct.sum(axis=1)
        self._first_tile = counts.cumsum() - counts
        self.tile_count = int(counts.sum())

    def tiles(
        self, contents: UInt8[np.ndarray, "patch 4"], patches: Int[np.ndarray, " patch"]
    ) -> Int[np.ndarray, " patch"]:
        """The number of the tile that each patch shows, when its cells hold these contents."""
        return self._first_tile[patches] + np.einsum("pc,pc->p", contents, self._digits[patches])

    def all_tiles(self, cells: UInt8[np.ndarray, " cell"]) -> Int[np.ndarray, " patch"]:
        """The tiles of a whole maze."""
        return self.tiles(cells[self.covers], np.arange(len(self.covers)))


class Tiles:
    """The lookup for one size of world."""

    def __init__(self, mode: str) -> None:
        self._patches = Patches(mode)
        with np.load(Path(__file__).with_suffix(".npz")) as tables:
            self._colours = tables[mode].view(_COLOUR)[..., 0]
        self.walls = np.full(self._patches.world**2, WALL, np.uint8)
        self.blank = np.zeros((_SIDE, _SIDE, 3), np.uint8)
        patches = np.arange(len(self._patches.covers))
        self._paint(self.blank[None], self.walls[None], np.zeros_like(patches), patches)

    def repaint(
        self,
        frames: UInt8[np.ndarray, "maze 64 64 3"],
        before: UInt8[np.ndarray, "maze cell"],
        after: UInt8[np.ndarray, "maze cell"],
    ) -> None:
        """Make frames that show `before` show `after`. Only the cells that differ are drawn."""
        mazes, cells = np.divmod(np.flatnonzero(before != after), after.shape[1])
        changed = np.zeros((len(after), len(self._patches.covers)), bool)
        changed[mazes[:, None], self._patches.of_cell[cells]] = True
        self._paint(frames, after, *np.divmod(np.flatnonzero(changed), changed.shape[1]))

    def _paint(
        self,
        frames: UInt8[np.ndarray, "maze 64 64 3"],
        cells: UInt8[np.ndarray, "maze cell"],
        mazes: Int[np.ndarray, " patch"],
        patches: Int[np.ndarray, " patch"],
    ) -> None:
        tiles = self._patches.tiles(cells[mazes[:, None], self._patches.covers[patches]], patches)
        pixels = self._patches.pixels[patches] + _SIDE**2 * mazes[:, None]
        np.frombuffer(frames.data, _COLOUR).put(pixels, self._colours.take(tiles, axis=0))


def _members(groups: Sequence[np.ndarray]) -> Int[np.ndarray, "group member"]:
    """Groups as the rows of one array. A short one repeats its members."""
    return np.stack([np.resize(group, max(map(len, groups))) for group in groups])


tiles_of = functools.cache(Tiles)


class Canvas:
    """Frames that each keep showing one changing maze. Nothing else may write to them."""

    def __init__(self, mode: str, frames: UInt8[np.ndarray, "maze 64 64 3"]) -> None:
        self._tiles = tiles_of(mode)
        self._frames = frames
        self._frames[:] = self._tiles.blank
        self._shown = self._tiles.walls[None]

    def show(self, mazes: Sequence[Cells]) -> None:
        cells = np.frombuffer(b"".join(mazes), np.uint8).reshape(len(mazes), -1)
        self._tiles.repaint(self._frames, self._shown, cells)
        self._shown = cells


def draw_mazes(mode: str, mazes: Sequence[Cells]) -> UInt8[np.ndarray, "maze 64 64 3"]:
    frames = np.empty((len(mazes), _SIDE, _SIDE, 3), np.uint8)
    for start in range(0, len(mazes), _AT_ONCE):
        Canvas(mode, frames[start : start + _AT_ONCE]).show(mazes[start : start + _AT_ONCE])
    return frames
