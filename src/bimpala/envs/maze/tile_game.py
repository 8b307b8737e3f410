"""The maze without backgrounds, played without ProcGen: the same levels, frames, rewards and ends, bit for bit."""

import functools
import struct
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from bimpala.envs import procgen_state
from bimpala.envs.actions import MOVES
from bimpala.envs.base import Frame, Game
from bimpala.envs.levels import MAX_SEED, Draws
from bimpala.envs.maze import state
from bimpala.envs.maze.layouts import Layouts, Twister
from bimpala.envs.maze.state import CHEESE, MOUSE_LEFT, MOUSE_RIGHT, OPEN, STEPS, WALL, WORLD_SIZES, Cells
from bimpala.envs.maze.tiles import draw_mazes
from bimpala.envs.procgen_game import ChosenState, Rules, sealed, unsealed
from bimpala.errors import InputError

REWARD = 10.0
TIMEOUT = 500
_SEAL = "tiled maze"
_PLACE = struct.Struct("<6q")  # the three numbers of a game's draws, the episodes begun, the level and its clock
_FACING = {"left": MOUSE_LEFT, "right": MOUSE_RIGHT}


class TileGame(Game):
    """Its frame is drawn only when it is asked for. It also opens the states that ProcGen's own games saved.

    Args:
        chosen: Whether its levels are those of `draws`, as in a `ChosenGame`, or come in ProcGen's own order.
        vary_start: Whether a level has a new random start each time that it is met.
    """

    game = "maze"
    cells: bytearray
    _mouse: int
    _clock: int
    _frame: Frame | None

    def __init__(
        self, rules: Rules, draws: Draws, layouts: Layouts, *, chosen: bool = True, vary_start: bool = False
    ) -> None:
        self.actions = len(rules.keys)
        self.mode = rules.mode
        self._moves = _moves(rules)
        self._layouts = layouts
        self._draws = draws
        self._twister = None if chosen else _procgens_twister(draws.seed)
        self._vary_start = vary_start
        self._begun = 0
        self.reset()

    @property
    def frame(self) -> Frame:
        if self._frame is None:
            self._frame = draw_mazes(self.mode, [self.cells])[0]
        return self._frame

    @frame.setter
    def frame(self, frame: Frame) -> None:
        self._frame = frame

    @property
    def source(self) -> int:
        """The level of plain ProcGen that this one is made from."""
        return self._layouts.source(self.level)

    def write(self, cells: Cells) -> None:
        """Show another maze. The level and its clock stay."""
        state.check_world(cells, WORLD_SIZES[self.mode])
        self.cells = bytearray(cells)
        self._mouse = state.mouse_in(cells)
        self._frame = None

    def frame_key(self) -> Hashable:
        return bytes(self.cells)

    def step(self, action: int) -> tuple[float, bool, bool]:
        if not 0 <= action < self.actions:
            raise InputError(f"an action must be between 0 and {self.actions - 1}, not {action}")
        targets, facing = self._moves[action]
        self._frame = None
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
        self._show(level, self._layouts.cells(level, visit), 0)

    def _show(self, level: int, cells: Cells, clock: int) -> None:
        self.write(cells)
        self.level = level
        self._clock = clock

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
        if (content := unsealed(_SEAL, saved)) is not None:
            self._open_own(content)
        elif (content := unsealed(self.game, saved)) is not None:
            self._open_procgens(bytearray(content))
        else:
            self._open_chosen(ChosenState.from_bytes(self.game, saved))

    def _open_own(self, content: bytes) -> None:
        end = _PLACE.size + len(self.cells)
        if len(content) - end not in (0, 4 * 625):
            raise InputError("this is a saved state of the maze in another mode")
        seed, first, count, self._begun, level, clock = _PLACE.unpack_from(content)
        self._draws = replace(self._draws, seed=seed, first=first, count=count)
        self._set_twister(np.frombuffer(content[end:], "<u4").tolist())
        self._show(level, content[_PLACE.size : end], clock)

    def _open_procgens(self, raw: bytearray) -> None:
        self._show(procgen_state.level(raw), state.read(raw), procgen_state.clock(raw))
        first, stop = procgen_state.level_range(raw).tolist()
        self._draws = replace(self._draws, first=first, count=stop - first)
        self._set_twister(procgen_state.level_generator(raw))

    def _open_chosen(self, saved: ChosenState) -> None:
        raw = bytearray(saved.written)
        self._show(saved.level(self._draws), state.read(raw), procgen_state.clock(raw))
        self._draws = saved.draws(self._draws)
        self._begun = saved.begun
        self._twister = None
        for action in saved.taken:
            self.step(action)

    def _set_twister(self, words: list[int]) -> None:
        if not words:
            self._twister = None
            return
        self._twister = self._twister or Twister()
        key = np.array(words[:-1], np.uint32)
        self._twister.generator.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": words[-1]}}


def _procgens_twister(seed: int) -> Twister:
    """The generator with which ProcGen draws the levels of a game that was made with this seed."""
    twister = Twister()
    twister.seed(seed)
    twister.seed(twister.numbers())  # ProcGen gives each game a seed of its own
    return twister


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
