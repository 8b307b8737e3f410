"""Where the entries of an agent's feature maps lie in the frame."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from bimpala.errors import InputError, check_range

Landmarks = dict[str, tuple[float, float]]  # where things are in a frame: column and row, with pixel i centred on i


@dataclass(frozen=True)
class Geometry:
    """An agent reads the central `crop` × `crop` pixels, in patches of `stride`. Each pool then halves its maps.

    >>> small = Geometry(crop=28, stride=4)
    >>> small.sides, small.centres(7), small.centres(2), Geometry().centres(16)
    ((7, 7, 4, 2), (19.5, 4), (19.5, 16), (0.0, 4))
    """

    crop: int = 64
    stride: int = 1
    stages: int = 3

    def __post_init__(self) -> None:
        check_range("stride", self.stride, 1, 16)
        check_range("crop", self.crop, 8, 64)
        if self.crop % 2 or self.crop % self.stride:
            raise InputError(f"crop must be even and a multiple of the stride, {self.stride}, but it is {self.crop}")

    @property
    def margin(self) -> int:
        """The pixels left out on each side."""
        return (64 - self.crop) // 2

    @property
    def sides(self) -> tuple[int, ...]:
        """Of the maps of the stem and of each stage. A strided stem stands in for the first pool."""
        stem = self.crop // self.stride
        return stem, *(-(-stem // 2 ** (stage + (self.stride == 1))) for stage in range(self.stages))

    def centres(self, side: int) -> tuple[float, float]:
        """The pixel on which a map's first row or column is centred, and the pixels from each to the next.

        The pools are padded, so every map has the stem's first centre.
        """
        stem = self.sides[0]
        steps = [self.stride * 2**pools for pools in range(self.stages + 1) if -(-stem // 2**pools) == side]
        return self.margin + (self.stride - 1) / 2, steps[0] if steps else self.crop / side

    def edges(self, side: int) -> tuple[float, float]:
        """Where a map begins and ends, with pixel i centred on i."""
        first, step = self.centres(side)
        return first - step / 2, first + (side - 0.5) * step


WHOLE_FRAME = Geometry()


def geometry_of(model: object) -> Geometry:
    """Where a model's maps lie in a frame. Unless it says otherwise, they cover all of it."""
    found = getattr(model, "geometry", None)
    return found if isinstance(found, Geometry) else WHOLE_FRAME


def check_in_view(model: object, lines: Iterable[int], world: int) -> None:
    """Refuse a model whose crop hides the middle of any of these rows or columns, in a maze's world of this size."""
    needed, crop = max(abs(2 * line + 1 - world) for line in lines) * 64 / world, geometry_of(model).crop
    if crop < needed:
        raise InputError(
            f"the agent's crop of {crop} pixels hides part of the maze, which needs {math.ceil(needed)} or more: "
            "use smaller mazes (max_size), or an agent with a larger crop"
        )
