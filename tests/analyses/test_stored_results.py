"""Analyses that releases saved. `unnamed` and `named` are of format 1, before and after it held the command's name."""

import json
import pickle
from pathlib import Path

import pytest

from bimpala import InputError, analyses

STORED = Path(__file__).parents[1] / "stored" / "analyses"
EVERY = sorted(file.parent for file in STORED.glob("*/*/result.json"))


def short(folder):
    return f"{folder.parent.name}-{folder.name}"


@pytest.mark.parametrize("folder", EVERY, ids=short)
def test_a_stored_analysis_prints_tabulates_and_can_be_saved_again(folder, tmp_path, blank_figures):
    analysis = pickle.loads(pickle.dumps(analyses.load(folder)))
    assert folder.name.replace("behaviour", "attribute").startswith(analysis.command)
    assert any(not isinstance(part, str) and part.rows for part in analysis.summary())
    assert analysis.table().select_dtypes("number").notna().any().any()
    again = analyses.load(analysis.result.save(tmp_path / "again"))
    assert str(again.result) == str(analysis.result)


@pytest.mark.parametrize("release", ["named", "unnamed"])
def test_a_stored_evaluation_has_its_numbers(release):
    stored = json.loads((STORED / release / "evaluate" / "result.json").read_text())
    played = analyses.load(STORED / release / "evaluate").result
    assert [played.solved.mean, played.solved.high] == [stored["solved"], stored["intervals"]["solved"][1]]
    assert played.table().to_dict("records") == stored["episodes"]


@pytest.mark.parametrize("release", ["named", "unnamed"])
def test_a_loaded_analysis_finds_its_figures(release):
    analysis = analyses.load(STORED / release / "probe")
    assert list(analysis.pictures) == ["scores"] and analysis.plot().axes
    with pytest.raises(InputError, match="choose from scores"):
        analysis.plot("filters")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "damaged"),
        ('{"format": 99}', "upgrade bimpala"),
        ('{"format": 1}', "damaged"),
        ('{"format": 2, "command": "os"}', "no such command"),
        ('{"format": 2, "command": "evaluate"}', "damaged"),
    ],
)
def test_what_is_no_result_is_refused(tmp_path, text, cause):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        analyses.load(tmp_path)
