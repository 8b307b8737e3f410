"""What goes wrong, from evaluation alone: the kinds of level that are failed, and what the agent does there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool
from scipy.special import bdtrc

from bimpala.diagnosis.episodes import Episodes
from bimpala.dual.kinds import StepSearch
from bimpala.envs.kinds import Kind, parse_kind

NOTABLE = 0.02  # of the levels. Sampling its actions makes even a good agent fail now and then
_MOST_KINDS = 2
_CHANCE = 1e-6  # about one over the number of kinds that a search can try
_MARKED = 0.25  # by which an action's share of the steps must exceed its share in solved episodes


@dataclass(frozen=True)
class Failure:
    """Failed levels that are alike.

    Attributes:
        where: Their kind. None for those that are of no kind that stands out.
        levels: How many test levels are of that kind and of no earlier one. The agent `failed` this many of them.
        timed_out: The share of those failures in which time ran out.
        action: One that it takes far more often there, if any: in `action_share` of the steps, where solved episodes
            have `usual_share`.
    """

    where: str | None
    levels: int
    failed: int
    timed_out: float
    action: str | None
    action_share: float
    usual_share: float

    @property
    def kind(self) -> Kind | None:
        return parse_kind(self.where) if self.where else None


def find_failures(test: Episodes, action_names: Sequence[str]) -> tuple[Failure, ...]:
    """The kinds of level that are failed most clearly, and then the other failures if there are many."""
    failures: list[Failure] = []
    left = np.ones(len(test), bool)
    search = StepSearch(test.starts, test.level_facts) if test.level_facts else None
    while search and len(failures) < _MOST_KINDS and (kind := _failed_kind(search, ~test.solved, left)):
        chosen = left & kind.holds(test.starts)
        failures.append(_described(test, str(kind), chosen, action_names))
        left &= ~chosen
    if (left & ~test.solved).mean() >= NOTABLE:
        failures.append(_described(test, None, left, action_names))
    return tuple(failures)


def worst_of(failures: Sequence[Failure]) -> Failure:
    """The one with the most failed levels."""
    return max(failures, key=lambda failure: failure.failed)


def members(failures: Sequence[Failure], episodes: Episodes) -> list[Bool[np.ndarray, " episode"]]:
    """For each failure, the episodes of any table whose levels are like its own."""
    left = np.ones(len(episodes), bool)
    groups = []
    for failure in failures:
        groups.append(left & episodes.within([failure.kind]))
        left = left & ~groups[-1]
    return groups


def _failed_kind(
    search: StepSearch, failed: Bool[np.ndarray, " episode"], among: Bool[np.ndarray, " episode"]
) -> Kind | None:
    usual = failed[among].mean()
    found = search.best(failed - usual, among, depth=3, power=0.5, errors=0)
    if found is None:
        return None
    by_chance = bdtrc(failed[found.rows].sum() - 1, len(found.rows), usual)
    return found.kind if by_chance < _CHANCE else None


def _described(
    test: Episodes, where: str | None, chosen: Bool[np.ndarray, " episode"], action_names: Sequence[str]
) -> Failure:
    failed = chosen & ~test.solved
    names, actions = np.unique(np.array(action_names)[test.steps["action"]], return_inverse=True)

    def shares(episodes: Bool[np.ndarray, " episode"]) -> np.ndarray:
        taken = actions[episodes[test.of_step]]
        return np.bincount(taken, minlength=len(names)) / max(len(taken), 1)

    here = shares(failed)
    usual = shares(test.solved)
    most = int((here - usual).argmax())
    return Failure(
        where=where,
        levels=int(chosen.sum()),
        failed=int(failed.sum()),
        timed_out=float(test.total(test.steps["timed_out"])[failed].mean()),
        action=str(names[most]) if here[most] - usual[most] >= _MARKED else None,
        action_share=float(here[most]),
        usual_share=float(usual[most]),
    )
