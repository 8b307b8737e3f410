"""A run's own record of what it logged, so that reading it does not depend on the logger.

The file has one JSON object a line: first {"format": 1}, and then {"step": …, tag: value, …} for each iteration.
"""

import contextlib
import csv
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bimpala.errors import InputError, first_line
from bimpala.storage.files import check_format, write_bytes

FORMAT = 1


class Curve(NamedTuple):
    """A logged number, against rising steps. Under PPO they are environment steps."""

    steps: Int[np.ndarray, " point"]
    values: Float[np.ndarray, " point"]


def read(file: Path) -> dict[str, Curve]:
    try:
        header, *rows = map(json.loads, file.read_bytes().split(b"\n")[:-1])  # a kill can cut the last line short
        check_format(file, "file of curves", header.get("format"), FORMAT)
        return _gathered(rows)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}") from error


def write(file: Path, curves: Mapping[str, Curve], until: float = np.inf) -> None:
    rows: dict[int, dict[str, float]] = defaultdict(dict)
    for tag, (steps, values) in curves.items():
        for step, value in zip(steps.tolist(), values.tolist(), strict=True):
            rows[step][tag] = value
    lines = [{"format": FORMAT}, *({"step": step, **rows[step]} for step in sorted(rows) if step <= until)]
    write_bytes(file, "".join(f"{json.dumps(line)}\n" for line in lines).encode())


def append(file: Path, step: int, metrics: Mapping[str, float]) -> None:
    rounded = {tag: float(np.float32(value)) for tag, value in metrics.items()}  # as TensorBoard has them
    with file.open("a") as lines:
        lines.write(f"{json.dumps({**rounded, 'step': step})}\n")


def from_loggers(folder: Path) -> dict[str, Curve]:
    """For a run without that file: what Lightning's CSV and TensorBoard loggers left in its folder."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows: list[dict[str, Any]] = []
    for file in sorted(folder.rglob("metrics.csv"), key=lambda file: file.stat().st_mtime):
        with file.open(newline="") as lines, contextlib.suppress(ValueError, TypeError):  # it may be the user's own
            table = [{tag: float(cell) for tag, cell in row.items() if cell} for row in csv.DictReader(lines)]
            rows += [row for row in table if "step" in row]
    logger = logging.getLogger("tensorboard")  # it warns of a crash at every resume
    disabled, logger.disabled = logger.disabled, True
    try:
        events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 1}).Reload()
    finally:
        logger.disabled = disabled
    rows += [{tag: e.value, "step": e.step} for tag in events.Tags()["scalars"] for e in events.Scalars(tag)]
    return _gathered(rows)


def _gathered(rows: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    points: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        for tag in row.keys() - {"step"}:
            points[tag][int(row["step"])] = float(row[tag])
    return {tag: Curve(*map(np.array, zip(*sorted(points[tag].items()), strict=True))) for tag in sorted(points)}
