"""Reading configs as people write them: by path or bundled name, layered through `base`, with numbers like 25e6."""

import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from bimpala.errors import InputError, first_line
from bimpala.files import as_path, check_format
from bimpala.run.settings import FORMAT, flatten

BUNDLED = Path(__file__).parent.parent / "configs"
MAX_BYTES, MAX_VALUES = 1_000_000, 100_000
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}$")


def bundled() -> dict[str, Path]:
    return {file.stem: file for file in sorted(BUNDLED.glob("*.yaml"))}


def find(source: str, beside: Path = Path()) -> Path:
    """The file that `source` names: a path (relative to `beside`), or else a bundled config."""
    for path in (beside / as_path(source), beside / as_path(f"{source}.yaml")):
        if path.is_file():
            return path
    name = source.lower().removeprefix("configs/").removesuffix(".yaml")
    if name not in bundled():
        raise InputError(f"no config {source!r}: give a YAML file, or one of {', '.join(bundled())}")
    return bundled()[name]


def layers(path: Path, above: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The settings of `path`, after those of the config that its `base` names, and so on."""
    if path.resolve() in above:
        raise InputError(f"{path} is its own base")
    settings = read(path)
    check_format(path, "config", settings.pop("format", FORMAT), FORMAT)
    if unsaid := settings.get("only_in_python"):
        raise InputError(f"{path} cannot say all of its run, such as {unsaid[0]}: go on in Python, with `ckpt_path`")
    parts = settings.get("only_if", [])
    if not isinstance(parts, list) or not all(isinstance(p, dict) and isinstance(p.get("when"), dict) for p in parts):
        raise InputError(f"in {path}, only_if must be a list of settings, each with a `when: {{setting: value}}`")
    base = settings.pop("base", None)
    return [*([] if base is None else layers(find(str(base), path.parent), (*above, path.resolve()))), settings]


def chosen(layers: list[dict[str, Any]], settings: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Each layer, followed by those of its `only_if` parts whose `when` agrees with these flattened settings."""

    def holds(key: str, wanted: Any) -> bool:
        return settings is not None and str(settings.get(key)).strip().lower() == str(wanted).strip().lower()

    for layer in layers:
        yield {key: value for key, value in layer.items() if key != "only_if"}
        for part in layer.get("only_if", ()):
            if all(holds(*condition) for condition in flatten(part["when"])):
                yield {key: value for key, value in part.items() if key != "when"}


def read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is too large for a config: the limit is {MAX_BYTES:,} bytes")
    try:
        settings = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(
            f"{place} is not valid YAML: {getattr(error, 'problem', None) or first_line(error)}"
        ) from error
    if not isinstance(settings, dict) or not settings:
        raise InputError(f"{path} must hold settings, as `key: value` lines")
    waiting: list[Any] = [settings]
    for count, value in enumerate(waiting):  # aliases can make a small file stand for an endless one
        if count + len(waiting) > MAX_VALUES:
            raise InputError(f"{path} expands to more than {MAX_VALUES:,} values")
        waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return settings


def number(text: str) -> int | float | str:
    """Scientific notation as a number, whole where it can be, so that integer options take it. Other text is kept.

    >>> number("25e6"), number("5e-4"), number("maze")
    (25000000, 0.0005, 'maze')
    """
    if not _SCIENTIFIC.match(text):
        return text
    value = Decimal(text)
    return int(value) if value == int(value) else float(value)


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 5e-4 as text and 010 as eight, and lets a repeated key silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: Counter[str] = Counter()
        for key, _ in node.value:
            seen[str(key.value)] += 1
            if seen[str(key.value)] > 1:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_float(self, node: Any) -> Any:
        return number(node.value) if _SCIENTIFIC.match(node.value) else self.construct_yaml_float(node)

    def construct_int(self, node: Any) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _SCIENTIFIC, list("-+0123456789."))
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_float)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int)
