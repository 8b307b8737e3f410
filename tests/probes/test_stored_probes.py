"""What `probe`, `explain` and `compare` of each format saved."""

import json
from pathlib import Path

import pytest

from bimpala import analyses
from bimpala.probes import Probe

STORED = Path(__file__).parents[1] / "stored" / "analyses"
every_release = pytest.mark.parametrize("release", ["unnamed", "named", "format2"])


def opened(release, command):
    folder = STORED / release / command
    return json.loads((folder / "result.json").read_text()), analyses.load(folder).result


@every_release
def test_a_stored_table_has_its_scores(release):
    stored, table = opened(release, "probe")
    assert table.to_json()["sites"] == stored["sites"]
    assert table.controls["fc"] == stored["sites"]["fc"]["controls"]
    assert table.table().f1[0] == stored["sites"]["fc"]["f1"]
    assert table.asked == f"cheese_at {tuple(stored['cell'])}"


def test_a_stored_probe_has_the_scores_of_its_table():
    probe = Probe.load(STORED / "named" / "probe" / "probes" / "fc.safetensors")
    assert probe.scores == opened("named", "probe")[1].sites["fc"].scores


@every_release
def test_a_stored_explanation_has_its_numbers_under_todays_words(release):
    stored, found = opened(release, "explain")
    again = found.to_json()
    for key in again.keys() - {"interventions"}:
        assert again[key] == stored[key], key
    for test, saved in zip(again["interventions"], stored["interventions"], strict=True):
        assert test | {"measure": saved["measure"], "verdict": saved["verdict"]} == saved
    assert [test.measure for test in found.interventions[:3]] == ["probe_output", "policy", "solved"]


def test_an_earlier_verdict_on_the_probes_output_gets_todays_words(tmp_path):
    stored = opened("named", "explain")[0]
    stored["interventions"][0]["verdict"] = "does not carry the reading"
    (tmp_path / "result.json").write_text(json.dumps(stored))
    assert analyses.load(tmp_path).result.interventions[0].verdict == "does not carry the probe output"


@every_release
def test_a_stored_comparison_has_its_scores_and_curves(release):
    stored, comparison = opened(release, "compare")
    found = comparison.to_json()
    assert [found[key] for key in ("score", "iqm", "notes")] == [stored[key] for key in ("score", "iqm", "notes")]
    assert stored["groups"][0].items() <= found["groups"][0].items()
    assert comparison.plot("scores") and str(comparison)
    assert comparison.groups[0].score.mean == stored["groups"][0]["score"]["mean"]
