"""Many games stepped together, in this process or in worker processes over shared memory.

Each game has its own seed, so the results do not depend on the number of workers.
"""

import math
import mmap
import os
import tempfile
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Int

from bimpala.envs.base import Environment
from bimpala.envs.infos import StepInfo
from bimpala.envs.workers import Worker
from bimpala.errors import InputError
from bimpala.hardware.cores import usable_cores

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
    if device != "cuda":
        return 0
    if "SLURM_CPUS_PER_TASK" in os.environ:  # SLURM has already shared the cores out
        sharers = 1
    return max(0, min(usable_cores() // sharers - 2, games // 4))


class VectorEnv:
    """After `step`, `frames[i]` and `table[i]` describe game i. Both are overwritten by the next step.

    Where the table says `cut`, the game itself ran out of time, and `last_frames[i]` is where it stood.

    An episode that reaches `max_episode_steps` ends like any other, after its last action has had its effect.
    With `cut_at_limit`, the table says `cut` for it too.
    """

    def __init__(
        self,
        env: Environment,
        seeds: Sequence[int],
        max_episode_steps: int | None = None,
        workers: int = 0,
        cut_at_limit: bool = False,
    ) -> None:
        self.workers: list[Worker] = []
        self._parts = [slice(a, b) for a, b in pairwise(np.linspace(0, len(seeds), workers + 1, dtype=int))]
        frame_bytes = math.prod(env.shape) * np.dtype(env.dtype).itemsize
        # A file without a name leaves nothing behind a killed run, and is not bound by a container's small /dev/shm.
        with tempfile.TemporaryFile() as file:
            file.truncate(len(seeds) * (_COLUMNS.itemsize + 2 * frame_bytes))
            memory = file.fileno()
            self.table, self.frames, self.last_frames = _views(memory, env, len(seeds))
            games = partial(_Games, env, seeds, max_episode_steps, cut_at_limit, memory)
            self._local = None if workers else games(slice(None))
            try:
                for i, part in enumerate(self._parts):
                    self.workers.append(Worker(f"environment worker {i}", partial(games, part), [memory]))
                self._call("observe")
            except BaseException:
                self.close()
                raise

    def step(self, actions: Int[np.ndarray, " game"]) -> None:
        self.table["action"] = actions
        self._call("step")

    def step_with_info(self, actions: Int[np.ndarray, " game"]) -> list[StepInfo]:
        """Also return the facts of each game's step."""
        self.table["action"] = actions
        return [info for part in self._call("step_with_info") for info in part]

    def get_state(self) -> list[GameState]:
        return [state for part in self._call("get_state") for state in part]

    def set_state(self, states: list[GameState]) -> None:
        if len(states) != len(self.table):
            raise InputError(f"the saved state has {len(states)} environments, not {len(self.table)}")
        self._call("set_state", states)

    def begin(self, levels: Int[np.ndarray, " game"]) -> None:
        """Give each game whose episode has just begun its level of these."""
        if ((self.table["episode_step"] == 0) & (self.table["level"] != levels)).any():
            self._call("begin", levels.tolist())

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def _call(self, method: str, *per_game: list[Any]) -> list[Any]:
        if self._local is not None:
            return [getattr(self._local, method)(*per_game)]
        for worker, part in zip(self.workers, self._parts, strict=True):
            worker.ask(method, *(values[part] for values in per_game))
        return [worker.answer() for worker in self.workers]


def _views(descriptor: int, env: Environment, count: int) -> tuple[np.ndarray, ...]:
    memory = mmap.mmap(descriptor, 0)
    table = np.frombuffer(memory, _COLUMNS, count)
    return table, *np.frombuffer(memory, env.dtype, offset=table.nbytes).reshape(2, count, *env.shape)


class _Games:
    """The games of one process, and their rows of the shared arrays."""

    def __init__(
        self, env: Environment, seeds: Sequence[int], limit: int | None, cut_at_limit: bool, memory: int, part: slice
    ) -> None:
        self.env = env
        self.games = [env.make(seed) for seed in seeds[part]]
        self.limit = limit
        self.cut_at_limit = cut_at_limit
        self.table, self.frames, self.last_frames = (view[part] for view in _views(memory, env, len(seeds)))
        frame = self.games[0].frame
        if frame.shape != tuple(env.shape) or frame.dtype != env.dtype:
            raise InputError(
                f"an environment's frames must be {env.dtype} {list(env.shape)}, as its `dtype` and `shape` say, "
                f"not {frame.dtype} {list(frame.shape)}"
            )
        self._paint = env.painter(self.frames)

    def observe(self) -> None:
        self._paint(self.games)
        self.table["level"] = [game.level for game in self.games]
        self.table["checksum"] = [zlib.crc32(frame) for frame in self.frames]

    def step_with_info(self) -> list[StepInfo]:
        infos: list[StepInfo] = []
        self.step(infos)
        return infos

    def step(self, infos: list[StepInfo] | None = None) -> None:
        rewards = []
        ends = []
        cuts: list[bool] = []
        steps = self.table["episode_step"] + 1
        for game, action, step in zip(self.games, self.table["action"].tolist(), steps.tolist(), strict=True):
            if infos is None:
                reward, ended, _ = game.step(action)
            else:
                info = self.env.step_with_info(game, action)
                reward, ended = info.reward, info.ended
                infos.append(info._replace(ended=True, timed_out=True) if step == self.limit and not ended else info)
            last_frame = game.cut
            if step == self.limit and not ended:
                last_frame = game.frame.copy() if self.cut_at_limit else None
                game.reset()
                ended = True
            if last_frame is not None:
                self.last_frames[len(cuts)] = last_frame
            rewards.append(reward)
            ends.append(ended)
            cuts.append(last_frame is not None)
        self.table["reward"] = rewards
        self.table["ended"] = ends
        self.table["cut"] = cuts
        self.table["episode_step"] = np.where(ends, 0, steps)
        self.observe()

    def begin(self, levels: list[int]) -> None:
        for game, level, step in zip(self.games, levels, self.table["episode_step"].tolist(), strict=True):
            if step == 0 and game.level != level:
                game.begin(level)
        self.observe()

    def get_state(self) -> list[GameState]:
        return list(zip([game.get_state() for game in self.games], self.table["episode_step"].tolist(), strict=True))

    def set_state(self, states: list[GameState]) -> None:
        for game, (state, _) in zip(self.games, states, strict=True):
            game.set_state(state)
        self.table["episode_step"] = [step for _, step in states]
        self.observe()
