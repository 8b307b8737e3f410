"""Spectra, eigenfilters, and eigenfilters on frames."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, UInt8
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from bimpala.eigen import Spectrum, TopFrames
from bimpala.envs.base import Frame
from bimpala.envs.geometry import WHOLE_FRAME, Geometry, Landmarks
from bimpala.errors import InputError, check_range
from bimpala.viz.pixel_maps import lay_over
from bimpala.viz.style import NEGATIVE, POSITIVE, SIGNED, grid, mark, show_frame

MAX_PANELS = 32


def plot_spectra(spectra: Mapping[str, Spectrum]) -> Figure:
    """Each named direction's eigenvalues, and how quickly they add up to Σ|λ|.

    Args:
        spectra: By the title to give it, the spectrum of one direction.
    """
    check_range("the number of spectra", len(spectra), 1, MAX_PANELS)
    columns = min(len(spectra) + 1, 4)
    figure, axes = grid(len(spectra) // columns + 1, columns, (3.1, 2.9))
    decay = axes.flat[len(spectra)]
    for axis, (name, spectrum) in zip(axes.flat, spectra.items(), strict=False):
        values = _of_one(spectrum).values.numpy()
        colours = np.where(values > 0, POSITIVE, NEGATIVE)
        axis.vlines(range(len(values)), 0, values, colours, linewidth=0.8)
        axis.scatter(range(len(values)), values, 14 if len(values) < 100 else 4, colours)
        axis.set_title(f"{name}\neffective rank {spectrum.effective_rank:.1f}", fontsize=9, parse_math=False)
        axis.set(xlabel=f"{_kind(spectrum)}, numbered by |λ|", ylabel="λ")
        axis.set(xlim=(-0.04 * len(values) - 0.5, 1.04 * len(values) - 0.5))
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        decay.plot(range(1, len(values) + 1), abs(values).cumsum() / (abs(values).sum() or 1), label=name)
    decay.set(xscale="log", xlabel="largest terms", ylabel="share of Σ|λ|", ylim=(0, 1.03))
    decay.xaxis.set_major_formatter("{x:g}")
    decay.xaxis.set_minor_formatter("")
    for text in decay.legend(frameon=False, fontsize=8, handlelength=1).get_texts():
        text.set_parse_math(False)
    for axis in axes.flat[len(spectra) + 1 :]:
        axis.set_axis_off()
    return figure


def plot_filters(spectrum: Spectrum, *, count: int = 4) -> Figure:
    """The top eigenfilters, with a tile for each input channel, in reading order.

    Args:
        spectrum: Of one direction.
        count: How many eigenfilters to draw.
    """
    filters = _top(spectrum, count).filters
    figure, axes = grid(1, len(filters), (2.7, 2.5))
    limit = float(filters.abs().max())
    for i, (axis, kernel) in enumerate(zip(axes[0], filters, strict=True)):
        image = axis.imshow(_tiles(kernel), cmap=SIGNED, vmin=-limit, vmax=limit, interpolation="nearest")
        axis.set_title(f"{_name(spectrum, i)}\na tile for each input", fontsize=9)
        axis.set_axis_off()
    figure.colorbar(image, ax=axes[0], shrink=0.7, label="weight")
    return figure


def plot_inputs(spectrum: Spectrum, names: Sequence[str], scale: Tensor, *, count: int = 4) -> Figure:
    """An MLP's top eigenvectors, over its named inputs after their `scale`. Each adds λ(f·x + constant)²."""
    top = _top(spectrum, count)
    factors = scale.cpu().expand(len(names)).tolist()
    labels = [name if factor == 1 else f"{name} × {factor:g}" for name, factor in zip(names, factors, strict=True)]
    figure, axes = grid(1, len(top.values), (3.1, 1.3 + 0.25 * min(len(names), 60)), sharex=True)
    for i, axis in enumerate(axes[0]):
        weights = [*top.filters[i].tolist(), float(top.offsets[i])]
        axis.barh(range(len(weights)), weights, color=[POSITIVE if weight > 0 else NEGATIVE for weight in weights])
        axis.axvline(0, color="black", linewidth=0.6)
        axis.set_title(_name(spectrum, i), fontsize=10)
        axis.set_xlabel("weight")
        axis.set_yticks(range(len(names) + 1), [*labels, "constant"], parse_math=False)
        axis.invert_yaxis()
    return figure


def plot_activations(
    spectrum: Spectrum,
    x: Float[Tensor, "channel h w"],
    frame: Frame,
    *,
    count: int = 4,
    geometry: Geometry = WHOLE_FRAME,
    landmarks: Landmarks | None = None,
) -> Figure:
    """The top eigenfilters' activations over a frame, and below them their signed contributions.

    Args:
        spectrum: Of one direction of a convolution.
        x: The layer's input on this frame, without a batch axis.
        frame: The picture to draw them over.
        count: How many eigenfilters to draw.
        geometry: For an agent with a crop or a stride, its `geometry`.
        landmarks: A maze's `landmarks`, to mark the mouse and the cheese.
    """
    top = _top(spectrum, count)
    if x.ndim != 3:
        raise InputError("only a convolution's eigenfilters have maps: `x` must be [channel, h, w]")
    rows = {"activation f∗X": top.activations(x[None])[0], "contribution λ(f∗X)²": top.contributions(x[None])[0]}
    figure, axes = grid(2, len(top.values) + 1, (2.2, 2.3))
    show_frame(axes[0, 0], np.asarray(frame), "frame", geometry)
    for row, (label, maps) in zip(axes, rows.items(), strict=True):
        for axis, values in zip(row[1:], maps, strict=True):
            image = _overlay(axis, frame, values, float(maps.abs().max()), geometry, landmarks)
        figure.colorbar(image, ax=row[1:], shrink=0.8, label=label)
    total = spectrum.contributions(x[None])[0].sum(dim=0)
    _overlay(axes[1, 0], frame, total, float(total.abs().max()), geometry, landmarks)
    axes[1, 0].set_title(f"all terms (scale ±{total.abs().max():.3g})", fontsize=9)
    for i, axis in enumerate(axes[0, 1:]):
        axis.set_title(_name(spectrum, i), fontsize=9)
    return figure


def plot_responses(
    spectrum: Spectrum,
    peaks: Mapping[int, TopFrames],
    frames: UInt8[np.ndarray, "frame 64 64 3"],
    field: int,
    frame: Frame,
    maps: Float[Tensor, "term h w"],
    landmarks: Landmarks | None = None,
) -> Figure:
    """A row for each top eigenfilter: its map over a frame, and crops of where it is most positive and most negative.

    Args:
        peaks: For the signs 1 and −1, what `top_frames` found in `frames`.
        field: The side of the filters' receptive field, in pixels.
        maps: Their activations on `frame`; for a fully connected layer, what each pixel gives to those.
    """
    count = peaks[1].indices.shape[1]
    geometry = peaks[1].geometry
    figure, axes = grid(len(maps), 1 + 2 * count, (1.45, 2.1), width_ratios=[1.5] + [1] * 2 * count)
    for i, (first, *tiles) in enumerate(axes):
        if spectrum.filters.ndim == 2:
            show_frame(first, lay_over(frame, maps[i].numpy()), geometry=geometry)
            mark(first, landmarks)
        else:
            _overlay(first, frame, maps[i], float(maps[i].abs().max()), geometry, landmarks)
        first.set_title(_name(spectrum, i), fontsize=10)
        for axis, (sign, rank) in zip(tiles, product((1, -1), range(count)), strict=True):
            found = peaks[sign]
            activation = float(found.activations[i, rank])
            axis.set_axis_off()
            word = "positive" if sign > 0 else "negative"
            if activation * sign > 0:
                title = f"most {word}\n{activation:+.3g}" if rank == 0 else f"{activation:+.3g}"
                show_frame(axis, frames[int(found.indices[i, rank])], title, geometry)
                axis.title.set_color(POSITIVE if sign > 0 else NEGATIVE)
                mark_cell(axis, found.positions[i, rank].tolist(), found.grid, geometry, field)
            elif rank == 0:
                axis.text(0.5, 0.5, f"never {word}\nin these frames", ha="center", fontsize=9)
    return figure


def plot_top_frames(found: TopFrames, frames: UInt8[np.ndarray, "frame 64 64 3"]) -> Figure:
    """A row of frames for each eigenfilter, each with its peak activation, and a box where the peak is.

    Args:
        found: What `eigen.top_frames` gave.
        frames: Those that it searched.
    """
    terms, ranks = found.indices.shape
    check_range("the number of eigenfilters or frames a row", max(terms, ranks), 1, MAX_PANELS)
    figure, axes = grid(terms, ranks, (1.5, 1.65))
    for (i, rank), axis in np.ndenumerate(axes):
        name = f"{'eigenvector' if found.grid == (1, 1) else 'eigenfilter'} {i}: " if rank == 0 else ""
        title = f"{name}{found.activations[i, rank]:+.3g}"
        show_frame(axis, np.asarray(frames[int(found.indices[i, rank])]), title, found.geometry)
        mark_cell(axis, found.positions[i, rank].tolist(), found.grid, found.geometry)
    return figure


def mark_cell(axis: Axes, place: Sequence[int], cells: tuple[int, int], geometry: Geometry, field: int = 64) -> None:
    """Box one cell of a map on a frame, and crop the frame to the `field` pixels around it, if that is less."""
    if cells == (1, 1) or not geometry.placed:
        return
    x, y = geometry.centre(place, cells)
    _, height = geometry.centres(cells[0])
    _, width = geometry.centres(cells[1], across=True)
    axis.set_autoscale_on(False)
    axis.add_patch(Rectangle((x - width / 2, y - height / 2), width, height, fill=False, ec="#ff2bd6", lw=1.5))
    if field < geometry.crop:
        axis.set(xlim=(x - field / 2, x + field / 2), ylim=(y + field / 2, y - field / 2))


def show_map(axis: Axes, values: Float[Tensor, "h w"], limit: float, geometry: Geometry) -> AxesImage:
    """Draw a signed map in a frame's coordinates. A map of one number fills the frame."""
    limit = limit or 1
    edges = geometry.extent(values.shape) if values.numel() > 1 else (-0.5, 63.5, 63.5, -0.5)
    image = axis.imshow(values, cmap=SIGNED, vmin=-limit, vmax=limit, extent=edges, interpolation="nearest")
    low, high = geometry.margin - 0.5, 63.5 - geometry.margin
    axis.set(xlim=(low, high), ylim=(high, low))
    return image


def _overlay(
    axis: Axes, frame: Frame, values: Float[Tensor, "h w"], limit: float, geometry: Geometry, marks: Landmarks | None
) -> AxesImage:
    image = show_map(axis, values, limit, geometry)
    axis.imshow(np.asarray(frame).mean(axis=2), cmap="gray", alpha=0.22, interpolation="nearest")
    mark(axis, marks)
    axis.set_axis_off()
    return image


def _tiles(kernel: Tensor) -> Float[Tensor, "height width"]:
    """A filter's channels side by side in a near square, with blank lines between them."""
    gap = int(kernel.ndim == 3 and kernel.shape[1] > 1)
    tiles = kernel if kernel.ndim == 3 else kernel[:, None, None]
    across = int(np.ceil(len(tiles) ** 0.5))
    tiles = torch.nn.functional.pad(tiles, (0, gap, 0, gap, 0, -len(tiles) % across), value=torch.nan)
    return rearrange(tiles, "(row column) h w -> (row h) (column w)", column=across)


def _kind(spectrum: Spectrum) -> str:
    return "eigenfilter" if spectrum.filters.ndim > 2 else "eigenvector"


def _name(spectrum: Spectrum, i: int) -> str:
    share = spectrum.values.abs()
    return (
        f"{_kind(spectrum)} {i}\nλ = {spectrum.values[i]:+.3g}, {share[i] / share.sum().clamp(min=1e-300):.0%} of Σ|λ|"
    )


def _top(spectrum: Spectrum, count: int) -> Spectrum:
    check_range("count", count, 1, MAX_PANELS)
    return _of_one(spectrum).top(count)


def _of_one(spectrum: Spectrum) -> Spectrum:
    if spectrum.values.ndim != 1:
        raise InputError("a figure takes the spectrum of one direction: index the batch")
    return spectrum
