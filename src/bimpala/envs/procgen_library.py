"""ProcGen's C++ library, behind one interface whichever package brought it.

`procgen` and `procgen-mirror` wrap it with gym3, and `procgen-gym` with Gymnasium. Nothing is checked here, and bad
input ends the process.
"""

import ctypes
import functools
import platform
import sys
import threading
from abc import ABC, abstractmethod
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from bimpala.errors import RunError, first_line

FORCED_RESET = -1  # a key that abandons the episode
_STATE_BYTES = 2**20  # ProcGen's own limit


class Sight(NamedTuple):
    """What the last key led to."""

    reward: float
    frame: UInt8[np.ndarray, "64 64 3"]
    first: bool  # whether the frame begins an episode


class Engine(ABC):
    """One game in ProcGen's library."""

    module: str
    packages: tuple[str, ...]

    @abstractmethod
    def __init__(self, game: str, **options: Any) -> None: ...

    @abstractmethod
    def act(self, key: int) -> None: ...

    @abstractmethod
    def observe(self) -> Sight: ...

    @abstractmethod
    def info(self) -> dict[str, Any]: ...

    @abstractmethod
    def get_state(self) -> bytearray: ...

    @abstractmethod
    def set_state(self, state: bytes) -> None: ...


class _Gym3Engine(Engine):
    module = "procgen"
    packages = ("procgen", "procgen-mirror")

    def __init__(self, game: str, **options: Any) -> None:
        self.env = import_module(self.module).ProcgenGym3Env(1, game, num_threads=0, **options)
        # cffi looks a function up under a lock. If the garbage collector closed this game while that lock was held
        # for another, looking this one up then would deadlock.
        _ = self.env._c_lib.libenv_close

    def act(self, key: int) -> None:
        self.env.act(np.array([key]))

    def observe(self) -> Sight:
        reward, observation, first = self.env.observe()
        return Sight(float(reward[0]), observation["rgb"][0], bool(first[0]))

    def info(self) -> dict[str, Any]:
        return self.env.get_info()[0]

    def get_state(self) -> bytearray:
        buffer = _state_buffer(threading.get_ident())
        length = self.env.call_c_func("get_state", 0, self.env._ffi.from_buffer(buffer), len(buffer))
        return bytearray(buffer[:length])

    def set_state(self, state: bytes) -> None:
        self.env.set_state([state])


class _GymnasiumEngine(Engine):
    module = "procgen_gym"
    packages = ("procgen-gym",)

    def __init__(self, game: str, **options: Any) -> None:
        self.env = import_module(self.module).ProcgenVecEnv(1, game, num_threads=0, **options)
        self._library = self.env._clib  # only this observes a game, and its reward, without stepping it

    def act(self, key: int) -> None:
        self._library.act(key)

    def observe(self) -> Sight:
        first, observation, reward, _ = self._library.observe()
        return Sight(float(reward[0]), observation["rgb"][0], bool(first[0]))

    def info(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self._library.observe()[3].items()}

    def get_state(self) -> bytearray:
        buffer = _state_buffer(threading.get_ident())
        return bytearray(buffer[: self._library.call_c_func("get_state", 0, buffer, len(buffer))])

    def set_state(self, state: bytes) -> None:
        self.env.set_state([state])


def start(game: str, *, mode: str, backgrounds: bool, seed: int, first: int, count: int) -> Engine:
    """A game that draws its levels with `seed`, from the `count` that begin at `first`."""
    engine = _installed()
    if engine is None:
        raise RunError(_missing("the maze with backgrounds" if game == "maze" and backgrounds else game))
    _keep_loaded(engine)
    return engine(
        game,
        distribution_mode=mode,
        use_backgrounds=bool(backgrounds),
        rand_seed=int(seed),
        start_level=int(first),
        num_levels=int(count),
    )


def package() -> str:
    """The name and version of the installed ProcGen. Its packages draw some games differently."""
    engine = _installed()
    if engine is None:
        return "no ProcGen"
    found = {f"{each.name} {each.version}" for name in engine.packages for each in metadata.distributions(name=name)}
    return " and ".join(sorted(found)) or f"a {engine.module} without metadata"


def _installed() -> type[Engine] | None:
    return next((engine for engine in (_Gym3Engine, _GymnasiumEngine) if find_spec(engine.module)), None)


def _missing(what: str) -> str:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or sys.version_info >= (3, 14):
        remedy = "it needs Linux on x86-64, with Python 3.10 to 3.13"
    elif sys.version_info >= (3, 13):
        remedy = "pip install procgen-gym==0.1.1"
    elif sys.version_info >= (3, 11):
        remedy = "pip install procgen-mirror==0.10.7"
    else:
        remedy = "pip install procgen==0.10.7"
    return (
        f"{what} needs ProcGen, which is not installed ({remedy}). Gymnasium tasks work without it, and so does the "
        "maze without backgrounds (--config quickstart, or backgrounds=False in Python)"
    )


@functools.cache
def _keep_loaded(engine: type[Engine]) -> Engine:
    """One game that is kept alive: without any, the library unloads and takes seconds to load again."""
    try:
        return engine("maze", distribution_mode="easy", rand_seed=0)
    except OSError as error:
        raise RunError(f"ProcGen cannot load ({first_line(error)}): apt-get install libgl1 libglib2.0-0") from error


@functools.lru_cache(8)
def _state_buffer(thread: int) -> Any:
    """The packages make and clear a new one for each state, at the cost of a step."""
    return ctypes.create_string_buffer(_STATE_BYTES)
