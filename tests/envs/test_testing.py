"""Held out means not trained on."""

from types import SimpleNamespace

import pytest
import torch
from training import SMALL

from bimpala import InputError, Run
from bimpala.envs import Gymnasium, ProcGen, evaluate
from bimpala.envs.met import Met
from bimpala.envs.testing import choose_levels, step_limit
from bimpala.nn import Origin

SMALL_MAZES = ProcGen(backgrounds=False, four_moves=True, max_size=7, random_start=True)
TRAINED = range(3000)


def trained_on(env, levels):
    """A policy of random moves, which says that it met these levels."""

    def policy(frames):
        return torch.zeros(len(frames), env.actions), torch.zeros(len(frames))

    met = None if levels is None else Met().plus(env, levels)
    policy.origin = Origin(env.as_task(), 1, met=lambda: met)
    return policy


def drawing(level):
    """The walls and the cheese, by another route than the hash."""
    maze = SMALL_MAZES.maze(level)
    return tuple(sorted(maze.free)), maze.cheese


@pytest.fixture(scope="module")
def agent():
    return trained_on(SMALL_MAZES, TRAINED)


def test_held_out_mazes_are_the_first_whose_walls_and_cheese_never_trained(agent):
    seen = {drawing(level) for level in TRAINED}
    chosen = choose_levels(agent, SMALL_MAZES, 30)
    tried = range(1_000_000, chosen.levels[-1] + 1)
    assert list(chosen) == [level for level in tried if drawing(level) not in seen]
    assert chosen.held_out and len(chosen) == 30 < len(tried)
    assert all(drawing(level) in seen for level in chosen.passed_over)


def test_levels_that_a_user_names_are_counted_and_not_called_held_out(agent):
    seen = {drawing(level) for level in TRAINED}
    chosen = choose_levels(agent, SMALL_MAZES, 30, start_level=1_000_000)
    assert chosen.trained_on == sum(drawing(level) in seen for level in range(1_000_000, 1_000_030)) > 0
    assert "held-out" not in str(chosen)


def test_a_size_with_too_few_mazes_is_named_and_left_out_of_the_means(agent):
    played = evaluate(agent, levels=30, max_steps=10, env=SMALL_MAZES)
    rows = {(each.size, each.held_out): each for each in played.by_size}
    assert (3, False) in rows and (3, True) not in rows and 3 in played.scarce_sizes and 7 not in played.scarce_sizes
    held_out = [each for each in played.by_size if each.held_out]
    assert sum(each.levels * each.solved.mean for each in held_out) == pytest.approx(30 * played.solved.mean)
    assert "3×3" in str(played)


def test_if_every_maze_has_trained_none_is_called_held_out():
    tiny = ProcGen(backgrounds=False, max_size=3)
    chosen = choose_levels(trained_on(tiny, range(500)), tiny, 5)
    assert (len(chosen), chosen.trained_on, chosen.held_out) == (5, 5, False)


def test_without_a_record_of_training_no_maze_is_called_held_out():
    assert choose_levels(trained_on(SMALL_MAZES, None), SMALL_MAZES, 5).trained_on is None


def test_other_levels_go_by_their_numbers():
    env = Gymnasium("CartPole-v1")
    assert list(choose_levels(trained_on(env, [1_000_001]), env, 2)) == [1_000_000, 1_000_002]
    heist = ProcGen("heist", start_level=999_999, num_levels=4)
    chosen = choose_levels(SimpleNamespace(origin=Origin(heist.as_task(), 1)), heist, 2)
    assert (list(chosen), chosen.held_out) == ([1_000_003, 1_000_004], True)


def test_met_levels_add_up_and_come_back_from_their_file(tmp_path):
    met = Met().plus(SMALL_MAZES, [9, 2, 9]).plus(SMALL_MAZES, [5, 2, 11])
    met.save(tmp_path / "met.safetensors")
    loaded = Met.load(tmp_path / "met.safetensors")
    assert loaded.levels.tolist() == [2, 5, 9, 11]
    assert loaded.contents.tolist() == sorted(set(SMALL_MAZES.contents([2, 5, 9, 11])))


def test_the_agent_of_a_run_has_that_runs_step_limit_in_its_own_task_only(train):
    run = Run(train("--held_out.max_steps=9", "--total_steps=64", "--recorder=null", base=SMALL))
    agent = run.agent()
    assert evaluate(agent, levels=2).max_steps == evaluate(agent, levels=2, env=run.env).max_steps == 9
    assert step_limit(run.env, 12, agent) == 12
    assert step_limit(ProcGen(**run.env.options | {"max_size": 5}), None, agent) == 500


def test_an_agent_of_a_subclass_plays_only_where_it_is_given_one():
    class Shifted(ProcGen):
        def make_level(self, level):
            return super().make_level(level + 1)

    env = Shifted(**SMALL_MAZES.options)
    agent = trained_on(env, None)
    with pytest.raises(InputError, match=r"Shifted.*`env`"):
        evaluate(agent, levels=1)
    assert evaluate(agent, levels=1, start_level=5, env=env).outcomes[0]["level"] == 6
