"""Format 1 of `decompose`, `ablate` and `circuit`."""

from typing import Any

import numpy as np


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


UPGRADES = {"decompose": _spectrum, "ablate": _ablation, "circuit": _circuit}
