"""A lack: a kind of level that holds most of the failures, and that training seldom met."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bimpala.diagnosis.episodes import Episodes
from bimpala.dual.kinds import StepSearch
from bimpala.envs.kinds import Kind

SELDOM = 0.02  # of training's episodes
_SHIFT = 8  # or a test has this many times training's share of such levels
_MOST = 0.6  # of the failures
_OFTEN = 0.3  # the least share of such levels that is failed
_WEIGHT = 5  # 1% of training counts against a kind as much as 5% of the failures count for it
_SAMPLED = 10_000


@dataclass(frozen=True)
class Lack:
    """
    Attributes:
        kind: Of level.
        met: How many of training's `episodes` were of it.
        failures: Its share of the test's failures, and `failed` the share of such test levels that are failed. None
            where the user named a behaviour.
        elsewhere: The share of training's other episodes that were failed, towards its end.
        score: The total score of those episodes for that behaviour.
    """

    kind: str
    met: int
    episodes: int
    elsewhere: float
    failures: float | None = None
    failed: float | None = None
    score: float | None = None


def find_lack(test: Episodes, training: Episodes, drawn_by: Collection[str]) -> Lack | None:
    """
    Args:
        drawn_by: The facts by which training can draw more levels. They are used if there are any.
    """
    shared = [name for name in test.level_facts if name in training.steps]
    facts = [name for name in shared if name in drawn_by] or shared
    kind = _separating(test.starts[~test.solved], training.starts, facts) if facts else None
    if kind is None:
        return None
    in_test = kind.holds(test.starts)
    lack = lack_of(kind, training)
    failures = float(in_test[~test.solved].mean())
    failed = float((~test.solved)[in_test].mean())
    is_rare = lack.met / lack.episodes <= max(SELDOM, in_test.mean() / _SHIFT)
    # An agent that fails its usual levels nearly as often has not learnt yet, whatever it met.
    if is_rare and failures >= _MOST and failed >= max(_OFTEN, 2 * lack.elsewhere):
        return Lack(lack.kind, lack.met, lack.episodes, lack.elsewhere, failures, failed)
    return None


def lack_of(kind: Kind, training: Episodes) -> Lack:
    """How often training met a kind."""
    met = training.within([kind])
    others = training.solved[~met]
    late = others[-max(len(others) // 10, 1) :]
    return Lack(str(kind), int(met.sum()), len(training), float(1 - late.mean()) if len(late) else 0.0)


def _separating(failed: pd.DataFrame, trained: pd.DataFrame, facts: list[str]) -> Kind | None:
    """The kind that has the most failures and the fewest of training's episodes."""
    trained = trained.sample(min(len(trained), _SAMPLED), random_state=0)
    table = pd.concat([failed[facts], trained[facts]], ignore_index=True)
    signal = np.r_[np.full(len(failed), 1 / len(failed)), np.full(len(trained), -_WEIGHT / len(trained))]
    found = StepSearch(table, facts).best(signal, depth=2, power=0, errors=0)
    return found.kind if found else None
