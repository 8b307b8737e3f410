"""Which pixels a network reads, and where the cells of its maps lie among them. Both are found by running it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bimpala.policies.contract import evaluating
from bimpala.policies.lines import Line

CONSTANT = -1  # the source of a number that depends on no pixel
_COLOUR = (255, 151, 67)  # no grey, so that a difference between two colour channels shows too


def sources(
    entry_of: Callable[[Tensor], Tensor], frame: Shaped[Tensor, "..."], is_image: bool
) -> Int[Tensor, "..."] | None:
    """For each number that a first layer reads, the pixel that it comes from. None if one comes from several.

    Each pixel spells its index in binary, by being lit or dark in a few frames.

    Args:
        entry_of: Gives what the first layer reads for a batch of frames.
        frame: Any one frame.
        is_image: Whether its last axis holds a pixel's colours. If not, each number is a pixel of its own.
    """
    light = torch.tensor(_COLOUR if is_image else [1], dtype=frame.dtype)
    count = frame.numel() // len(light)
    powers = 2 ** torch.arange(count.bit_length())
    bits = torch.arange(count) & powers[:, None] > 0
    everywhere = torch.ones(1, count, dtype=torch.bool)
    patterns = torch.cat([~everywhere, everywhere, bits, ~bits])
    entries = entry_of((patterns[..., None] * light).view(-1, *frame.shape)).cpu()

    dark, lit, spelled, inverted = entries.split([1, 1, len(bits), len(bits)])
    digits = (spelled - lit).abs() < (spelled - dark).abs()
    misses = (spelled - lit.where(digits, dark)).abs() + (inverted - dark.where(digits, lit)).abs()
    if not (misses <= 1e-3 * (lit - dark).abs()).all():
        return None
    return (digits.movedim(0, -1) * powers).sum(dim=-1).where((lit != dark)[0], CONSTANT)


@torch.no_grad()
def map_lines(network: nn.Module, frame: Shaped[Tensor, "h w 3"]) -> tuple[list[Line], list[Line]] | None:
    """The rows and the columns of each size of map, in pixels, from the first convolution's input on.

    The lists are empty if no convolution or pool runs. None if a map's cells lie on no grid over the frame.
    """
    windows = _Windows()

    def entry_of(frames: Tensor) -> Tensor:
        with evaluating(network), windows:
            network(frames.to(next(network.parameters(), frames).device))
        return frames if windows.entry is None else windows.entry

    pixels = sources(entry_of, frame, is_image=True)
    if windows.entry is None:
        return [], []
    if pixels is None or windows.lost:
        return None
    pixels = pixels.double().where(pixels != CONSTANT, torch.nan)
    width = frame.shape[1]
    rows = _in_pixels(windows.lines[0], (pixels // width).nanmean(dim=0))
    columns = _in_pixels(windows.lines[1], (pixels % width).nanmean(dim=0).T)
    return (rows, columns) if rows and columns else None


def _in_pixels(lines: dict[int, Line], places: Float[Tensor, "line along"]) -> list[Line] | None:
    """None unless the first layer's own lines are straight and evenly spaced, to within a pixel."""
    first = float(places[0, 0])
    step = (float(places[-1, 0]) - first) / max(len(places) - 1, 1)
    even = first + step * torch.arange(len(places))
    if not ((places - even[:, None]).abs() <= 1).all():
        return None
    return [Line(line.side, first + step * line.first, step * line.step) for line in lines.values()]


class _Window(NamedTuple):
    """Along the rows and along the columns."""

    kernel: Any
    stride: Any
    padding: Any
    dilation: Any


def _of_convolution(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> _Window:
    return _Window(weight.shape[2:], stride, 0 if isinstance(padding, str) else padding, dilation)


def _of_pool(x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any) -> _Window:
    return _Window(kernel_size, stride or kernel_size, padding, 1)


_WINDOWS: dict[Any, Callable[..., _Window]] = {
    F.conv2d: _of_convolution,
    F.max_pool2d: _of_pool,
    F.avg_pool2d: _of_pool,
}


class _Windows(TorchFunctionMode):
    """Follows the convolutions and pools of one pass. Lines count in cells of the `entry`, the first one's input."""

    def __init__(self) -> None:
        super().__init__()
        self.entry: Tensor | None = None
        self.lines: tuple[dict[int, Line], dict[int, Line]] = ({}, {})
        self.lost = False  # whether something else has changed a map's size

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        if function in _WINDOWS:
            self._follow(args[0], output, _WINDOWS[function](*args, **(kwargs or {})))
        return output

    def _follow(self, x: Tensor, y: Tensor, window: _Window) -> None:
        if self.entry is None:
            self.entry = x.clone()
            for lines, side in zip(self.lines, x.shape[2:], strict=True):
                lines[side] = Line(side, 0, 1)
        for axis, lines in enumerate(self.lines):
            before = x.shape[2 + axis]
            after = y.shape[2 + axis]
            if after in lines or after == 1:
                continue
            if before not in lines:
                self.lost = True
                continue
            kernel, stride, padding, dilation = (int(torch.tensor(each).expand(2)[axis]) for each in window)
            shift = dilation * (kernel - 1) / 2 - padding
            lines[after] = Line(after, lines[before].first + shift * lines[before].step, stride * lines[before].step)
