"""The maze that is drawn from tiles, against ProcGen itself."""

import zlib

import numpy as np
import pytest

from bimpala.envs import ProcGen
from bimpala.envs.maze import Maze, render, state
from bimpala.envs.maze.tile_game import TileMaze
from bimpala.envs.maze.tiles import Tiles
from bimpala.envs.vector import VectorEnv

OPTIONS = [
    {},
    {"mode": "hard", "four_moves": True},
    {"start_level": 7, "num_levels": 9, "without_levels": [8, 9]},
    {"max_size": 7, "random_start": True, "four_moves": True},
    {"min_size": 5, "max_size": 7, "corner_share": 0.7, "random_start": True, "vary_start": True, "num_levels": 30},
    {"mode": "hard", "min_size": 21, "random_start": True, "corner_share": 0.0, "without_levels": [1]},
    {"more_of": [3, 4], "more_share": 0.4},
]


class Real(ProcGen):
    def fastest(self):
        return self


def pair(options, games, limit):
    fast = ProcGen(backgrounds=False, **options)
    assert isinstance(fast.fastest(), TileMaze)
    return [VectorEnv(env, range(games), limit) for env in (fast, Real(backgrounds=False, **options))]


def play_alike(fast, real, steps, actions):
    """Returns the episodes that ended, and those that were won."""
    random = np.random.default_rng(0)
    ends = wins = 0
    for _ in range(steps):
        assert np.array_equal(fast.frames, real.frames) and np.array_equal(fast.table, real.table)
        chosen = random.integers(actions, size=len(fast.table))
        fast.step(chosen)
        real.step(chosen)
        ends += fast.table["ended"].sum()
        wins += (fast.table["reward"] == 10).sum()
    return ends, wins


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("games", [4, pytest.param(64, marks=pytest.mark.slow)])
def test_levels_frames_rewards_and_ends_are_procgens(options, games):
    ends, wins = play_alike(*pair(options, games, 10), 80, ProcGen(**options).actions)
    assert ends >= 8 * games and (wins or games == 4)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_state_of_either_kind_of_game_continues_alike_also_after_a_level_was_given(options):
    fast, real = pair(options, 2, 4)
    actions = ProcGen(**options).actions
    for games in (fast, real):
        games.begin(np.array([12, 13]))
    assert fast.table["level"].tolist() == [12, 13]
    play_alike(fast, real, 3, actions)
    for source in (fast, real):
        other = VectorEnv(ProcGen(backgrounds=False, **options), [8, 9], 4)
        truth = pair(options, 2, 4)[1]
        other.set_state(source.get_state())
        truth.set_state(real.get_state())
        other.table["action"] = truth.table["action"]
        play_alike(other, truth, 9, actions)


def test_an_episode_times_out_at_procgens_step_also_from_one_of_its_states():
    env = ProcGen(backgrounds=False)
    real, fast = env.make(0), env.fastest().make(1)
    for _ in range(490):
        real.step(4)
    fast.set_state(real.get_state())
    outcomes = [fast.step(4) for _ in range(12)]
    assert outcomes == [real.step(4) for _ in range(12)] and outcomes[9] == (0, True, False)


@pytest.mark.parametrize("mode", ["easy", "hard"])
def test_any_grid_is_drawn_as_procgen_draws_it_from_tiles_that_were_seen_in_other_grids(mode):
    tiles, random = Tiles(mode), np.random.default_rng(0)
    game = ProcGen(mode=mode, backgrounds=False).make_level(0)
    raw, frame, shown = game.raw_state(), tiles.blank[None].copy(), tiles.walls[None]
    for _ in range(150):
        cells = random.integers(3, size=shown.shape, dtype=np.uint8)
        cells[0, random.integers(cells.size)] = random.choice([state.MOUSE_LEFT, state.MOUSE_RIGHT])
        tiles.repaint(frame, shown, cells)
        state.write(game, cells.tobytes(), raw)
        assert np.array_equal(frame[0], game.frame)
        shown = cells


@pytest.mark.parametrize("mode", ["easy", "hard"])
@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_level_is_generated_as_procgen_generates_it(mode, count):
    game = ProcGen(mode=mode, backgrounds=False).make(5)
    for _ in range(count):
        maze = Maze.from_level(game.level, mode=mode, backgrounds=False)
        assert maze == Maze.of(game) and np.array_equal(render([maze])[0], game.frame)
        game.reset()


def test_our_options_give_the_frames_that_stored_runs_trained_on():
    game = ProcGen(backgrounds=False, **OPTIONS[4]).fastest().make(3)
    checksum = 0
    for _ in range(200):
        checksum = zlib.crc32(game.frame, checksum)
        game.reset()
    assert checksum == 2845316333


@pytest.mark.parametrize("options", [{}, {"mode": "hard"}, OPTIONS[3], {"max_size": 5, "corner_share": 0.5}], ids=str)
def test_facts_agree_with_the_maze_that_procgen_shows(options):
    env = ProcGen(**options)
    facts = env.facts(range(8))
    for level in range(8):
        maze = Maze.of(env.make_level(level))
        exits = {(x, y): len({(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)} & maze.floor) for x, y in maze.floor}
        assert {name: column[level] for name, column in facts.items()} == {
            "cheese_in_corner": maze.cheese == maze.corner,
            "size": len({x for x, _ in maze.floor}),
            "cheese_x": maze.cheese[0],
            "cheese_y": maze.cheese[1],
            "distance": maze.distance(),
            "mouse_x": maze.mouse[0],
            "mouse_y": maze.mouse[1],
            "dead_ends": sum(count == 1 for count in exits.values()),
            "junctions": sum(count > 2 for count in exits.values()),
            "cheese_exits": exits[maze.cheese],
            "longest_way": max(
                maze.with_mouse(cell).distance() for cell in exits if exits[cell] == 1 and cell != maze.cheese
            ),
        }
