"""Where the entries of an agent's feature maps lie in the frame."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from bimpala.errors import InputError, check_range
from bimpala.policies.lines import Line

Landmarks = dict[str, tuple[float, float]]  # where things are in a frame: column and row, with pixel i centred on i
UNPLACED = "the network turns, resizes or mixes its frames or maps, other than by convolutions and pools"


@dataclass(frozen=True)
class Geometry:
    """An agent reads the central `crop` × `crop` pixels, in patches of `stride`. Each pool then halves its maps.

    With a `grid`, the frame has that many cells a side, and a patch lies at the middle of each cell in the crop.

    For any other network, `geometry_of` measures the `rows` and `columns` of its maps, and the central square that
    holds all that it sees. If its maps lie on no grid over the frame, they are not `placed`.

    >>> small = Geometry(crop=28, stride=4)
    >>> small.sides, small.centres(7), small.centres(2), Geometry().centres(16)
    ((7, 7, 4, 2), (19.5, 4), (19.5, 16), (0.0, 4))
    >>> Geometry(crop=12, stride=2, grid=15).lines
    [27, 28, 31, 32, 35, 36]
    """

    crop: int = 64
    stride: int = 1
    stages: int = 3
    grid: int | None = None
    rows: tuple[Line, ...] = field(default=(), repr=False)
    columns: tuple[Line, ...] = field(default=(), repr=False)
    placed: bool = True

    def __post_init__(self) -> None:
        check_range("stride", self.stride, 1, 16)
        check_range("crop", self.crop, 8, 64)
        if self.grid is not None:
            self._check_grid(self.grid)
        elif self.crop % 2 or self.crop % self.stride:
            raise InputError(f"crop must be even and a multiple of the stride, {self.stride}, but it is {self.crop}")

    def _check_grid(self, grid: int) -> None:
        check_range("grid", grid, 8, 32)
        if self.stride % 2 or self.stride > 64 / grid:
            raise InputError(f"with a grid of {grid}, stride must be even and at most {64 // grid}, not {self.stride}")
        if self.crop % 2:
            raise InputError(f"crop must be even, but it is {self.crop}")
        if self.lines[0] < self.margin:
            raise InputError(f"a crop of {self.crop} cuts the grid's outer patches: use {64 - 2 * self.lines[0]}")

    @property
    def lines(self) -> list[int]:
        """The rows of a frame that the stem reads, which are also its columns."""
        if self.grid is None:
            return list(range(self.margin, 64 - self.margin))
        middles = [(cell + 0.5) * 64 / self.grid for cell in range(self.grid)]
        firsts = [round(middle - self.stride / 2) for middle in middles if abs(middle - 32) <= self.crop / 2]
        return [first + i for first in firsts for i in range(self.stride)]

    @property
    def pitch(self) -> float:
        """The pixels from one patch to the next."""
        return self.stride if self.grid is None else 64 / self.grid

    @property
    def margin(self) -> int:
        """The pixels left out on each side."""
        return (64 - self.crop) // 2

    @property
    def sides(self) -> tuple[int, ...]:
        """Of the maps of the stem and of each stage. A strided stem stands in for the first pool."""
        stem = len(self.lines) // self.stride
        return stem, *(-(-stem // 2 ** (stage + (self.stride == 1))) for stage in range(self.stages))

    def centres(self, side: int, across: bool = False) -> tuple[float, float]:
        """The pixel on which a map's first row, or column `across`, is centred, and the pixels to the next.

        An agent's pools are padded, so every map has the stem's first centre.
        """
        if self.rows:
            return _measured_centres(self.columns if across else self.rows, side)
        stem = self.sides[0]
        steps = [self.pitch * 2**pools for pools in range(self.stages + 1) if -(-stem // 2**pools) == side]
        return 31.5 - (stem - 1) * self.pitch / 2, steps[0] if steps else self.crop / side

    def centre(self, place: Sequence[int], shape: Sequence[int]) -> tuple[float, float]:
        """The column and row of the pixel on which a map's cell, given as (row, column), is centred."""
        top, height = self.centres(shape[0])
        left, width = self.centres(shape[1], across=True)
        return left + place[1] * width, top + place[0] * height

    def extent(self, shape: Sequence[int]) -> tuple[float, float, float, float]:
        """A map's left, right, bottom and top, as `imshow` takes them."""
        top, height = self.centres(shape[0])
        left, width = self.centres(shape[1], across=True)
        return left - width / 2, left + (shape[1] - 0.5) * width, top + (shape[0] - 0.5) * height, top - height / 2


WHOLE_FRAME = Geometry()
_measured: WeakKeyDictionary[Any, Geometry] = WeakKeyDictionary()


def geometry_of(model: object) -> Geometry:
    """Where a model's maps lie in a frame: as an `Agent` says, or for any other `forward` as running it shows."""
    from torch import nn  # importing `envs` does not load torch

    if not isinstance(model, nn.Module):
        return WHOLE_FRAME
    declared = getattr(model, "geometry", None)
    if isinstance(declared, Geometry) and type(model).forward.__module__ == "bimpala.nn.agent":
        return declared
    if model not in _measured:
        _measured[model] = _measure(model)
    return _measured[model]


def _measure(model: Any) -> Geometry:
    import torch

    from bimpala.policies.places import map_lines

    try:
        lines = map_lines(model, torch.zeros(64, 64, 3, dtype=torch.uint8))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):  # it takes other observations
        return WHOLE_FRAME
    if lines is None:
        return Geometry(placed=False)
    rows, columns = lines
    ends = [line.first + index * line.step for line in (*rows[:1], *columns[:1]) for index in (0, line.side - 1)]
    margin = min((round(min(end, 63 - end)) for end in ends), default=0)
    return Geometry(max(64 - 2 * margin, 8), rows=tuple(rows), columns=tuple(columns))


def _measured_centres(lines: Sequence[Line], side: int) -> tuple[float, float]:
    """A map of a size that the network never makes is spread evenly over what it sees."""
    for line in lines:
        if line.side == side:
            return line.first, line.step
    seen = lines[0]
    step = seen.step * seen.side / side
    return seen.first + (step - seen.step) / 2, step


def check_in_view(model: object, lines: Iterable[int], world: int) -> None:
    """Refuse a model whose crop hides the middle of any of these rows or columns, in a maze's world of this size."""
    needed = max(abs(2 * line + 1 - world) for line in lines) * 64 / world
    declared = getattr(model, "geometry", None)  # a crop in a user's own `forward` is the user's choice
    if isinstance(declared, Geometry) and declared.crop < needed:
        raise InputError(
            f"the agent's crop of {declared.crop} pixels hides part of the maze, which needs "
            f"{math.ceil(needed)} or more: use smaller mazes (max_size), or an agent with a larger crop"
        )
