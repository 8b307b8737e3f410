import numpy as np

from bimpala.analyses.frames import played_frames
from bimpala.envs import ProcGen, play


def test_frames_come_level_by_level_in_the_order_of_the_steps(maze):
    expected = []
    for episode in play(maze, [1_000_002, 1_000_001], max_steps=2, seed=4):
        game = ProcGen().make_level(episode.level)
        first = game.frame.copy()
        game.step(int(episode.actions[0]))
        expected += [game.frame.copy(), first]
    assert np.array_equal(played_frames(maze, [1_000_002, 1_000_001], [1, 0], 4), expected)
