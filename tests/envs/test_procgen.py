import subprocess
import sys
import threading

import numpy as np
import pytest

from bimpala import InputError
from bimpala.envs import GAMES, ProcGen


@pytest.mark.parametrize("mode", ["easy", "hard"])
@pytest.mark.parametrize("name", GAMES)
def test_every_game_continues_exactly_from_a_saved_state(name, mode):
    env, actions = ProcGen(name, mode=mode), np.random.default_rng(0).integers(15, size=30)
    game, other = env.make(1), env.make(2)
    for action in actions:
        game.step(action)
    other.set_state(game.get_state())
    for t, action in enumerate(actions):
        assert other.level == game.level and np.array_equal(other.frame, game.frame)
        assert other.step(action) == game.step(action)
        if t == 20:
            game.reset(), other.reset()


@pytest.mark.parametrize("name", GAMES)
def test_a_level_and_its_actions_give_back_each_episode_of_a_running_game(name):
    env, random = ProcGen(name), np.random.default_rng(0)
    game = env.make(3)
    for _ in range(12):
        again, ended = env.make_level(game.level), False
        # Dodgeball throws the way of an earlier episode's move until the first of this one.
        for action in [random.choice([1, 3, 5, 7]), *random.integers(15, size=5)]:
            assert np.array_equal(again.frame, game.frame)
            outcome = game.step(action)
            assert again.step(action) == outcome
            if ended := outcome[1]:
                break
        if not ended:
            game.reset()


def test_a_new_game_of_miner_is_not_won_before_its_diamonds_are_counted():
    """In levels 52 and 67 the miner starts at the exit."""
    for level in (52, 67):
        game, used = ProcGen("miner").make_level(level), ProcGen("miner").make_level(level)
        used.step(4), used.reset()
        assert game.step(4) == used.step(4) == (0, False, False) and np.array_equal(game.frame, used.frame)


def test_the_four_moves_are_procgens_left_down_up_and_right():
    four, plain = (ProcGen("heist", four_moves=each).make_level(1) for each in (True, False))
    for move in np.random.default_rng(0).integers(4, size=30):
        assert four.step(move) == plain.step([1, 3, 5, 7][move]) and np.array_equal(four.frame, plain.frame)
    with pytest.raises(InputError, match="between 0 and 3"):
        four.step(4)


def test_a_subclass_may_offer_fewer_actions_over_procgens_own():
    class Fewer(ProcGen):
        def __init__(self):
            super().__init__("heist")
            self.actions = 4

    assert Fewer().actions == 4 and Fewer().make(0).step(7) == ProcGen("heist").make(0).step(7)


def test_levels_come_from_the_range_asked_for():
    game, seen = ProcGen(start_level=40, num_levels=3).make(0), set()
    for _ in range(40):
        seen.add(game.level)
        assert np.array_equal(game.frame, ProcGen().make_level(game.level).frame)
        game.reset()
    assert seen == {40, 41, 42}


@pytest.mark.parametrize(
    "options",
    [
        {"game": "mase"},
        {"mode": "extreme"},
        {"start_level": 5},
        {"num_levels": -1},
        {"num_levels": 2**31},
        {"max_size": 17},
        {"max_size": 1},
        {"game": "heist", "max_size": 7},
        {"game": "heist", "random_start": True},
    ],
)
def test_settings_that_procgen_would_die_of_or_ignore_are_refused(options):
    with pytest.raises(InputError):
        ProcGen(**options)


def test_a_bad_state_or_action_never_reaches_procgen():
    game = ProcGen().make(0)
    for state in (b"", game.get_state()[:-4], ProcGen("heist").make(0).get_state()):
        with pytest.raises(InputError, match="not a saved state of maze"):
            game.set_state(state)
    with pytest.raises(InputError, match="between 0 and 14"):
        game.step(15)


def test_a_game_can_be_collected_while_another_is_being_made():
    pytest.importorskip("gym3")
    env = ProcGen().make(0)._engine.env
    closing = threading.Thread(target=env.close)
    with env._ffi._lock:
        closing.start()
        closing.join(5)
        assert not closing.is_alive()


@pytest.mark.slow
def test_environments_need_no_torch_and_print_no_notice():
    program = """
import sys, bimpala.envs.vector
bimpala.envs.ProcGen().make(0)
assert "torch" not in sys.modules
import stable_baselines3
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_gym_view_passes_gyms_own_checks(monkeypatch):
    pytest.importorskip("gym")
    env = ProcGen().gym()
    from gym.utils.env_checker import check_env

    monkeypatch.setattr(np, "bool8", np.bool_, raising=False)  # gym's checker predates NumPy 2
    check_env(env, skip_render_check=True)


def test_the_gym_view_tells_a_cut_from_a_solved_level(maze):
    env = ProcGen().gymnasium(max_episode_steps=3)
    first = env.reset(seed=4)[1]["level"]
    assert [env.step(4)[2:4] for _ in range(3)] == [(False, False), (False, False), (False, True)]
    assert env.reset()[1]["level"] != first

    env = ProcGen().gymnasium()
    (frame, info), ended = env.reset(seed=4), False
    while not ended:
        frame, reward, ended, _, last = env.step(int(maze(frame[None])[0].argmax()))
    assert (reward, last) == (10, {"level": info["level"], "solved": True})
