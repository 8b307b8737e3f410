"""ProcGen's 16 games. Everything is validated here, because ProcGen answers bad input by ending the process.

Each game is a ProcGen object of its own, which costs a few microseconds a step. In return one game can be reset
without stepping the others, and a run does not depend on how its games are spread over processes.
"""

import contextlib
import functools
import io
import platform
import zlib
from importlib import metadata
from types import ModuleType
from typing import Any

import numpy as np

from bimpala.envs.base import Environment, Game
from bimpala.errors import InputError, RunError, check_range, choice, first_line

GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)
#: The actions that move the maze's mouse each way. In other games 0, 2, 6 and 8 are diagonals.
MOVES = {"left": (0, 1, 2), "down": (3,), "up": (5,), "right": (6, 7, 8)}
ACTION_NAMES = (
    *("left-down", "left", "left-up", "down", "none", "up", "right-down", "right", "right-up"),
    *("D", "A", "W", "S", "Q", "E"),
)
MAX_SEED = 2**31 - 1


class ProcGen(Environment):
    """A ProcGen game.

    Args:
        game: One of the 16 games.
        mode: easy or hard.
        start_level: The first level seed.
        num_levels: How many levels to draw from; 0 means all of them, from level 0.
        backgrounds: Whether to draw background pictures.
    """

    def __init__(
        self,
        game: str = "maze",
        *,
        mode: str = "easy",
        start_level: int = 0,
        num_levels: int = 0,
        backgrounds: bool = True,
    ) -> None:
        self.game, self.mode = choice("game", game, GAMES), choice("mode", mode, ("easy", "hard"))
        check_range("start_level", start_level, 0, MAX_SEED - 1)
        check_range("num_levels", num_levels, 0, MAX_SEED - start_level)
        if start_level and not num_levels:
            raise InputError("start_level needs num_levels: with num_levels 0, ProcGen draws from every level")
        self.start_level, self.num_levels, self.backgrounds = start_level, num_levels, backgrounds

    @classmethod
    def of(cls, agent: Any) -> "ProcGen":
        """The game that an agent was trained on, with all its levels."""
        origin = getattr(agent, "origin", None)
        if origin is None or origin.game is None:
            raise InputError("this agent was not trained on a ProcGen game, so it needs an environment: pass `env`")
        return cls(origin.game, mode=origin.mode, backgrounds=origin.backgrounds)

    def make(self, seed: int) -> "ProcGenGame":
        check_range("seed", seed, 0, MAX_SEED)
        return ProcGenGame(self, seed, self.start_level, self.num_levels)

    def make_level(self, level: int) -> "ProcGenGame":
        check_range("level", level, 0, MAX_SEED - 1)
        return ProcGenGame(self, 0, level, 1)

    def __repr__(self) -> str:
        return f"ProcGen({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class ProcGenGame(Game):
    """One game. `raw` is ProcGen's own object; after changing it, call `observe`."""

    def __init__(self, env: ProcGen, seed: int, start_level: int, num_levels: int) -> None:
        self._name = env.game.encode()
        self.raw = _library()[0].ProcgenGym3Env(
            1,
            env.game,
            distribution_mode=env.mode,
            use_backgrounds=bool(env.backgrounds),
            rand_seed=int(seed),
            start_level=int(start_level),
            num_levels=int(num_levels),
            num_threads=0,
        )
        # cffi looks a function up under a lock. If the garbage collector closed this game while that lock was held
        # for another, looking this one up then would deadlock.
        _ = self.raw._c_lib.libenv_close
        self.observe()

    def observe(self) -> tuple[float, bool, bool]:
        reward, observation, first = self.raw.observe()
        self.frame = observation["rgb"][0]
        if first[0]:
            info = self.raw.get_info()[0]
            self.level = int(info["level_seed"])
            return float(reward[0]), True, bool(info["prev_level_complete"])
        return float(reward[0]), False, False

    def step(self, action: int) -> tuple[float, bool, bool]:
        if not 0 <= action < len(ACTION_NAMES):
            raise InputError(f"an action must be between 0 and {len(ACTION_NAMES) - 1}, not {action}")
        self.raw.act(np.array([action]))
        return self.observe()

    def reset(self) -> None:
        self.raw.act(np.array([-1]))
        self.observe()

    def get_state(self) -> bytes:
        state = self.raw.get_state()[0]
        return self._seal(state) + state

    def set_state(self, state: bytes) -> None:
        if state[:4] != self._seal(state[4:]):
            raise InputError(f"this is not a saved state of {self._name.decode()}, or it is damaged")
        self.raw.set_state([state[4:]])
        self.observe()
        self.level = int(self.raw.get_info()[0]["level_seed"])

    def _seal(self, state: bytes) -> bytes:
        return zlib.crc32(self._name + state).to_bytes(4, "little")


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
