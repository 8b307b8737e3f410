"""ProcGen's maze: its levels, an editor, and a copy of the game that is drawn from ProcGen's own tiles."""

from bimpala.envs.maze.editor import Cell as Cell
from bimpala.envs.maze.editor import Maze, render
from bimpala.envs.maze.editor import check_cell as check_cell
from bimpala.envs.maze.editor import landmarks_along as landmarks_along
from bimpala.envs.maze.state import STEPS as STEPS

__all__ = ["Maze", "render"]
