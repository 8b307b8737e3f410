"""Prioritised level replay (Jiang, Grefenstette and Rocktäschel, 2021): repeat the levels that surprised the critic.

A level's score is the mean |advantage| of its last episode. A level is drawn again with the probability

    (1 − staleness) · P(rank^(−1 / temperature)) + staleness · P(iterations since it was last played).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from bimpala.errors import check_range, integer


@dataclass
class LevelReplay:
    """The settings of prioritised level replay.

    Args:
        share: Of the episodes, how many play a level again. The rest are the environment's own.
        temperature: The lower, the more the top ranks take.
        staleness: How much of the draw goes by the time since a level was played, and not by its score.
        capacity: How many levels are remembered. Those of lowest score make room.
    """

    share: float = 0.5
    temperature: float = 1.0
    staleness: float = 0.1
    capacity: int = 4_000

    def __post_init__(self) -> None:
        check_range("level replay's share", self.share, 0, 1)
        check_range("level replay's temperature", self.temperature, 0.01, 100)
        check_range("level replay's staleness", self.staleness, 0, 1)
        self.capacity = integer("level replay's capacity", self.capacity, 1, 1_000_000)


class LevelScores:
    """The levels that one rank remembers, highest score first."""

    def __init__(self, settings: LevelReplay, games: int) -> None:
        self.settings = settings
        self.levels = np.zeros(0, np.int64)
        self.scores = np.zeros(0)
        self.ages = np.zeros(0, np.int64)
        self.running = np.zeros(games)  # Σ|advantage| of each game's episode so far

    def probabilities(self) -> Float[np.ndarray, " level"]:
        by_rank = np.arange(1.0, len(self.levels) + 1) ** (-1 / self.settings.temperature)
        staleness = self.settings.staleness
        return (1 - staleness) * by_rank / by_rank.sum() + staleness * self.ages / self.ages.sum()

    def draw(self, random: np.random.Generator, shape: tuple[int, int]) -> Int[np.ndarray, "step game"]:
        """The level for an episode that begins at each step of each game, or −1 to keep the environment's."""
        if not len(self.levels):
            return np.full(shape, -1)
        again = random.choice(self.levels, shape, p=self.probabilities())
        return np.where(random.random(shape) < self.settings.share, again, -1)

    def update(
        self,
        levels: Int[np.ndarray, "step game"],
        episode_steps: Int[np.ndarray, "step game"],
        advantages: Float[np.ndarray, "step game"],
        ended: Bool[np.ndarray, "step game"],
    ) -> None:
        finished = []
        for t, over in enumerate(ended):
            self.running += np.abs(advantages[t])
            finished.append(self.running[over] / (episode_steps[t, over] + 1))
            self.running[over] = 0
        # Newest first, since np.unique keeps a level's first entry.
        known = np.concatenate([levels[ended][::-1], self.levels])
        scores = np.concatenate([np.concatenate(finished)[::-1], self.scores])
        ages = 1 + np.concatenate([np.zeros(ended.sum(), np.int64), self.ages])
        newest = np.unique(known, return_index=True)[1]
        kept = newest[np.argsort(-scores[newest], kind="stable")[: self.settings.capacity]]
        self.levels = known[kept]
        self.scores = scores[kept]
        self.ages = ages[kept]

    def state_dict(self) -> dict[str, Any]:
        return {name: torch.tensor(vars(self)[name]) for name in ("levels", "scores", "ages", "running")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: values.cpu().numpy().copy() for name, values in state.items()})
