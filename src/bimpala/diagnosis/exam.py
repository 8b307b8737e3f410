"""The test on which an agent is diagnosed: a task, its levels, and the steps that each is allowed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.goals import Goal
from bimpala.envs import Environment, Episode, play, random_policy
from bimpala.envs.kinds import Kind, parse_kind
from bimpala.envs.steps import played_steps
from bimpala.envs.testing import TestLevels
from bimpala.nn import wrap
from bimpala.policies.contract import copy_network
from bimpala.run import Run

_RANDOM_LEVELS = 100
_TRIES = 4
_FEWEST_LUCKY = 5
_MOST_LUCKY = 20


@dataclass(frozen=True)
class Exam:
    """An agent's test. It is played when first asked about."""

    agent: Any
    env: Environment
    levels: TestLevels
    max_steps: int
    seed: int

    @cached_property
    def played(self) -> list[Episode]:
        return self.play(self.agent, list(self.levels))

    @cached_property
    def episodes(self) -> Episodes:
        return Episodes.of(self._steps, self.goal)

    @cached_property
    def goal(self) -> Goal:
        """For steps that do not say whether they solved their episode."""
        return Goal.infer(self._steps, self._random_steps)

    @property
    def kind(self) -> Kind | None:
        """That of all its levels, if the user chose one."""
        return parse_kind(self.levels.kind) if self.levels.kind else None

    @property
    def solved_at_random(self) -> float:
        return float(Episodes.of(self._random_steps, self.goal).solved.mean())

    def play(self, agent: Any, levels: Sequence[int], env: Environment | None = None) -> list[Episode]:
        return play(agent, levels, max_steps=self.max_steps, seed=self.seed, env=env or self.env, keep_frames=False)

    def solved_by(self, agent: Any, levels: Sequence[int], env: Environment | None = None) -> np.ndarray:
        """Whether any agent solves each of some levels, by default of this test's task."""
        return self._solved(self.play(agent, levels, env), env or self.env)

    def solved_by_luck(self, chosen: Bool[np.ndarray, " episode"]) -> Episodes | None:
        """Episodes in which random actions solve the levels of some of the test's, if a few tries give enough."""
        levels = self.episodes.starts["level"][chosen].tolist()[:_RANDOM_LEVELS]
        lucky: list[Episode] = []
        for seed in range(_TRIES):
            if levels and len(lucky) < _MOST_LUCKY:
                played = replace(self, seed=seed).play(random_policy(self.env), levels)
                lucky += compress(played, self._solved(played, self.env))
        if len(lucky) < _FEWEST_LUCKY:
            return None
        return Episodes.of(played_steps(self.env, lucky[:_MOST_LUCKY]), self.goal)

    def like_agent(self, run: Run, step: int | None = None) -> Any:
        """An agent of a run that has the same network, which may be of the user's own class."""
        return wrap(run.agent(step, into=copy_network(self.agent)))

    def _solved(self, played: list[Episode], env: Environment) -> np.ndarray:
        if env.solved_means:
            return np.array([episode.solved for episode in played], bool)
        return Episodes.of(played_steps(env, played), self.goal).solved

    @cached_property
    def _steps(self) -> pd.DataFrame:
        return played_steps(self.env, self.played)

    @cached_property
    def _random_steps(self) -> pd.DataFrame:
        return played_steps(self.env, self.play(random_policy(self.env), self.levels.levels[:_RANDOM_LEVELS]))
