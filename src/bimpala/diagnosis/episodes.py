"""Whole episodes, of training or of a test, as a table of steps and a table of episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bimpala.diagnosis.goals import Goal
from bimpala.dual.kinds import step_facts
from bimpala.envs.kinds import Kind


@dataclass(frozen=True)
class Episodes:
    """
    Attributes:
        steps: A row for each step, episode by episode in the order in which they began.
        solving: Whether each step solved its episode.
    """

    steps: pd.DataFrame
    solving: Bool[np.ndarray, " step"]

    @classmethod
    def of(cls, steps: pd.DataFrame, goal: Goal) -> "Episodes":
        """Those that the steps cover from start to end. `goal` judges them if they have no column `solved`."""
        by_episode = steps.groupby("episode")
        is_whole = by_episode["ended"].transform("any") & (by_episode["episode_step"].transform("min") == 0)
        steps = steps[is_whole].sort_values(["episode", "episode_step"], ignore_index=True)
        return cls(steps, steps["solved"].to_numpy(bool) if "solved" in steps else goal.solved(steps))

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def of_step(self) -> Int[np.ndarray, " step"]:
        """The place of each step's episode."""
        return pd.factorize(self.steps["episode"])[0]

    @cached_property
    def starts(self) -> pd.DataFrame:
        """The first step of each episode, which describes its level."""
        return self.steps[self.steps["episode_step"] == 0].reset_index(drop=True)

    @cached_property
    def solved(self) -> Bool[np.ndarray, " episode"]:
        return self.total(self.solving) > 0

    @cached_property
    def lengths(self) -> Int[np.ndarray, " episode"]:
        return np.bincount(self.of_step)

    @property
    def rewards(self) -> Float[np.ndarray, " step"]:
        return self.steps["reward"].to_numpy(float)

    @property
    def level_facts(self) -> list[str]:
        """The columns that are known as an episode begins."""
        return [name for name in step_facts(self.steps) if name not in ("action", "level") and name[:5] != "next_"]

    def take(self, places: Int[np.ndarray, " chosen"]) -> "Episodes":
        """Only the episodes at these places."""
        kept = np.isin(self.of_step, places)
        return Episodes(self.steps[kept].reset_index(drop=True), self.solving[kept])

    def total(self, values: Any, discount: float = 1.0) -> Float[np.ndarray, " episode"]:
        """The sum over each episode of a number for each step."""
        weights = discount ** self.steps["episode_step"].to_numpy(float)
        return np.bincount(self.of_step, weights * np.asarray(values, float), len(self))

    def knows(self, kind: Kind) -> bool:
        """Whether its steps have all the facts that a kind names. Another task's may not."""
        return kind.facts <= set(self.steps)

    def within(self, kinds: Sequence[Kind | None]) -> Bool[np.ndarray, " episode"]:
        """The episodes whose level is of all these kinds, as far as that is known."""
        known = [kind.holds(self.starts) for kind in kinds if kind is not None and self.knows(kind)]
        return np.logical_and.reduce([np.ones(len(self), bool), *known])

    def shifted(self, values: np.ndarray, steps: int) -> np.ndarray:
        """Each step's value moved this many steps later in its episode, or if negative earlier. Gaps hold zero."""
        moved = np.roll(values, steps)
        return np.where(np.roll(self.of_step, steps) == self.of_step, moved, np.zeros((), values.dtype))
