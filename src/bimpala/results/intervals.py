"""95% confidence intervals."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

Limits = tuple[float, float]
UNLIMITED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def columns(self, name: str) -> dict[str, float]:
        """As three cells of a table's row."""
        return {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high}


def share(outcomes: ArrayLike) -> Estimate:
    """The share of true outcomes, with Wilson's interval, which stays honest at 0 and 1.

    >>> f"{share([True] * 20):.2f}"
    '1.00 [0.84, 1.00]'
    """
    values = np.asarray(outcomes, bool)
    observed = float(values.mean())
    prior = NormalDist().inv_cdf(0.975) ** 2 / values.size
    centre = (observed + prior / 2) / (1 + prior)
    half = math.sqrt(prior * observed * (1 - observed) + prior**2 / 4) / (1 + prior)
    return Estimate(observed, centre - half if values.any() else 0.0, 1.0 if values.all() else centre + half)


def mean(samples: ArrayLike, limits: Limits = UNLIMITED) -> Estimate:
    """The mean, with Student's interval, cut to the `limits` of what is possible. One sample has none: NaN ends.

    >>> f"{mean([3, 9, 64], (1, 64)):.1f}"
    '25.3 [1.0, 64.0]'
    """
    from scipy.special import stdtrit

    values = np.asarray(samples, float)
    centre, count = float(values.mean()), values.size
    half = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count)) if count > 1 else math.nan
    low, high = np.clip([centre - half, centre + half], min(limits[0], centre), max(limits[1], centre)).tolist()
    return Estimate(centre, low, high)


def difference(samples: ArrayLike, control: ArrayLike, *, paired: bool) -> Estimate:
    """The samples' mean minus the control's, with Student's interval over pairs, or else with Welch's.

    >>> f"{difference([5, 7, 9], [4, 5, 6], paired=True):.1f}"
    '2.0 [-0.5, 4.5]'
    """
    from scipy.special import stdtrit

    first = np.asarray(samples, float)
    second = np.asarray(control, float)
    if paired:
        return mean(first - second)
    centre = float(first.mean() - second.mean())
    if min(first.size, second.size) < 2:
        return Estimate(centre, math.nan, math.nan)
    variances = np.array([each.var(ddof=1) / each.size for each in (first, second)])
    if not variances.any():
        return Estimate(centre, centre, centre)
    freedom = variances.sum() ** 2 / (variances**2 / [first.size - 1, second.size - 1]).sum()
    half = float(stdtrit(freedom, 0.975) * math.sqrt(variances.sum()))
    return Estimate(centre, centre - half, centre + half)


def clustered_mean(samples: ArrayLike, clusters: ArrayLike, limits: Limits = UNLIMITED) -> Estimate:
    """The mean of samples that are independent only between clusters, with Student's interval over those."""
    values, members = np.asarray(samples, float), np.unique(clusters, return_inverse=True)[1]
    return mean(
        values.mean() + np.bincount(members, values - values.mean()) * (members.max() + 1) / len(values), limits
    )
