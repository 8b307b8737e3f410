import numpy as np
import pytest
import torch

from bimpala.envs import ProcGen, evaluate, play
from bimpala.results import intervals


def test_play_equals_a_plain_loop_without_batches_or_a_cache():
    def wanderer(frames):
        return frames.flatten(1)[:, 6000:6150].float().view(-1, 15, 10).mean(2) / 50, None

    for episode in play(wanderer, range(40), max_steps=12, seed=3, env=ProcGen()):
        game, random = ProcGen().make_level(episode.level), np.random.default_rng([3, episode.level])
        for frame, action in zip(episode.frames, episode.actions, strict=True):
            assert np.array_equal(frame, game.frame)
            assert action == (wanderer(torch.from_numpy(frame[None]))[0][0].numpy() + random.gumbel(size=15)).argmax()
            _, ended, solved = game.step(action)
        assert solved == episode.solved and (ended or len(episode.actions) == 12)


def test_every_level_counts_once_however_long_it_takes():
    def still(frames):
        return 99 * torch.eye(15)[[4] * len(frames)], None

    result = evaluate(still, levels=3, start_level=7, env=ProcGen())
    assert [(e.level, len(e.actions), e.solved) for e in result.episodes] == [
        (level, 500, False) for level in (7, 8, 9)
    ]


def test_intervals_match_their_formulas():
    half = 2.776445 * np.std([1, 2, 3, 4, 10], ddof=1) / 5**0.5
    assert list(vars(intervals.mean([1, 2, 3, 4, 10])).values()) == pytest.approx([4, 4 - half, 4 + half])
    assert intervals.share([False] * 10).high == pytest.approx(1.959964**2 / (10 + 1.959964**2))


def test_no_interval_reaches_past_what_an_episode_can_give(maze):
    played = evaluate(maze, levels=3, max_steps=20)
    steps = [len(episode.actions) for episode in played.episodes]
    assert intervals.mean(steps).high > 20 and 0 < played.solved.mean < 1
    assert (played.mean_steps.low, played.mean_steps.high) == (1, 20)
    assert (played.mean_return.low, played.mean_return.high) == (0, 10)
