"""A habit as a number that can be attributed: the mean of a measure over some frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Shaped

from bimpala import dual
from bimpala.diagnosis.episodes import Episodes
from bimpala.envs import Environment
from bimpala.envs.behaviours import Measure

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
            game = env.make_level(int(played.starts["level"][place]))
            for row in np.flatnonzero(played.of_step == place):
                if row in rows:
                    frames.append(game.frame.copy())
                game.step(int(actions[row]))
        return cls(name, np.stack(frames), _probability_of(actions[rows].tolist()), sign)

    def question(self, agent: Any) -> dual.Question:
        return dual.behaviour(agent, self.frames, self.measure, label=self.name)


def _probability_of(actions: Sequence[int]) -> Measure:
    chosen = torch.tensor(actions)[:, None]
    return lambda logits, _: logits.softmax(dim=1).gather(1, chosen)[:, 0]
