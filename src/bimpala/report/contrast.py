"""How far two trainings differ in one measure, and whether that is more than chance.

Chance enters twice: in the levels on which agents are tested, and in the seeds with which they were trained. Each
gives a 95% interval, and the half-widths of the two add in squares.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from bimpala.results import intervals
from bimpala.results.intervals import Estimate

Outcomes = Float[np.ndarray, "run sample"]


@dataclass(frozen=True)
class Contrast:
    """
    Attributes:
        change: Its interval covers the test levels and, if `over_seeds`, the luck of training too.
    """

    before: float
    after: float
    change: Estimate
    over_seeds: bool

    @property
    def sign(self) -> int:
        """+1 or −1 if the interval excludes zero, and otherwise 0."""
        return (self.change.low > 0) - (self.change.high < 0)


def contrast(
    before: Outcomes,
    after: Outcomes,
    levels: Int[np.ndarray, " sample"],
    limits: intervals.Limits = intervals.UNLIMITED,
    *,
    paired: bool = False,
) -> Contrast:
    """From each run's outcomes on the same samples. If `paired`, each run of `after` began as that row of `before`."""
    over_levels = intervals.clustered_mean(after.mean(axis=0) - before.mean(axis=0), levels)
    half = over_levels.high - over_levels.mean
    over_seeds = len(after) > 1
    if over_seeds:
        half = math.hypot(half, _luck(before.mean(axis=1), after.mean(axis=1), paired))
    most = limits[1] - limits[0]
    change = Estimate(over_levels.mean, max(over_levels.mean - half, -most), min(over_levels.mean + half, most))
    return Contrast(float(before.mean()), float(after.mean()), change, over_seeds)


def _luck(before: Float[np.ndarray, " run"], after: Float[np.ndarray, " run"], paired: bool) -> float:
    """Half the interval that seeds give. A single run before is taken to vary as much as those after."""
    from scipy.stats import ttest_ind, ttest_rel

    if np.ptp(after - before if paired else after) == 0 and (paired or np.ptp(before) == 0):
        return 0.0
    test = ttest_rel(after, before) if paired else ttest_ind(after, before, equal_var=len(before) == 1)
    low, high = test.confidence_interval()
    return float(high - low) / 2
