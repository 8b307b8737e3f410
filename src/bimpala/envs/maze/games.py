"""The maze with our options, played by ProcGen itself."""

from bimpala.envs.levels import Draws
from bimpala.envs.maze import state
from bimpala.envs.maze.layouts import Layouts
from bimpala.envs.procgen_game import ChosenGame, Rules


class MazeGame(ChosenGame):
    """ProcGen makes, draws and plays each maze. At its start, one edit places the mouse and the cheese."""

    def __init__(self, rules: Rules, draws: Draws, layouts: Layouts, vary_start: bool) -> None:
        self._layouts = layouts
        self._vary_start = vary_start
        super().__init__(rules, draws)

    def _source_of(self, level: int) -> int:
        return self._layouts.source(level)

    def _edit(self, raw: bytearray) -> None:
        visit = (self.draws.seed, self.begun) if self._vary_start else ()
        state.put(raw, self._layouts.cells(self.level, visit))
