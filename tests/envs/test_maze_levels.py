from collections import Counter

import numpy as np
import pytest

from bimpala import InputError
from bimpala.envs import ProcGen, evaluate, play, random_policy
from bimpala.envs.maze import Maze, render

SMALL = {"max_size": 7, "random_start": True, "four_moves": True}


def side(maze):
    return len({x for x, _ in maze.floor})


@pytest.mark.parametrize("mode", ["easy", "hard"])
def test_a_level_that_is_small_enough_is_procgens_own_and_any_other_stands_for_one_that_is(mode):
    env, sides = ProcGen(mode=mode, max_size=7), Counter()
    for level in [*range(60), 2**31 - 2]:
        game, plain = env.make_level(level), Maze.from_level(level, mode=mode)
        maze = Maze.of(game)
        assert game.level == level and (maze == plain) == (side(plain) <= 7)
        assert np.array_equal(game.frame, ProcGen(mode=mode).make_level(maze.level).frame)
        sides[side(maze)] += 1
    assert sides.keys() == {3, 5, 7} and min(sides.values()) > 10


def test_a_random_start_is_any_free_cell_and_changes_nothing_else():
    game, places = ProcGen(max_size=3, random_start=True).make(0), Counter()
    for _ in range(300):
        maze = Maze.of(game)
        places[maze.free.index(maze.mouse)] += 1
        game.reset()
    assert places.keys() == set(range(6)) and min(places.values()) > 30
    game = ProcGen(random_start=True).make_level(4)
    moved = Maze.from_level(4).with_mouse(Maze.of(game).mouse)
    assert Maze.of(game) == moved != Maze.from_level(4) and np.array_equal(game.frame, render([moved])[0])


def test_each_episode_of_a_running_game_is_its_level_whether_the_last_was_won_or_abandoned():
    env, random, wins = ProcGen(**SMALL, start_level=50, num_levels=20), np.random.default_rng(0), 0
    game, levels = env.make(1), set()
    for _ in range(60):
        levels.add(game.level)
        again, won = env.make_level(game.level), False
        for action in random.integers(4, size=8):
            assert np.array_equal(game.frame, again.frame)
            outcome = game.step(action)
            assert outcome == again.step(action)
            if won := outcome[2]:
                break
        wins += won
        if not won:
            game.reset()
    assert 5 < wins < 55 and len(levels) > 15 and levels <= set(range(50, 70))


@pytest.mark.parametrize("edited", [False, True])
def test_a_saved_state_continues_through_later_episodes_in_a_game_of_another_seed(edited):
    env, actions = ProcGen(**SMALL), np.random.default_rng(0).integers(4, size=60)
    game, other = env.make(1), env.make_level(2)
    if edited:
        Maze.from_text("M....\n.###.\n....C").write(game)
    for action in actions[:3]:
        game.step(action)
    other.set_state(game.get_state())
    for t, action in enumerate(actions):
        assert other.level == game.level and np.array_equal(other.frame, game.frame)
        assert other.step(action) == game.step(action)
        if t % 15 == 14:
            game.reset(), other.reset()
    with pytest.raises(InputError, match="not a saved state"):
        game.set_state(ProcGen().make(0).get_state())


def test_the_editor_follows_the_four_moves():
    maze = Maze.of(ProcGen(**SMALL).make_level(4))
    game, actions = maze.game(four_moves=True), np.random.default_rng(0).integers(4, size=12)
    trail = maze.walk(actions, four_moves=True)
    assert len(set(trail)) > 2
    for action, cell in zip(actions, trail[1:], strict=False):
        assert game.step(action)[1] or Maze.of(game).mouse == cell


def test_random_actions_solve_as_many_as_a_random_walk_should():
    env, expected = ProcGen(**SMALL, backgrounds=False), []
    for level in range(300):
        maze = Maze.of(env.make_level(level))
        where = Counter({maze.mouse: 1.0})
        for _ in range(10):
            before, where = where, Counter()
            for (x, y), chance in before.items():
                for near in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)):
                    where[near if near in maze.floor and (x, y) != maze.cheese else (x, y)] += chance / 4
        expected.append(where[maze.cheese])
    solved = evaluate(random_policy(env), levels=300, start_level=0, max_steps=10, env=env).solved
    assert solved.low < np.mean(expected) < solved.high


def test_an_agent_is_not_played_where_its_actions_would_mean_other_moves(maze):
    for agent, env in ((maze, ProcGen(**SMALL)), (random_policy(ProcGen(**SMALL)), ProcGen())):
        with pytest.raises(InputError, match="four_moves"):
            play(agent, [1], env=env)
