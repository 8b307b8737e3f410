"""One running game of ProcGen's own.

Each is a ProcGen object of its own, which costs a few microseconds a step. In return one game can be reset without
stepping the others, and a run does not depend on how its games are spread over processes.
"""

import struct
import zlib
from collections.abc import Container
from dataclasses import dataclass, replace

from bimpala.envs import procgen_library, procgen_state
from bimpala.envs.actions import ACTION_NAMES, FOUR_MOVES
from bimpala.envs.base import Game
from bimpala.envs.levels import Draws
from bimpala.errors import InputError

_PLACE = struct.Struct("<5q")  # the three numbers of a game's draws, `begun`, and the steps since the last edit
_LEVEL = struct.Struct("<q")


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
    """ProcGen itself draws its levels.

    Attributes:
        source: The level of plain ProcGen that `frame` shows. It is `level`, unless the maze has limits of size.
    """

    def __init__(self, rules: Rules, first: int, count: int = 1, seed: int = 0, without: Container[int] = ()) -> None:
        self.game = rules.game
        self.actions = len(rules.keys)
        self.without = without
        self._keys = rules.keys
        self._engine = procgen_library.start(
            rules.game, mode=rules.mode, backgrounds=rules.backgrounds, seed=seed, first=first, count=count
        )
        self.observe()
        if rules.game == "miner":
            # Miner counts its diamonds only after a step, so a new game takes a first step onto the exit for a win.
            state = self.raw_state()
            state[-8:-4] = (1).to_bytes(4, "little")  # the count is the last word before the end mark
            self._engine.set_state(bytes(state))
            self.observe()
        self._skip()

    @property
    def level(self) -> int:  # type: ignore[override]
        return self.source

    def observe(self) -> tuple[float, bool, bool]:
        sight = self._engine.observe()
        self.frame = sight.frame
        if not sight.first:
            return sight.reward, False, False
        info = self._engine.info()
        self.source = int(info["level_seed"])
        return sight.reward, True, bool(info["prev_level_complete"])

    def step(self, action: int) -> tuple[float, bool, bool]:
        if not 0 <= action < self.actions:
            raise InputError(f"an action must be between 0 and {self.actions - 1}, not {action}")
        self._engine.act(self._keys[action])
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
        self._engine.act(procgen_library.FORCED_RESET)
        self.observe()

    def _skip(self) -> None:
        while self.source in self.without:
            self._force_reset()

    def get_state(self) -> bytes:
        return sealed(self.game, bytes(self.raw_state()))

    def set_state(self, state: bytes) -> None:
        self._load(opened(self.game, self.game, state))

    def raw_state(self) -> bytearray:
        """The state as ProcGen writes it."""
        return self._engine.get_state()

    def set_raw_state(self, state: bytes | bytearray) -> None:
        """Nothing is checked: bad bytes end the process."""
        self._engine.set_state(bytes(state))
        self.observe()

    def _load(self, state: bytes) -> None:
        self.set_raw_state(state)
        self.source = int(self._engine.info()["level_seed"])


@dataclass(frozen=True)
class ChosenState:
    """What a `ChosenGame` saves.

    Attributes:
        seed, first, count: Those of its draws.
        given: The level that it was told to play, in place of the one that it drew.
        written: The last state that was written into ProcGen.
        taken: The actions since.
    """

    seed: int
    first: int
    count: int
    begun: int
    given: int | None
    written: bytes
    taken: bytes

    def to_bytes(self, game: str) -> bytes:
        content = (
            _PLACE.pack(self.seed, self.first, self.count, self.begun, len(self.taken)) + self.taken + self.written
        )
        if self.given is None:
            return sealed(f"edited {game}", content)
        return sealed(f"given {game}", _LEVEL.pack(self.given) + content)

    @classmethod
    def from_bytes(cls, game: str, state: bytes) -> "ChosenState":
        given = None
        content = unsealed(f"given {game}", state)
        if content is None:
            content = opened(game, f"edited {game}", state)
        else:
            (given,) = _LEVEL.unpack_from(content)
            content = content[_LEVEL.size :]
        seed, first, count, begun, steps = _PLACE.unpack_from(content)
        rest = content[_PLACE.size :]
        return cls(seed, first, count, begun, given, written=rest[steps:], taken=rest[:steps])

    def draws(self, like: Draws) -> Draws:
        """Its draws, with the mix of levels of `like`, which is not saved."""
        return replace(like, seed=self.seed, first=self.first, count=self.count)

    def level(self, like: Draws) -> int:
        return self.draws(like).level(self.begun - 1) if self.given is None else self.given


class ChosenGame(ProcGenGame):
    """We draw its levels. As each begins, one edit tells ProcGen which comes next.

    Its state is the last one written into ProcGen, and the actions since.

    Attributes:
        begun: How many episodes it has begun.
    """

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
        draws = self.draws
        given = None if self.level == draws.level(self.begun - 1) else self.level
        saved = ChosenState(draws.seed, draws.first, draws.count, self.begun, given, self._written, bytes(self._taken))
        return saved.to_bytes(self.game)

    def set_state(self, state: bytes) -> None:
        saved = ChosenState.from_bytes(self.game, state)
        self.draws = saved.draws(self.draws)
        self.begun = saved.begun
        self._level = saved.level(self.draws)
        self._load(saved.written)
        for action in saved.taken:
            self.step(action)


def sealed(seal: str, content: bytes) -> bytes:
    """A state behind a checksum, which also tells one kind of game's states from another's."""
    return zlib.crc32(seal.encode() + content).to_bytes(4, "little") + content


def unsealed(seal: str, state: bytes) -> bytes | None:
    return state[4:] if state == sealed(seal, state[4:]) else None


def opened(game: str, seal: str, state: bytes) -> bytes:
    """The content of a state that must have this seal."""
    if (content := unsealed(seal, state)) is None:
        raise InputError(f"this is not a saved state of {game}, or it is damaged")
    return content
