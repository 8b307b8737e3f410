"""Results of earlier releases, in today's form. Nothing else knows of format 1."""

from pathlib import Path
from typing import Any

import numpy as np

#: The first release did not name the command. Only that command's results have this key.
_MARKS = {
    "greedy": "evaluate",
    "queries": "attribute",
    "effective_rank": "decompose",
    "intact": "ablate",
    "split": "probe",
    "interventions": "explain",
    "groups": "compare",
}
_NUMBERED = ["", "-0", "-1", "-2", "-3"]
#: Format 1 does not list its figures. These are all that each command could draw.
_FIGURES = {
    "evaluate": [],
    "attribute": ["levels", *(name + number for number in _NUMBERED for name in ("frames", "kinds", "timeline"))],
    "circuit": ["circuit", "filters"],
    "decompose": ["filters", "activations", "top_frames", "spectra", "connections"],
    "ablate": ["ablation"],
    "probe": ["scores"],
    "explain": ["interventions", "policy", "activations", "singular_values", "spectra", "ranking"],
    "compare": ["curves", "scores", "matches"],
}
_MEASURES = {"reading": "probe_output", "arrows": "policy"}


def upgraded(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The contents of a `result.json` of any format, without the key `format`."""
    data = {key: value for key, value in stored.items() if key != "format"}
    if stored["format"] > 1:
        return data
    marked = {command for key, command in _MARKS.items() if key in data}
    command = data.get("command") or marked.pop()
    figures = [name for name in _FIGURES[command] if (folder / f"{name}.png").is_file()]
    return _UPGRADES.get(command, dict)(data) | {"command": command, "figures": figures}


def _evaluation(data: dict[str, Any]) -> dict[str, Any]:
    title = f"{data.get('task') or data['game']}: {data['levels']:,} levels from {data['start_level']:,}"
    if data.get("kind"):
        title += f" where {data['kind']}"
    if data["max_steps"]:
        title += f", for at most {data['max_steps']:,} steps"
    return data | {"title": title}


def _attributions(data: dict[str, Any]) -> dict[str, Any]:
    """It kept its settings under one key."""
    settings = dict(data["settings"])
    settings["listed"] = settings.pop("top")
    own = {key: value for key, value in data.items() if key not in ("settings", "table")}
    return settings | own | {"table_file": data.get("table")}


def _spectrum(data: dict[str, Any]) -> dict[str, Any]:
    """The first release did not say why its frames were noise."""
    return {"no_game": "this agent has no ProcGen game" if data["frames"] == "noise" else ""} | data


def _ablation(data: dict[str, Any]) -> dict[str, Any]:
    """It kept the share solved and the steps, but no return."""
    title = f"{data['levels']:,} levels from {data['start_level']:,}, at most {data['max_steps']:,} steps"
    common = {"title": title, "levels": data["levels"], "max_steps": data["max_steps"], "mean_return": None}

    def evaluation(scores: dict[str, Any] | None) -> dict[str, Any] | None:
        if scores is None or scores["intervals"] is None:
            return scores
        return scores | common | {"intervals": scores["intervals"] | {"mean_return": [None, None]}}

    rows = [(evaluation(row) or {}) | {"control": evaluation(row["control"])} for row in data["rows"]]
    return data | {"rows": rows, "intact": evaluation(data["intact"]), "random": evaluation(data.get("random"))}


def _circuit(data: dict[str, Any]) -> dict[str, Any]:
    """It kept the names of only those inputs that it listed, which were the largest in size."""
    if data["inputs"] is None:
        return data | {"is_picture": True}
    sizes = np.abs(np.ravel(data["pixels"]))
    names = [f"input {index}" for index in range(len(sizes))]
    listed = [name for name in data["inputs"] if not name.endswith(" more")]
    for index, name in zip(np.argsort(-sizes, kind="stable"), listed, strict=False):
        names[index] = name
    return data | {"is_picture": False, "input_names": names}


def _effect(test: dict[str, Any]) -> dict[str, Any]:
    measure = _MEASURES.get(test["measure"], test["measure"])
    return test | {"measure": measure, "verdict": test["verdict"].replace("the reading", "the probe output")}


def _explanation(data: dict[str, Any]) -> dict[str, Any]:
    return data | {"interventions": [_effect(test) for test in data["interventions"]]}


#: Each takes a result of format 1 and returns it in format 2. Those of `probe` and `compare` are read as they are.
_UPGRADES = {
    "evaluate": _evaluation,
    "attribute": _attributions,
    "decompose": _spectrum,
    "ablate": _ablation,
    "circuit": _circuit,
    "explain": _explanation,
}
