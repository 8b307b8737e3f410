"""The interquartile mean over games, and its interval over seeds.

The interquartile mean is 2∫ q(p) dp from p = 1/4 to 3/4, where q is the quantile function of all runs' scores.
Each game has the same weight in q, however many seeds it has, and its seeds are drawn again among themselves.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from bimpala.results.intervals import Estimate

RESAMPLES = 10_000


def interquartile_mean(games: Sequence[Float[np.ndarray, "*resample seed"]]) -> Float[np.ndarray, "*resample"]:
    """The mean of the middle half of the scores.

    >>> float(interquartile_mean([np.array([0.0, 1.0]), np.array([2.0, 100.0])]))
    1.5
    """
    scores = np.concatenate(games, axis=-1)
    weights = np.concatenate([np.full(game.shape[-1], 1 / game.shape[-1] / len(games)) for game in games])
    order = scores.argsort(axis=-1)
    inside = np.diff(weights[order].cumsum(axis=-1).clip(0.25, 0.75), prepend=0.25)
    return 2 * (np.take_along_axis(scores, order, axis=-1) * inside).sum(axis=-1)


def resampled_interquartile_means(
    games: Sequence[Float[np.ndarray, " seed"]], random: np.random.Generator
) -> Float[np.ndarray, " resample"]:
    """NaN if any game has one seed: leaving its spread out would make the interval too narrow."""
    if min(map(len, games)) < 2:
        return np.full(RESAMPLES, np.nan)
    return interquartile_mean([random.choice(scores, (RESAMPLES, len(scores))) for scores in games])


def estimate(centre: float, resampled: Float[np.ndarray, " resample"], seeds: int) -> Estimate:
    """Student's interval for so many seeds, from the bootstrap's standard error. For a mean it is the usual one.

    The bootstrap's own percentiles are too narrow with few seeds: for three, they are just the lowest and the highest.
    """
    from scipy.special import stdtrit

    if seeds < 2:
        return Estimate(centre, np.nan, np.nan)
    half = float(stdtrit(seeds - 1, 0.975) * resampled.std() * np.sqrt(seeds / (seeds - 1)))
    return Estimate(centre, centre - half, centre + half)
