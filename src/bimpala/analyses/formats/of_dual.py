from collections.abc import Callable
from typing import Any

UPGRADES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {}
