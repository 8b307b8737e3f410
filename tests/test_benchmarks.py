"""Every script in scripts/ starts, and every benchmark runs. A new one is found here. See `measure.parser`."""

import re
import subprocess
import sys

import pytest
from forked import Forked
from training import ROOT

FILES = sorted((ROOT / "benchmarks").glob("*.py"))
SCRIPTS = [file for file in FILES if f"benchmarks/{file.name}" in file.read_text()]


def test_a_file_says_how_to_run_it_or_is_imported_by_one_that_does():
    imported = {name for file in SCRIPTS for name in re.findall(r"^\s*(?:from|import) (\w+)", file.read_text(), re.M)}
    assert SCRIPTS and [file.name for file in FILES if file not in SCRIPTS and file.stem not in imported] == []


@pytest.mark.parametrize("script", sorted((ROOT / "scripts").glob("*.py")), ids=lambda script: script.name)
def test_a_script_starts(script, tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = Forked([sys.executable, script, "--help"], cwd=tmp_path, text=True, **pipes)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert "usage:" in out or "__main__" not in script.read_text()  # the others are modules of the studies


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures", "few_corner_frames")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_benchmark_prints_its_figures_at_a_tiny_size(script, tmp_path, monkeypatch):
    assert re.search(r"\btiny\b", script.read_text()), "without --tiny, it would run at its full size"
    monkeypatch.setattr(subprocess, "Popen", Forked)  # for the commands that it times, too
    result = subprocess.run([sys.executable, script, "--tiny"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"\d", result.stdout)
