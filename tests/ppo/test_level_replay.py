"""Choosing levels in training: by their scores, or by their kind."""

import numpy as np
import pytest
from training import ROUNDING, SMALL, imbalance, same_weights

from bimpala import Run, dual
from bimpala.ppo import LevelReplay
from bimpala.ppo.level_replay import LevelScores


def test_levels_are_drawn_by_the_rank_of_their_last_episodes_error_and_by_staleness():
    scores = LevelScores(LevelReplay(share=0.8, temperature=0.5, staleness=0.25, capacity=3), games=2)
    # Levels 1 and 2 end at once. Level 3 runs on into the second rollout, where level 1 comes again.
    scores.update(
        np.array([[1, 2], [4, 3]]),
        np.zeros((2, 2), int),
        np.array([[9, -2], [0.1, 1]]),
        np.array([[1, 1], [1, 0]], bool),
    )
    scores.update(np.array([[1, 3]]), np.array([[0, 1]]), np.array([[-1.0, -5]]), np.ones((1, 2), bool))
    assert scores.levels.tolist() == [3, 2, 1] and scores.scores.tolist() == [3, 2, 1]
    expected = 0.75 * np.array([36, 9, 4]) / 49 + 0.25 * np.array([1, 2, 1]) / 4
    drawn = scores.draw(np.random.default_rng(0), (10_000, 2))
    assert [(drawn == level).mean() for level in (3, 2, 1, -1)] == pytest.approx([*0.8 * expected, 0.2], abs=0.01)


CARTPOLE = ["--config=cartpole", *(word for word in SMALL[1:] if "network" not in word), "--data.passes=1"]


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (SMALL, ["--data.level_replay={share: 0.9}", "--data.env.vary_start=true"]),
        (SMALL, ["--data.env.more_of=size == 3", "--data.env.num_levels=20", "--data.env.more_share=0.9"]),
        (CARTPOLE, ["--data.level_replay={share: 0.9}", "--data.env.more_of=[5]", "--data.env.without_levels=[6]"]),
    ],
    ids=["level replay", "a kind", "gymnasium"],
)
def test_a_run_that_chooses_its_levels_resumes_and_replays_exactly(train, base, options):
    options = [*options, "--total_steps=320", "--tape.every=2", "--data.max_episode_steps=3"]
    run = Run(train(*options, "--resume", folder=train(*options, "--trainer.max_epochs=3", base=base), base=base))
    assert same_weights(run, train(*options, base=base))
    (answer,) = dual.attribute(run, dual.decision(run.agent(), run.env.make_level(1).frame), replay=True, top=20)
    levels = answer.table(facts=False)
    assert answer.drift == 0 and imbalance(answer) < ROUNDING and len(levels) < 0.7 * levels["episodes"].sum()
