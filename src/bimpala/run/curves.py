"""A run's own record of what it logged, so that reading it does not depend on the logger.

The file has one JSON object a line: first {"format": 1}, and then {"step": …, tag: value, …} for each iteration.
"""

import contextlib
import json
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
        return gathered(rows)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}") from error


def last_step(file: Path) -> int:
    """How far a run has come, from the end of its file alone. It may be writing there."""
    with contextlib.suppress(OSError, ValueError, LookupError), file.open("rb") as lines:
        lines.seek(max(0, file.stat().st_size - 2**14))
        return int(json.loads(lines.read().split(b"\n")[-2])["step"])
    return 0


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


def gathered(rows: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    points: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        for tag in row.keys() - {"step"}:
            points[tag][int(row["step"])] = float(row[tag])
    return {tag: Curve(*map(np.array, zip(*sorted(points[tag].items()), strict=True))) for tag in sorted(points)}
