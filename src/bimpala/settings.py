"""The settings of a run, as `config.yaml` keeps them."""

from collections.abc import Iterator, Mapping
from typing import Any

FORMAT = 1
#: Options that configs of earlier releases lack, with the values that those releases had, under a key that they name.
_LATER: dict[str, dict[str, Any]] = {
    "model.network.gate": {"crop": 64, "stride": 1, "whiten": False, "normalise": False},
    "data.env.game": {"four_moves": False, "max_size": None, "random_start": False},
}


def flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under the name that the command line knows it by, such as `data.env.game`."""
    if not isinstance(settings, Mapping):
        yield prefix, settings
        return
    for key, value in settings.items():
        yield from flatten(value, prefix if key == "init_args" else f"{prefix}.{key}".lstrip("."))


def completed(settings: Any) -> dict[str, Any]:
    """A run's flattened settings, with those that its release had no option for."""
    flat = dict(flatten(settings))
    for known in _LATER.keys() & flat.keys():
        flat = {f"{known.rpartition('.')[0]}.{name}": value for name, value in _LATER[known].items()} | flat
    return flat
