"""The rewards that taught a habit. A rule of the rewards is named only if the exact account bears it out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from bimpala.diagnosis.accounts import Account, Ledger
from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.failures import Failure, members
from bimpala.diagnosis.habits import Habit
from bimpala.diagnosis.lures import Lure
from bimpala.diagnosis.payments import Payment
from bimpala.envs.kinds import Comparison, Joined, Kind

Scoring = Callable[[Sequence[Habit]], list[Ledger]]
_BEARS_OUT = 0.05  # of a habit's change, that rewards which make failing pay must account for
_ALONE = 0.5  # the same, where nothing else speaks for them
_MOST_CAUSES = 2


@dataclass(frozen=True)
class Cause:
    """Rewards that taught a habit.

    Attributes:
        kind: The steps that earn them. There were this many `steps` in training.
        delay: How many steps later they are paid.
        paid: Their mean, and `elsewhere` the median reward of the other steps that solve nothing.
        ends: The share of those steps that end an episode without solving it.
        prize: The median reward for solving.
        gained: What a failed episode gets from them, and `usual` what a solved one got. None for a named habit.
        paying: The steps at which they are paid, as `without_rewards` takes it.
    """

    kind: str
    steps: int
    delay: int
    paid: float
    elsewhere: float
    ends: float
    prize: float | None
    gained: float | None
    usual: float | None
    paying: str
    account: Account


def causes_of_failures(
    lures: Sequence[Lure], failures: Sequence[Failure], exam: Exam, training: Episodes, score: Scoring
) -> tuple[Cause, ...]:
    """Those of the lures that did teach the habit which they reward."""
    test = exam.episodes
    groups = members(failures, test)
    failed = [lure.tempted if lure.in_test else groups[lure.failure] & ~test.solved for lure in lures]
    habits = [_habit(lure.payment, exam, episodes) for lure, episodes in zip(lures, failed, strict=True)]
    causes = []
    for lure, habit, ledger in zip(lures, habits, score(habits) if habits else (), strict=True):
        for account in ledger.accounts(lure.payment):
            if habit.sign * account.suspected > _BEARS_OUT * habit.sign * account.change > 0:
                causes.append(_cause(lure.payment, training, account, lure))
                break
    return tuple(causes)


def _habit(payment: Payment, exam: Exam, failed: Bool[np.ndarray, " episode"]) -> Habit:
    """A bonus teaches what the agent does in its failures. A toll teaches it to leave out steps that solving needs."""
    lucky = exam.solved_by_luck(failed) if payment.is_toll else None
    if lucky and payment.kind and lucky.knows(payment.kind) and (tolled := payment.earning(lucky)).any():
        # An agent that has paid most of the toll may well pay the rest, so it is the first step that it avoids.
        first = tolled & (pd.Series(tolled).groupby(lucky.of_step).cumsum() == 1).to_numpy()
        name = "the probability of the first such step on a route that solves those levels"
        return Habit.of_steps(name, exam.env, lucky, first, sign=-1)
    test = exam.episodes
    name = "the mean probability of the moves that the agent makes in those failures"
    return Habit.of_steps(name, exam.env, test, failed[test.of_step])


def causes_of_habit(payments: Sequence[Payment], habit: Habit, ledger: Ledger, training: Episodes) -> tuple[Cause, ...]:
    """The rules that account for most of a habit's growth. What every step pays cannot favour one."""
    accounts = [(payment, ledger.accounts(payment)[0]) for payment in payments if payment.kind is not None]
    accounts.sort(key=lambda pair: -habit.sign * pair[1].suspected)
    return tuple(
        _cause(payment, training, account, None)
        for payment, account in accounts[:_MOST_CAUSES]
        if habit.sign * account.suspected > _ALONE * habit.sign * account.change > 0
        and habit.sign * account.suspected > habit.sign * account.solving
    )


def _cause(payment: Payment, training: Episodes, account: Account, lure: Lure | None) -> Cause:
    rewards = training.rewards
    paying = payment.paying(training) & ~training.solving
    others = rewards[~paying & ~training.solving]
    ends = (training.steps["ended"] & ~training.steps["timed_out"]).to_numpy()
    unsolving = Comparison("solved" if "solved" in training.steps else "ended", "==", False)
    return Cause(
        kind=str(payment.kind or unsolving),
        steps=int(paying.sum()),
        delay=payment.delay,
        paid=payment.paid,
        elsewhere=float(np.median(others)) if len(others) else payment.paid,
        ends=float(ends[paying].mean()),
        prize=float(np.median(rewards[training.solving])) if training.solving.any() else None,
        gained=lure.gained if lure else None,
        usual=lure.usual if lure else None,
        paying=str(_paying_kind(payment, training, unsolving)),
        account=account,
    )


def _paying_kind(payment: Payment, training: Episodes, unsolving: Comparison) -> Kind:
    """It spares the rewards for solving. A late reward's step has no facts of its own, so it is known by its size."""
    if payment.kind is None:
        return unsolving
    if payment.delay:
        low, high = sorted(float(f"{payment.paid * factor:.2g}") for factor in (0.5, 1.5))
        return Joined("and", (Comparison("reward", ">=", low), Comparison("reward", "<=", high), unsolving))
    if not (payment.paying(training) & training.solving).any():
        return payment.kind
    parts = payment.kind.parts if isinstance(payment.kind, Joined) else (payment.kind,)
    return Joined("and", (*parts, unsolving))
