"""Percentile bootstrap intervals over seeds, and the interquartile mean.

The interquartile mean is 2∫ q(p) dp from p = 1/4 to 3/4, where q is the quantile function of all runs' scores.
Each game has the same weight in q, however many seeds it has, and its seeds are drawn again among themselves.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from bimpala.results.intervals import Estimate

RESAMPLES = 10_000


def resampled_means(
    values: Float[np.ndarray, "seed ..."], random: np.random.Generator
) -> Float[np.ndarray, "resample ..."]:
    """Means of seeds drawn with replacement. One seed says nothing of the spread, so it gives NaN."""
    count = len(values)
    draws = random.multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return draws @ values / (count if count > 1 else np.nan)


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


def ends(resampled: Float[np.ndarray, "resample ..."]) -> Float[np.ndarray, "2 ..."]:
    return np.percentile(resampled, [2.5, 97.5], axis=0)


def estimate(centre: float | np.ndarray, resampled: Float[np.ndarray, " resample"]) -> Estimate:
    return Estimate(float(centre), *ends(resampled).tolist())
