"""Analyses that releases saved: `named` ones hold their command's name, and `unnamed` ones came before that."""

import json
import math
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from bimpala import InputError, analyses
from bimpala.analyses.numbers import OPTIONAL, to_data

STORED = Path(__file__).parents[1] / "stored" / "analyses"
NAMED = sorted(STORED.glob("named/*"))
EVERY = [*NAMED, *sorted(STORED.glob("unnamed/*"))]


def short(folder):
    return f"{folder.parent.name}-{folder.name}"


@pytest.mark.parametrize("folder", NAMED, ids=short)
def test_typed_numbers_hold_every_stored_key_and_print_as_they_did(folder):
    analysis = analyses.load(folder)
    stored = json.loads((folder / "result.json").read_text())
    assert to_data(analysis.numbers) | {"format": 1, "command": analysis.command} == stored
    assert str(analysis.numbers) == (folder / "printed.txt").read_text().rstrip()


@pytest.mark.parametrize("folder", EVERY, ids=short)
def test_every_stored_analysis_has_its_summary_table_and_finding(folder):
    analysis = pickle.loads(pickle.dumps(analyses.load(folder)))
    assert analysis.command == folder.name.replace("behaviour", "attribute")
    assert any(not isinstance(part, str) and part.rows for part in analysis.summary())
    assert len(analysis.table()) and analysis.table().select_dtypes("number").notna().any().any()
    assert (analysis.numbers.finding() is None) == (folder.name in ("evaluate", "attribute", "compare"))


def test_a_table_holds_the_stored_numbers():
    ablation, probes, runs = (analyses.load(STORED / "named" / name) for name in ("ablate", "probe", "compare"))
    row = ablation.table().set_index("terms").loc["random"]
    assert [row["solved_low"], row["solved_high"]] == ablation["rows"][0]["control"]["intervals"]["solved"]
    assert probes.table().set_index("fit")["auroc"]["pixels"] == probes["sites"]["fc"]["controls"]["pixels"]["auroc"]
    assert runs["groups"][0]["score"]["low"] is None and math.isnan(runs.numbers.groups[0].score.low)


@pytest.mark.parametrize("release", ["named", "unnamed"])
def test_a_loaded_analysis_plots_its_saved_figure(release):
    analysis = analyses.load(STORED / release / "probe")
    assert list(analysis.pictures) == ["scores"]
    assert analysis.plot().axes[0].images[0].get_array().shape[1] > 500
    with pytest.raises(InputError, match="choose from scores"):
        analysis.plot("filters")
    with pytest.raises(InputError, match="no saved figure"):
        analyses.load(STORED / release / "explain").plot()


def test_an_optional_key_is_left_out_for_none_but_is_null_for_nan():
    @dataclass
    class Measured:
        mean: float | None = field(default=None, metadata=OPTIONAL)

    assert [to_data(Measured()), to_data(Measured(math.nan))] == [{}, {"mean": None}]
