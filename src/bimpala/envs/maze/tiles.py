"""Drawing mazes without backgrounds, many at once, from ProcGen's own pixels.

A pixel's colour depends only on what is in the cells that cover it: one cell or, where ProcGen's tiles overlap, two or
four. So a frame is a lookup. The table fills as it is used: ProcGen draws any maze that has a pixel not seen before.
"""

import functools
import threading
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt8

from bimpala.envs.maze import state
from bimpala.envs.maze.state import CONTENTS, WALL, WORLD_SIZES, Cells
from bimpala.envs.procgen_game import ProcGenGame, Rules

_SIDE = 64
_OVERLAP = 0.03  # in cells; ProcGen widens each tile by 0.02, so that no gap opens between two
_COLOUR = np.dtype("V3")  # the three bytes of a pixel, which then move as one
_AT_ONCE = 256


class Tiles:
    """The lookup for one size of world.

    A patch is a rectangle of pixels that the same cells cover. A tile is a patch's pixels for some contents of those.
    """

    def __init__(self, mode: str) -> None:
        world = WORLD_SIZES[mode]
        centres = (np.arange(_SIDE) + 0.5) * world / _SIDE
        lines = np.stack([centres - _OVERLAP, centres + _OVERLAP], axis=1).astype(int)
        rows = world - 1 - lines
        covers = (rows[:, None, :, None] * world + lines[None, :, None, :]).reshape(_SIDE**2, 4)
        self._covers, patch_of_pixel = np.unique(covers, axis=0, return_inverse=True)
        self._pixels = _members([np.flatnonzero(patch_of_pixel.ravel() == i) for i in range(len(self._covers))])
        self._patches = _members([np.flatnonzero((self._covers == cell).any(axis=1)) for cell in range(world**2)])

        # A cell that stands several times among a patch's four counts once, so most patches have only five tiles.
        distinct = np.array(
            [[cell not in cover[:i] for i, cell in enumerate(cover)] for cover in self._covers.tolist()]
        )
        self._digits = distinct * len(CONTENTS) ** (distinct.cumsum(axis=1) - 1)
        counts = len(CONTENTS) ** distinct.sum(axis=1)
        self._first_tile = counts.cumsum() - counts
        self._colours = np.zeros((counts.sum(), self._pixels.shape[1]), _COLOUR)
        self._known = np.zeros(counts.sum(), bool)

        self._lock = threading.Lock()
        self._game = ProcGenGame(Rules("maze", mode, backgrounds=False), 0)
        self._state = self._game.raw_state()
        self.walls = np.full(world**2, WALL, np.uint8)
        for mouse in (0, -1):  # a maze has a mouse, so it takes two to show every wall
            cells = self.walls.copy()
            cells[mouse] = state.MOUSE_LEFT
            self._learn(cells)
        self.blank = np.zeros((_SIDE, _SIDE, 3), np.uint8)
        patches = np.arange(len(self._covers))
        self._paint(self.blank[None], self.walls[None], np.zeros_like(patches), patches)

    def repaint(
        self,
        frames: UInt8[np.ndarray, "maze 64 64 3"],
        before: UInt8[np.ndarray, "maze cell"],
        after: UInt8[np.ndarray, "maze cell"],
    ) -> None:
        """Make frames that show `before` show `after`. Only the cells that differ are drawn."""
        mazes, cells = np.divmod(np.flatnonzero(before != after), after.shape[1])
        changed = np.zeros((len(after), len(self._covers)), bool)
        changed[mazes[:, None], self._patches[cells]] = True
        self._paint(frames, after, *np.divmod(np.flatnonzero(changed), changed.shape[1]))

    def _paint(
        self,
        frames: UInt8[np.ndarray, "maze 64 64 3"],
        cells: UInt8[np.ndarray, "maze cell"],
        mazes: Int[np.ndarray, " patch"],
        patches: Int[np.ndarray, " patch"],
    ) -> None:
        tiles = self._tiles(cells[mazes[:, None], self._covers[patches]], patches)
        while not (known := self._known[tiles]).all():
            self._learn(cells[mazes[known.argmin()]])
        pixels = self._pixels[patches] + _SIDE**2 * mazes[:, None]
        np.frombuffer(frames.data, _COLOUR).put(pixels, self._colours.take(tiles, axis=0))

    def _tiles(self, contents: UInt8[np.ndarray, "patch 4"], patches: Int[np.ndarray, " patch"]) -> np.ndarray:
        return self._first_tile[patches] + np.einsum("pc,pc->p", contents, self._digits[patches])

    def _learn(self, cells: UInt8[np.ndarray, " cell"]) -> None:
        tiles = self._tiles(cells[self._covers], np.arange(len(self._covers)))
        with self._lock:
            state.write(self._game, cells.tobytes(), self._state)
            self._colours[tiles] = np.frombuffer(self._game.frame.tobytes(), _COLOUR)[self._pixels]
            self._known[tiles] = True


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
