"""ProcGen's 16 games. Everything is validated here, because ProcGen answers bad input by ending the process.

Each game is a ProcGen object of its own, which costs a few microseconds a step. In return one game can be reset
without stepping the others, and a run does not depend on how its games are spread over processes.
"""

import contextlib
import functools
import inspect
import io
import platform
import threading
import warnings
import zlib
from collections.abc import Container, Sequence
from importlib import metadata
from types import ModuleType
from typing import Any

import numpy as np

from bimpala.envs.actions import ACTION_NAMES, FOUR_MOVES
from bimpala.envs.actions import MOVES as MOVES
from bimpala.envs.base import Environment, Game
from bimpala.envs.level_lists import read_levels
from bimpala.errors import InputError, RunError, check_range, choice, first_line, integer
from bimpala.geometry import check_in_view

GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)
WORLD_SIZES = {"easy": 15, "hard": 25}  # of the maze, in cells
MAX_SEED = 2**31 - 1
TIMEOUTS = dict.fromkeys(GAMES, 1000) | {
    "bigfish": 6000,
    "bossfight": 4000,
    "leaper": 500,
    "maze": 500,
    "plunder": 4000,
}
_ONE_REWARD = ("coinrun", "heist", "jumper", "leaper", "maze", "ninja")  # of 10, at the end


class ProcGen(Environment):
    """A ProcGen game.

    Args:
        game: One of the 16 games.
        mode: easy or hard.
        start_level: The first level seed.
        num_levels: How many levels to draw from; 0 means all of them, from level 0.
        backgrounds: Whether to draw background pictures.
        four_moves: Offer only left, down, up and right, as actions 0 to 3, in place of ProcGen's 15.
        max_size: In the maze, the largest side, in cells; odd. A larger level stands for a smaller one.
        random_start: In the maze, start in an open cell drawn with the level's number, not in the bottom left corner.
        vary_start: With `random_start`, training draws a new start each time that it meets a level.
        min_size: In the maze, the smallest side, likewise.
        corner_share: In the maze, the share of levels with the cheese in the top-right corner. Each level's number
            decides whether it is one of them, and the others have their cheese elsewhere.
        without_levels: Levels never to draw: their numbers, or a file with a `level` column or one level a line.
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
    ) -> None:
        self.game, self.mode = choice("game", game, GAMES), choice("mode", mode, ("easy", "hard"))
        start_level = integer("start_level", start_level, 0, MAX_SEED - 1)
        num_levels = integer("num_levels", num_levels, 0, MAX_SEED - start_level)
        if start_level and not num_levels:
            raise InputError("start_level needs num_levels: with num_levels 0, ProcGen draws from every level")
        if self.game != "maze" and (random_start or {min_size, max_size, corner_share} != {None}):
            raise InputError(f"sizes, random_start and corner_share are options of the maze, not of {self.game}")
        check_range("corner_share", corner_share or 0, 0, 1)
        self.corner_share = None if corner_share is None else float(corner_share)
        self.without_levels = None if without_levels is None else read_levels(without_levels, MAX_SEED - 1)
        if self.without_levels and num_levels:
            inside = sum(start_level <= level < start_level + num_levels for level in self.without_levels)
            if inside in (0, num_levels):
                span = f"levels {start_level:,} to {start_level + num_levels - 1:,}"
                raise InputError(
                    f"without_levels must name some of the {span}, but it names {'all' if inside else 'none'}"
                )
        largest = WORLD_SIZES[self.mode]
        for name, size in (("max_size", max_size), ("min_size", min_size)):
            if size is not None and size not in range(3, largest + 1, 2):
                raise InputError(f"{name} must be odd and between 3 and {largest}, not {size}")
            largest = int(size or largest)
        if vary_start and not random_start:
            raise InputError("vary_start needs random_start")
        self.min_size, self.vary_start = min_size and int(min_size), vary_start
        self.start_level, self.num_levels, self.backgrounds = start_level, num_levels, backgrounds
        self.four_moves, self.max_size, self.random_start = four_moves, max_size and int(max_size), random_start
        if four_moves:
            self.actions = len(FOUR_MOVES)
        if not self.subclass:
            self.timeout = TIMEOUTS[self.game]
            self.return_limits = (-np.inf if self.game == "fruitbot" else 0, 10 if self.game in _ONE_REWARD else np.inf)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of ProcGen's own constructor."""
        return {name: getattr(self, name) for name in inspect.signature(ProcGen).parameters}

    @property
    def subclass(self) -> str | None:
        """This class's name if it makes its own games, for which plain ProcGen's may not stand in."""
        own = any(getattr(type(self), name) is not getattr(ProcGen, name) for name in ("make", "make_level", "_game"))
        return type(self).__name__ if own else None

    @staticmethod
    def warn_of_subclass(name: str | None) -> None:
        if name:
            words = f"this agent was trained in {name}, a subclass of ProcGen, but plays in plain ProcGen here"
            warnings.warn(f"{words}: in Python, pass yours as `env`", stacklevel=3)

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
        """The environment that an agent was trained in, with all its levels; or the like of it in another game."""
        origin = getattr(agent, "origin", None)
        if origin is None or (game or origin.game) is None:
            raise InputError("this agent was not trained on a ProcGen game, so it needs an environment: pass `env`")
        game = choice("game", game or origin.game, GAMES)
        if cls is ProcGen:
            cls.warn_of_subclass(getattr(origin, "subclass", None))
        names = ["backgrounds", "four_moves", *(["min_size", "max_size", "random_start"] if game == "maze" else [])]
        # Only what differs from the default, which a subclass's constructor need not know of.
        options = {name: getattr(origin, name) for name in names if name == "backgrounds" or getattr(origin, name)}
        if game == "maze" and getattr(origin, "corner_share", None) is not None:
            options["corner_share"] = origin.corner_share
        return cls(game, mode=mode or origin.mode, **options)

    def make(self, seed: int) -> "ProcGenGame":
        check_range("seed", seed, 0, MAX_SEED)
        return self._game(seed, self.start_level, self.num_levels, frozenset(self.without_levels or ()))

    def make_level(self, level: int) -> "ProcGenGame":
        check_range("level", level, 0, MAX_SEED - 1)
        return self._game(None, level, 1, ())

    def _game(self, seed: int | None, start_level: int, num_levels: int, without: Container[int]) -> "ProcGenGame":
        from bimpala.envs.maze_levels import MazeGame

        edited = self.min_size or self.max_size or self.random_start or self.corner_share is not None
        return (MazeGame if edited else ProcGenGame)(self, seed, start_level, num_levels, without)

    def facts(self, levels: Sequence[int]) -> dict[str, list[Any]]:
        """In the maze: `cheese_in_corner`, `size`, the cheese's cell and, if it is fixed, the mouse's start."""
        from bimpala.envs.maze_levels import maze_facts

        return maze_facts(self, levels) if self.game == "maze" and not self.subclass else {}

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


class ProcGenGame(Game):
    """One game. `raw` is ProcGen's own object; after changing it, call `observe`.

    Attributes:
        source: The level of plain ProcGen that `frame` shows. It is `level`, unless the maze has a largest size.
    """

    _kind = b""  # tells a subclass's states from these

    def __init__(
        self, env: ProcGen, seed: int | None, start_level: int, num_levels: int, without: Container[int]
    ) -> None:
        self._skipped = without
        self._keys = np.array(FOUR_MOVES if env.four_moves else range(len(ACTION_NAMES)))[:, None]
        self.game, self._name, self.actions = env.game, env.game.encode(), len(self._keys)
        self.raw = _library()[0].ProcgenGym3Env(
            1,
            env.game,
            distribution_mode=env.mode,
            use_backgrounds=bool(env.backgrounds),
            rand_seed=int(seed or 0),
            start_level=int(start_level),
            num_levels=int(num_levels),
            num_threads=0,
        )
        # cffi looks a function up under a lock. If the garbage collector closed this game while that lock was held
        # for another, looking this one up then would deadlock.
        _ = self.raw._c_lib.libenv_close
        self.observe()
        if env.game == "miner":
            # Miner counts its diamonds only after a step, so a new game takes a first step onto the exit for a win.
            state = self.raw_state()
            state[-8:-4] = (1).to_bytes(4, "little")  # the count is the last word before the end mark
            self.set_raw_state(state)
        self._skip()

    @property
    def level(self) -> int:  # type: ignore[override]
        return self.source

    def observe(self) -> tuple[float, bool, bool]:
        reward, observation, first = self.raw.observe()
        self.frame = observation["rgb"][0]
        if first[0]:
            info = self.raw.get_info()[0]
            self.source = int(info["level_seed"])
            return float(reward[0]), True, bool(info["prev_level_complete"])
        return float(reward[0]), False, False

    def step(self, action: int) -> tuple[float, bool, bool]:
        if not 0 <= action < self.actions:
            raise InputError(f"an action must be between 0 and {self.actions - 1}, not {action}")
        self.raw.act(self._keys[action])
        outcome = self.observe()
        self._skip()
        return outcome

    def reset(self) -> None:
        self.raw.act(np.array([-1]))
        self.observe()
        self._skip()

    def _skip(self) -> None:
        while self.source in self._skipped:
            self.raw.act(np.array([-1]))
            self.observe()

    def get_state(self) -> bytes:
        state = self._pack()
        return self._seal(state) + state

    def set_state(self, state: bytes) -> None:
        if state[:4] != self._seal(state[4:]):
            raise InputError(f"this is not a saved state of {self._name.decode()}, or it is damaged")
        self._unpack(state[4:])

    def raw_state(self) -> bytearray:
        """The state as ProcGen writes it."""
        buffer = _state_buffer(self.raw._ffi, threading.get_ident())
        return bytearray(self.raw._ffi.buffer(buffer, self.raw.call_c_func("get_state", 0, buffer, len(buffer))))

    def set_raw_state(self, state: bytes | bytearray) -> None:
        """Nothing is checked: bad bytes end the process."""
        self.raw.set_state([bytes(state)])
        self.observe()

    def _pack(self) -> bytes:
        return bytes(self.raw_state())

    def _unpack(self, state: bytes) -> None:
        self.set_raw_state(state)
        self.source = int(self.raw.get_info()[0]["level_seed"])

    def _seal(self, state: bytes) -> bytes:
        return zlib.crc32(self._kind + self._name + state).to_bytes(4, "little")


@functools.lru_cache(8)
def _state_buffer(ffi: Any, thread: int) -> Any:
    """As large as ProcGen's own, which it clears anew for each state, at the cost of a step."""
    return ffi.new("char[]", 2**20)


@functools.cache
def package() -> str:
    """The name and version of the installed ProcGen. Two packages provide it, and they draw some games differently."""
    found = (each for name in ("procgen", "procgen-mirror") for each in metadata.distributions(name=name))
    return " and ".join(dict.fromkeys(f"{each.name} {each.version}" for each in found)) or "a procgen without metadata"


def import_quietly(name: str) -> ModuleType:
    """Import a module without the notice that `gym` prints, about which users can do nothing."""
    with contextlib.redirect_stderr(io.StringIO()):
        return __import__(name)


@functools.cache
def _library() -> tuple[ModuleType, object]:
    """ProcGen, and one game kept alive: without any, the library unloads and takes seconds to load again."""
    try:
        procgen = import_quietly("procgen")
        return procgen, procgen.ProcgenGym3Env(1, "maze", distribution_mode="easy", rand_seed=0, num_threads=0)
    except ImportError as error:
        name = "procgen" if platform.python_version_tuple()[1] == "10" else "procgen-mirror"
        raise RunError(f"ProcGen is not installed (it needs x86-64): pip install {name}==0.10.7") from error
    except OSError as error:
        raise RunError(f"ProcGen cannot load ({first_line(error)}): apt-get install libgl1 libglib2.0-0") from error
