"""What is known of the training samples: from a PPO run's tape, or from the columns that a user recorded."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from bimpala.display.progress import progress
from bimpala.dual.recording.columns import OBSERVATION
from bimpala.dual.recording.shards import Index
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.games import step_facts
from bimpala.envs.steps import entries_of, has_step_facts, level_facts, with_level_facts
from bimpala.errors import InputError

_TAPED = ["level", "episode", "episode_step", "action", "advantage", "reward"]


class View(NamedTuple):
    """A sample's observation, and what to draw for it."""

    frame: np.ndarray | None = None
    shown: np.ndarray | None = None


class TapedSamples:
    """The samples of a PPO run."""

    def __init__(self, experience: Experience) -> None:
        self._experience = experience
        self._facts: pd.DataFrame | None = None

    def describe(self, ids: Int[np.ndarray, " sample"]) -> pd.DataFrame:
        """A row for each id, in their order."""
        return pd.DataFrame(self._experience.describe(ids, rewards=True))[_TAPED]

    @cached_property
    def returns(self) -> pd.Series:
        """By episode, of those whose every reward is on the tape, even outside the steps that an answer covers."""
        parts = [_episode_sums(self.describe(ids)) for ids in self._ids_by_piece()]
        return _whole(pd.concat(parts).groupby("episode").agg({"reward": "sum", "rewards": "sum", "length": "max"}))

    def levels(self) -> Int[np.ndarray, " level"]:
        """All that the run played."""
        by_piece = [np.unique(self._experience.describe(ids)["level"]) for ids in self._ids_by_piece()]
        return np.unique(np.concatenate(by_piece))

    def ids(self) -> Int[np.ndarray, " sample"]:
        return np.concatenate(list(self._ids_by_piece()))

    def adopt(self, steps: pd.DataFrame) -> None:
        """Take the facts from a table that `training_steps` gave, in place of playing the games again."""
        ids = self.ids()
        taped = pd.DataFrame({"sample": ids}).join(self.describe(ids))
        if not steps.reindex(columns=taped.columns).equals(taped):
            raise InputError("`played` must be the whole table that dual.training_steps gives for this run")
        facts = steps.drop(columns=taped.columns).set_axis(ids)
        self._experience.step_facts.update(iter(facts.groupby(self._experience.segments(ids))))

    def spans(self, ids: Int[np.ndarray, " sample"], most: int) -> Int[np.ndarray, " sample"]:
        """The environment step at which each sample's span of training begins. Spans are equally many iterations."""
        size = self._experience.per_iteration
        first = ids.min() // size * size
        length = size * -((first - ids.max() - 1) // (size * most))
        return first + (ids - first) // length * length

    def with_facts(self, table: pd.DataFrame) -> pd.DataFrame:
        """A table by sample, with the facts of each step and of its level."""
        env = self._experience.env
        if env is not None and has_step_facts(env):
            table = table.join(step_facts(self._experience, table["sample"].to_numpy()))
        return with_level_facts(table, self.facts(np.unique(table["level"]).tolist()))

    def facts(self, levels: Sequence[int]) -> pd.DataFrame:
        """The environment's, by level. All the queries of a pass have the same levels, so the last are kept."""
        if self._facts is None or self._facts.index.tolist() != levels:
            env = self._experience.env
            self._facts = level_facts(env, levels) if env else pd.DataFrame(index=levels)
        return self._facts

    def views(self, ids: Iterable[int]) -> dict[int, View]:
        if self._experience.env is None:
            return {}
        views = {}
        for sample in progress(sorted(ids), "regenerating", unit="frame"):
            frame = self._experience.frame(sample)
            views[sample] = View(frame, self._experience.shown(sample, frame))
        return views

    def _ids_by_piece(self) -> Iterable[Int[np.ndarray, " sample"]]:
        size = self._experience.per_iteration
        return (np.arange(piece.first * size, piece.last * size) for piece in self._experience.pieces)


class RecordedSamples:
    """The samples of a recorded loop, with whatever columns the user gave. Observations stay on disk."""

    def __init__(self, index: Index, begins_late: bool = False) -> None:
        self._index = index
        self._begins_late = begins_late
        entries = self._index.entries  # with those after the weights asked about, where an episode may end
        self._shards = [(entry, words) for entry in entries if (words := self._index.column_words(entry))]
        self.columns = self._read()

    def describe(self, ids: Int[np.ndarray, " sample"]) -> pd.DataFrame:
        """A row for each id, in their order. Where a resumed run changed the columns, some cells are empty."""
        return self.columns.reindex(ids).reset_index(drop=True)

    def ids(self) -> Int[np.ndarray, " sample"]:
        """Of the samples that have columns."""
        return np.sort(self.columns.index.to_numpy(int))

    def with_facts(self, table: pd.DataFrame) -> pd.DataFrame:
        """A table by sample, with the entries of each short observation."""
        parts = []
        for entry, words in self._shards:
            if OBSERVATION in words and words[OBSERVATION] is None:
                batch = self._index.columns(entry, {OBSERVATION: None})
                if not (entries := entries_of(batch.columns[OBSERVATION])):
                    return table
                parts.append(pd.DataFrame(entries, batch.ids))
        if not parts:
            return table
        observed = pd.concat(parts)
        return table.join(observed[~observed.index.duplicated()], on="sample", rsuffix="_")

    @cached_property
    def returns(self) -> pd.Series | None:
        """By episode, of those that are whole. None if the columns cannot give any."""
        if not {"episode", "reward"} <= set(self.columns):
            return None
        if "episode_step" in self.columns:
            return _whole(_episode_sums(self.columns))
        if self._begins_late:  # nothing tells which episodes began before the records
            return pd.Series(dtype=float)
        return _whole(_episode_sums(self.columns.assign(episode_step=self.columns.groupby("episode").cumcount())))

    def views(self, ids: Iterable[int]) -> dict[int, View]:
        """Of those samples that have an observation."""
        wanted = set(ids)
        views: dict[int, View] = {}
        for entry, words in self._shards:
            if OBSERVATION not in words:
                continue
            rows = np.flatnonzero(np.isin(self._index.columns(entry, {}).ids, list(wanted - views.keys())))
            if len(rows):
                batch = self._index.columns(entry, {OBSERVATION: words[OBSERVATION]})
                for sample, frame in zip(batch.ids[rows].tolist(), batch.columns[OBSERVATION][rows], strict=True):
                    views[sample] = View(frame, frame)
        return views

    def _read(self) -> pd.DataFrame:
        parts: list[pd.DataFrame] = []
        for number, (entry, words) in enumerate(self._shards, 1):
            batch = self._index.columns(entry, {name: own for name, own in words.items() if name != OBSERVATION})
            parts.append(pd.DataFrame(batch.columns, index=batch.ids))
            # A sample is in the shard of each of its passes. Merging whenever the rows double bounds the memory.
            if number == len(self._shards) or sum(map(len, parts)) > 2 * len(parts[0]):
                merged = pd.concat(parts)
                parts = [merged[~merged.index.duplicated()]]
        return parts[0] if parts else pd.DataFrame()


Samples = TapedSamples | RecordedSamples


def _episode_sums(samples: pd.DataFrame) -> pd.DataFrame:
    """By episode: its reward, how many rewards are known, and how many steps it is known to have."""
    episodes = samples.groupby("episode")
    rewards = episodes["reward"]
    length = episodes["episode_step"].max() + 1
    return pd.DataFrame({"reward": rewards.sum(), "rewards": rewards.count(), "length": length})


def _whole(sums: pd.DataFrame) -> pd.Series:
    return sums["reward"][sums["rewards"] == sums["length"]]
