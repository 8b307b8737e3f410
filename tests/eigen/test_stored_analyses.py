"""What `decompose`, `ablate` and `circuit` saved in each format loads as today's classes, and answers the same."""

import json
from pathlib import Path

import pytest

from bimpala import InputError, analyses, eigen
from bimpala.nn import MLP

STORED = Path(__file__).parents[1] / "stored" / "analyses"
KINDS = {"decompose": eigen.LayerSpectrum, "ablate": eigen.Ablation, "circuit": eigen.Circuit}
SAMPLES = sorted(folder for command in KINDS for folder in STORED.glob(f"*/{command}*"))


def assert_holds(computed, stored):
    """A dictionary may have gained keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(computed[key], value)
    elif isinstance(stored, list):
        for pair in zip(computed, stored, strict=True):
            assert_holds(*pair)
    elif isinstance(stored, float):
        assert computed == pytest.approx(stored, rel=1e-12, abs=1e-15)
    else:
        assert computed == stored


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_a_stored_result_gives_back_its_numbers_and_prints(folder):
    analysis = analyses.load(folder)
    assert type(analysis.result) is KINDS[analysis.command] and len(analysis.table())
    stored = json.loads((folder / "result.json").read_text())
    computed = analysis.result.to_json()
    assert_holds(computed, {key: value for key, value in stored.items() if key in computed})
    assert str(analysis.result)


@pytest.mark.usefixtures("blank_figures")
def test_a_circuit_from_the_library_saves_itself_and_loads_without_its_network(tmp_path):
    found = eigen.circuit(MLP(["angle", "speed"], actions=2, hidden=4), [0.3, -1.0], action=0, versus=1)
    analysis = analyses.load(found.save(tmp_path))
    loaded = analysis.result
    assert str(loaded) == str(found) and list(analysis.pictures) == ["circuit"]
    assert loaded.nodes.equals(found.nodes) and loaded.edges.equals(found.edges)
    with pytest.raises(InputError, match="loaded circuit"):
        loaded.knock_out(1)
