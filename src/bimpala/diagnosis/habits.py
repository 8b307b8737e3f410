"""A habit as a number that can be attributed: the mean of a measure over some frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Shaped

from bimpala import dual
from bimpala.diagnosis.exam import Exam
from bimpala.envs import play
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
    def of_steps(cls, name: str, exam: Exam, chosen: Bool[np.ndarray, " step"]) -> "Habit":
        """The probability of doing again what the agent did at some steps of its test."""
        test = exam.episodes
        places = np.unique(test.of_step[chosen])[:_EPISODES]
        levels = test.starts["level"].to_numpy()[places].tolist()
        played = play(exam.agent, levels, max_steps=exam.max_steps, seed=exam.seed, env=exam.env)
        episodes = dict(zip(places.tolist(), played, strict=True))
        rows = np.flatnonzero(chosen & np.isin(test.of_step, places))
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:_FRAMES])
        times = test.steps["episode_step"].to_numpy()
        frames = np.stack([episodes[test.of_step[row]].frames[times[row]] for row in rows])  # type: ignore[index]
        return cls(name, frames, _probability_of(test.steps["action"].to_numpy()[rows].tolist()))

    def question(self, agent: Any) -> dual.Question:
        return dual.behaviour(agent, self.frames, self.measure, label=self.name)


def _probability_of(actions: Sequence[int]) -> Measure:
    chosen = torch.tensor(actions)[:, None]
    return lambda logits, _: logits.softmax(dim=1).gather(1, chosen)[:, 0]
