import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import shortest_path

from bimpala import Agent, InputError
from bimpala.envs import MOVES, ProcGen
from bimpala.envs.maze import Maze, render
from bimpala.envs.policy_map import policy_map

TEXT = "M.#\n#..\nC.#"
modes = pytest.mark.parametrize("mode", ["easy", "hard"])


def scrambled(mode, seed):
    """A level with walls opened and closed at random, so that it has loops and sealed rooms."""
    random, maze = np.random.default_rng(seed), Maze.from_level(seed, mode=mode)
    cells = [tuple(cell) for cell in random.integers(maze.size, size=(3 * maze.size, 2))]
    maze = maze.without_walls(*cells).with_walls(*set(maze.free[::9]) - {maze.mouse})
    return maze.with_mouse(maze.free[random.integers(len(maze.free))])


@modes
@pytest.mark.parametrize("backgrounds", [True, False])
def test_a_maze_read_at_any_step_is_drawn_as_the_game_drew_it(mode, backgrounds):
    game = ProcGen("maze", mode=mode, backgrounds=backgrounds).make(3)
    mazes, frames = [], []
    for step, action in enumerate(np.random.default_rng(0).integers(9, size=60)):
        game.step(action) if step % 10 else game.reset()
        mazes.append(Maze.of(game))
        frames.append(game.frame.copy())
    assert {maze.facing for maze in mazes} == {"left", "right"}
    np.testing.assert_array_equal(render(mazes), frames)


@modes
def test_procgen_moves_the_mouse_through_an_edited_maze_as_walk_does(mode):
    for seed in range(5):
        maze = scrambled(mode, seed).with_cheese(None)
        game, actions = maze.game(), np.random.default_rng(seed).integers(15, size=80)
        assert Maze.of(game) == maze
        for action, cell in zip(actions, maze.walk(actions)[1:], strict=True):
            assert game.step(action) == (0, False, False)
            assert Maze.of(game).mouse == cell


@modes
def test_following_next_move_earns_the_reward_after_distance_steps(mode):
    for level in range(5):
        maze = Maze.from_level(level, mode=mode).with_cheese(None)
        maze = maze.with_cheese(maze.free[-1])
        game = maze.game()
        outcomes = [game.step(MOVES[Maze.of(game).next_move()][0]) for _ in range(maze.distance())]
        assert outcomes == [(0, False, False)] * (maze.distance() - 1) + [(10, True, True)]


def test_paths_are_as_short_as_scipys_and_absent_when_sealed():
    reachable = set()
    for seed in range(6):
        maze = scrambled("easy", seed)
        cells = np.array(sorted(maze.floor))
        lengths = shortest_path(np.abs(cells[:, None] - cells).sum(axis=2) == 1)[sorted(maze.floor).index(maze.mouse)]
        for cell, length in zip(cells, lengths, strict=True):
            path = maze.path(cell)
            assert (np.inf if path is None else len(path) - 1) == length
            reachable.add(path is not None)
    assert reachable == {True, False}
    empty = Maze.from_text("M.")
    assert (empty.path(), empty.distance(), empty.next_move()) == (None, None, None)


@modes
def test_a_cheese_changes_only_the_pixels_of_its_cell(mode):
    size = Maze.from_level(0, mode=mode).size
    room = Maze.from_text("\n".join(["." * size] * (size - 1) + ["M" + "." * (size - 1)]))
    cells = room.free[1::3]
    plain, *frames = render([room, *(room.with_cheese(cell) for cell in cells)])
    for cell, frame in zip(cells, frames, strict=True):
        changed = (frame != plain).any(axis=2)
        assert 0 < changed.sum() == changed[room.pixels(cell)].sum()
        assert room.cell_at(*np.argwhere(changed).mean(axis=0).round().astype(int)) == cell


@modes
@pytest.mark.parametrize(("site", "side"), [("stage0.pool", 32), ("stage1.pool", 16), ("stage2.pool", 8)])
def test_a_maps_entry_belongs_to_the_cell_at_the_centre_of_what_it_sees(mode, site, side, frames):
    maze, agent, seen = Maze.from_level(0, mode=mode), Agent(channels=1, kernel=1, hidden=1, pool="average"), []
    with agent.hooks({"stem": seen.append, site: seen.append}):
        agent(frames[:1])
    for i in range(1, side):  # entry 0 sees past the border
        pixels = torch.autograd.grad(seen[1][0, 0, i, side - i], seen[0], retain_graph=True)[0][0, 0].nonzero()
        cell = maze.cell_at(*((pixels.amin(dim=0) + pixels.amax(dim=0)) // 2).tolist())
        rows, columns = maze.pixels(cell, side=side)
        assert maze.cell_at(i, side - i, side=side) == cell
        assert i in range(side)[rows] and side - i in range(side)[columns]
    assert all(np.ones((side, side))[maze.pixels((x, x), side=side)].any() for x in range(maze.size))


@modes
def test_text_round_trips(mode):
    maze = scrambled(mode, 4)
    assert Maze.from_text(maze.to_text(), level=4) == maze


@pytest.mark.parametrize(
    "text", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.lower(), "\n  M.# \n  #..\t\n\n  C.#\n\n"]
)
def test_text_as_people_save_it_is_the_same_maze(text):
    assert Maze.from_text(text) == Maze(frozenset({(6, 8), (7, 8), (7, 7), (8, 7), (6, 6), (7, 6)}), (6, 8), (6, 6))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda maze: maze.with_mouse((8, 8)), "mouse at .8, 8. would be inside a wall"),
        (lambda maze: maze.with_cheese((0, 0)), "cheese at .0, 0. would be inside a wall"),
        (lambda maze: maze.with_walls(maze.mouse), "inside a wall"),
        (lambda maze: maze.with_cheese(maze.mouse), "cannot share"),
        (lambda maze: maze.without_walls((15, 0)), "outside the easy world"),
        (lambda maze: maze.with_mouse((-1, 7)), "outside the easy world"),
        (lambda maze: maze.with_mouse((7.5, 7)), "two whole numbers"),
        (lambda maze: maze.with_mouse(None), "two whole numbers"),
        (lambda maze: Maze(maze.floor | {(0, 99)}, maze.mouse, None), "outside"),
        (lambda maze: maze.write(ProcGen("maze", mode="hard").make(0)), "15 cells wide, but the game's is 25"),
        (lambda maze: maze.write(ProcGen("miner").make(0)), "needs a game of maze"),
        (lambda _: Maze.from_text(" \n"), "empty"),
        (lambda _: Maze.from_text("M.\n..."), "line 2 has 3 cells"),
        (lambda _: Maze.from_text("###\nM C"), "line 2 has ' '"),
        (lambda _: Maze.from_text("MCC"), "has 1 and 2"),
        (lambda _: Maze.from_text("M" + "." * 25), "26×1, but the hard world is 25×25"),
    ],
)
def test_an_impossible_edit_raises(edit, message):
    with pytest.raises(InputError, match=message):
        edit(Maze.from_text(TEXT))


def test_a_policy_map_holds_the_agents_answer_for_each_cell(maze):
    level = Maze.from_text(TEXT, level=2)
    policy = policy_map(maze.double(), level)
    assert set(policy.cells) == level.floor - {level.cheese}
    for cell, moves, value in zip(policy.cells, policy.moves, policy.values, strict=True):
        with torch.no_grad():
            logits, expected = maze(level.with_mouse(cell).game().frame[None])
        p = logits[0].softmax(0)
        np.testing.assert_allclose(moves, [p[:3].sum(), p[3], p[5], p[6:9].sum(), p[4] + p[9:].sum()], atol=1e-10)
        assert value == pytest.approx(expected.item(), abs=1e-10)


def test_editing_text_loads_neither_torch_nor_procgen():
    code = "import sys, bimpala.envs.policy_map as m; m.Maze.from_text('MC').path(); print(sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "'bimpala.envs.maze'" in modules and "'torch'" not in modules and "'procgen'" not in modules
