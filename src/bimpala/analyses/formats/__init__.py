"""Results of earlier releases, in today's form. Nothing else knows of format 1."""

from pathlib import Path
from typing import Any

from bimpala.analyses.formats import of_dual, of_eigen, of_play, of_probes

#: Each takes a result of format 1 and returns it in format 2.
_UPGRADES = of_play.UPGRADES | of_eigen.UPGRADES | of_probes.UPGRADES | of_dual.UPGRADES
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


def upgraded(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The contents of a `result.json` of any format, without the key `format`."""
    data = {key: value for key, value in stored.items() if key != "format"}
    if stored["format"] > 1:
        return data
    marked = {command for key, command in _MARKS.items() if key in data}
    command = data.get("command") or marked.pop()
    figures = [name for name in _FIGURES[command] if (folder / f"{name}.png").is_file()]
    return _UPGRADES.get(command, dict)(data) | {"command": command, "figures": figures}
