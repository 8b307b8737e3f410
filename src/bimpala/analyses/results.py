"""What an analysis returns, and how it is saved and loaded."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bimpala.envs import Evaluation
from bimpala.errors import InputError, first_line
from bimpala.files import check_format, plain, write_bytes
from bimpala.paths import PathLike, as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT, MAX_BYTES, DRAWN_QUERIES = 1, 2**28, 4
RESULT = "result.json"
_NUMBERED = ["", *(f"-{i}" for i in range(DRAWN_QUERIES))]
#: What each command may draw, the most telling first.
PICTURES = {
    "evaluate": [],
    "attribute": ["levels", *(f"{name}{number}" for number in _NUMBERED for name in ("frames", "timeline"))],
    "decompose": ["filters", "activations", "top_frames", "spectra", "connections"],
    "ablate": ["ablation"],
    "probe": ["scores"],
    "explain": ["interventions", "policy", "activations", "singular_values", "spectra", "ranking"],
    "compare": ["curves", "scores", "matches"],
}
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


@dataclass(frozen=True)
class Analysis:
    """The outcome of one command.

    Attributes:
        data: What the command prints with `--json`. `analysis["key"]` reads it too.
        folder: Where it is saved, if it is.
        result: The objects behind the data, such as a `Spectrum`. A loaded analysis has none.
    """

    command: str
    data: dict[str, Any] = field(repr=False)
    folder: Path | None = None
    result: Any = field(default=None, repr=False, compare=False)

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    @property
    def pictures(self) -> dict[str, Path]:
        files = {name: self.folder / f"{name}.png" for name in PICTURES[self.command] if self.folder}
        return {name: file for name, file in files.items() if file.is_file()}


def save(
    command: str,
    folder: Path | None,
    data: Mapping[str, Any],
    result: Any,
    figures: Mapping[str, Callable[[], "Figure"]] | None = None,
) -> Analysis:
    """Replace what the command saved in a folder before. The numbers go first, since drawing is slow."""
    analysis = Analysis(command, plain({**data, "command": command}), folder, result)
    if folder is not None:
        for stale in analysis.pictures.values():
            stale.unlink()
        write_bytes(folder / RESULT, json.dumps({"format": FORMAT, **analysis.data}, allow_nan=False).encode())
        for name, draw in (figures or {}).items():
            from bimpala.viz.png import png  # Matplotlib is slow to import, and `evaluate` draws nothing

            write_bytes(folder / f"{name}.png", png(draw()))
    return analysis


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
    if command not in list(PICTURES):
        raise InputError(f"{file} is damaged: no command saves the like")
    return Analysis(command, data, file.parent)


def scores(played: Evaluation | None, *measures: str) -> dict[str, Any]:
    """Means and their intervals, as results hold them."""
    if played is None:
        return dict.fromkeys([*measures, "intervals"])
    estimates = {name: getattr(played, name) for name in measures}
    intervals = {name: [estimate.low, estimate.high] for name, estimate in estimates.items()}
    return {**{name: estimate.mean for name, estimate in estimates.items()}, "intervals": intervals}
