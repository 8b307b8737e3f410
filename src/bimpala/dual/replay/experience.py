"""The tape of a PPO run, on disk: for each rank, snapshots and pieces in `tape/rank<r>/`.

snapshot-<i>.safetensors     The state before iteration i: the games and, on rank 0, weights and optimiser.
piece-<i>-<j>.safetensors    Iterations i ≤ t < j: each sample's action, log_prob, value, advantage, level,
                             episode_step, frame checksum and (from format 3) reward as [iteration, step, game];
                             under `without_rewards`, whether each reward `counted`;
                             the minibatch `order`; and the `plan`, a row of `PlannedStep` for each optimiser step.
"""

import bisect
import functools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from pandas import DataFrame
from torch import Tensor

from bimpala.dual.replay.settings import FORMAT, Settings
from bimpala.envs import Environment, ProcGen
from bimpala.envs.base import Frame
from bimpala.envs.gymnasium_env import as_environment
from bimpala.envs.origins import make_again
from bimpala.envs.pictures import is_image, shown
from bimpala.errors import InputError
from bimpala.run import Run
from bimpala.storage.tensors import fingerprint, read_tensors

_PLAYED = ("action", "level", "episode_step")
_STILL, _MOVES = 4, 9  # ProcGen's actions below 9 move, but for this one


class PlannedStep(NamedTuple):
    """One optimiser step. It takes minibatches `first` ≤ m < `last` of its iteration."""

    iteration: int
    first: int
    last: int
    accumulate: int
    lr: float
    momentum: float


@dataclass(frozen=True)
class Piece:
    first: int
    last: int

    @property
    def file(self) -> str:
        return f"piece-{self.first:09d}-{self.last:09d}.safetensors"


def snapshot_file(iteration: int) -> str:
    return f"snapshot-{iteration:09d}.safetensors"


def listing(place: Path) -> tuple[list[int], list[Piece]]:
    """The iterations that have snapshots, and the pieces, in order."""
    names = " ".join(sorted(file.name for file in place.glob("[ps]*.safetensors")))
    snapshots = [int(i) for i in re.findall(r"snapshot-(\d+)\.safetensors", names)]
    return snapshots, [Piece(int(i), int(j)) for i, j in re.findall(r"piece-(\d+)-(\d+)\.safetensors", names)]


class Experience:
    """A run's tape: what each sample was, and how to see its frame again.

    Attributes:
        step_facts: Those of the segments that have been played again, by their rank and first iteration.
    """

    def __init__(self, run: Run, env: Environment | None = None) -> None:
        self.run = run
        self.snapshots, self.pieces = listing(run.tape())
        if not self.snapshots or not self.pieces:
            raise InputError(f"{run} has no tape of a PPO run")
        self.settings = self.snapshot(self.snapshots[0], 0, [])[1]
        self.ranks = self.settings.ranks
        self.steps = self.settings.rollout_steps
        self.games = self.settings.num_envs
        self._per_rollout = self.steps * self.games  # ids count games, then steps, then ranks, then iterations
        self.per_iteration = self.ranks * self._per_rollout
        self.env = make_again(self.settings.task) if env is None else as_environment(env)
        self.step_facts: dict[tuple[int, int], DataFrame] = {}
        # Not a method: that would be a reference cycle, which keeps the pieces mapped after the last use.
        self.read = functools.lru_cache(2 * self.ranks)(functools.partial(_read_piece, run, self.settings.run))

    def snapshot(self, iteration: int, rank: int, names: list[str] | None = None) -> tuple[dict[str, Tensor], Settings]:
        tensors, header = read_tensors(self.run.tape(rank) / snapshot_file(iteration), "tape snapshot", FORMAT, names)
        return tensors, Settings.read(header)

    def header(self, piece: Piece) -> dict[str, Any]:
        """The optimiser's `step` and the fingerprint of the `weights` after the piece, and maybe its `seconds`."""
        return read_tensors(self.run.tape() / piece.file, "tape piece", FORMAT, [])[1]

    def end(self, weights: Mapping[str, Tensor]) -> int:
        """The iteration at which the run had exactly these weights."""
        wanted = fingerprint(weights)
        for piece in reversed(self.pieces):
            if self.header(piece)["weights"] == wanted:
                return piece.last
        raise InputError(f"the tape in {self.run} belongs to other weights, or its last piece is missing")

    def piece(self, iteration: int) -> Piece:
        piece = self.pieces[bisect.bisect(self.pieces, iteration, key=lambda piece: piece.first) - 1]
        if not piece.first <= iteration < piece.last:
            raise InputError(f"the tape in {self.run} is missing the piece with iteration {iteration:,}")
        return piece

    def rollout(self, iteration: int, rank: int) -> dict[str, np.ndarray]:
        """Its columns as [step, game], and its minibatches' `order`."""
        piece = self.piece(iteration)
        table = self.read(piece, rank)
        return {name: column[iteration - piece.first].copy() for name, column in table.items() if name != "plan"}

    def plan(self, first: int, last: int) -> list[PlannedStep]:
        """The optimiser steps of iterations `first` ≤ t < `last`."""
        pieces = dict.fromkeys(self.piece(iteration) for iteration in range(first, last))
        rows = [row for piece in pieces for row in self.read(piece, 0)["plan"].tolist()]
        plans = [PlannedStep(int(i), int(a), int(b), int(n), lr, momentum) for i, a, b, n, lr, momentum in rows]
        return [plan for plan in plans if first <= plan.iteration < last]

    def ids(self, rank: int, first: int, last: int) -> Int[np.ndarray, " sample"]:
        """Of a rank's samples in iterations `first` ≤ t < `last`."""
        starts = np.arange(first, last) * self.per_iteration + rank * self._per_rollout
        return (starts[:, None] + np.arange(self._per_rollout)).ravel()

    def segments(self, ids: Int[np.ndarray, " sample"]) -> list[Int[np.ndarray, " sample"]]:
        """Each sample's rank, and the iteration of the last snapshot before it."""
        iterations, ranks = np.divmod(ids // self._per_rollout, self.ranks)
        return [ranks, np.array(self.snapshots)[np.searchsorted(self.snapshots, iterations, side="right") - 1]]

    def env_steps(self, optimiser_steps: np.ndarray) -> Int[np.ndarray, "..."]:
        """Optimiser steps on the axis of environment steps."""
        steps = [self.settings.step, *(self.header(piece)["step"] for piece in self.pieces)]
        iterations = [self.snapshots[0], *(piece.last for piece in self.pieces)]
        return np.rint(np.interp(optimiser_steps, steps, iterations) * self.per_iteration).astype(int)

    def collected(self, first: int, last: int) -> tuple[int, int]:
        """The environment steps on which a range of optimiser steps trained: all those of its iterations."""
        low, high = self.env_steps(np.array([first, last])).tolist()
        return low - low % self.per_iteration, high + -high % self.per_iteration

    def describe(self, ids: Int[np.ndarray, " sample"], rewards: bool = False) -> dict[str, np.ndarray]:
        """Each sample's level, episode_step, action, advantage and checksum, and the id that began its `episode`."""
        rollout = ids // self._per_rollout
        iteration = rollout // self.ranks
        cell = ids + (iteration - rollout) * self._per_rollout  # in one rank's pieces, laid end to end
        starts = np.array([piece.first for piece in self.pieces])
        groups = (np.searchsorted(starts, iteration, side="right") - iteration) * self.ranks + rollout
        names = ["level", "episode_step", "action", "checksum", "advantage"]
        if rewards:
            names.append("reward")
        columns = {name: np.zeros(len(ids), float if name in ("advantage", "reward") else np.int64) for name in names}
        for group in np.flatnonzero(np.bincount(groups)):
            chosen = np.flatnonzero(groups == group)
            piece = self.piece(int(iteration[chosen].max()))
            table = self.read(piece, int(group % self.ranks))
            cells = cell[chosen] - piece.first * self._per_rollout
            for name, column in columns.items():
                column[chosen] = table[name].reshape(-1)[cells] if name in table else np.nan
        return columns | {"episode": self._earlier(ids, columns["episode_step"])}

    def frame(self, sample: int) -> Frame:
        """Play the sample's level again, with the actions that were taken, and check the frame that this gives."""
        if self.env is None:
            raise InputError("this run has an environment of its own: in Python, pass it as `env` to see frames")
        about, actions = self._episode_before(sample)
        if getattr(self.env, "vary_start", False):
            return self._frame_from_snapshot(self.env, sample, about["checksum"])
        game = self.env.make_level(about["level"])
        if isinstance(self.env, ProcGen) and self.env.game == "dodgeball" and not self.env.four_moves:
            # Dodgeball throws in the direction of the last move, even if an earlier episode made it.
            game.step(self._last_move(about["episode"]))
            game.reset()
        for action in actions:
            game.step(action)
        self.check_frames([zlib.crc32(game.frame.tobytes())], [about["checksum"]])
        return game.frame.copy()

    def shown(self, sample: int, frame: Frame) -> Frame:
        """What to draw for a sample's frame."""
        if self.env is None or is_image(frame):
            return frame
        about, actions = self._episode_before(sample)
        return shown(self.env, about["level"], actions, {len(actions): frame})[0]

    def _episode_before(self, sample: int) -> tuple[dict[str, int], list[int]]:
        """What is known of a sample, and the actions of its episode that led to it."""
        about = {name: int(column[0]) for name, column in self.describe(np.array([sample])).items()}
        earlier = self._earlier(sample, np.arange(about["episode_step"], 0, -1))
        return about, self.describe(earlier)["action"].tolist()

    def _frame_from_snapshot(self, env: Environment, sample: int, checksum: int) -> Frame:
        """Slower, for a level that does not always begin alike."""
        iteration, rank = divmod(sample // self._per_rollout, self.ranks)
        step, number = divmod(sample % self._per_rollout, self.games)
        start = max(i for i in self.snapshots if i <= iteration)
        game = env.make(0)
        state = self.snapshot(start, rank, [name := f"games/{number}"])[0][name]
        game.set_state(zlib.decompress(state.numpy().tobytes()))
        taped = self.describe(self._earlier(sample, np.arange((iteration - start) * self.steps + step, -1, -1)))
        for t, (action, level, episode_step) in enumerate(zip(*(taped[k].tolist() for k in _PLAYED), strict=True)):
            if self.settings.given_levels and episode_step == 0 and game.level != level:
                game.begin(level)
            if t + 1 == len(taped["action"]):
                break
            if not game.step(action)[1] and episode_step + 1 == self.settings.max_episode_steps:
                game.reset()
        self.check_frames([zlib.crc32(game.frame.tobytes())], [checksum])
        return game.frame.copy()

    def check_frames(self, found: Any, taped: Any) -> None:
        """Compare the checksums of regenerated frames with the tape's."""
        if np.array_equal(np.asarray(found).astype(np.uint32), np.asarray(taped).astype(np.uint32)):
            return
        cause = "the environment is not the run's"
        if subclass := self.settings.task and self.settings.task.subclass:
            cause += f", which was a {subclass}: pass one as `env`"
        if isinstance(self.env, ProcGen) and (made_by := self.settings.procgen) != (here := self.env.drawn_by):
            cause = (
                f"the run was made with {made_by or 'a ProcGen package that it does not name'}, and this is {here}. "
                "The packages procgen, procgen-mirror and procgen-gym draw some games differently"
            )
        raise InputError(f"a regenerated frame differs from the one trained on: {cause}")

    def _last_move(self, sample: int) -> int:
        iteration, step = sample // self.per_iteration, sample % self._per_rollout // self.games
        for back in range(1, (iteration - self.pieces[0].first) * self.steps + step + 1):
            action = int(self.describe(self._earlier(sample, np.array([back])))["action"][0])
            if action < _MOVES and action != _STILL:
                return action
        return _STILL

    def _earlier(self, ids: Any, steps: Int[np.ndarray, " sample"]) -> Int[np.ndarray, " sample"]:
        """The ids of the same games, that many steps before."""
        earlier = ids - steps * self.games
        crossed = ids // self._per_rollout - earlier // self._per_rollout  # each skips the other ranks' rollouts
        return earlier - crossed * (self.per_iteration - self._per_rollout)


def _read_piece(run: Run, name: str, piece: Piece, rank: int) -> dict[str, np.ndarray]:
    tensors, header = read_tensors(run.tape(rank) / piece.file, "tape piece", FORMAT)
    if header["run"] != name:
        raise InputError(f"the tape piece {run.tape(rank) / piece.file} belongs to another run")
    return {name: tensor.numpy() for name, tensor in tensors.items()}
