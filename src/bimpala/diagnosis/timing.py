"""When it went wrong: how the run's earlier agents do on the levels that the last one fails."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.failures import Failure, members, worst_of
from bimpala.run import Run

_LEVELS = 60
_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of training, at which the nearest saved agent is tried
_SPANS = 20
_SKILLED = 0.7  # share solved
_LOST = 0.3  # a fall in it that is over four standard errors
_RISING = 0.75  # of the failures of the quarter before, at most this share are left in the last quarter


@dataclass(frozen=True)
class Curve:
    """A share of episodes that are solved, by environment step."""

    steps: tuple[int, ...]
    solved: tuple[float, ...]


@dataclass(frozen=True)
class Timing:
    """
    Attributes:
        agents: The saved agents and the last, on test levels of the kinds that are failed.
        training: Training's own episodes.
    """

    agents: Curve | None
    training: Curve

    @property
    def best(self) -> tuple[int, float]:
        """The step of the agent that did best, the latest of equals, and the share that it solved."""
        assert self.agents is not None
        solved, step = max(zip(self.agents.solved, self.agents.steps, strict=True))
        return step, solved

    @property
    def was_lost(self) -> bool:
        """Whether an earlier agent had the skill that the last one lacks."""
        return self.agents is not None and self.best[1] >= max(_SKILLED, self.agents.solved[-1] + _LOST)

    @property
    def lost_by(self) -> int:
        """The first step after the best agent's at which half of the fall had happened."""
        assert self.agents is not None
        step, best = self.best
        half = (best + self.agents.solved[-1]) / 2
        return next(at for at, solved in zip(*vars(self.agents).values(), strict=True) if at > step and solved <= half)

    @property
    def last_quarters(self) -> tuple[float, float]:
        """The shares of its episodes that training solved in its third quarter, and in its fourth."""
        *_, third, fourth = (float(part.mean()) for part in np.array_split(np.array(self.training.solved), 4))
        return third, fourth

    @property
    def was_improving(self) -> bool:
        third, fourth = self.last_quarters
        return 1 - fourth <= _RISING * (1 - third) or fourth >= third + 0.05


def find_timing(run: Run, exam: Exam, failures: Sequence[Failure], training: Episodes) -> Timing:
    return Timing(_of_agents(run, exam, failures) if failures else None, _of_training(training))


def _of_agents(run: Run, exam: Exam, failures: Sequence[Failure]) -> Curve | None:
    """Levels are chosen by their kind. Those that were failed would flatter every other agent."""
    last = exam.agent.origin.steps or 0
    earlier = [step for step in run.saved_agents() if step < last]
    if not earlier:
        return None
    test = exam.episodes
    worst = members(failures, test)[failures.index(worst_of(failures))]
    levels = test.starts["level"][worst].tolist()[:_LEVELS]
    steps = sorted({min(earlier, key=lambda step: abs(step - share * last)) for share in _SHARES})
    solved = [float(exam.solved_by(exam.like_agent(run, step), levels).mean()) for step in steps]
    return Curve((*steps, last), (*solved, float(test.solved[worst][:_LEVELS].mean())))


def _of_training(training: Episodes) -> Curve:
    began = training.starts["sample"].to_numpy()
    counts, edges = np.histogram(began, _SPANS)
    solved = np.histogram(began[training.solved], edges)[0]
    middles = (edges[:-1] + edges[1:]) / 2
    some = counts > 0
    return Curve(tuple(middles[some].round().astype(int).tolist()), tuple((solved[some] / counts[some]).tolist()))
