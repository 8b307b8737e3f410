from pathlib import Path

import pytest
from training import events

from bimpala import analyses


def test_real_runs_are_grouped_scored_and_matched(cli, train, blank_figures):
    options = ("--total_steps=128", "--recorder=null", "--tape=null")
    runs = [train(*options, f"--seed_everything={seed}") for seed in (1, 2)]
    runs.append(train(*options, "--model.network.gate=relu"))
    with blank_figures.painted():
        result = cli.json("compare", *runs, "--levels", 16, "--top", 2)
    bilinear, relu = result["groups"]
    assert [bilinear["label"], relu["label"], result["score"]] == ["bilinear", "relu", "training"]
    entropies = [[event.value for event in events(run).Scalars("losses/entropy")] for run in runs[:2]]
    assert bilinear["curves"]["entropy"]["mean"] == pytest.approx(
        [(a + b) / 2 for a, b in zip(*entropies, strict=True)]
    )
    assert bilinear["scores"] == [events(run).Scalars("charts/episodic_return")[-1].value for run in runs[:2]]
    assert (len(bilinear["matches"]), relu["matches"], relu["score"]["low"]) == (2 * 5 * 2, [], None)
    (folder,) = Path("analyses").glob("compare-*")
    assert {file.name for file in folder.glob("[!.]*")} == {
        *(f"{name}.{kind}" for name in ("scores", "curves") for kind in ("png", "pdf", "csv")),
        *("matches.png", "result.json"),
    }
    assert b"/Type3" not in (folder / "scores.pdf").read_bytes()

    assert f"{relu['score']['mean']:.2f}" in cli.text("compare", runs[2])
    assert len(list(Path("analyses").glob("compare-*"))) == 2
    assert analyses.load(folder).result.to_json()["groups"] == result["groups"]


def test_bad_input_is_refused(cli, small_run):
    assert "no config.yaml" in cli.refusal("compare", "maze")
    assert "same settings and seed" in cli.refusal("compare", small_run, small_run)
    assert "no run has 10,000 steps" in cli.refusal("compare", small_run, "--steps", "1e4")
    assert "unknown score" in cli.refusal("compare", small_run, "--score", "best")
    assert "top" in cli.refusal("compare", small_run, "--top", 99)
    assert "needs two seeds" in cli.refusal("compare", small_run, "--top", 2)
    assert "--top is 0" in cli.refusal("compare", small_run, "--top", 0, "--levels", 16)
