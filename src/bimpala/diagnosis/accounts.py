"""The exact account of a habit: how much of its change over training is owed to which rewards."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from bimpala import dual
from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.payments import Payment

_SPANS = 40


@dataclass(frozen=True)
class Account:
    """The four parts sum to the habit's change, `last` − `first`.

    Attributes:
        habit: The number that is accounted for, in words.
        of_rewards: Whether the parts are the credit of rewards. Otherwise they are the scores of the same steps.
        suspected: The part of the rewards in question.
        solving: That of the rewards for solving.
        other: That of all other rewards.
        rest: That of the critic's estimates, the value loss and entropy.
        steps, values: The habit in the course of training, by environment step.
    """

    habit: str
    first: float
    last: float
    of_rewards: bool
    suspected: float
    solving: float
    other: float
    rest: float
    steps: tuple[int, ...]
    values: tuple[float, ...]

    @property
    def change(self) -> float:
        return self.last - self.first

    def reached(self, share: float) -> int:
        """The step by which it had first made this share of its change."""
        made = (np.array(self.values) - self.first) * np.sign(self.change) >= share * abs(self.change)
        return self.steps[int(made.argmax()) if made.any() else -1]


class Ledger:
    """One habit's scores, step by step."""

    def __init__(self, answer: dual.Attribution, training: Episodes) -> None:
        self.answer = answer
        self._training = training
        self._scores = answer.table(by="sample", facts=False).set_index("sample")

    def accounts(self, payment: Payment | None) -> list[Account]:
        """By the credit of rewards, if the run has that, and then by the scores of the steps.

        Credit has no baseline, so a reward that the critic has long expected adds much noise to it. A step's score is
        net of that expectation, but cannot show a toll that is no longer paid.
        """
        return [self._account(payment, column) for column in ("credit", "score") if column in self._scores]

    def _account(self, payment: Payment | None, column: str) -> Account:
        of_rewards = column == "credit"
        parts = self._column(column)
        solving = self._training.solving
        own = np.zeros_like(solving)
        if payment is not None:
            own = (payment.paying if of_rewards else payment.earning)(self._training) & ~solving
        suspected = float(parts[own].sum())
        for_solving = float(parts[solving].sum())
        other = float(parts[~own & ~solving].sum())
        first, last = self.answer.base, self.answer.output
        rest = last - first - suspected - for_solving - other
        return Account(self.answer.label, first, last, of_rewards, suspected, for_solving, other, rest, *self._course())

    def _column(self, name: str) -> Float[np.ndarray, " step"]:
        return self._scores[name].reindex(self._training.steps["sample"]).fillna(0).to_numpy()

    def _course(self) -> tuple[tuple[int, ...], tuple[float, ...]]:
        samples = self._scores.index.to_numpy()
        sums, edges = np.histogram(samples, _SPANS, weights=self._scores["score"].to_numpy())
        values = self.answer.base + np.r_[0, sums.cumsum()]
        return tuple(edges.round().astype(int).tolist()), tuple(values.tolist())
