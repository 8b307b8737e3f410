"""Checking an answer: train again on the same experience, without the samples that it blames.

The experience is held fixed: frames, actions, advantages and value targets. An agent that had learnt differently would
also have played differently, and that is not simulated.

The old log-probabilities are not held fixed. PPO clips towards them, so the taped ones would tie every retrained
agent to the original policy, and no set of samples could move it by much more than the clip.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from bimpala.dual.attribution import MAX_TOP, attribute, open_history
from bimpala.dual.core.questions import Question
from bimpala.dual.replay.history import Replayed
from bimpala.dual.replay.learner import Learner, Snapshot
from bimpala.dual.replay.updates import Update
from bimpala.envs import Environment
from bimpala.errors import check_range
from bimpala.files import PathLike
from bimpala.ppo import PPO
from bimpala.progress import progress
from bimpala.run import Run


@dataclass(frozen=True)
class Verification:
    """How the quantity changed when samples were dropped, against a replay that dropped none.

    Attributes:
        dropped: How many samples each trial left out.
        predicted: Minus the scores of the top samples: the change if nothing else had adapted.
        top: The change without the samples of highest score.
        attention: The change without those of highest raw attention, where the question has any.
        random: The change without random samples, for each trial.
    """

    label: str
    dropped: int
    predicted: float
    top: float
    attention: float | None
    random: tuple[float, ...]


def verify(
    run: PathLike,
    question: Question,
    *,
    share: float = 0.005,
    trials: int = 3,
    seed: int = 0,
    replay: bool | None = None,
    steps: tuple[int, int] | None = None,
    env: Environment | None = None,
    module: PPO | None = None,
    device: str | torch.device | None = None,
) -> list[Verification]:
    """Drop the top `share` of a PPO run's samples, for each query. Each set dropped costs one training run.

    Args:
        trials: How many random sets to drop, for comparison. All queries share them.
        replay, steps, env, module, device: How to score the samples, as for `attribute`.
    """
    check_range("share", share, 1e-9, 0.5)
    check_range("trials", trials, 1, 100)
    run = Run(run, check=False)
    whole, experience = open_history(run, [question], True, None, env, device, module)
    assert experience is not None
    scored = open_history(run, [question], replay, steps, env, device, module)[0]
    first, last = experience.collected(scored.edges[0], scored.edges[-1])
    count = max(1, round(share * (last - first)))
    check_range("the number of samples to drop", count, 1, MAX_TOP)
    answers = attribute(
        run, question, replay=replay, steps=steps, top=count, frames=False, env=env, module=module, device=device
    )

    random = np.random.default_rng(seed)
    sets = [(), *(tuple(first + random.choice(last - first, count, replace=False)) for _ in range(trials))]
    chosen = [[tuple(s.id for s in samples) for samples in (a.supporting, a.attended)] for a in answers]
    sets = list(dict.fromkeys([*sets, *(ids for pair in chosen for ids in pair)]))
    values = dict(zip(sets, without(whole, question, sets, first), strict=True))
    change = {ids: (value - values[()]).tolist() for ids, value in values.items()}
    return [
        Verification(
            label=answer.label,
            dropped=count,
            predicted=-sum(sample.score for sample in answer.supporting),
            top=change[top][query],
            attention=change[attended][query] if attended else None,
            random=tuple(change[ids][query] for ids in sets[1 : 1 + trials]),
        )
        for query, (answer, (top, attended)) in enumerate(zip(answers, chosen, strict=True))
    ]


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
                            own = [learner.log_probs(samples) for samples, _ in update.rollouts]
                            rollouts = _anchored(update, own, intact.setdefault(update.plan.iteration, own))
                        learner.backward(replace(update, rollouts=rollouts), dropped)
                        learner.step(update)
                        bar.update()
    with torch.no_grad():
        return [question.measure(learner.network.state_dict()) for learner in learners]


def _anchored(update: Update, own: list[torch.Tensor], intact: list[torch.Tensor]) -> list[Any]:
    """The rollouts, with their old log-probabilities moved as far as this learner's policy is from the intact one."""
    each = zip(update.rollouts, own, intact, strict=True)
    return [(samples | {"log_prob": samples["log_prob"] + (a - b)}, order) for (samples, order), a, b in each]
