"""Files and sizes as people bring them."""

import resource
from pathlib import Path

import pytest
import torch
from training import TINY

from bimpala import analyses
from bimpala.eigen.directions import read_direction

pytestmark = pytest.mark.usefixtures("cli", "blank_figures")


def test_a_direction_may_be_a_tensor_and_must_be_of_a_usable_size(cli, small_run):
    for tensor in (torch.nn.Parameter(torch.tensor([[1, -2, 3]]).bfloat16()), {"u": torch.tensor([1, -2, 3])}):
        torch.save(tensor, "u.pt")
        assert read_direction(Path("u.pt")).tolist() == [1, -2, 3]
    torch.save(torch.nn.Linear(1, 1), "u.pt")
    assert "more than plain data" in cli.refusal("decompose", "maze", "--direction=u.pt")
    Path("u.txt").write_text("1e40 " * 16)
    for command in ("decompose", "attribute"):
        assert "1e+40: scale it" in cli.refusal(command, small_run, "--site=fc", "--direction=u.txt")


def test_sizes_past_any_use_get_one_line(cli, monkeypatch):
    assert "at most 19 digits" in cli.refusal("evaluate", "maze", "--levels=1e999999999")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 * 10**9, -1))
    assert "take 12.9 GB" in cli.refusal("fit", *TINY, "--data.num_envs=4096", "--data.rollout_steps=256")


def test_many_queries_are_all_saved_before_a_few_are_drawn(small_run, monkeypatch):
    drawn = []

    def png(_):
        drawn.append(len(analyses.load("o")["queries"]))
        return b""

    monkeypatch.setattr("bimpala.viz.png.png", png)
    analyses.attribute(small_run, level=range(9), top=1, out="o")
    assert drawn == [9] * 8


def test_a_partly_kept_history_covers_every_sample_that_it_lists(train, frames):
    run = train("--recorder.budget=150e3")
    answer = analyses.attribute(run, replay=False, top=256, out="o").result[0]
    earliest = min(sample.id for sample in answer.attended)
    assert answer.coverage.optimiser_steps[0] % 4 and answer.coverage.first == earliest - earliest % 64 > 0
