"""The maze without backgrounds, played without ProcGen: the same levels, frames, rewards and ends, bit for bit."""

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from jaxtyping import UInt8

from bimpala.envs import procgen_state
from bimpala.envs.actions import MOVES
from bimpala.envs.base import Environment, Frame, Game
from bimpala.envs.levels import MAX_SEED, Draws, Mix
from bimpala.envs.maze import state
from bimpala.envs.maze.editor import STEPS
from bimpala.envs.maze.layouts import Layouts, Twister
from bimpala.envs.maze.state import CHEESE, MOUSE_LEFT, MOUSE_RIGHT, OPEN, WALL, WORLD_SIZES
from bimpala.envs.maze.tiles import Canvas, draw_mazes
from bimpala.envs.procgen_game import ChosenGame, ProcGenGame, Rules, sealed, unsealed
from bimpala.errors import InputError, check_range

REWARD = 10.0
TIMEOUT = 500
_SEAL = "tiled maze"
_PLACE = struct.Struct("<6q")  # the three numbers of a game's draws, the episodes begun, the level and its clock
_FACING = {"left": MOUSE_LEFT, "right": MOUSE_RIGHT}


class TileMaze(Environment):
    """Stands in for `real`, whose levels it shares and whose saved states it opens.

    Args:
        first, count, mix: The levels of training.
        chosen: Whether we draw those, as `ChosenGame` does. Otherwise they come in ProcGen's own order.
    """

    def __init__(
        self,
        real: Environment,
        rules: Rules,
        layouts: Layouts,
        *,
        first: int,
        count: int,
        mix: Callable[[], Mix],
        chosen: bool,
        vary_start: bool,
    ) -> None:
        self.actions = len(rules.keys)
        self.layouts = layouts
        self.moves = _moves(rules)
        self._real = real
        self._first = first
        self._count = count
        self._mix = mix
        self._chosen = chosen
        self._vary_start = vary_start

    def make(self, seed: int) -> "TileGame":
        check_range("seed", seed, 0, MAX_SEED)
        twister = None
        if not self._chosen:
            twister = Twister()
            twister.seed(seed)
            twister.seed(twister.numbers())  # ProcGen gives each game a seed of its own
        return TileGame(self, Draws(int(seed), self._first, self._count, self._mix()), twister, self._vary_start)

    def make_level(self, level: int) -> "TileGame":
        check_range("level", level, 0, MAX_SEED - 1)
        return TileGame(self, Draws(0, int(level), 1), None, False)

    def painter(self, frames: UInt8[np.ndarray, "game 64 64 3"]) -> Callable[[Sequence[Game]], None]:
        canvas = Canvas(self.layouts.mode, frames)
        return lambda games: canvas.show([game.cells for game in cast(Sequence[TileGame], games)])

    @functools.cached_property
    def reader(self) -> ProcGenGame:
        """A game of ProcGen's, to open the states that such games saved."""
        return cast(ProcGenGame, self._real.make(0))


class TileGame(Game):
    """Its frame is drawn only when it is asked for."""

    cells: bytearray
    _mouse: int
    _clock: int

    def __init__(self, maze: TileMaze, draws: Draws, twister: Twister | None, vary_start: bool) -> None:
        self.actions = maze.actions
        self.mode = maze.layouts.mode
        self._maze = maze
        self._draws = draws
        self._twister = twister  # which draws the levels, if they come in ProcGen's own order
        self._vary_start = vary_start
        self._begun = 0
        self.reset()

    @property
    def frame(self) -> Frame:  # type: ignore[override]
        return draw_mazes(self.mode, [self.cells])[0]

    def frame_key(self) -> Hashable:
        return bytes(self.cells)

    def step(self, action: int) -> tuple[float, bool, bool]:
        if not 0 <= action < self.actions:
            raise InputError(f"an action must be between 0 and {self.actions - 1}, not {action}")
        targets, facing = self._maze.moves[action]
        cells = self.cells
        target = targets[self._mouse]
        if cells[target] == CHEESE:
            self.reset()
            return REWARD, True, True
        self._clock += 1
        if self._clock >= TIMEOUT:
            self.reset()
            return 0.0, True, False
        mouse = facing or cells[self._mouse]
        if cells[target] != WALL:
            cells[self._mouse] = OPEN
            self._mouse = target
        cells[self._mouse] = mouse
        return 0.0, False, False

    def reset(self) -> None:
        level = self._draws.level(self._begun) if self._twister is None else self._procgens_next(self._twister)
        self._begun += 1
        self._start(level)

    def begin(self, level: int) -> None:
        if self._twister is not None:
            self._twister.numbers()  # ProcGen draws one for any level that it begins
        self._start(level)

    def _start(self, level: int) -> None:
        visit = (self._draws.seed, self._begun) if self._vary_start else ()
        self._show(level, self._maze.layouts.cells(level, visit), 0)

    def _show(self, level: int, cells: bytearray, clock: int) -> None:
        self.level = level
        self.cells = cells
        self._clock = clock
        self._mouse = state.mouse_in(cells)

    def _procgens_next(self, twister: Twister) -> int:
        while True:
            level = self._draws.first + twister.numbers() % (self._draws.count or MAX_SEED)
            if level not in self._draws.mix.without:
                return level

    def get_state(self) -> bytes:
        draws = self._draws
        content = _PLACE.pack(draws.seed, draws.first, draws.count, self._begun, self.level, self._clock) + self.cells
        if self._twister is not None:
            twister = self._twister.generator.state["state"]
            content += np.append(twister["key"], twister["pos"]).astype("<u4").tobytes()
        return sealed(_SEAL, content)

    def set_state(self, saved: bytes) -> None:
        content = unsealed(_SEAL, saved)
        if content is None:
            self._maze.reader.set_state(saved)
            return self._copy(self._maze.reader)
        seed, first, count, self._begun, level, clock = _PLACE.unpack_from(content)
        end = _PLACE.size + len(self.cells)
        if len(content) - end not in (0, 4 * 625):
            raise InputError("this is a saved state of the maze in another mode")
        self._draws = replace(self._draws, seed=seed, first=first, count=count)
        self._set_twister(np.frombuffer(content[end:], "<u4").tolist())
        self._show(level, bytearray(content[_PLACE.size : end]), clock)

    def _copy(self, real: ProcGenGame) -> None:
        raw = real.raw_state()
        if isinstance(real, ChosenGame):
            self._draws = replace(real.draws, mix=self._draws.mix)
            self._begun = real.begun
            self._set_twister([])
        else:
            first, stop = procgen_state.level_range(raw).tolist()
            self._draws = replace(self._draws, first=first, count=stop - first)
            self._set_twister(procgen_state.level_generator(raw))
        self._show(real.level, state.read(raw), procgen_state.clock(raw))

    def _set_twister(self, words: list[int]) -> None:
        if not words:
            self._twister = None
            return
        self._twister = self._twister or Twister()
        key = np.array(words[:-1], np.uint32)
        self._twister.generator.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": words[-1]}}


@functools.cache
def _moves(rules: Rules) -> list[tuple[list[int], int | None]]:
    """For each action, where it leads from each cell if no wall is there, and the way that the mouse then faces."""
    world = WORLD_SIZES[rules.mode]
    y, x = np.divmod(np.arange(world**2), world)
    moves = []
    for key in rules.keys:
        move = next((move for move, keys in MOVES.items() if key in keys), "")
        dx, dy = STEPS.get(move, (0, 0))
        targets = (y + dy).clip(0, world - 1) * world + (x + dx).clip(0, world - 1)
        moves.append((targets.tolist(), _FACING.get(move)))
    return moves
