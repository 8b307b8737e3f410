import json
import shutil

import pytest

import bimpala
from bimpala.report import saved
from bimpala.report.saved import missing, read_analyses


def test_what_the_commands_save_is_shown_with_its_own_numbers(cli, small_run, tmp_path):
    def run(command, *options):
        return cli.json(command, small_run, *options, "--out", tmp_path / f"{command}-it")

    play = ("--levels", 2, "--max_steps", 3)
    ablation = run("ablate", "--basis", "actions", "--keep", 1, *play)
    spectrum = run("decompose", "--action", "up", "--levels", 1, "--top", 1)
    tests = run("explain", "--pairs", 20, "--site", "stage2.block1", "--remove", 1, *play)
    probes = run("probe", "--pairs", 20, "--sites", "fc")
    agent = bimpala.load(small_run)
    analyses, skipped = read_analyses(tmp_path, agent)
    assert skipped == {}
    ablate, decompose, explain, probe = analyses
    assert ablate.table[1][2].startswith(f"{ablation['rows'][0]['mean_steps']:.1f} [")
    assert f"effective rank {spectrum['effective_rank']:.1f}" in decompose.sentence
    assert [row[1] for row in explain.table[1:]] == [test["verdict"] for test in tests["interventions"]]
    cells, site = dict(zip(*probe.table, strict=True)), probes["sites"]["fc"]
    assert (cells["F1"], cells["F1: shuffled"]) == (f"{site['f1']:.3f}", f"{site['controls']['shuffled']['f1']:.3f}")
    for analysis in analyses:
        assert set(analysis.pictures) == {file.stem for file in (tmp_path / analysis.name).glob("*.png")}
    assert list(missing(agent, analyses)) == ["ablate channels"]

    analyses, skipped = read_analyses(tmp_path, bimpala.load(small_run, step=0))
    assert (analyses, list(skipped.values())) == ([], ["it was made from other weights"] * 4)

    shutil.copytree(tmp_path / "probe-it", tmp_path / "probe-newer")
    (tmp_path / "probe-newer/result.json").write_text(json.dumps(probes | {"format": 2}))
    (tmp_path / "probe-it/scores.png").write_text("<svg/>")
    (tmp_path / "ablate-it/result.json").write_text("{")
    (tmp_path / "explain-it/result.json").write_text(json.dumps(tests | {"format": 1, "interventions": [3]}))
    analyses, skipped = read_analyses(tmp_path, agent)
    assert [analysis.name for analysis in analyses] == ["decompose-it"]
    assert "upgrade" in skipped.pop("probe-newer")
    assert [reason[:13] for reason in skipped.values()] == ["it is damaged"] * 3

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saved, "MAX_BYTES", 1000)
        assert "at most 1,000 bytes" in read_analyses(tmp_path, agent)[1]["decompose-it"]
