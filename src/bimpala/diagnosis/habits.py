"""A habit as a number that can be attributed: the mean of a measure over some frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Shaped

from bimpala import dual
from bimpala.diagnosis.episodes import Episodes
from bimpala.envs import Environment, Episode
from bimpala.envs.behaviours import Measure
from bimpala.envs.visits import steps_of

_EPISODES = 64
_FRAMES = 128


@dataclass(frozen=True)
class Habit:
    """
    Attributes:
        name: The number, in words.
        sign: 1 if more of it is worse, and −1 if less is.
    """

    name: str
    frames: Shaped[np.ndarray, "frame ..."]
    measure: Measure
    sign: int = 1

    @classmethod
    def of_steps(
        cls, name: str, env: Environment, played: Episodes, chosen: Bool[np.ndarray, " step"], sign: int = 1
    ) -> "Habit":
        """The probability of doing again what was done at some steps of test episodes."""
        places = np.unique(played.of_step[chosen])[:_EPISODES]
        rows = np.flatnonzero(chosen & np.isin(played.of_step, places))
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:_FRAMES])
        actions = played.steps["action"].to_numpy()
        frames = []
        for place in np.unique(played.of_step[rows]):
            own = np.flatnonzero(played.of_step == place)
            level = int(played.starts["level"][place])
            games = steps_of(env, Episode(level, actions[own], played.rewards[own], solved=None, frames=None))
            frames += [game.frame.copy() for row, game in zip(own, games, strict=True) if row in rows]
        return cls(name, np.stack(frames), _probability_of(actions[rows].tolist()), sign)

    def question(self, agent: Any) -> dual.Question:
        return dual.behaviour(agent, self.frames, self.measure, label=self.name)


def _probability_of(actions: Sequence[int]) -> Measure:
    chosen = torch.tensor(actions)[:, None]
    return lambda logits, _: logits.softmax(dim=1).gather(1, chosen)[:, 0]
