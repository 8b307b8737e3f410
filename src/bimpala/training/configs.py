"""Reading configs as people write them: by path or bundled name, and layered through `base`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bimpala.errors import InputError
from bimpala.run import formats
from bimpala.run.agents import bundled_agents
from bimpala.run.config_file import read
from bimpala.run.settings import flatten
from bimpala.storage.paths import as_path

BUNDLED = Path(__file__).parent.parent / "configs"
_INPUTS = ("without_levels", "more_of", "weights_from", "source", "agent", "examples")  # settings that may name a file


def bundled() -> dict[str, Path]:
    return {file.stem: file for file in sorted(BUNDLED.glob("*.yaml"))}


def find(source: str, beside: Path = Path(), known: Mapping[str, Path] | None = None) -> Path:
    """The file that `source` names: a path (relative to `beside`), or else a `known` name, by default a config's."""
    known = known or bundled()
    for path in (beside / as_path(source), beside / as_path(f"{source}.yaml")):
        if path.is_file():
            return path
    name = source.lower().removeprefix("configs/").removeprefix("sweeps/").removesuffix(".yaml")
    if name not in known:
        raise InputError(f"no config {source!r}: give a YAML file, or one of {', '.join(known)}")
    return known[name]


def layers(path: Path, above: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The settings of `path`, after those of the config that its `base` names, and so on."""
    if path.resolve() in above:
        raise InputError(f"{path} is its own base")
    settings = read(path)
    if "format" in settings:  # a run wrote it
        settings = formats.config(path, settings)
        del settings["format"]
    if unsaid := settings.get("only_in_python"):
        raise InputError(f"{path} cannot say all of its run, such as {unsaid[0]}: go on in Python, with `ckpt_path`")
    if "sweep" in settings:
        raise InputError(f"{path} is a sweep of several runs: give it to `bimpala sweep --config`")
    parts = settings.get("only_if", [])
    if not isinstance(parts, list) or not all(isinstance(p, dict) and isinstance(p.get("when"), dict) for p in parts):
        raise InputError(f"in {path}, only_if must be a list of settings, each with a `when: {{setting: value}}`")
    settings = located(settings, path.parent)
    base = settings.pop("base", None)
    return [*([] if base is None else layers(find(str(base), path.parent), (*above, path.resolve()))), settings]


def located(settings: Any, folder: Path, key: str = "") -> Any:
    """With each input that lies beside the config under its full path. Any other is in the working folder."""
    if isinstance(settings, dict):
        return {name: located(value, folder, str(name).rpartition(".")[2]) for name, value in settings.items()}
    if isinstance(settings, list):
        return [located(value, folder) for value in settings]
    if key not in _INPUTS or not isinstance(settings, str) or settings.lower() in bundled_agents():
        return settings
    beside = folder / as_path(settings)
    return str(beside.absolute()) if os.path.exists(beside) else settings  # noqa: PTH110 (Path's raises for a long kind)


def chosen(layers: list[dict[str, Any]], settings: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Each layer, followed by those of its `only_if` parts whose `when` agrees with these flattened settings."""

    def holds(key: str, wanted: Any) -> bool:
        return settings is not None and str(settings.get(key)).strip().lower() == str(wanted).strip().lower()

    for layer in layers:
        yield {key: value for key, value in layer.items() if key != "only_if"}
        for part in layer.get("only_if", ()):
            if all(holds(*condition) for condition in flatten(part["when"])):
                yield {key: value for key, value in part.items() if key != "when"}
