"""Checking an answer: train again on the same experience, without the samples that it blames.

The experience is held fixed: frames, actions, advantages and value targets. An agent that had learnt differently would
also have played differently, and that is not simulated.

The old log-probabilities are not held fixed. PPO clips towards them, so the taped ones would tie every retrained
agent to the original policy, and no set of samples could move it by much more than the clip.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from pandas import DataFrame

from bimpala.display.progress import progress
from bimpala.dual.answering import fingerprint_of
from bimpala.dual.attribution import attribute
from bimpala.dual.core.questions import Question
from bimpala.dual.histories import open_replay
from bimpala.dual.replay.history import Replayed
from bimpala.dual.replay.learner import Learner, Snapshot
from bimpala.dual.replay.updates import Rollout, Update
from bimpala.dual.results import Attribution, Verification
from bimpala.envs import Environment
from bimpala.envs.level_files import as_ids
from bimpala.errors import InputError, check_range
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.storage.paths import PathLike

Ids = tuple[int, ...]


def verify(
    run: PathLike,
    question: Question,
    *,
    share: float = 0.005,
    trials: int = 3,
    seed: int = 0,
    answers: Attribution | Sequence[Attribution] | None = None,
    samples: Iterable[int] | None = None,
    episodes: Iterable[int] | None = None,
    levels: Iterable[int] | None = None,
    replay: bool | None = None,
    steps: tuple[int, int] | None = None,
    env: Environment | None = None,
    module: PPO | None = None,
    device: str | torch.device | None = None,
) -> list[Verification]:
    """Drop the top `share` of a PPO run's samples, for each query. Each set dropped costs one training run.

    Args:
        run: A PPO run with a tape.
        question: What to measure after each training.
        share: Of the samples, how many to drop.
        seed: For choosing the random sets.
        trials: How many random sets to drop, for comparison. All queries share them.
        answers: What `attribute` gave for this question, so that nothing is scored again.
        samples: Drop these, by their ids in a table, in place of the top samples.
        episodes: Or these. The controls then drop as many whole episodes.
        levels: Or these. The controls then drop as many whole levels.
        replay: Whether to score the samples by replay, as for `attribute`.
        steps: Under replay, drop only samples of these environment steps.
        env: The run's environment, if it cannot be made again from the run's files.
        module: For a subclass of PPO that adds to the loss, an instance of it.
        device: Where to train. By default, as the run was trained.
    """
    check_range("share", share, 1e-9, 0.5)
    check_range("trials", trials, 1, 100)
    run = Run(run, check=False)
    whole = open_replay(run, [question], env, device, module)
    scoring: dict[str, Any] = {"replay": replay, "steps": steps, "env": env, "module": module, "device": device}
    named = {"sample": samples, "episode": episodes, "level": levels}
    own = {by: as_ids(by, ids) for by, ids in named.items() if ids is not None}
    answers = [answers] if isinstance(answers, Attribution) else answers
    answers = answers or attribute(run, question, top=1, frames=False, **scoring)
    kept = [(a._scores.question, a._scores.query) for a in answers if a._scores]
    if kept != list(product([fingerprint_of(question)], range(len(question.labels)))):
        raise InputError("`answers` must be those of this question, in order, and have their tables")
    drops = [_Drop.of(answer.table("sample", facts=False), own, share) for answer in answers]
    table = answers[0].table("sample", facts=False)
    random = np.random.default_rng(seed)
    drawn = [_ids(_drawn(table, drops[0].counts, random)) for _ in range(trials)]
    sets = list(dict.fromkeys([(), *drawn, *(ids for drop in drops for ids in (drop.top, drop.attended))]))
    values = dict(zip(sets, without(whole, question, sets, int(table["sample"].min())), strict=True))
    changes = [
        {ids: float((value - values[()])[query]) for ids, value in values.items()} for query in range(len(drops))
    ]
    return [drop.checked(label, each, drawn) for drop, label, each in zip(drops, question.labels, changes, strict=True)]


class _Drop(NamedTuple):
    """What to drop for one query: its top samples, as many of the most attended, and how many of what that is."""

    top: Ids
    attended: Ids
    counts: dict[str, int]
    predicted: float

    @classmethod
    def of(cls, table: DataFrame, named: dict[str, np.ndarray], share: float) -> "_Drop":
        top = _named_rows(table, named) if named else table.nlargest(max(1, round(share * len(table))), "score")
        counts = {by: len(set(ids)) for by, ids in named.items()} or {"sample": len(top)}
        attended = _most_attended(table, counts) if "attention" in table else table[:0]
        return cls(_ids(top), _ids(attended), counts, -float(top["score"].sum()))

    def checked(self, label: str, change: dict[Ids, float], drawn: list[Ids]) -> Verification:
        attention = change[self.attended] if self.attended else None
        random = tuple(change[ids] for ids in drawn)
        return Verification(label, len(self.top), self.predicted, change[self.top], attention, random)


def _ids(rows: DataFrame) -> Ids:
    return tuple(sorted(rows["sample"].tolist()))


def _most_attended(table: DataFrame, counts: dict[str, int]) -> DataFrame:
    """The rows of so many samples, episodes and levels, of the highest mean attention."""
    means = {by: table.groupby(by)["attention"].mean() for by in counts}
    return _named_rows(table, {by: means[by].nlargest(count).index.to_numpy() for by, count in counts.items()})


def _drawn(table: DataFrame, counts: dict[str, int], random: np.random.Generator) -> DataFrame:
    """The rows of so many random samples, episodes and levels."""
    return _named_rows(table, {by: random.choice(table[by].unique(), n, replace=False) for by, n in counts.items()})


def _named_rows(table: DataFrame, named: dict[str, np.ndarray]) -> DataFrame:
    rows = np.zeros(len(table), bool)
    for by, ids in named.items():
        if len(strangers := np.setdiff1d(ids, table[by])):
            raise InputError(f"the {by} {strangers[0]} is not among those that the answer covers")
        rows |= table[by].isin(ids)
    if not rows.any():
        raise InputError("there is nothing to drop")
    return table[rows]


def without(history: Replayed, question: Question, sets: Sequence[Sequence[int]], first: int = 0) -> list[torch.Tensor]:
    """The quantity after training without each set of ids. The first set is empty, and no id is below `first`."""
    assert not len(sets[0])
    experience = history.experience
    start = max(i for i in history.iterations if i * experience.per_iteration <= first)
    iterations = [i for i in history.iterations if i >= start]
    learners = [Learner(question.model, history.device, module=history.module) for _ in sets]
    total = len(sets) * (history.edges[-1] - history.edges[-len(iterations)])
    with progress(None, "training again", total=total, unit="step") as bar:
        for a, b in pairwise(iterations):
            snapshot, taped = Snapshot(experience, a), list(history.updates.between(a, b))
            intact: dict[int, list[torch.Tensor]] = {}
            for learner, ids in zip(learners, sets, strict=True):
                if a == start:
                    learner.start_from(snapshot)
                learner.adopt(snapshot.settings)
                dropped = torch.tensor(ids, dtype=torch.long, device=history.device)
                with learner.rounding_as_trained():
                    for update in taped:
                        if update.plan.first == 0:
                            own = [learner.log_probs(rollout.samples) for rollout in update.rollouts]
                            rollouts = _anchored(update, own, intact.setdefault(update.plan.iteration, own))
                        learner.backward(replace(update, rollouts=rollouts), dropped)
                        learner.step(update)
                        bar.update()
    with torch.no_grad():
        return [question.measure(learner.network.state_dict()) for learner in learners]


def _anchored(update: Update, own: list[torch.Tensor], intact: list[torch.Tensor]) -> list[Rollout]:
    """The rollouts, with their old log-probabilities moved as far as this learner's policy is from the intact one."""
    each = zip(update.rollouts, own, intact, strict=True)
    return [r._replace(samples=r.samples | {"log_prob": r.samples["log_prob"] + (a - b)}) for r, a, b in each]
