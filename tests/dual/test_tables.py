"""The table of scores: what it holds however it was gathered, and the returns beside it."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bimpala
from bimpala import InputError, dual
from bimpala.dual.replay.history import Replayed

CARTPOLE = ["--config=cartpole", "--data.num_envs=2", "--data.rollout_steps=16", "--data.minibatch_size=16"]


@pytest.fixture(scope="module")
def run(train):
    return bimpala.Run(train("--total_steps=192", "--tape.every=2", "--held_out=null", base=CARTPOLE))


@pytest.fixture(scope="module")
def question(run):
    return dual.decision(run.agent(), torch.eye(4)[:2], action=1)


@pytest.fixture(scope="module")
def whole(run, question):
    return dual.attribute(run, question, replay=True, frames=False)[1]


def test_an_episode_that_is_partly_covered_has_its_whole_return(run, question, whole):
    part = dual.attribute(run, question, replay=True, steps=(70, 120), frames=False)[0].table("episode")
    lengths = whole.table("sample").groupby("episode").size()[part["episode"]].to_numpy()
    assert part["return"].tolist() == lengths.tolist()  # CartPole pays 1 a step
    assert (part["samples"] < lengths).any()


@pytest.mark.parametrize("limit", ["attribution.MAX_SAMPLE_SCORES", "spool._BLOCK_ROWS"])
def test_sums_are_the_same_where_samples_do_not_fit(run, question, whole, limit, monkeypatch):
    expected = whole.table("sample").groupby("level")["score"].agg(["sum", "size"])
    monkeypatch.setattr(f"bimpala.dual.{limit}", 5)
    answer = dual.attribute(run, question, replay=True, frames=False)[1]
    np.testing.assert_allclose(answer.table("level")[["score", "samples"]], expected)
    assert answer.totals["episode"] == pytest.approx(whole.totals["episode"])


def test_a_replay_goes_on_after_an_interruption_and_beside_its_twin(run, question, whole, tmp_path, monkeypatch):
    backward = Replayed.backward
    segments = []
    answers = []

    def ask():
        answers.append(dual.attribute(run, question, replay=True, frames=False, progress_in=tmp_path)[1])

    def disturbed(history, segment):
        segments.append(segment)
        if len(segments) == 2:
            raise KeyboardInterrupt
        if len(segments) == 3:
            ask()
        return backward(history, segment)

    monkeypatch.setattr(Replayed, "backward", disturbed)
    with pytest.raises(KeyboardInterrupt):
        ask()
    ask()
    assert segments == [2, 1, 1, 1, 0, 0] and not list(tmp_path.iterdir())
    for answer in answers:
        pd.testing.assert_frame_equal(answer.table("sample"), whole.table("sample"))
        assert answer.totals == whole.totals


def test_a_recorded_episode_that_lacks_a_step_has_no_return(tmp_path):
    network = nn.Sequential(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    with dual.record(network, optimizer, tmp_path) as history:
        episodes = {"episode": [0, 0, 1, 1, 2, 2], "episode_step": [0, 1, 0, 2, 0, 1]}
        history.batch(np.arange(6), level=7, reward=[1, 2, 1, 1, 1, np.nan], **episodes)
        network(torch.randn(6, 2)).square().mean().backward()
        optimizer.step()
    (answer,) = dual.attribute(tmp_path, dual.decision(network, torch.ones(2)))
    np.testing.assert_array_equal(answer.table("episode")["return"], [3, np.nan, np.nan])
    assert answer.table("level")["return"].tolist() == [3]
    with pytest.raises(InputError, match="tables=False"):
        dual.attribute(tmp_path, dual.decision(network, torch.ones(2)), tables=False)[0].table()
