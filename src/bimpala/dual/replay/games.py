"""Playing a run's taped actions again, which gives back its frames and the facts of its steps."""

import weakref
import zlib
from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped

from bimpala.display.progress import progress
from bimpala.dual.replay.experience import Experience
from bimpala.envs.steps import StepLog, entries_of, stacked
from bimpala.envs.vector import VectorEnv
from bimpala.errors import InputError

Columns = dict[str, np.ndarray]


class Games:
    """One rank's games at a time. They are kept from one segment to the next, since starting workers takes seconds."""

    def __init__(self, experience: Experience, workers: int = 0) -> None:
        if experience.env is None:
            raise InputError("this run has an environment of its own: in Python, pass it as `env` to replay it")
        self.experience = experience
        self.env = experience.env
        self._workers = workers
        self._envs: VectorEnv | None = None

    def play(
        self, rank: int, first: int, last: int, frames: Shaped[np.ndarray, "step game ..."] | None, facts: bool
    ) -> Iterator[Columns]:
        """The tape's columns for iterations `first` ≤ t < `last`, of which the first has a snapshot.

        They gain `ended`, and `cut` where that was only for want of time.

        Args:
            frames: An array into which to write each iteration's frames.
            facts: Leave the facts of the steps in `experience.step_facts`.
        """
        ids = self.experience.ids(rank, first, last)
        known = self.experience.step_facts.get((rank, first))
        if known is not None and len(known) >= len(ids):
            facts = False
            if frames is not None and (entries := list(entries_of(frames[0], self.env.input_names))):
                yield from self._recalled(known[["ended", "timed_out", *entries]], rank, range(first, last), frames)
                return
        envs = self._restored(rank, first)
        log = StepLog(self.env) if facts else None
        for iteration in range(first, last):
            columns = self.experience.rollout(iteration, rank)
            columns |= self._rollout(envs, columns, frames, log)
            if log is not None and iteration == last - 1:
                self.experience.step_facts[rank, first] = log.table().set_axis(ids)
            yield columns

    def _recalled(self, known: pd.DataFrame, rank: int, iterations: range, frames: np.ndarray) -> Iterator[Columns]:
        """Short observations are among the facts of their steps, so no game need be played."""
        for iteration in iterations:
            columns = self.experience.rollout(iteration, rank)
            rows = known.loc[self.experience.ids(rank, iteration, iteration + 1)].to_numpy(float)
            frames[:] = rows[:, 2:].reshape(frames.shape)
            checksums = [zlib.crc32(frame) for frame in frames.reshape(len(rows), -1)]
            self.experience.check_frames(checksums, columns["checksum"].ravel())
            ended, cut = rows[:, :2].T.astype(bool).reshape(2, *frames.shape[:2])
            yield columns | {"ended": ended, "cut": cut}

    def _restored(self, rank: int, iteration: int) -> VectorEnv:
        experience = self.experience
        if self._envs is None:
            self._envs = VectorEnv(
                self.env, [0] * experience.games, experience.settings.max_episode_steps, self._workers
            )
            weakref.finalize(self, self._envs.close)
        names = [f"games/{i}" for i in range(experience.games)]
        state = experience.snapshot(iteration, rank, ["episode_steps", *names])[0]
        games = [zlib.decompress(state[name].numpy().tobytes()) for name in names]
        self._envs.set_state(list(zip(games, state["episode_steps"].tolist(), strict=True)))
        return self._envs

    def _rollout(self, envs: VectorEnv, taped: Columns, frames: np.ndarray | None, log: StepLog | None) -> Columns:
        settings = self.experience.settings
        after = np.empty(taped["action"].shape, envs.table.dtype)
        for t, actions in enumerate(taped["action"]):
            if settings.given_levels:
                envs.begin(taped["level"][t])
            self.experience.check_frames(envs.table["checksum"], taped["checksum"][t])
            if frames is not None:
                frames[t] = envs.frames
            if log is None:
                envs.step(actions)
            else:
                log.step(envs, actions)
            after[t] = envs.table
        at_limit = taped["episode_step"] + 1 == settings.max_episode_steps
        return {"ended": after["ended"], "cut": after["cut"] | at_limit}


def step_facts(experience: Experience, ids: Int[np.ndarray, " sample"]) -> pd.DataFrame:
    """A row for each id. Only the segments that a replay has not already noted are played."""
    segments = pd.DataFrame({"last": ids // experience.per_iteration + 1, "id": ids})
    segments = segments.groupby(experience.segments(ids)).max()
    known = experience.step_facts
    missing = [key for key, needed in segments["id"].items() if key not in known or known[key].index[-1] < needed]
    games = Games(experience)
    for rank, first in progress(missing, "playing the run's games again", unit="segment"):
        for _ in games.play(int(rank), int(first), int(segments.loc[(rank, first), "last"]), None, facts=True):
            pass
    return stacked([known[key] for key in segments.index]).loc[ids].reset_index(drop=True)
