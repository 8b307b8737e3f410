"""The settings of a run, as `config.yaml` keeps them."""

from collections.abc import Iterator, Mapping
from typing import Any

FORMAT = 1


def flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under the name that the command line knows it by, such as `data.env.game`."""
    if not isinstance(settings, Mapping):
        yield prefix, settings
        return
    for key, value in settings.items():
        yield from flatten(value, prefix if key == "init_args" else f"{prefix}.{key}".lstrip("."))
