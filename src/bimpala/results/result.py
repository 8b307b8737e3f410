"""What every result can do: print, tabulate, plot and save itself."""

import itertools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from typing_extensions import Self

from bimpala import viz
from bimpala.display import Parts, Shown, Table
from bimpala.errors import InputError, choice
from bimpala.results.serialising import fields_from_json, fields_to_json
from bimpala.storage.files import atomic, write_bytes
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.plain import plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FORMAT = 2
RESULT = "result.json"
Figures = dict[str, Callable[[], "Figure"]]
Files = dict[str, Callable[[Path], object]]


class Result(Shown):
    """A subclass is a frozen dataclass, whose fields are the keys of its JSON. It needs only `COMMAND` and `table`.

    A field that is added later needs a default, since stored results lack it.
    """

    #: The command that gives such results. `analyses.load` finds the class by it.
    COMMAND: ClassVar[str]

    def table(self) -> "DataFrame":
        """The main numbers, to compute with."""
        raise NotImplementedError

    def summary(self) -> Parts:
        """What `print` and a notebook show: sentences and short tables."""
        table = self.table()
        yield Table(type(self).__name__, list(table.columns), list(table.itertuples(index=False)))

    def figures(self) -> Figures:
        """By name, a function that draws each figure, the most telling first. A loaded result may have fewer."""
        return {}

    def files(self) -> Files:
        """By name, a function that writes each other file to the path that it is given."""
        return {}

    def plot(self, name: str | None = None) -> "Figure":
        """Draw one of the `figures`, by default the first."""
        figures = self.figures()
        if not figures:
            raise InputError(f"this {type(self).__name__} has no figure")
        return figures[choice("figure", name or next(iter(figures)), figures)]()

    def to_json(self) -> dict[str, Any]:
        return fields_to_json(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return fields_from_json(cls, data)

    def record(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The whole of `result.json`, but for its format."""
        return plain(settings) | self.to_json() | {"command": self.COMMAND, "figures": list(self.figures())}

    def save(self, folder: PathLike, settings: Mapping[str, Any] | None = None) -> Path:
        """Write `result.json`, the figures and any other files, and return the folder that holds them.

        No file is ever replaced. If one is in the way, the result goes to `<folder>-2`, `<folder>-3` and so on.
        A folder that holds this very result only gets the files that it lacks.

        Args:
            settings: What it was computed with, to be kept beside its own keys.
        """
        numbers = json.dumps({"format": FORMAT, **self.record(settings or {})}, allow_nan=False).encode()
        pictures = {f"{name}.png": _png_writer(draw) for name, draw in self.figures().items()}
        writers = self.files() | pictures
        folder = _free_folder(as_path(folder), numbers, list(writers))
        if not (folder / RESULT).exists():  # first, so that the same command completes a save that was cut short
            write_bytes(folder / RESULT, numbers)
        for name, write in writers.items():
            if not os.path.lexists(folder / name):
                with atomic(folder / name) as scratch:
                    write(scratch)
        return folder


def _png_writer(draw: Callable[[], "Figure"]) -> Callable[[Path], object]:
    return lambda path: viz.write_png(draw(), path)


def _free_folder(wanted: Path, numbers: bytes, names: list[str]) -> Path:
    def is_free(folder: Path) -> bool:
        if (folder / RESULT).is_file():
            return (folder / RESULT).read_bytes() == numbers
        return not folder.is_file() and not any(os.path.lexists(folder / name) for name in [RESULT, *names])

    beside = (Path(f"{wanted.resolve() if wanted.name in ('', '..') else wanted}-{n}") for n in itertools.count(2))
    return next(filter(is_free, itertools.chain([wanted], beside)))
