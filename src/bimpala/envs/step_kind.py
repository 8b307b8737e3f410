"""Telling, while games are played, which of their steps are of a kind."""

from contextlib import closing

import numpy as np
import pandas as pd
from jaxtyping import Bool, Shaped

from bimpala.envs.base import Environment
from bimpala.envs.kinds import Kind, parse_kind
from bimpala.envs.steps import StepLog, level_facts, stacked, with_level_facts
from bimpala.envs.vector import VectorEnv
from bimpala.errors import choice

_GAMES = 8
_STEPS = 32
_ROUNDS = 80  # some keys of `info` come only now and then, so 20,000 steps are played before one is called unknown


class StepKind:
    """A kind of step in an environment. It is refused if it names a column that random play never shows."""

    def __init__(self, text: str, env: Environment, max_episode_steps: int | None) -> None:
        self._kind = parse_kind(text)
        self._env = env
        self._needs_levels = True
        self._log = StepLog(env)
        with closing(VectorEnv(env, range(_GAMES), max_episode_steps)) as envs:
            met = self._random_play(envs)
        for name in self._kind.facts:
            choice("column of a step", name, met.columns)
        self._kind.holds(met)  # which refuses to compare text with a number
        of_levels = level_facts(env, [int(met["level"].iloc[0])]).columns
        endings = tuple(name.lower() for name in of_levels)
        self._needs_levels = any(name.lower().endswith(endings) for name in self._kind.facts)

    def step(self, envs: VectorEnv, actions: np.ndarray) -> None:
        """Take a step in each game, and note its facts."""
        self._log.step(envs, actions)

    def among(
        self, before: Shaped[np.ndarray, "step game"], after: Shaped[np.ndarray, "step game"]
    ) -> Bool[np.ndarray, "step game"]:
        """Which of the steps since the last call are of the kind, given the games' table before and after each."""
        return _holds(self._kind, self._table(before, after)).reshape(before.shape)

    def _table(self, before: np.ndarray, after: np.ndarray) -> pd.DataFrame:
        own = {name: before[name].ravel() for name in ("level", "episode_step")}
        own |= {name: after[name].ravel() for name in ("action", "reward")}
        table = pd.DataFrame(own).join(stacked([self._log.table()]))
        self._log = StepLog(self._env)
        if not self._needs_levels:
            return table
        return with_level_facts(table, level_facts(self._env, np.unique(own["level"]).tolist()), repeat=True)

    def _random_play(self, envs: VectorEnv) -> pd.DataFrame:
        """Its steps, until they have all the kind's columns."""
        random = np.random.default_rng(0)
        tables = []
        for _ in range(_ROUNDS):
            rows = [envs.table.copy()]
            for actions in random.integers(self._env.actions, size=(_STEPS, _GAMES)):
                self.step(envs, actions)
                rows.append(envs.table.copy())
            tables.append(self._table(np.stack(rows[:-1]), np.stack(rows[1:])))
            if self._kind.facts <= {name for table in tables for name in table}:
                break
        return stacked(tables)


def _holds(kind: Kind, table: pd.DataFrame) -> Bool[np.ndarray, " step"]:
    """A key that none of these steps has is an empty column."""
    known = {name.lower() for name in table}
    return kind.holds(table.assign(**{name: np.nan for name in kind.facts if name.lower() not in known}))
