"""Each rule of the diagnosis, on tables of steps whose truth is known."""

import numpy as np
import pandas as pd
import pytest

from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.failures import find_failures
from bimpala.diagnosis.goals import Goal
from bimpala.diagnosis.lacks import find_lack
from bimpala.diagnosis.payments import find_payments, prizes
from bimpala.diagnosis.timing import Curve, Timing

LENGTH = 10


def steps_of(count, seed=0):
    """Episodes of random actions, in which nothing pays and nothing is solved."""
    random = np.random.default_rng(seed)
    time = np.tile(np.arange(LENGTH), count)
    return pd.DataFrame(
        {
            "sample": np.arange(len(time)),
            "episode": np.repeat(np.arange(count), LENGTH),
            "episode_step": time,
            "action": random.integers(4, size=len(time)),
            "place": random.integers(8, size=len(time)),
            "colour": np.repeat(random.integers(5, size=count), LENGTH),
            "reward": 0.0,
            "ended": time == LENGTH - 1,
            "timed_out": time == LENGTH - 1,
            "solved": False,
        }
    )


def episodes_of(steps, solved=None):
    if solved is not None:
        solving = steps["ended"] & solved
        steps = steps.assign(solved=solving, timed_out=steps["ended"] & ~solving, reward=steps["reward"] + solving)
    return Episodes.of(steps, Goal("finish"))


def test_only_whole_episodes_count():
    steps = steps_of(3).iloc[2:-2]
    assert episodes_of(steps).starts["episode"].tolist() == [1]


def test_a_shift_never_crosses_into_another_episode():
    episodes = episodes_of(steps_of(2))
    assert episodes.shifted(np.arange(1, 21), 2).tolist() == [0, 0, *range(1, 9), 0, 0, *range(11, 19)]


@pytest.mark.parametrize("delay", [0, 3])
def test_a_reward_is_traced_to_the_steps_that_earned_it_however_late_it_comes(delay):
    steps = steps_of(600)
    earning = ((steps["action"] == 2) & (steps["colour"] == 1)).to_numpy()
    paid = pd.Series(earning).groupby(steps["episode"]).shift(delay, fill_value=False)
    steps["reward"] = 0.7 * paid + np.random.default_rng(1).normal(0, 0.05, len(steps))
    training = episodes_of(steps, steps["colour"] == 4)
    first = find_payments(training)[0]
    assert (first.delay, first.paid) == (delay, pytest.approx(0.7, abs=0.02))
    assert (first.earning(training) == earning).all()


def test_a_bonus_and_a_toll_are_two_rules_and_the_prize_is_none():
    steps = steps_of(600)
    steps["reward"] = 0.5 * ((steps["action"] == 1) & (steps["place"] <= 2)) - 0.8 * (steps["action"] == 3)
    found = {str(each.kind): each.paid for each in find_payments(episodes_of(steps, steps["colour"] > 1))}
    assert found == {"action == 3": pytest.approx(-0.8), "action == 1 and place <= 2": pytest.approx(0.5)}


def test_the_prize_is_the_same_on_a_solving_step_that_also_pays_a_toll():
    steps = steps_of(600)
    steps["reward"] = -0.8 * (steps["action"] == 3)
    training = episodes_of(steps, steps["colour"] > 1)
    assert prizes(find_payments(training), training, usual=0.0) == pytest.approx(1.0 * training.solving)


def test_noise_is_no_rule():
    steps = steps_of(600)
    steps["reward"] = np.random.default_rng(1).normal(size=len(steps))
    assert [each.kind for each in find_payments(episodes_of(steps)) if each.kind is not None] == []


def test_the_failed_kind_of_level_is_named_with_what_the_agent_does_there():
    steps = steps_of(500)
    steps.loc[steps["colour"] == 2, "action"] = 3
    (failure,) = find_failures(episodes_of(steps, steps["colour"] != 2), ["a", "b", "c", "honk"])
    assert (failure.where, failure.action, failure.action_share, failure.timed_out) == ("colour == 2", "honk", 1, 1)
    assert failure.failed == failure.levels == (steps["colour"] == 2).sum() / LENGTH


def test_failures_by_chance_have_no_kind():
    steps = steps_of(500)
    by_chance = np.repeat(np.random.default_rng(2).random(500) < 0.7, LENGTH)
    assert [failure.where for failure in find_failures(episodes_of(steps, by_chance), list("abcd"))] == [None]


@pytest.mark.parametrize(("share", "is_lack"), [(0.005, True), (0.2, False)])
def test_a_failed_kind_is_a_lack_only_if_training_seldom_met_it(share, is_lack):
    test = steps_of(500)
    training = steps_of(2000, seed=1)
    is_rare = np.repeat(np.arange(2000) < 2000 * share, LENGTH)
    training["colour"] = np.where(is_rare, 0, training["colour"].clip(lower=1))
    lack = find_lack(episodes_of(test, test["colour"] > 0), episodes_of(training, ~is_rare), ["colour"])
    assert bool(lack) == is_lack
    if lack:
        assert (lack.met, lack.episodes, lack.failures, lack.failed, lack.elsewhere) == (10, 2000, 1, 1, 0)


@pytest.mark.parametrize(
    ("ordinary", "last", "rule"), [(0, 1, "finish"), (-1, -1, "finish"), (1, 1, "survive"), (0, -1, "survive")]
)
def test_a_task_that_does_not_say_what_solves_it_is_judged_by_how_its_episodes_end(ordinary, last, rule):
    steps = steps_of(100).drop(columns="solved")
    steps["timed_out"] &= steps["colour"] > 2
    steps["reward"] = np.where(steps["ended"] & ~steps["timed_out"], last, ordinary)
    assert Goal.infer(steps, steps).rule == rule


def test_an_end_without_the_prize_is_a_failure():
    steps = steps_of(100).drop(columns="solved").assign(timed_out=False)
    won = steps["ended"] & (steps["colour"] > 2)
    steps["reward"] = 1.0 * won
    assert (Goal.infer(steps, steps).solved(steps) == won).all()


def test_a_skill_is_lost_only_if_an_earlier_agent_had_it():
    flat = Curve((0, 1, 2, 3), (0.5,) * 4)
    lost = Timing(Curve((0, 10, 20, 30), (0.2, 0.9, 0.5, 0.3)), flat)
    assert lost.was_lost and lost.best == (10, 0.9) and lost.lost_by == 20
    assert not Timing(Curve((0, 10, 20), (0.4, 0.1, 0.0)), flat).was_lost
