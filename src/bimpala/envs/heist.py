"""A level of heist as plain data, which can be edited and drawn.

Key 0 is within reach at the start, key i + 1 lies behind lock i, and the gem behind the last lock. In ProcGen's state
the entities follow the grid's length, and the state ends with the grid, two counts, the keys held and an end mark.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import UInt8

from bimpala.envs.base import Game
from bimpala.envs.procgen_game import ProcGenGame, Rules
from bimpala.envs.procgen_state import OPEN, entities_offset, has_backgrounds
from bimpala.errors import InputError

__all__ = ["Heist"]

Point = tuple[float, float]
COLOURS = ("blue", "green", "red")
TARGETS = (*(f"{colour} {thing}" for colour in COLOURS for thing in ("key", "lock")), "gem")
QUADRANTS = ("bottom left", "bottom right", "top left", "top right")
_LOCK, _KEY, _GEM, _RING = 1, 2, 9, 11
_WORDS, _TYPE, _COLOUR = 31, 6, 8  # of an entity, which begins with its x and y


@dataclass(frozen=True)
class Heist:
    """One moment of a level. Places are (x, y) in cells, with y upward.

    Attributes:
        keys: How many the level has, each with a lock.
        stage: How many of the steps "take key 0, open lock 0, take key 1, …" are done.
        free: The centres of the open cells in which nothing stood at the start.
    """

    level: int
    mode: str
    backgrounds: bool
    size: int
    keys: int
    stage: int
    player: Point
    gem: Point
    free: tuple[Point, ...]

    @classmethod
    def of(cls, game: Game) -> "Heist":
        """What a running game shows now."""
        if not isinstance(game, ProcGenGame) or game.game != "heist":
            raise InputError("this needs a game of heist, from ProcGen")
        state = game.raw_state()
        start, words = _entities(state)
        kinds = words[:, _TYPE]
        places = [(float(x), float(y)) for x, y in words[:, :2].view("<f4")]
        slots = int((kinds == _RING).sum())
        cells = struct.unpack_from("<i", state, start - 8)[0]
        grid = np.frombuffer(state, "<i4", cells, len(state) - 4 * (cells + 4 + slots)).reshape(round(cells**0.5), -1)
        taken = {(int(x), int(y)) for (x, y), kind in zip(places, kinds, strict=True) if kind != _RING}
        free = tuple((x + 0.5, y + 0.5) for x, y in np.argwhere(grid.T == OPEN).tolist() if (x, y) not in taken)
        # A maze with few forks has fewer keys than its ring has slots.
        held = int(np.frombuffer(state, "<i4", slots, len(state) - 4 * (slots + 1)).sum())
        keys = held + int((kinds == _KEY).sum())
        return cls(
            level=game.level,
            mode="easy" if len(grid) == 9 else "hard",
            backgrounds=has_backgrounds(state),
            size=len(grid),
            keys=keys,
            stage=held + keys - int((kinds == _LOCK).sum()),
            player=places[0],
            gem=places[kinds.tolist().index(_GEM)],
            free=free,
        )

    @property
    def keys_held(self) -> int:
        return (self.stage + 1) // 2

    @property
    def next_target(self) -> str:
        """A key or a lock with its colour, such as "blue key"; or "gem"."""
        return "gem" if self.stage == 2 * self.keys else TARGETS[self.stage]

    @property
    def gem_quadrant(self) -> str | None:
        """None if the gem is in the middle row or column."""
        x, y = (int(place) - self.size // 2 for place in self.gem)
        return QUADRANTS[2 * (y > 0) + (x > 0)] if x and y else None

    def at_stage(self, stage: int) -> "Heist":
        """The same place, with that many keys and locks gone."""
        if not 0 <= stage <= 2 * self.keys:
            raise InputError(f"a level with {self.keys} keys has the stages 0 to {2 * self.keys}, not {stage}")
        return replace(self, stage=stage)

    def game(self, *, four_moves: bool = False) -> ProcGenGame:
        """A ProcGen game that begins at this moment, with the player at rest."""
        game = ProcGenGame(Rules("heist", self.mode, self.backgrounds, four_moves), self.level)
        state = game.raw_state()
        start, words = _entities(state)
        kinds = words[:, _TYPE]
        order = 2 * words[:, _COLOUR] + (kinds == _LOCK)
        words[0, :2] = np.array(self.player, "<f4").view("<i4")
        words[kinds == _GEM, :2] = np.array(self.gem, "<f4").view("<i4")
        left = words[~np.isin(kinds, (_KEY, _LOCK)) | (order >= self.stage)]
        held = (np.arange((kinds == _RING).sum()) < self.keys_held).astype("<i4").tobytes()
        rest = state[start + words.nbytes : len(state) - 4 - len(held)] + held + state[-4:]
        game.set_raw_state(state[: start - 4] + struct.pack("<i", len(left)) + left.tobytes() + rest)
        return game


def render(scenes: Sequence[Heist]) -> UInt8[np.ndarray, "scene 64 64 3"]:
    return np.stack([scene.game().frame for scene in scenes])


def _entities(state: bytearray) -> tuple[int, np.ndarray]:
    """Where they begin, and a copy of their words. The player is the first."""
    start = entities_offset(state)
    count = struct.unpack_from("<i", state, start - 4)[0]
    return start, np.frombuffer(state, "<i4", count * _WORDS, start).reshape(count, _WORDS).copy()
