import numpy as np
import pytest
from scipy import stats

from bimpala.compare import bootstrap


@pytest.mark.parametrize("seeds", [(4,), (3, 3, 3, 3), (1,), (3,), (2, 3), (5, 2, 3)])
def test_the_interquartile_mean_is_the_trimmed_mean_with_games_made_equal(seeds):
    random = np.random.default_rng(0)
    games = [random.normal(size=count) for count in seeds]
    equal = np.concatenate([np.repeat(scores, 120 // len(scores)) for scores in games])
    assert bootstrap.interquartile_mean(games) == pytest.approx(stats.trim_mean(equal, 0.25))


def test_the_interval_of_a_mean_agrees_with_scipy():
    random = np.random.default_rng(0)
    scores = random.exponential(size=12)
    expected = stats.bootstrap([scores], np.mean, n_resamples=200_000, method="percentile", random_state=1)
    found = bootstrap.ends(bootstrap.resampled_means(scores, random))
    np.testing.assert_allclose(found, expected.confidence_interval, atol=0.1 * expected.standard_error)


def test_seeds_are_drawn_within_their_game_as_scipy_draws_them():
    random = np.random.default_rng(0)
    games = [random.normal(centre, size=8) for centre in (0, 10)]

    def pooled(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    expected = stats.bootstrap(games, pooled, method="percentile", random_state=1).confidence_interval
    found = bootstrap.ends(bootstrap.resampled_interquartile_means(games, random))
    np.testing.assert_allclose(found, expected, atol=0.04)


def test_one_seed_has_no_interval():
    random = np.random.default_rng(0)
    assert np.isnan(bootstrap.ends(bootstrap.resampled_means(np.ones(1), random))).all()
    assert np.isnan(bootstrap.resampled_interquartile_means([np.arange(3.0), np.ones(1)], random)).all()
