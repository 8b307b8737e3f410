"""The facts of steps, as the columns of a table.

    ended         whether it was its episode's last; and if so, whether that `timed_out` or was `solved`
    <key>         the `info` that came with the step's observation
    next_<key>    the `info` that came with its reward
    obs_<name>    the entries of a short observation, by their names or numbers
    <fact>        the facts of its level

No column replaces another. A key that is taken becomes `info_<key>`, and a level's fact `level_<fact>`.
A step that lacks a key has an empty cell. In a column with empty cells, booleans are 0 and 1. In a column with any
text, all is text.
"""

import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped

from bimpala.envs.base import Environment, Game
from bimpala.envs.gymnasium_env import as_environment
from bimpala.envs.infos import MOST_ENTRIES, Info, StepInfo
from bimpala.envs.play import Episode
from bimpala.envs.vector import VectorEnv
from bimpala.errors import InputError

#: A table by level has these whatever the environment. They describe training on a level, and not the level.
OF_TRAINING = ("level", "score", "episodes", "samples", "return", "spread", "runs")
#: No fact may have one of these names.
OWN_COLUMNS = (*OF_TRAINING, "episode", "sample", "query", "attention", "episode_step", "action", "advantage", "reward")
#: How a step came out.
OUTCOMES = ("ended", "timed_out", "solved")


def has_step_facts(env: Environment) -> bool:
    return math.prod(env.shape) <= MOST_ENTRIES or env.gives_info()


def entries_of(frames: Shaped[np.ndarray, "step ..."], names: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """A column for each number of a short observation. A long one has none."""
    size = math.prod(frames.shape[1:])
    if size > MOST_ENTRIES:
        return {}
    words = [re.sub(r"\W+", "_", name).strip("_") for name in names]
    labels = words if len(set(words)) == size else range(size)
    return {f"obs_{label}": column for label, column in zip(labels, frames.reshape(-1, size).T, strict=True)}


class StepLog:
    """Gathers what games say of their steps."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._infos: list[StepInfo] = []
        self._frames: list[np.ndarray] = []
        self._keeps_frames = math.prod(env.shape) <= MOST_ENTRIES

    def step(self, envs: VectorEnv, actions: Int[np.ndarray, " game"]) -> None:
        """Take a step in each game."""
        if self._keeps_frames:
            self._frames.append(envs.frames.copy())
        self._infos += envs.step_with_info(actions)

    def play(self, game: Game, episode: Episode) -> None:
        """Play an episode again."""
        for action, reward in zip(episode.actions.tolist(), episode.rewards.tolist(), strict=True):
            if self._keeps_frames:
                self._frames.append(game.frame[None].copy())
            self._infos.append(self._env.step_with_info(game, action))
            if self._infos[-1].reward != reward:
                raise InputError(f"level {episode.level} of {self._env.title} gives other rewards than it did in play")
        if episode.stopped:
            self._infos[-1] = self._infos[-1]._replace(ended=True, timed_out=True)

    def table(self) -> pd.DataFrame:
        """A row for each step, with how it came out, its `info` and its observation."""
        entries = entries_of(np.concatenate(self._frames), self._env.input_names) if self._frames else {}
        return pd.DataFrame(info_columns(self._infos, bool(self._env.solved_means), entries) | entries)


def info_columns(infos: Sequence[StepInfo], can_be_solved: bool, others: Iterable[str]) -> dict[str, Any]:
    """How each step came out, and its `info`. No column gets one of the `others` as its name."""
    names = [name for name in OUTCOMES if name != "solved" or can_be_solved]
    outcomes = {name: [bool(getattr(info, name)) for info in infos] for name in names}
    before = _by_key([info.before for info in infos])
    after = {f"next_{key}": column for key, column in _by_key([info.after for info in infos]).items()}
    taken = {*OWN_COLUMNS, *OUTCOMES, "time", *after, *others}
    return outcomes | {_info_name(key, taken, before): column for key, column in before.items()} | after


def _by_key(infos: Sequence[Info]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for info in infos for key in info)
    return {str(key): [info.get(key, math.nan) for info in infos] for key in keys}


def _info_name(key: str, taken: Container[str], keys: Container[str]) -> str:
    name = key
    while name in taken or name.partition("_")[0] == "credit" or (name != key and name in keys):
        name = f"info_{name}"
    return name


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Tables of steps, one below the other, with one type for each column."""
    table = pd.concat(tables)
    for name in table.columns[table.dtypes == np.dtype(object)]:
        has_text = any(issubclass(kind, str) for kind in set(map(type, table[name])))
        table[name] = table[name].map(str, na_action="ignore") if has_text else table[name].astype(float)
    return table


def level_facts(env: Environment, levels: Sequence[int]) -> pd.DataFrame:
    """The environment's facts, with the levels as the index."""
    facts = {}
    for name, column in env.facts(levels).items():
        if np.shape(np.asarray(column, object)) != (len(levels),):
            raise InputError(f"the fact `{name}` of {env.title} must have one value for each of {len(levels):,} levels")
        while name in OWN_COLUMNS or name in facts:
            name = f"level_{name}"
        facts[name] = list(column)
    return stacked([pd.DataFrame(facts, index=levels)])


def with_level_facts(table: pd.DataFrame, facts: pd.DataFrame, repeat: bool = False) -> pd.DataFrame:
    """A table with the facts of each row's `level`. A column that it has already is left out, unless `repeat`."""
    table = table.copy(deep=False)
    for name, column in facts.reindex(table["level"]).set_axis(table.index).items():
        while name in table and (repeat or not table[name].equals(column)):
            name = f"level_{name}"
        table[name] = column
    return table


def played_steps(env: Environment, episodes: Sequence[Episode]) -> pd.DataFrame:
    """A row for each step of some episodes, with the same facts as the steps of training have.

    Args:
        env: The environment in which they were played. It may also be a `gymnasium.Env`, or the id of one.
        episodes: From `play`. The column `episode` is the place in this list.
    """
    if not episodes:
        raise InputError("there are no episodes to describe")
    env = as_environment(env)
    log = StepLog(env)
    for episode in episodes:
        log.play(env.make_level(episode.level), episode)
    lengths = [len(episode.actions) for episode in episodes]
    own = {
        "level": np.repeat([episode.level for episode in episodes], lengths),
        "episode": np.repeat(range(len(episodes)), lengths),
        "episode_step": np.concatenate([np.arange(length) for length in lengths]),
        "action": np.concatenate([episode.actions for episode in episodes]),
        "reward": np.concatenate([episode.rewards for episode in episodes]),
    }
    table = pd.DataFrame(own).join(stacked([log.table()]))
    return with_level_facts(table, level_facts(env, np.unique(own["level"]).tolist()))
