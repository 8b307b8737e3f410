"""ProcGen's 16 games. Everything is validated here, because ProcGen answers bad input by ending the process."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import UInt8

from bimpala.envs.actions import FOUR_MOVES
from bimpala.envs.base import Environment, Game
from bimpala.envs.geometry import check_in_view
from bimpala.envs.infos import StepInfo
from bimpala.envs.levels import MAX_SEED, Draws
from bimpala.envs.maze.editor import Maze
from bimpala.envs.maze.facts import OF_THE_START, maze_facts
from bimpala.envs.maze.games import MazeGame
from bimpala.envs.maze.layouts import Layouts
from bimpala.envs.maze.state import WORLD_SIZES
from bimpala.envs.maze.step_facts import cells_of, with_maze_facts
from bimpala.envs.maze.tile_game import TIMEOUT, TileGame
from bimpala.envs.maze.tiles import Canvas
from bimpala.envs.mixing import Mixing
from bimpala.envs.procgen_game import ChosenGame, ProcGenGame, Rules
from bimpala.envs.procgen_library import package
from bimpala.envs.task import PROCGEN, Task, task_of
from bimpala.errors import InputError, check_range, choice, integer

GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)
TIMEOUTS = dict.fromkeys(GAMES, 1000) | {
    "bigfish": 6000,
    "bossfight": 4000,
    "leaper": 500,
    "maze": TIMEOUT,
    "plunder": 4000,
}
_ONE_REWARD = ("coinrun", "heist", "jumper", "leaper", "maze", "ninja")  # of 10, at the end


class ProcGen(Mixing, Environment):
    """A ProcGen game.

    Args:
        game: One of the 16 games.
        mode: easy or hard.
        start_level: The first level seed.
        num_levels: How many levels to draw from; 0 means all of them, from level 0.
        backgrounds: Whether to draw background pictures. Without them, the maze does not need ProcGen to be installed.
        four_moves: Offer only left, down, up and right, as actions 0 to 3, in place of ProcGen's 15.
        max_size: In the maze, the largest side, in cells; odd. A larger level stands for a smaller one.
        random_start: In the maze, start in an open cell drawn with the level's number, not in the bottom left corner.
        vary_start: With `random_start`, training draws a new start each time that it meets a level.
        min_size: In the maze, the smallest side, likewise.
        corner_share: In the maze, the share of levels with the cheese in the top-right corner. Each level's number
            decides whether it is one of them, and the others have their cheese elsewhere.
        without_levels: Levels never to draw: their numbers, or a file with a `level` column or one level a line.
        more_of: Levels to train on more often: a kind, such as "size >= 5", or levels as for `without_levels`.
        more_share: The share of episodes that is set aside for them.
    """

    def __init__(
        self,
        game: str = "maze",
        *,
        mode: str = "easy",
        start_level: int = 0,
        num_levels: int = 0,
        backgrounds: bool = True,
        four_moves: bool = False,
        max_size: int | None = None,
        random_start: bool = False,
        vary_start: bool = False,
        min_size: int | None = None,
        corner_share: float | None = None,
        without_levels: str | list[int] | None = None,
        more_of: str | list[int] | None = None,
        more_share: float = 0.5,
    ) -> None:
        self.game = choice("game", game, GAMES)
        self.mode = choice("mode", mode, ("easy", "hard"))
        start_level = integer("start_level", start_level, 0, MAX_SEED - 1)
        num_levels = integer("num_levels", num_levels, 0, MAX_SEED - start_level)
        if start_level and not num_levels:
            raise InputError("start_level needs num_levels: with num_levels 0, ProcGen draws from every level")
        if self.game != "maze" and (random_start or {min_size, max_size, corner_share} != {None}):
            raise InputError(f"sizes, random_start and corner_share are options of the maze, not of {self.game}")
        check_range("corner_share", corner_share or 0, 0, 1)
        self.corner_share = None if corner_share is None else float(corner_share)
        self.max_size = _side("max_size", max_size, WORLD_SIZES[self.mode])
        self.min_size = _side("min_size", min_size, self.max_size or WORLD_SIZES[self.mode])
        if vary_start and not random_start:
            raise InputError("vary_start needs random_start")
        self.random_start = random_start
        self.vary_start = vary_start
        self.start_level = start_level
        self.num_levels = num_levels
        self.backgrounds = backgrounds
        self.four_moves = four_moves
        if four_moves:
            self.actions = len(FOUR_MOVES)
        if not self.subclass:
            self.timeout = TIMEOUTS[self.game]
            self.return_limits = (-np.inf if self.game == "fruitbot" else 0, 10 if self.game in _ONE_REWARD else np.inf)
        self.read_mixing(without_levels, more_of, more_share, ProcGen)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of ProcGen's own constructor."""
        return {name: getattr(self, name) for name in inspect.signature(ProcGen).parameters}

    def as_task(self) -> Task:
        options = self.options
        if isinstance(self.more_of, str) and type(self).facts is not ProcGen.facts:
            options["more_of"] = list(self.level_mix.favoured)  # plain ProcGen lacks the facts that chose them
        return Task(PROCGEN, options, self.levels_in_training, self.subclass)

    @property
    def subclass(self) -> str | None:
        """This class's name if it makes its own games, for which plain ProcGen's may not stand in."""
        own = any(getattr(type(self), name) is not getattr(ProcGen, name) for name in ("make", "make_level", "_game"))
        return type(self).__name__ if own else None

    @property
    def _draws_own_levels(self) -> bool:
        return self.subclass is not None

    @property
    def maze_span(self) -> range:
        """The columns, and the rows, of the largest maze."""
        world = WORLD_SIZES[self.mode]
        margin = (world - (self.max_size or world)) // 2
        return range(margin, world - margin)

    def check_in_view(self, agent: Any) -> None:
        """Refuse an agent whose crop hides part of these mazes."""
        if self.game == "maze":
            check_in_view(agent, self.maze_span, WORLD_SIZES[self.mode])

    @classmethod
    def of(cls, agent: Any, *, game: str | None = None, mode: str | None = None) -> "ProcGen":
        """The environment that an agent was trained in, with all its levels; or the like of it in another game.

        Args:
            agent: An agent that remembers its task, as one from `bimpala.load` does.
            game: Another game to play, with the same actions and backgrounds.
            mode: easy or hard, in place of the mode of training.
        """
        task = task_of(agent) or Task(PROCGEN, {"game": None})
        if (game := game or task.game) is None:
            raise InputError("this agent names no task: choose a ProcGen game with --game, or pass `env` or --env")
        game = choice("game", game, GAMES)
        if cls is ProcGen and task.game and task.subclass:
            raise InputError(
                f"this agent was trained in {task.subclass}, your own subclass of ProcGen, and a stored file never "
                "imports your code: pass one as `env`, or with --env"
            )
        trained = ProcGen().options | (task.init_args if task.game else {})
        names = ["backgrounds", "four_moves"]
        if game == "maze":
            names += ["min_size", "max_size", "random_start", "corner_share"]
        return cls(game, mode=mode or trained["mode"], **{name: trained[name] for name in names})

    def make(self, seed: int) -> Game:
        check_range("seed", seed, 0, MAX_SEED)
        return self._game(Draws(int(seed), self.start_level, self.num_levels, self.level_mix), self.vary_start)

    def make_level(self, level: int) -> Game:
        check_range("level", level, 0, MAX_SEED - 1)
        return self._game(Draws(0, int(level), 1), vary_start=False)

    def _game(self, draws: Draws, vary_start: bool) -> Game:
        layouts = self._layouts
        chosen = layouts.edited or self.more_of is not None
        if self.tiled:
            # With one level to play, ProcGen's order of levels is not worth the seeding of its generator.
            return TileGame(self._rules, draws, layouts, chosen=chosen or draws.count == 1, vary_start=vary_start)
        if layouts.edited:
            return MazeGame(self._rules, draws, layouts, vary_start)
        if chosen:
            return ChosenGame(self._rules, draws)
        return ProcGenGame(self._rules, draws.first, draws.count, draws.seed, draws.mix.without)

    @property
    def tiled(self) -> bool:
        """Whether its games are our copy of the maze, which needs no ProcGen."""
        return self.game == "maze" and not self.backgrounds

    @property
    def drawn_by(self) -> str:
        """The package that draws its frames."""
        return "bimpala's tiles" if self.tiled else package()

    def painter(self, frames: UInt8[np.ndarray, "game 64 64 3"]) -> Callable[[Sequence[Game]], None]:
        if not self.tiled or self.subclass:
            return super().painter(frames)
        canvas = Canvas(self.mode, frames)
        return lambda games: canvas.show([game.cells for game in cast(Sequence[TileGame], games)])

    @property
    def _rules(self) -> Rules:
        return Rules(self.game, self.mode, self.backgrounds, self.four_moves)

    @property
    def _layouts(self) -> Layouts:
        return Layouts(self.mode, self.min_size, self.max_size, self.corner_share, bool(self.random_start))

    def maze(self, level: int) -> Maze:
        """A level of the maze as it begins."""
        if self.game != "maze" or self.subclass:
            return Maze.of(self.make_level(level))
        level = integer("level", level, 0, MAX_SEED - 1)
        return Maze.from_cells(self._layouts.cells(level), self._layouts.source(level), self.backgrounds)

    def facts(self, levels: Sequence[int]) -> dict[str, list[Any]]:
        """In the maze: its size and shape, where the cheese is and, if that is fixed, where the mouse starts."""
        if self.game != "maze" or self.subclass:
            return {}
        facts = maze_facts(self._layouts, levels)
        return {name: column for name, column in facts.items() if not (self.vary_start and name in OF_THE_START)}

    def gives_info(self) -> bool:
        return self.game == "maze" or super().gives_info()

    def step_with_info(self, game: Game, action: int) -> StepInfo:
        if self.game != "maze" or not isinstance(game, TileGame | ProcGenGame):
            return super().step_with_info(game, action)
        cells = cells_of(game)
        step = super().step_with_info(game, action)
        key = FOUR_MOVES[action] if self.four_moves else action
        return with_maze_facts(step, key, cells, None if step.ended else cells_of(game))

    def contents(self, levels: Sequence[int]) -> list[int] | None:
        """For each level of the maze, a signed 64-bit hash of its walls and cheese, whatever its mouse or background.

        Small mazes recur under many level numbers, and this tells which are the same. None in any other game.
        """
        if self.game != "maze" or self.subclass:
            return None
        layouts = self._layouts
        return [layouts.content(int(level)) for level in levels]

    @property
    def variant(self) -> list[str]:
        """In words, what sets the task apart from the plain game in easy mode."""
        options = {
            self.mode: self.mode != "easy",
            f"from {self.min_size}×{self.min_size}": self.min_size,
            f"up to {self.max_size}×{self.max_size}": self.max_size,
            "random start": self.random_start,
            "four moves": self.four_moves,
            f"{self.corner_share or 0:.0%} with the cheese in the corner": self.corner_share is not None,
        }
        return [words for words, on in options.items() if on]

    @property
    def title(self) -> str:
        """The task in words."""
        return f"{self.game} ({', '.join(dict.fromkeys([self.mode, *self.variant]))})"

    def __repr__(self) -> str:
        return f"ProcGen({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"


def _side(name: str, size: int | None, largest: int) -> int | None:
    if size is None:
        return None
    if size not in range(3, largest + 1, 2):
        raise InputError(f"{name} must be odd and between 3 and {largest}, not {size}")
    return int(size)
