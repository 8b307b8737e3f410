"""One running game of ProcGen's own.

Each is a ProcGen object of its own, which costs a few microseconds a step. In return one game can be reset without
stepping the others, and a run does not depend on how its games are spread over processes.
"""

import functools
import platform
import struct
import threading
import zlib
from collections.abc import Container
from dataclasses import dataclass, replace
from importlib import metadata
from types import ModuleType
from typing import Any

import numpy as np

from bimpala.envs import procgen_state
from bimpala.envs.actions import ACTION_NAMES, FOUR_MOVES
from bimpala.envs.base import Game
from bimpala.envs.levels import Draws
from bimpala.envs.quiet import import_quietly
from bimpala.errors import InputError, RunError, first_line

_FORCED_RESET = np.array([-1])


@dataclass(frozen=True)
class Rules:
    """What a game looks like and how it is played, whatever its levels. Nothing is checked here."""

    game: str
    mode: str
    backgrounds: bool
    four_moves: bool = False

    @property
    def keys(self) -> tuple[int, ...]:
        """ProcGen's number for each action."""
        return FOUR_MOVES if self.four_moves else tuple(range(len(ACTION_NAMES)))


class ProcGenGame(Game):
    """ProcGen itself draws its levels. `raw` is ProcGen's own object; after changing it, call `observe`.

    Attributes:
        source: The level of plain ProcGen that `frame` shows. It is `level`, unless the maze has limits of size.
    """

    def __init__(self, rules: Rules, first: int, count: int = 1, seed: int = 0, without: Container[int] = ()) -> None:
        self.game = rules.game
        self.actions = len(rules.keys)
        self.without = without
        self._keys = np.array(rules.keys)[:, None]
        self.raw = _library()[0].ProcgenGym3Env(
            1,
            rules.game,
            distribution_mode=rules.mode,
            use_backgrounds=bool(rules.backgrounds),
            rand_seed=int(seed),
            start_level=int(first),
            num_levels=int(count),
            num_threads=0,
        )
        # cffi looks a function up under a lock. If the garbage collector closed this game while that lock was held
        # for another, looking this one up then would deadlock.
        _ = self.raw._c_lib.libenv_close
        self.observe()
        if rules.game == "miner":
            # Miner counts its diamonds only after a step, so a new game takes a first step onto the exit for a win.
            state = self.raw_state()
            state[-8:-4] = (1).to_bytes(4, "little")  # the count is the last word before the end mark
            self.raw.set_state([bytes(state)])
            self.observe()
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
        self._force_reset()
        self._skip()

    def begin(self, level: int) -> None:
        first, stop = procgen_state.level_range(self.raw_state()).tolist()
        self._draw_from(level, level + 1)
        self._force_reset()
        self._draw_from(first, stop)

    def _draw_from(self, first: int, stop: int) -> None:
        state = self.raw_state()
        procgen_state.level_range(state)[:] = first, stop
        self.set_raw_state(procgen_state.without_generators(state))

    def _force_reset(self) -> None:
        self.raw.act(_FORCED_RESET)
        self.observe()

    def _skip(self) -> None:
        while self.source in self.without:
            self._force_reset()

    def get_state(self) -> bytes:
        return sealed(self.game, bytes(self.raw_state()))

    def set_state(self, state: bytes) -> None:
        self._load(self._opened(self.game, state))

    def raw_state(self) -> bytearray:
        """The state as ProcGen writes it."""
        buffer = _state_buffer(self.raw._ffi, threading.get_ident())
        return bytearray(self.raw._ffi.buffer(buffer, self.raw.call_c_func("get_state", 0, buffer, len(buffer))))

    def set_raw_state(self, state: bytes | bytearray) -> None:
        """Nothing is checked: bad bytes end the process."""
        self.raw.set_state([bytes(state)])
        self.observe()

    def _load(self, state: bytes) -> None:
        self.set_raw_state(state)
        self.source = int(self.raw.get_info()[0]["level_seed"])

    def _opened(self, seal: str, state: bytes) -> bytes:
        if (content := unsealed(seal, state)) is None:
            raise InputError(f"this is not a saved state of {self.game}, or it is damaged")
        return content


class ChosenGame(ProcGenGame):
    """We draw its levels. As each begins, one edit tells ProcGen which comes next.

    Its state is the last one written into ProcGen, and the actions since. So edit it by `set_raw_state`, not by `raw`.

    Attributes:
        begun: How many episodes it has begun.
    """

    _PLACE = struct.Struct("<5q")  # the three numbers of its draws, `begun`, and the steps since the last edit
    _LEVEL = struct.Struct("<q")

    def __init__(self, rules: Rules, draws: Draws) -> None:
        self.draws = draws
        self.begun = 0
        super().__init__(rules, self._source_of(draws.level(0)))
        self._next_episode()

    @property
    def level(self) -> int:  # type: ignore[override]
        return self._level

    def step(self, action: int) -> tuple[float, bool, bool]:
        reward, ended, solved = super().step(action)
        self._taken.append(action)
        if ended:
            self._next_episode()
        return reward, ended, solved

    def reset(self) -> None:
        super().reset()
        self._next_episode()

    def begin(self, level: int) -> None:
        source = self._source_of(level)
        self._draw_from(source, source + 1)
        self._force_reset()
        self._start(level)

    def _next_episode(self) -> None:
        self.begun += 1
        self._start(self.draws.level(self.begun - 1))

    def _start(self, level: int) -> None:
        self._level = level
        state = self.raw_state()
        following = self._source_of(self.draws.level(self.begun))
        procgen_state.level_range(state)[:] = following, following + 1
        self._edit(state)
        self.set_raw_state(procgen_state.without_generators(state))

    def _source_of(self, level: int) -> int:
        """The level of plain ProcGen that this one is made from."""
        return level

    def _edit(self, state: bytearray) -> None:
        """Change a level as it begins."""

    def set_raw_state(self, state: bytes | bytearray) -> None:
        super().set_raw_state(state)
        self._written = bytes(state)
        self._taken = bytearray()

    def get_state(self) -> bytes:
        # Asking ProcGen takes as long as two steps, and an overlapped run saves every game in every iteration.
        place = self._PLACE.pack(self.draws.seed, self.draws.first, self.draws.count, self.begun, len(self._taken))
        state = place + self._taken + self._written
        if self.level == self.draws.level(self.begun - 1):
            return sealed(f"edited {self.game}", state)
        return sealed(f"given {self.game}", self._LEVEL.pack(self.level) + state)

    def set_state(self, state: bytes) -> None:
        given = unsealed(f"given {self.game}", state)
        state = self._opened(f"edited {self.game}", state) if given is None else given[self._LEVEL.size :]
        seed, first, count, self.begun, steps = self._PLACE.unpack_from(state)
        self.draws = replace(self.draws, seed=seed, first=first, count=count)
        self._level = self.draws.level(self.begun - 1) if given is None else self._LEVEL.unpack_from(given)[0]
        rest = state[self._PLACE.size :]
        self._load(rest[steps:])
        for action in rest[:steps]:
            self.step(action)


def sealed(seal: str, content: bytes) -> bytes:
    """A state behind a checksum, which also tells one kind of game's states from another's."""
    return zlib.crc32(seal.encode() + content).to_bytes(4, "little") + content


def unsealed(seal: str, state: bytes) -> bytes | None:
    return state[4:] if state == sealed(seal, state[4:]) else None


@functools.lru_cache(8)
def _state_buffer(ffi: Any, thread: int) -> Any:
    """As large as ProcGen's own, which it clears anew for each state, at the cost of a step."""
    return ffi.new("char[]", 2**20)


@functools.cache
def package() -> str:
    """The name and version of the installed ProcGen. Two packages provide it, and they draw some games differently."""
    found = (each for name in ("procgen", "procgen-mirror") for each in metadata.distributions(name=name))
    return " and ".join(dict.fromkeys(f"{each.name} {each.version}" for each in found)) or "a procgen without metadata"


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
