import numpy as np
import torch
from training import SMALL, starting_from

import bimpala
from bimpala import Agent
from bimpala.nn.whitening import SPREAD


def test_whitened_colours_are_centred_uncorrelated_and_equally_spread_within_the_crop():
    mixed = np.random.default_rng(0).random((4, 64, 64, 3)) @ [[120, 60, 0], [60, 120, 40], [0, 10, 200]]
    frames, agent = mixed.astype(np.uint8), Agent(channels=1, hidden=1, crop=28, stride=4, whiten=True).double()
    frames[:, :18] = 255
    agent.fit_whitening(frames)
    seen = []
    agent.stem.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    agent(frames)
    colours = seen[0].permute(1, 0, 2, 3).flatten(1).numpy()
    np.testing.assert_allclose(colours.mean(axis=1), 0, atol=1e-12)
    np.testing.assert_allclose(np.cov(colours), SPREAD**2 * np.eye(3), atol=1e-3)
    mix, mean = agent.whitening.mix.numpy(), agent.whitening.mean.numpy()
    np.testing.assert_allclose(seen[0][2, :, 5, 9], mix @ (frames[2, 23, 27] / 255 - mean))


def test_before_it_is_fitted_whitening_changes_nothing(frames):
    plain, whitened = (Agent(channels=2, hidden=2, whiten=whiten).double() for whiten in (False, True))
    whitened.load_state_dict(plain.state_dict(), strict=False)
    torch.testing.assert_close(whitened(frames), plain(frames))


def test_training_fits_it_once_and_a_run_started_from_the_agent_keeps_it(train, quickstart_run, tmp_path):
    first, last = (bimpala.load(quickstart_run, step=step).whitening for step in (0, None))
    assert first.fitted and first.mix.equal(last.mix)
    run = train(
        "--data.env.four_moves=true", "--data.env.max_size=3", base=starting_from(quickstart_run, tmp_path, SMALL)
    )
    assert bimpala.load(run).whitening.mix.equal(last.mix)
