import numpy as np
import pytest
from scipy import stats

from bimpala.compare import bootstrap
from bimpala.results import intervals


@pytest.mark.parametrize("seeds", [(4,), (3, 3, 3, 3), (1,), (3,), (2, 3), (5, 2, 3)])
def test_the_interquartile_mean_is_the_trimmed_mean_with_games_made_equal(seeds):
    random = np.random.default_rng(0)
    games = [random.normal(size=count) for count in seeds]
    equal = np.concatenate([np.repeat(scores, 120 // len(scores)) for scores in games])
    assert bootstrap.interquartile_mean(games) == pytest.approx(stats.trim_mean(equal, 0.25))


def test_the_interval_of_a_mean_is_students():
    random = np.random.default_rng(0)
    scores = np.array([1.0, 2.0, 6.0])
    found = bootstrap.estimate(3.0, random.choice(scores, (100_000, 3)).mean(axis=1), seeds=3)
    np.testing.assert_allclose([found.low, found.high], stats.ttest_1samp(scores, 0).confidence_interval(), atol=0.05)


def test_seeds_are_drawn_within_their_game_as_scipy_draws_them():
    random = np.random.default_rng(0)
    games = [random.normal(centre, size=8) for centre in (0, 10)]

    def pooled(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    expected = stats.bootstrap(games, pooled, method="percentile", random_state=1).standard_error
    assert bootstrap.resampled_interquartile_means(games, random).std() == pytest.approx(expected, rel=0.05)


def test_with_three_seeds_the_interval_of_an_interquartile_mean_covers_the_truth(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 200)
    random = np.random.default_rng(0)
    covered = []
    for _ in range(300):
        games = [random.normal(centre, size=3) for centre in (-1, 1)]
        resampled = bootstrap.resampled_interquartile_means(games, random)
        found = bootstrap.estimate(float(bootstrap.interquartile_mean(games)), resampled, seeds=3)
        covered.append(found.low < 0 < found.high)
    assert np.mean(covered) > 0.93


@pytest.mark.parametrize("paired", [False, True])
def test_the_interval_of_a_difference_agrees_with_scipy(paired):
    first, second = np.random.default_rng(0).normal(0, [[1], [3]], size=(2, 3))
    test = stats.ttest_rel(first, second) if paired else stats.ttest_ind(first, second, equal_var=False)
    found = intervals.difference(first, second, paired=paired)
    np.testing.assert_allclose([found.low, found.high], test.confidence_interval())


def test_one_seed_has_no_interval():
    random = np.random.default_rng(0)
    assert np.isnan(bootstrap.resampled_interquartile_means([np.arange(3.0), np.ones(1)], random)).all()
    assert np.isnan([intervals.difference([1], [2], paired=paired).low for paired in (False, True)]).all()
