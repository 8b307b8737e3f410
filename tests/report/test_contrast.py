"""A difference between trainings is called real as seldom by chance as its interval says."""

import numpy as np
import pytest

from bimpala.report.contrast import contrast

LEVELS = np.arange(200)


def solved(random, seeds, skill, luck=0.08):
    """Agents that differ by the luck of their seeds, on levels that differ in how hard they are."""
    return (random.random((seeds, len(LEVELS))) < random.normal(skill, luck, (seeds, 1))).astype(float)


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 3)])
def test_seeds_of_one_training_are_seldom_called_different(before, after):
    random = np.random.default_rng(0)
    trials = [contrast(solved(random, before, 0.5), solved(random, after, 0.5), LEVELS) for _ in range(100)]
    assert all(each.over_seeds for each in trials)
    assert np.mean([each.sign != 0 for each in trials]) <= 0.05


def test_one_seed_often_differs_by_luck_alone_and_so_is_never_over_seeds():
    random = np.random.default_rng(0)
    trials = [contrast(solved(random, 3, 0.5), solved(random, 1, 0.5), LEVELS) for _ in range(100)]
    assert np.mean([each.sign != 0 for each in trials]) > 0.25
    assert not any(each.over_seeds for each in trials)


def test_the_interval_has_its_closed_form():
    before = np.zeros((2, 4))
    after = np.array([[1.0, 2, 3, 4], [3, 4, 5, 6]])
    found = contrast(before, after, np.arange(4), paired=True)
    over_levels = 3.18245 * np.std([2, 3, 4, 5], ddof=1) / 2  # Student's quantiles for 3 and 1 degrees of freedom
    over_seeds = 12.7062 * np.std([2.5, 4.5], ddof=1) / np.sqrt(2)
    assert (found.before, found.after, found.change.mean) == (0, 3.5, 3.5)
    assert found.change.high == pytest.approx(3.5 + np.hypot(over_levels, over_seeds), rel=1e-5)
    assert contrast(before, np.ones((2, 4)), np.arange(4), (0, 1)).sign == 1
