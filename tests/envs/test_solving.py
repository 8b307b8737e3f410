"""What "solved" means for a Gymnasium task."""

import gymnasium
import pytest
from gymnasium import wrappers
from tasks import Cue

from bimpala import InputError
from bimpala.envs import Gymnasium


def solves(env, policy, level=0):
    game = env.make_level(level)
    ended = False
    while not ended:
        _, ended, solved = game.step(int(policy(game.frame)))
    return solved


def scripted(*actions):
    waiting = iter(actions)
    return lambda _: next(waiting)


def still(_):
    return 1


def swings(frame):
    return 2 if frame[1] > 0 else 0


def balances(frame):
    return frame[2] + frame[3] / 2 + frame[1] / 20 > 0


def follows(frame):
    return frame[0] > 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make("MountainCar-v0"),
        lambda: gymnasium.make("MountainCar-v0", max_episode_steps=105),
        lambda: wrappers.ClipReward(gymnasium.make("MountainCar-v0"), -0.1, 0.1),
    ],
)
def test_a_car_that_stays_in_the_valley_solves_nothing(make):
    assert not solves(Gymnasium(make()), still)


def test_reaching_the_goal_solves_it_although_the_return_is_under_the_threshold():
    env = Gymnasium("MountainCar-v0")
    game = env.make_level(2)
    steps = 1
    while not game.step(swings(game.frame))[1]:
        steps += 1
    assert -steps < gymnasium.spec(env.id).reward_threshold
    assert solves(env, swings, level=2) and env.solved_means == "it reached the goal"


def test_a_hole_is_no_goal_whatever_it_pays():
    env = Gymnasium("FrozenLake-v1", kwargs={"is_slippery": False, "reward_schedule": (0, 1, 0)})
    assert not solves(env, scripted(1, 2))
    assert solves(env, scripted(1, 1, 2, 2, 1, 2))


def test_minigrid_is_judged_by_its_own_reward():
    env = Gymnasium(wrappers.TransformReward(gymnasium.make("minigrid:MiniGrid-Empty-5x5-v0"), lambda x: x - 1))
    assert solves(env, scripted(2, 2, 1, 2, 2)) and not solves(env, still)


def test_a_threshold_counts_only_for_the_task_as_it_was_registered():
    env = Gymnasium(wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 100 * reward))
    assert "475" in env.solved_means
    assert solves(env, balances) and not solves(env, still)
    for kwargs in ({"max_episode_steps": 100}, {"sutton_barto_reward": True}):
        assert Gymnasium("CartPole-v1", kwargs=kwargs).solved_means is None


def test_the_tasks_own_word_is_taken_and_a_task_without_one_has_no_meaning():
    class Says(Cue):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"is_success": action != self.side} if outcome[2] else {}

    env = Gymnasium(Says())
    assert solves(env, lambda frame: not follows(frame)) and not solves(env, follows)
    assert Gymnasium(Cue()).solved_means is None and Gymnasium(Says(), solved=None).solved_means is None


@pytest.mark.parametrize(
    ("solved", "right", "wrong"),
    [(10, True, False), (10.5, False, False), ("rewarded", True, False), ("terminated", True, True)],
)
def test_a_user_may_say_what_it_means(solved, right, wrong):
    env = Gymnasium(Cue(), solved=solved)
    assert solves(env, follows) == right and solves(env, lambda frame: not follows(frame)) == wrong


def test_lasting_may_count_and_an_unknown_meaning_is_refused():
    env = Gymnasium("CartPole-v1", kwargs={"max_episode_steps": 30}, solved="truncated")
    assert solves(env, balances) and not solves(env, still)
    with pytest.raises(InputError, match="is_success"):
        Gymnasium(solved="won")
