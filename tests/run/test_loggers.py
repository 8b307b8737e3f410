"""The manual's loggers get each run's curves, in a sweep too."""

import re
from pathlib import Path

import pandas as pd
import pytest
from training import ROOT, SMALL

import bimpala

TINY = [*SMALL[1:], "--total_steps=128", "--recorder=null", "--tape=null"]
pytestmark = pytest.mark.usefixtures("cli")


def from_the_manual(name):
    (code,) = re.findall(rf"```yaml\n# {name}\n(.*?)```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL)
    Path(name).write_text(code)
    return code


def swept(name):
    Path("two.yaml").write_text(f"base: quickstart\n{from_the_manual(name)}sweep: {{seeds: [1, 2], arms: {{a: }}}}")
    return bimpala.sweep("two.yaml", TINY, jobs=0).runs


def test_a_csv_logger_gets_each_runs_curves():
    for run in swept("csv.yaml"):
        (file,) = Path("logs/csv", run.path.name).rglob("metrics.csv")
        logged = pd.read_csv(file).dropna(subset="losses/entropy")
        steps, entropies = run.curves["losses/entropy"]
        assert logged["step"].tolist() == steps.tolist() == [64, 128]
        assert logged["losses/entropy"].tolist() == pytest.approx(entropies)


@pytest.mark.slow
def test_weights_and_biases_gets_each_run_apart_offline(monkeypatch, tmp_path):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    runs = swept("wandb.yaml")
    wandb.teardown()
    for run in runs:
        (file,) = Path("logs", run.path.name).glob("wandb/offline-run-*/*.wandb")
        assert b"losses/entropy" in file.read_bytes() and b"optimizer.lr" in file.read_bytes()
