"""A command's result with its settings, and the folder in which they are saved."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args, get_type_hints

from bimpala import viz
from bimpala.analyses import catalogue
from bimpala.analyses.formats import upgraded
from bimpala.display import Parts, Shown
from bimpala.errors import InputError, choice, first_line
from bimpala.results.result import FORMAT, RESULT, Result
from bimpala.storage.files import check_format, check_writable
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.plain import plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

MAX_BYTES = 2**28
R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Analysis(Shown, Generic[R]):
    """What a command returns. `print` and a notebook show what the command prints.

    Attributes:
        result: What it found, such as an `Evaluation`.
        data: The result and its settings, as `--json` prints them. `analysis["key"]` reads one key.
        folder: Where it is saved, if it is.
    """

    result: R = field(repr=False, compare=False)
    data: dict[str, Any] = field(repr=False)
    folder: Path | None = None

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    @property
    def command(self) -> str:
        return self.result.COMMAND

    @property
    def pictures(self) -> dict[str, Path]:
        """The files of the saved figures, the most telling first."""
        if self.folder is None:
            return {}
        files = {name: self.folder / f"{name}.png" for name in self.data["figures"]}
        return {name: file for name, file in files.items() if file.parent == self.folder and file.is_file()}

    def summary(self) -> Parts:
        yield from self.result.summary()
        if self.folder:
            exports = sorted(file.name for kind in ("csv", "pdf") for file in self.folder.glob(f"*.{kind}"))
            names = [*(file.name for file in self.pictures.values()), *exports, RESULT]
            yield f"Saved in {self.folder}: {', '.join(names)}"

    def table(self) -> "DataFrame":
        """The main numbers, as a DataFrame."""
        return self.result.table()

    def plot(self, name: str | None = None) -> "Figure":
        """One of the figures, by default the first. One that a loaded result cannot draw is read from its file."""
        drawn = self.result.figures()
        names = list(self.pictures | drawn)
        if not names:
            raise InputError(f"this result of `{self.command}` has no figure")
        name = choice("figure", name or names[0], names)
        return drawn[name]() if name in drawn else viz.plot_image(self.pictures[name])


@dataclass(frozen=True)
class Destination:
    """Where a command will save, if anywhere, and the settings that it will keep there."""

    folder: Path | None
    settings: Mapping[str, Any]

    @classmethod
    def choose(
        cls, home: Path, words: Sequence[object], settings: Mapping[str, Any], out: PathLike | None
    ) -> "Destination":
        """Choose the folder, and refuse one that cannot be used. A command does this before its long work.

        Args:
            home: The folder in which a new one is named, by the words and a hash of the settings.
            words: The command's name, and what best tells its results apart. Empty ones are left out.
            settings: All that decides the result.
            out: The user's own choice. It must be empty, or hold a result of the same settings.
        """
        settings = plain(settings) | {"command": words[0]}
        if out is None:
            name = re.sub(r"[^\w.+]+", "-", " ".join(str(word) for word in words if word))[:100]
            digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
            folder = home / f"{name}-{digest[:6]}"
        else:
            folder = as_path(out)
            _check_unused(folder, settings)
        check_writable(folder, "--out")
        return cls(folder, settings)

    def save(self, result: R) -> Analysis[R]:
        folder = self.folder and result.save(self.folder, self.settings)
        return Analysis(result, result.record(self.settings), folder)


def load(folder: PathLike) -> Analysis:
    """Read what a command of any release saved.

    Args:
        folder: The one that holds its result.json.
    """
    file = as_path(folder) / RESULT
    data = _read(file)
    check_format(file, "result", data.get("format"), FORMAT)
    try:
        data = upgraded(data, file.parent)
        if data["command"] not in catalogue.names():
            raise InputError(f"{file} is a result of `{data['command']}`, and there is no such command")
        (kind,) = get_args(get_type_hints(catalogue.function(data["command"]))["return"])
        return Analysis(kind.from_json(data), data, file.parent)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {type(error).__name__}: {first_line(error)}") from error


def saved_in(home: Path) -> list[Path]:
    """The folders of the analyses in a folder, which may be one itself."""
    return [file.parent for file in [home / RESULT, *sorted(home.glob(f"*/{RESULT}"))] if file.is_file()]


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file.parent} holds no {RESULT} of at most {MAX_BYTES:,} bytes")
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}") from error


def _check_unused(folder: Path, settings: Mapping[str, Any]) -> None:
    if (folder / RESULT).is_file():
        saved = _read(folder / RESULT)
        if other := [key for key, value in settings.items() if saved.get(key) != value]:
            differing = "command" if "command" in other else other[0]
            raise InputError(f"{folder} holds a result with another `{differing}`: choose another --out")
    elif folder.is_dir() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise InputError(f"{folder} is not empty, and a result needs a folder of its own: choose another --out")
