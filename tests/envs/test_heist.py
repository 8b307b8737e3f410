import numpy as np
import pytest

import bimpala
from bimpala.envs import ProcGen
from bimpala.envs.heist import Heist


@pytest.mark.parametrize("mode", ["easy", "hard"])
def test_an_edited_stage_looks_like_the_one_that_play_reaches(mode):
    """Random play takes keys and opens locks by the game's own rules."""
    random, targets = np.random.default_rng(0), set()
    for level in range(30):
        game = ProcGen("heist", mode=mode).make_level(level)
        before = Heist.of(game)
        assert before.stage == 0 and np.array_equal(before.game().frame, game.frame)
        for _ in range(300):
            if game.step(random.choice([1, 3, 5, 7]))[1]:
                break
            if (now := Heist.of(game)).stage != before.stage:
                assert now.stage > before.stage and Heist.of(now.game()) == now
                rows, columns = (now.game().frame != game.frame).any(axis=2).nonzero()  # only the way that it faces
                place = np.array([columns + 0.5, 63.5 - rows]).T * now.size / 64
                assert np.abs(place - now.player).max(initial=0) < 0.8
                before, targets = now, targets | {now.next_target}
    assert {"blue lock", "green key"} <= targets


def test_the_gem_is_drawn_in_its_quadrant():
    env = ProcGen("heist", backgrounds=False)
    examples = bimpala.probes.Concept("gem_quadrant").examples(env, pairs=10)
    for frame, label in zip(examples.frames.astype(int), examples.labels, strict=True):
        row, column = (
            x.mean() for x in ((frame[..., 0] > 230) & (frame[..., 1] > 180) & (frame[..., 2] < 90)).nonzero()
        )
        assert label == f"{'top' if row < 32 else 'bottom'} {'left' if column < 32 else 'right'}"


@pytest.mark.parametrize("concept", [["keys_held"], ["next_target", "--label=blue_key"]])
@pytest.mark.slow
def test_explain_works_on_heist(cli, concept):
    bimpala.save(bimpala.Agent(channels=2, hidden=4), "a.safetensors")
    few = ["--pairs=150", "--levels=2", "--max_steps=2", "--remove=1", "--site=stage2.block1"]
    found = cli.json("explain", "a.safetensors", "--game=heist", "--concept", *concept, *few)
    assert found["residual"] < 1e-4 and len(found["interventions"]) == 5
    assert "use keys_held" in cli.refusal("probe", "a.safetensors", "--game=heist", "--concept=distance")
