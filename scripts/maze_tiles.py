"""Make the table of tiles from which the maze without backgrounds is drawn. It needs ProcGen.

python scripts/maze_tiles.py src/bimpala/envs/maze/tiles.npz
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from bimpala.envs.maze import state
from bimpala.envs.maze.state import CHEESE, CONTENTS, MOUSE_LEFT, WORLD_SIZES
from bimpala.envs.maze.tiles import Patches
from bimpala.envs.procgen_game import ProcGenGame, Rules

Grid = UInt8[np.ndarray, " cell"]


def grids_with_every_tile(patches: Patches, seed: int) -> Iterator[Grid]:
    """Random grids, which between them show each patch with all the contents that hold at most one mouse."""
    random = np.random.default_rng(seed)
    shown = np.zeros(patches.tile_count, bool)
    for patch, cover in enumerate(patches.covers):
        cells = np.unique(cover)
        for contents in itertools.product(CONTENTS, repeat=len(cells)):
            mice = sum(content >= MOUSE_LEFT for content in contents)
            if mice > 1:
                continue
            grid = random.integers(CHEESE + 1, size=patches.world**2, dtype=np.uint8)
            grid[cells] = contents
            if shown[patches.tiles(grid[cover][None], np.array([patch]))]:
                continue
            if not mice:  # ProcGen always draws one
                grid[random.choice(np.setdiff1d(np.arange(len(grid)), cells))] = MOUSE_LEFT
            shown[patches.all_tiles(grid)] = True
            yield grid


def drawn_by_procgen(mode: str, grids: Iterator[Grid]) -> Iterator[tuple[Grid, UInt8[np.ndarray, "64 64 3"]]]:
    game = ProcGenGame(Rules("maze", mode, backgrounds=False), 0)
    raw = game.raw_state()
    for grid in grids:
        state.write(game, grid.tobytes(), raw)
        yield grid, game.frame


def table(mode: str) -> UInt8[np.ndarray, "tile pixel 3"]:
    """The pixels of every tile. Those with two mice cannot occur, and stay black."""
    patches = Patches(mode)
    colours = np.zeros((patches.tile_count, patches.pixels.shape[1], 3), np.uint8)
    for grid, frame in drawn_by_procgen(mode, grids_with_every_tile(patches, seed=0)):
        colours[patches.all_tiles(grid)] = frame.reshape(-1, 3)[patches.pixels]
    return colours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the .npz file to write")
    out = parser.parse_args().out
    np.savez_compressed(out, **{mode: table(mode) for mode in WORLD_SIZES})
