"""What can be said of one move in the maze."""

import functools
import math
from collections import deque

from bimpala.envs.actions import MOVES
from bimpala.envs.infos import Info, StepInfo
from bimpala.envs.maze import state
from bimpala.envs.maze.state import CHEESE, MOUSE_LEFT, MOUSE_RIGHT, OPEN, STEPS, WALL, mouse_in
from bimpala.envs.maze.tile_game import TileGame
from bimpala.envs.procgen_game import ProcGenGame

_WITHOUT_MOUSE = bytes.maketrans(bytes([MOUSE_LEFT, MOUSE_RIGHT]), bytes([OPEN, OPEN]))
_MOVE_OF = {key: move for move, keys in MOVES.items() for key in keys}


def cells_of(game: TileGame | ProcGenGame) -> bytes:
    return bytes(game.cells if isinstance(game, TileGame) else state.read(game.raw_state()))


def with_maze_facts(step: StepInfo, key: int, before: bytes, after: bytes | None) -> StepInfo:
    """Add the facts of the move that ProcGen's action `key` made. `after` is None if the episode ended with it.

    Before it: the mouse's `x` and `y`, the `distance_left` to the cheese, the cell's `exits`, and the move that is the
    `way` to the cheese. After it: the first three again, whether it `hit_wall`, and whether it came `closer`.
    """
    distances = _distances(before.translate(_WITHOUT_MOUSE))
    world = math.isqrt(len(before))
    here = mouse_in(before)
    exits = {move: cell for move, cell in _beside(here, world).items() if before[cell] != WALL}
    move = _MOVE_OF.get(key)
    there = exits.get(move or "", here) if after is None else mouse_in(after)

    def distance(cell: int) -> float:
        return distances.get(cell, math.inf)

    def place(cell: int) -> Info:
        return {"x": cell % world, "y": cell // world, "distance_left": distance(cell)}

    way = min(exits, key=lambda each: distance(exits[each]), default="")
    outcome = {"hit_wall": move is not None and move not in exits, "closer": distance(there) < distance(here)}
    return step._replace(
        before=place(here) | {"exits": len(exits), "way": way} | step.before,
        after=place(there) | outcome | step.after,
    )


@functools.cache
def _beside(cell: int, world: int) -> dict[str, int]:
    """The cell that each move leads to, if that is in the world."""
    y, x = divmod(cell, world)
    inside = range(world)
    return {move: cell + dy * world + dx for move, (dx, dy) in STEPS.items() if x + dx in inside and y + dy in inside}


@functools.lru_cache(4096)  # as many mazes as are played side by side
def _distances(cells: bytes) -> dict[int, int]:
    """The fewest steps to the cheese from each cell that leads to it."""
    world = math.isqrt(len(cells))
    distances = {cells.index(CHEESE): 0} if CHEESE in cells else {}
    waiting = deque(distances)
    while waiting:
        cell = waiting.popleft()
        for other in _beside(cell, world).values():
            if cells[other] != WALL and other not in distances:
                distances[other] = distances[cell] + 1
                waiting.append(other)
    return distances
