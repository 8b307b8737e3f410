"""What an analysis returns, and how it is saved and loaded."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from bimpala import viz
from bimpala.analyses.numbers import Numbers, from_data, to_data
from bimpala.analyses.old_commands import ANALYSES
from bimpala.analyses.outputs import Outputs
from bimpala.display import Parts, Shown
from bimpala.errors import InputError, choice, first_line
from bimpala.storage.files import check_format
from bimpala.storage.paths import PathLike, as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FORMAT = 1
MAX_BYTES = 2**28
RESULT = "result.json"
#: A key that only that command's results have, for those saved without the command's name.
_MARKS = {
    "evaluate": "greedy",
    "attribute": "queries",
    "decompose": "effective_rank",
    "ablate": "intact",
    "probe": "split",
    "explain": "interventions",
    "compare": "groups",
}

N = TypeVar("N", bound=Numbers)
Figures = Mapping[str, Callable[[], "Figure"]]
Files = Mapping[str, Callable[[Path], object]]


@dataclass(frozen=True)
class Analysis(Shown, Generic[N]):
    """The outcome of one command. `print` and a notebook show what the command prints.

    Attributes:
        data: What the command prints with `--json`. `analysis["key"]` reads it too, and `numbers` has it as fields.
        folder: Where it is saved, if it is.
        result: The objects behind the data, such as a `Spectrum`. A loaded analysis has none.
    """

    command: str
    data: dict[str, Any] = field(repr=False)
    folder: Path | None = None
    result: Any = field(default=None, repr=False, compare=False)
    _figures: Figures = field(default_factory=dict, repr=False, compare=False)

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Analysis, (self.command, self.data, self.folder, self.result)  # how to draw cannot be pickled

    @cached_property
    def numbers(self) -> N:
        """The data, as the command's own dataclass."""
        try:
            return cast(N, from_data(self._kind, {key: item for key, item in self.data.items() if key != "command"}))
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"this result of `{self.command}` is damaged: {first_line(error)}") from error

    @property
    def pictures(self) -> dict[str, Path]:
        """The saved figures, the most telling first."""
        if self.folder is None or not self._kind.PICTURES:
            return {}
        from bimpala.viz.png import is_figure  # Matplotlib is slow to import, and `evaluate` draws nothing

        files = {name: self.folder / f"{name}.png" for name in self._kind.PICTURES}
        return {name: file for name, file in files.items() if is_figure(file, with_panels="command" in self.data)}

    def summary(self) -> Parts:
        """What the command prints."""
        yield from self.numbers.summary()
        if self.folder:
            yield f"Saved in {self.folder}: {', '.join([*(file.name for file in self.pictures.values()), RESULT])}"

    def table(self) -> "DataFrame":
        """The main numbers, as a DataFrame."""
        return self.numbers.table()

    def plot(self, name: str | None = None) -> "Figure":
        """One of the `pictures`, by default the first. A loaded analysis shows the saved image."""
        saved = self.pictures
        names = [each for each in self._kind.PICTURES if each in self._figures or each in saved]
        if not names:
            if (figure := self.numbers.plot()) is None:
                raise InputError(f"this result of `{self.command}` has no saved figure: run the command again")
            return figure
        name = names[0] if name is None else choice("figure", name, names)
        return self._figures[name]() if name in self._figures else viz.plot_image(saved[name])

    @property
    def _kind(self) -> type[Numbers]:
        kind = ANALYSES[self.command].load().numbers
        assert kind is not None
        return kind


def reserve(
    kind: type[Numbers],
    folder: PathLike,
    *,
    pictures: Iterable[str] | None = None,
    files: Iterable[str] = (),
    inputs: Iterable[PathLike | None] = (),
) -> Outputs:
    """Before the long work, make sure that a command may save in a folder.

    Args:
        pictures: Those that it will draw, if not all of `kind.PICTURES`.
        files: The names of any other files that it will write.
        inputs: The files that the user gave it to read.
    """
    outputs = Outputs(as_path(folder), kind.COMMAND, inputs=[as_path(file) for file in inputs if file is not None])
    if not outputs.lists(RESULT):
        _adopt_unlisted(outputs)
    images = [f"{name}.png" for name in (kind.PICTURES if pictures is None else pictures)]
    outputs.check([RESULT, *images, *files])
    outputs.check(name for name in outputs.own() if name.endswith(".png"))  # it may read one that it would clear away
    return outputs


def save(
    numbers: N, outputs: Outputs | None, result: Any, figures: Figures | None = None, files: Files | None = None
) -> Analysis[N]:
    """Replace what the command saved in a folder before. The numbers go before the figures, since drawing is slow.

    Args:
        outputs: From `reserve`. Without it, nothing is saved.
        result: The objects behind the numbers.
        figures: By name, a function that draws each.
        files: By name, a function that writes each other file to the path that it is given.
    """
    figures = figures or {}
    if unknown := figures.keys() - numbers.PICTURES:
        raise ValueError(f"{type(numbers).__name__}.PICTURES lacks {', '.join(unknown)}")
    data = to_data(numbers) | {"command": numbers.COMMAND}
    if outputs is None:
        return Analysis(numbers.COMMAND, data, None, result, figures)
    outputs.clear(keep=() if files else [RESULT])  # earlier numbers must never stand beside new files
    for name, write in (files or {}).items():
        outputs.write(name, write)
    outputs.write_bytes(RESULT, json.dumps({"format": FORMAT, **data}, allow_nan=False).encode())
    for name, draw in figures.items():
        from bimpala.viz.png import png

        outputs.write_bytes(f"{name}.png", png(draw()))
    return Analysis(numbers.COMMAND, data, outputs.folder, result, figures)


def load(folder: PathLike) -> Analysis:
    """Read what a command saved in a folder."""
    file = as_path(folder) / RESULT
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise InputError(f"{folder} holds no {RESULT} of at most {MAX_BYTES:,} bytes")
    try:
        data = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}") from error
    check_format(file, "result", data.pop("format", None), FORMAT)
    command = data.get("command") or next((name for name, key in _MARKS.items() if key in data), None)
    if command not in list(ANALYSES):
        raise InputError(f"{file} is damaged: no command saves the like")
    return Analysis(command, data, file.parent)


def _adopt_unlisted(outputs: Outputs) -> None:
    """An analysis that was saved before folders had a ledger, or was copied without it, says itself what it made."""
    try:
        earlier = load(outputs.folder)
    except InputError:
        return
    if earlier.command != outputs.maker:
        return
    names = [file.name for file in earlier.pictures.values()]
    if earlier.command == "decompose":
        names += ["spectrum.safetensors"]
    if earlier.command == "explain":
        names += ["probe.safetensors"]
    if earlier.command == "probe":
        names += [f"probes/{site.replace('/', '-')}.safetensors" for site in earlier.data.get("sites", ())]
        names += [f"tensorboard/{file.name}" for file in outputs.folder.glob("tensorboard/events.*.probes")]
    outputs.adopt([*names, RESULT])
