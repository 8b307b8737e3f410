"""Format 1 of `evaluate`."""

from typing import Any


def _evaluation(data: dict[str, Any]) -> dict[str, Any]:
    title = f"{data.get('task') or data['game']}: {data['levels']:,} levels from {data['start_level']:,}"
    if data.get("kind"):
        title += f" where {data['kind']}"
    if data["max_steps"]:
        title += f", for at most {data['max_steps']:,} steps"
    return data | {"title": title}


UPGRADES = {"evaluate": _evaluation}
