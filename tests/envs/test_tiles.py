"""The maze that is drawn from tiles, against ProcGen itself."""

import runpy
import zlib

import numpy as np
import pytest
from training import ROOT

from bimpala import InputError
from bimpala.envs import ProcGen
from bimpala.envs.maze import Maze, render
from bimpala.envs.maze.tile_game import TileGame
from bimpala.envs.maze.tiles import Canvas, Patches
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
    tiled = False


def pair(options, games, limit):
    fast = ProcGen(backgrounds=False, **options)
    assert isinstance(fast.make(0), TileGame)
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
    real = Real(backgrounds=False).make(0)
    fast = ProcGen(backgrounds=False).make(1)
    for _ in range(490):
        real.step(4)
    fast.set_state(real.get_state())
    outcomes = [fast.step(4) for _ in range(12)]
    assert outcomes == [real.step(4) for _ in range(12)] and outcomes[9] == (0, True, False)


@pytest.mark.parametrize("mode", ["easy", "hard"])
def test_every_tile_that_can_occur_is_procgens(mode):
    """The table was made from other grids, so this also shows that a pixel depends on its cells alone."""
    script = runpy.run_path(ROOT / "scripts" / "maze_tiles.py")
    patches = Patches(mode)
    ours = np.empty((1, 64, 64, 3), np.uint8)
    canvas = Canvas(mode, ours)
    met = np.zeros(patches.tile_count, bool)
    for grid, frame in script["drawn_by_procgen"](mode, script["grids_with_every_tile"](patches, seed=1)):
        canvas.show([grid.tobytes()])
        assert np.array_equal(ours[0], frame)
        met[patches.all_tiles(grid)] = True
    # Each of a patch's n cells is open, a wall or cheese; or one of them holds the mouse, which faces either way.
    sizes = [len(set(cover)) for cover in patches.covers.tolist()]
    assert met.sum() == sum(3**n + 2 * n * 3 ** (n - 1) for n in sizes)


def test_an_edited_maze_is_played_as_procgen_plays_it():
    maze = Maze.from_text("\n".join(["M" + "." * 14, ".#C" + "#" * 12, *["." * 15] * 13]), level=5, backgrounds=False)
    ours = maze.game()
    real = Real(backgrounds=False).make_level(5)
    maze.write(real)
    for action in [5, 1, 7, 3, 1, 3, 3, 8, 4, 7, 5, 7, 5]:
        assert Maze.of(ours) == Maze.of(real) and np.array_equal(ours.frame, real.frame)
        assert ours.step(action) == real.step(action)
    assert Maze.of(ours).floor == Maze.from_level(5).floor
    with pytest.raises(InputError, match="25 cells wide"):
        Maze.from_level(0, mode="hard").write(ours)


def test_levels_have_the_same_content_if_they_have_the_same_walls_and_cheese():
    env = ProcGen(max_size=5, random_start=True)
    looks = [(maze.floor, maze.cheese) for maze in map(env.maze, range(80))]
    contents = env.contents(range(80))
    assert len(set(zip(looks, contents, strict=True))) == len(set(looks)) == len(set(contents)) < 80
    assert ProcGen(max_size=3).contents([1]) == [-8839183575435933722]  # runs store these
    assert ProcGen("heist").contents([1]) is None


@pytest.mark.parametrize("mode", ["easy", "hard"])
@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_level_is_generated_as_procgen_generates_it(mode, count):
    game = Real(mode=mode, backgrounds=False).make(5)
    for _ in range(count):
        maze = Maze.from_level(game.level, mode=mode, backgrounds=False)
        assert maze == Maze.of(game) and np.array_equal(render([maze])[0], game.frame)
        game.reset()


def test_our_options_give_the_frames_that_stored_runs_trained_on():
    game = ProcGen(backgrounds=False, **OPTIONS[4]).make(3)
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
