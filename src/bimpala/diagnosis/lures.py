"""Which rewards make failing pay. A task's harmless oddities do not, however odd they are.

Failed episodes are set beside some that solved such levels. A rule of the rewards tempts a failed episode if it gives
that episode half a prize more than it gave those: by a bonus that the failure collects, or by a toll that it avoids. A
rule's strength is how much of the prize it makes up in that way, over the number of failures. So 1 means that failing
pays as well as solving.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Bool, Float

from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.failures import Failure, members
from bimpala.diagnosis.payments import Payment, owners, prizes, usual_reward

Chosen = Bool[np.ndarray, " episode"]
_TEMPTING = 0.5  # of the prize
_ENOUGH = 0.25  # strength. A fault may cause only some of the failures on a kind of level
_MOST_RULES = 3
_FEWEST = 5  # episodes
_COMPARED = 20  # solved episodes. Later ones would be just those in which the agent can avoid a toll
_PLAYED = 200  # of their levels, to find those that it fails now
_LATE = 0.75  # from this share of the episodes on, training's failures count as the last agent's


@dataclass(frozen=True)
class Lure:
    """A rule that makes some failures pay.

    Attributes:
        failure: Their place among the kinds of failure.
        tempted: The episodes that it tempts: of the test if `in_test`, and else of training.
        gained: What the rule gives such an episode, and `usual` what it gave a solved one. Neither is discounted.
    """

    payment: Payment
    failure: int
    in_test: bool
    tempted: Chosen
    strength: float
    gained: float
    usual: float


class _Earnings:
    """What each episode of a table got from each rule. `discounted` and `plain` are [rule, episode]."""

    def __init__(self, episodes: Episodes, payments: Sequence[Payment], discount: float) -> None:
        owner = owners(payments, episodes)
        # A toll may lie under the prize, on the very step that solves.
        parts = [np.where(episodes.solving, min(each.paid, 0), episodes.rewards) for each in payments]
        parts = [part * (owner == number) for number, part in enumerate(parts)]
        self.discounted = [episodes.total(part, discount) for part in parts]
        self.plain = [episodes.total(part) for part in parts]
        self.returns = episodes.total(episodes.rewards, discount)


@dataclass(frozen=True)
class _Success:
    """The medians of some solved episodes: their prize, their return, and what each rule gave them."""

    prize: float
    returned: float
    discounted: Float[np.ndarray, " rule"]
    plain: Float[np.ndarray, " rule"]


def find_lures(
    payments: Sequence[Payment],
    failures: Sequence[Failure],
    exam: Exam,
    training: Episodes,
    discount: float,
    solves: Callable[[list[int]], Chosen],
) -> list[Lure]:
    """The rules that make failing pay, the strongest first.

    Failures are taken from the test, and also from the end of training, since the test's task may lack the fault.

    Args:
        solves: Whether the last agent solves each of some training levels.
    """
    if not payments or training.solved.sum() < _FEWEST:
        return []
    test = exam.episodes
    of_kind = training.within([exam.kind])
    usual = usual_reward(training)
    in_training = [_first_solved(training, like & of_kind, solves) for like in members(failures, training)]
    # Training may have solved only the levels on which no toll was in the way.
    has_toll = any(payment.is_toll for payment in payments)
    by_luck = [exam.solved_by_luck(like & ~test.solved) if has_toll else None for like in members(failures, test)]
    in_test = [lucky or first for lucky, first in zip(by_luck, in_training, strict=True)]

    def weighing(episodes: Episodes, solved: Sequence[Episodes]) -> _Weighing:
        successes = [_success(each, payments, discount, usual) for each in solved]
        return _Weighing(payments, successes, _Earnings(episodes, payments, discount), in_test=episodes is test)

    late = of_kind & (np.arange(len(training)) >= _LATE * len(training))
    lures = weighing(test, in_test).strongest(_alike(failures, test, ~test.solved))
    others = weighing(training, in_training).strongest(_alike(failures, training, late & ~training.solved), lures)
    return [*lures, *others][:_MOST_RULES]


def _first_solved(training: Episodes, like: Chosen, solves: Callable[[list[int]], Chosen]) -> Episodes:
    """On the very levels that are failed now, if there are enough; or else on those of the kind, or on any."""
    choices = [np.flatnonzero(training.solved & like)[:_PLAYED], np.flatnonzero(training.solved)]
    if "level" in training.starts and len(choices[0]):
        choices.insert(0, choices[0][~solves(training.starts["level"][choices[0]].tolist())])
    return training.take(next(choice for choice in choices if len(choice) >= _FEWEST)[:_COMPARED])


def _success(solved: Episodes, payments: Sequence[Payment], discount: float, usual: float) -> _Success:
    earned = _Earnings(solved, payments, discount)
    returned = float(np.median(earned.returns))
    prize = float(np.median(solved.total(prizes(payments, solved, usual), discount)))
    discounted, plain = (np.median(each, axis=1) for each in (earned.discounted, earned.plain))
    # Where solving pays no more than an ordinary step, it is the whole return that is at stake.
    return _Success(prize if prize > 0 else abs(returned), returned, discounted, plain)


def _alike(failures: Sequence[Failure], episodes: Episodes, failed: Chosen) -> list[tuple[int, Chosen]]:
    """The failed episodes, by their kind of level and by whether time ran out."""
    timed_out = episodes.total(episodes.steps["timed_out"]) > 0
    groups = product(enumerate(members(failures, episodes)), (timed_out, ~timed_out))
    return [(number, like & ending & failed) for (number, like), ending in groups]


@dataclass(frozen=True)
class _Weighing:
    """Of the failures in one table."""

    payments: Sequence[Payment]
    successes: Sequence[_Success]
    earned: _Earnings
    in_test: bool

    def strongest(self, groups: Sequence[tuple[int, Chosen]], first: Sequence[Lure] = ()) -> list[Lure]:
        """Each rule must explain episodes that no earlier one has. Those of `first` are named already."""
        named = [lure.payment for lure in first]
        waiting = list(range(len(self.payments)))
        left = np.ones(len(self.earned.returns), bool)
        lures: list[Lure] = []
        while True:
            tried = [self._lure(rule, failure, failed, left) for rule, (failure, failed) in product(waiting, groups)]
            weighed = [lure for lure in tried if lure]
            strong = [lure for lure in weighed if lure.strength >= _ENOUGH]
            if not strong:
                return lures
            best = max(
                strong, key=lambda lure: (lure.payment in named, lure.tempted.sum() * abs(lure.gained - lure.usual))
            )
            if best.payment not in named:
                lures.append(best)
            waiting.remove(self.payments.index(best.payment))
            left = left & ~np.any([lure.tempted for lure in weighed if lure.payment == best.payment], axis=0)

    def _lure(self, rule: int, failure: int, failed: Chosen, left: Chosen) -> Lure | None:
        payment = self.payments[rule]
        success = self.successes[failure]
        gains = self.earned.discounted[rule] - success.discounted[rule]
        tempted = failed & left & (gains >= _TEMPTING * success.prize)
        if tempted.sum() < _FEWEST or not success.prize:
            return None
        # Half of a shaping term looks like a bonus or a toll, but its other half takes that back.
        net_gains = (self.earned.returns if payment.paid > 0 else 0) + success.prize - success.returned
        made_up = np.minimum(gains, net_gains)[tempted]
        # Noise tempts some episodes too, but it cancels over them all.
        total = min(made_up.sum() - np.linalg.norm(made_up), gains[failed & left].sum())
        strength = float(total / success.prize / failed.sum())
        gained = float(self.earned.plain[rule][tempted].mean())
        return Lure(payment, failure, self.in_test, tempted, strength, gained, float(success.plain[rule]))
