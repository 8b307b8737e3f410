"""Every run's play on the same levels, and each training's contrast with the report's agent and with its control."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from bimpala.display.progress import progress
from bimpala.envs import Environment
from bimpala.envs.behaviours import Behaviour, measured
from bimpala.envs.play import outputs
from bimpala.report.examination import Examination
from bimpala.report.retraining.contrast import Contrast, contrast
from bimpala.report.retraining.runs import CHOICE, Group, Trained, changed
from bimpala.results import intervals
from bimpala.results.intervals import Estimate


@dataclass(frozen=True, eq=False)
class Measure:
    """One number that is measured of every run.

    Attributes:
        title: For a table. `subject` is the same in a sentence, and `claim` a sentence with `{}` for its value.
        outcomes: Each run's, for each sample. `levels` has each sample's level.
    """

    title: str
    subject: str
    claim: str
    is_share: bool
    outcomes: Mapping[Trained, Float[np.ndarray, " sample"]]
    levels: Int[np.ndarray, " sample"]
    limits: intervals.Limits

    def of(self, run: Trained) -> Estimate:
        if self.is_share:
            return intervals.share(self.outcomes[run])
        return intervals.clustered_mean(self.outcomes[run], self.levels, self.limits)

    def between(self, before: Sequence[Trained], after: Sequence[Trained], *, paired: bool = False) -> Contrast:
        first, second = (np.stack([self.outcomes[run] for run in runs]) for runs in (before, after))
        return contrast(first, second, self.levels, self.limits, paired=paired)


@dataclass(frozen=True)
class Retraining:
    """One training, set against that of the report's agent.

    Attributes:
        contrasts: With the agent and its other seeds, for each measure. `controlled` is the like with the `control`.
        control: Another training that differs from this one only in having the agent's own choice of levels.
    """

    group: Group
    own: Group
    contrasts: dict[Measure, Contrast]
    control: Group | None
    controlled: dict[Measure, Contrast]

    @property
    def chose_levels(self) -> bool:
        return any(map(CHOICE.match, changed(self.own.first.recipe, self.group.first.recipe)))

    @property
    def needs_control(self) -> bool:
        """Whether more than the choice of levels sets it apart from the agent."""
        return self.chose_levels and not self.own.is_control_for(self.group)


@dataclass(frozen=True)
class Study:
    """`groups` begins with that of the report's agent, and `measures` with the one that matters most."""

    groups: list[Group]
    measures: list[Measure]
    retrainings: list[Retraining]


def study(
    groups: Sequence[Group],
    examination: Examination,
    env: Environment,
    behaviours: Mapping[str, Behaviour],
) -> Study:
    measures = _measures([run for group in groups for run in group.members], examination, env, behaviours)
    return Study(list(groups), measures, retrainings(groups, measures))


def retrainings(groups: Sequence[Group], measures: Sequence[Measure]) -> list[Retraining]:
    """One for each group but the first. Those that chose their levels come before those that may be their controls."""
    own, *others = groups
    found = []
    for group in others:
        before = group.parents or own.members
        contrasts = {each: each.between(before, group.members, paired=bool(group.parents)) for each in measures}
        control = _control(group, own, others)
        controlled = {each: each.between(control.members, group.members) for each in measures} if control else {}
        found.append(Retraining(group, own, contrasts, control, controlled))
    return sorted(found, key=lambda each: not each.chose_levels)


def _control(group: Group, own: Group, others: Sequence[Group]) -> Group | None:
    for other in others:
        if other.is_control_for(group) and not any(map(CHOICE.match, changed(own.first.recipe, other.first.recipe))):
            return other
    return None


def _measures(
    runs: Sequence[Trained], examination: Examination, env: Environment, behaviours: Mapping[str, Behaviour]
) -> list[Measure]:
    measures = []
    for test in examination.tests:
        episodes = {runs[0]: test.agent.episodes}
        for run in progress(runs[1:], "retrained runs", unit="run"):
            episodes[run] = examination.play(run.agent, test.levels).episodes
        levels = np.array(test.levels)
        solved = {run: np.array([each.solved for each in played], float) for run, played in episodes.items()}
        where = f"where {test.kind}" if test.kind else "on the usual levels"
        name = test.name if test.kind or not examination.asked else f"the usual {test.name}"
        claim = f"It solves {{}} of {name}"
        measures.append(Measure(f"solved {where}", f"the share solved {where}", claim, True, solved, levels, (0, 1)))
        returns = {run: np.array([each.rewards.sum() for each in played]) for run, played in episodes.items()}
        prize = env.return_limits[1]
        if not all(np.array_equal(np.where(solved[run], prize, 0), returns[run]) for run in runs):  # or it says no more
            words = f"return {where}", f"the mean return {where}", "Its mean return there is {}"
            measures.append(Measure(*words, False, returns, levels, env.return_limits))
    for name, behaviour in behaviours.items():
        values = {run: measured(behaviour.measure, *outputs(run.agent, behaviour.frames)).numpy() for run in runs}
        levels = np.arange(len(behaviour.frames)) if behaviour.levels is None else behaviour.levels
        measures.append(
            Measure(f"“{name}”", f"“{name}”", f"Its “{name}” is {{}}", False, values, levels, behaviour.limits)
        )
    return measures
