"""The page picks episodes that show something, and says what the game is."""

import numpy as np
import pytest
from pages import macros, words_of

from bimpala.analyses.subject import Subject
from bimpala.envs import Episode, Gymnasium, ProcGen, play
from bimpala.envs.actions import MOVES
from bimpala.envs.procgen import GAMES
from bimpala.report.episodes import passing_by, telling_episodes
from bimpala.report.examination import Examination, run_test


@pytest.fixture
def subject(quickstart_run):
    return Subject.open(quickstart_run)


def test_it_opens_on_failures_of_the_kind_that_was_asked_about(subject):
    examination = Examination(subject.env, 20, 0, run_test(subject, 20, 0), run_test(subject, 20, 0, "size == 7"))
    levels = [episode.level for episode in telling_episodes(examination)]
    episodes = play(subject.agent, levels, max_steps=20)
    assert len(set(levels)) == 4
    assert subject.env.facts(levels[:3])["size"] == [7, 7, 7]
    assert [episode.solved for episode in episodes] == [False, False, True, True]
    assert min(len(episode.actions) for episode in episodes) > 1


def test_a_mouse_passes_the_cheese_by_if_it_comes_nearer_and_draws_away():
    env = ProcGen("maze", four_moves=True)
    maze = next(maze for level in range(20) if (maze := env.maze(level)).distance() > 4)
    there = [list(MOVES).index(maze.with_mouse(cell).next_move()) for cell in maze.path()[:3]]
    back = [3 - action for action in there[::-1]]

    def passed(actions):
        return passing_by(env, Episode(maze.level, np.array(actions), np.zeros(1), False, None))

    assert (passed(there), passed(there + back[:2]), passed(there + back)) == (0, 2, 3)


def test_every_game_is_described_with_its_actions():
    def described(env):
        return words_of(macros("game.html", env).describe())

    assert all(game in described(ProcGen(game)) for game in GAMES)
    assert all(move in described(ProcGen("maze")) for move in MOVES)
    cart = described(Gymnasium("CartPole-v1"))
    assert "Push cart to the left" in cart and "http" not in cart


def test_every_fact_of_the_maze_is_explained():
    env = ProcGen("maze")
    assert all(fact in macros("game.html", env).explain_facts(f"where {fact} &lt;= 3") for fact in env.facts([0]))
