"""Format 1 of `attribute`. It kept its settings under one key."""

from typing import Any


def _attributions(data: dict[str, Any]) -> dict[str, Any]:
    settings = dict(data["settings"])
    settings["listed"] = settings.pop("top")
    own = {key: value for key, value in data.items() if key not in ("settings", "table")}
    return settings | own | {"table_file": data.get("table")}


UPGRADES = {"attribute": _attributions}
