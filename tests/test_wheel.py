import json
import os
import shutil
import subprocess
import sys

import pytest
from training import ROOT, SMALL


@pytest.mark.slow
def test_a_wheel_trains_attributes_and_reports_away_from_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("src", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("*.egg-info", "*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(source)
    package = ROOT / "src" / "bimpala"
    needed = [file.relative_to(package) for pattern in ("*.pyi", "tiles.*") for file in package.rglob(pattern)]
    assert [file for file in needed if "__pycache__" not in file.parts and not (site / "bimpala" / file).exists()] == []

    program = f"""
import bimpala
from bimpala.cli import main
assert bimpala.__file__.startswith({str(site)!r}) and bimpala.load("maze_relu").options["gate"] == "relu"
assert main(["fit", *{SMALL!r}, "--run_dir=run"]) == 0
assert main(["report", "run", "--out=report.html", "--level=1", "--max_steps=2"]) == 0
assert main(["attribute", "run", "--top=1", "--json"]) == 0
"""
    environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["residual"] < 1e-4
    assert "<script" in (tmp_path / "report.html").read_text()
