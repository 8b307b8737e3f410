import runpy
import shutil
import subprocess

from training import ROOT

import bimpala.cli


def test_the_script_makes_what_is_asked_and_repeats_only_what_is_out_of_date(small_run, tmp_path, monkeypatch, capsys):
    papers, commands = runpy.run_path(str(ROOT / "scripts" / "papers.py"))["main"], []
    agent, out = shutil.copy(small_run / "agent.safetensors", tmp_path / "mine.safetensors"), tmp_path / "out"

    def in_this_process(words, **_):  # a new process would spend seconds on imports
        commands.append(words[3])
        capsys.readouterr()
        assert bimpala.cli.main(words[3:]) == 0
        return subprocess.CompletedProcess(words, 0, capsys.readouterr().out.encode())

    def make(*names):
        return papers(["--quick", "--out", str(out), "--agent", str(agent), "--runs", str(small_run), "--only", *names])

    monkeypatch.setattr(subprocess, "run", in_this_process)
    assert make("figure1", "figure9") == make("figure9", "figure4") == 0
    assert commands == ["ablate", "compare"]
    index = (out / "index.md").read_text()
    assert "[figure4](compare/curves.png)" in index and "[figure2](diagrams/derivation.png)" in index
    assert "| table1 | F1 of the cheese probe at each site | not made yet |" in index
    assert "Edited: stage2.block1.gate" in (out / "ablate-last" / "printed.txt").read_text()

    shutil.copy(min(small_run.glob("agents/*")), agent)
    assert make("figure9", "figure4") == 0
    assert commands == ["ablate", "compare", "ablate"]
    assert make("figure99") == 2
