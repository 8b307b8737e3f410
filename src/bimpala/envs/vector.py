"""Many games stepped together, in this process or in worker processes over shared memory.

Each game has its own seed, so the results do not depend on the number of workers. Workers sleep on a pipe between
steps, and end when it closes, which also happens when their parent is killed.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import zlib
from collections.abc import Sequence
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from jaxtyping import Int

from bimpala.cores import usable_cores
from bimpala.envs.base import Environment
from bimpala.errors import InputError, RunError, first_line

_COLUMNS = np.dtype(
    [
        ("action", np.int32),
        ("reward", np.float32),
        ("ended", np.bool_),
        ("cut", np.bool_),
        ("level", np.int32),  # of the frame now shown, like the two below
        ("episode_step", np.int32),
        ("checksum", np.uint32),
    ],
    align=True,
)
GameState = tuple[bytes, int]  # the game's own state, and the step that its episode is at


def default_workers(device: str, games: int, sharers: int = 1) -> int:
    """None beside a network that needs the cores itself; beside a GPU, all of this process's share but two."""
    sharers = 1 if "SLURM_CPUS_PER_TASK" in os.environ else sharers  # SLURM has already shared the cores out
    return max(0, min(usable_cores() // sharers - 2, games // 4)) if device == "cuda" else 0


class VectorEnv:
    """After `step`, `frames[i]` and `table[i]` describe game i. Both are overwritten by the next step.

    Where the table says `cut`, the game itself ran out of time, and `last_frames[i]` is where it stood.

    An episode that reaches `max_episode_steps` ends like any other, after its last action has had its effect.
    """

    def __init__(
        self, env: Environment, seeds: Sequence[int], max_episode_steps: int | None = None, workers: int = 0
    ) -> None:
        context = multiprocessing.get_context("spawn")  # ProcGen and torch do not survive a fork
        size = len(seeds) * (2 * math.prod(env.shape) * np.dtype(env.dtype).itemsize + _COLUMNS.itemsize)
        memory = context.RawArray("B", size) if workers else bytearray(size)
        self.table, self.frames, self.last_frames = _views(memory, env, len(seeds))
        self._local = None if workers else _Games(env, seeds, max_episode_steps, memory, slice(None))
        self._parts = [slice(a, b) for a, b in pairwise(np.linspace(0, len(seeds), workers + 1, dtype=int))]
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.process.BaseProcess] = []
        try:
            for part in self._parts:
                ours, theirs = context.Pipe()
                arguments = (theirs, env, seeds, max_episode_steps, memory, part)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)
            self._call("observe")
        except BaseException:
            self.close()
            raise

    def step(self, actions: Int[np.ndarray, " game"]) -> None:
        self.table["action"] = actions
        self._call("step")

    def get_state(self) -> list[GameState]:
        return [state for part in self._call("get_state") for state in part]

    def set_state(self, states: list[GameState]) -> None:
        if len(states) != len(self.table):
            raise InputError(f"the saved state has {len(states)} environments, not {len(self.table)}")
        self._call("set_state", states)

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.kill()
            process.join()

    def _call(self, method: str, *per_game: list[Any]) -> list[Any]:
        if self._local is not None:
            return [getattr(self._local, method)(*per_game)]
        replies = []
        for pipe, part in zip(self._pipes, self._parts, strict=True):
            with contextlib.suppress(ConnectionError):  # a dead worker is reported below
                pipe.send((method, [values[part] for values in per_game]))
        for i, (pipe, process) in enumerate(zip(self._pipes, self._processes, strict=True)):
            try:
                replies.append(pipe.recv())
            except (EOFError, ConnectionError):
                process.join(1)
                guard = "; a script that starts workers needs `if __name__ == '__main__':`" * (method == "observe")
                raise RunError(f"environment worker {i} died (exit code {process.exitcode}){guard}") from None
            if isinstance(replies[-1], Exception):
                raise replies[-1]
        return replies


def _views(memory: Any, env: Environment, count: int) -> tuple[np.ndarray, ...]:
    table = np.frombuffer(memory, _COLUMNS, count)
    return table, *np.frombuffer(memory, env.dtype, offset=table.nbytes).reshape(2, count, *env.shape)


class _Games:
    """The games of one process, and their rows of the shared arrays."""

    def __init__(self, env: Environment, seeds: Sequence[int], limit: int | None, memory: Any, part: slice) -> None:
        self.games, self.limit = [env.make(seed) for seed in seeds[part]], limit
        self.table, self.frames, self.last_frames = (view[part] for view in _views(memory, env, len(seeds)))
        frame = self.games[0].frame
        if frame.shape != tuple(env.shape) or frame.dtype != env.dtype:
            raise InputError(
                f"an environment's frames must be {env.dtype} {list(env.shape)}, as its `dtype` and `shape` say, "
                f"not {frame.dtype} {list(frame.shape)}"
            )
        self.observe()

    def observe(self) -> None:
        for frame, game in zip(self.frames, self.games, strict=True):
            frame[:] = game.frame
        self.table["level"] = [game.level for game in self.games]
        self.table["checksum"] = [zlib.crc32(frame) for frame in self.frames]

    def step(self) -> None:
        rewards, ends = [], []
        steps = self.table["episode_step"] + 1
        for game, action, step in zip(self.games, self.table["action"].tolist(), steps.tolist(), strict=True):
            reward, ended, _ = game.step(action)
            if step == self.limit and not ended:
                game.reset()
                ended = True
            rewards.append(reward)
            ends.append(ended)
        self.table["reward"], self.table["ended"], self.table["episode_step"] = rewards, ends, np.where(ends, 0, steps)
        self.table["cut"] = [game.cut is not None for game in self.games]
        for i in np.flatnonzero(self.table["cut"]):
            self.last_frames[i] = self.games[i].cut
        self.observe()

    def get_state(self) -> list[GameState]:
        return list(zip([game.get_state() for game in self.games], self.table["episode_step"].tolist(), strict=True))

    def set_state(self, states: list[GameState]) -> None:
        for game, (state, _) in zip(self.games, states, strict=True):
            game.set_state(state)
        self.table["episode_step"] = [step for _, step in states]
        self.observe()


def _serve(pipe: Connection, *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group; the parent decides
    games = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, values = pipe.recv()
            try:
                games = games or _Games(*arguments)
                reply = getattr(games, method)(*values)
            except (InputError, RunError) as error:
                reply = error
            except Exception as error:
                reply = RunError(f"an environment worker failed with {type(error).__name__}: {first_line(error)}")
            pipe.send(reply)
