"""What training paid for, apart from solving: its rewards as a few rules, such as "+0.7 where action == 4".

Each rule is the kind of step whose mean best fits what the earlier rules have left of the rewards. A reward may come
some steps after the step that earned it, so every delay is tried.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bimpala.diagnosis.episodes import Episodes
from bimpala.dual.kinds import Found, StepSearch, step_facts
from bimpala.envs.kinds import Kind

MOST_DELAY = 8
_MOST_RULES = 8
_SAMPLED = 15_000  # of the first steps, when the agent still tries everything, and as many of the others
_CLEAR = 6.0  # standard errors of a rule's mean
_GAIN = 1.01  # a rule should be the very condition in the code, so a comparison need improve its fit only a little
_OF_THE_START = re.compile(r"level(_.+)?|start_\d+")
_PROMPT = 1.02  # a delay must fit this much better than none


@dataclass(frozen=True)
class Payment:
    """A rule of the rewards.

    Attributes:
        kind: The steps that earn it. None for what an ordinary step pays.
        delay: How many steps later it is paid.
        paid: The mean reward then.
    """

    kind: Kind | None
    delay: int
    paid: float

    @property
    def is_toll(self) -> bool:
        """Whether it is a cost that an agent can avoid."""
        return self.kind is not None and self.paid < 0

    def earning(self, episodes: Episodes) -> Bool[np.ndarray, " step"]:
        return np.ones(len(episodes.steps), bool) if self.kind is None else self.kind.holds(episodes.steps)

    def paying(self, episodes: Episodes) -> Bool[np.ndarray, " step"]:
        return episodes.shifted(self.earning(episodes), self.delay)


def find_payments(training: Episodes) -> list[Payment]:
    """The rules, the strongest first. The last is what an ordinary step pays, unless that is nothing."""
    ordinary = ~training.solving
    if not ordinary.any():
        return []
    usual = usual_reward(training)
    payments = _fitted(training, (training.rewards - usual) * ordinary) if _facts(training.steps) else []
    return [*payments, Payment(None, 0, usual)] if usual else payments


def owners(payments: Sequence[Payment], episodes: Episodes) -> Int[np.ndarray, " step"]:
    """For each step, the place of the rule that its reward is put down to, or −1. Of several, it is the largest."""
    owner = np.full(len(episodes.steps), -1)
    for place, payment in sorted(enumerate(payments), key=lambda pair: (pair[1].kind is not None, abs(pair[1].paid))):
        if payment.kind is None or episodes.knows(payment.kind):
            owner[payment.paying(episodes)] = place
    return owner


def prizes(payments: Sequence[Payment], episodes: Episodes, usual: float) -> Float[np.ndarray, " step"]:
    """What solving adds to each step's reward. The step that solves may also pay a toll, or the usual reward."""
    owner = owners(payments, episodes)
    otherwise = np.full(len(owner), usual)
    for place, payment in enumerate(payments):
        if payment.is_toll:
            otherwise[owner == place] = payment.paid
    return (episodes.rewards - otherwise) * episodes.solving


def usual_reward(training: Episodes) -> float:
    """Among the first steps, since an agent that has found a reward may collect it at most of the later ones."""
    first = training.rewards[~training.solving][:_SAMPLED]
    return float(np.median(first)) if len(first) else 0.0


def _facts(steps: pd.DataFrame) -> list[str]:
    """A reward seldom depends on where its episode began, and those facts would double the search."""
    return [name for name in step_facts(steps) if not _OF_THE_START.fullmatch(name)]


def _fitted(training: Episodes, left: Float[np.ndarray, " step"]) -> list[Payment]:
    fit = _Fit(training)
    payments: list[Payment] = []
    # A fit seldom improves as rules are taken out, so only the delay that was the most promising is searched again.
    promise = dict.fromkeys(range(MOST_DELAY + 1), np.inf)
    fresh: dict[int, Found | None] = {}
    while len(payments) < _MOST_RULES and max(promise.values()) > 0:
        delay = max(promise, key=promise.__getitem__)
        if delay not in fresh:
            found = fresh[delay] = fit.best(left, delay)
            promise[delay] = found.merit / (_PROMPT if delay else 1) if found else 0
            continue
        found = fresh[delay]
        assert found is not None
        paying = Payment(found.kind, delay, 0).paying(training) & ~training.solving
        payments.append(Payment(found.kind, delay, float(training.rewards[paying].mean())))
        left = left - paying * left[paying].mean()
        fresh = {}
    # A later rule may only correct the size of an earlier one.
    distinct: dict[bytes, Payment] = {}
    for payment in payments:
        distinct.setdefault((payment.paying(training) & ~training.solving).tobytes(), payment)
    return list(distinct.values())


class _Fit:
    """Searches a sample of the steps."""

    def __init__(self, training: Episodes) -> None:
        count = len(training.steps)
        later = np.random.default_rng(0).permutation(np.arange(_SAMPLED, count))[:_SAMPLED]
        self._rows = np.r_[np.arange(min(count, _SAMPLED)), np.sort(later)]
        self._training = training
        self._search = StepSearch(training.steps.iloc[self._rows], _facts(training.steps))

    def best(self, left: Float[np.ndarray, " step"], delay: int) -> Found | None:
        """The kind of step that is followed, after the delay, by the clearest gain or loss."""
        signal = self._training.shifted(left, -delay)[self._rows]
        known = self._training.shifted(~self._training.solving, -delay)[self._rows]
        signs = [sign for sign in (1, -1) if (sign * signal > 1e-9).any()]
        found = [self._search.best(sign * signal, known, power=0.5, errors=0, gain=_GAIN) for sign in signs]
        clear = [
            each for each in found if each and each.total > _CLEAR * signal[each.rows].std() * len(each.rows) ** 0.5
        ]
        return max(clear, key=lambda each: each.merit, default=None)
