"""Format 1 of `explain`. That of `probe` and of `compare` is read as it is."""

from typing import Any

_MEASURES = {"reading": "probe_output", "arrows": "policy"}


def _effect(test: dict[str, Any]) -> dict[str, Any]:
    measure = _MEASURES.get(test["measure"], test["measure"])
    return test | {"measure": measure, "verdict": test["verdict"].replace("the reading", "the probe output")}


def _explanation(data: dict[str, Any]) -> dict[str, Any]:
    return data | {"interventions": [_effect(test) for test in data["interventions"]]}


UPGRADES = {"explain": _explanation}
