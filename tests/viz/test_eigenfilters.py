import numpy as np
import pytest
import torch

from bimpala import Agent, eigen
from bimpala.viz.eigenfilters import plot_activations, plot_filters, plot_responses, plot_spectra
from bimpala.viz.png import panels, png

SITE = "stage1.block0.gate"


@pytest.fixture
def agent():
    return Agent(channels=3, hidden=4, bias=True)


def test_a_spectrum_is_drawn_whole_under_its_name_as_typed(agent):
    spectrum = eigen.decompose(agent, SITE, [1, 2, 3])
    figure = plot_spectra({r"$\oops$": spectrum})
    figure.draw_without_rendering()
    assert (
        figure.axes[0].collections[1].get_offsets()[:, 1].tolist() == spectrum.values.tolist()
    )  # as the viewer numbers them


def test_a_filters_tiles_are_its_channels_in_reading_order(agent):
    spectrum = eigen.decompose(agent, SITE, channel=0)
    tiles = plot_filters(spectrum).axes[1].images[0].get_array()
    for channel, (row, column) in enumerate([(0, 0), (0, 4), (4, 0)]):
        assert tiles[row : row + 3, column : column + 3].tolist() == spectrum.filters[1, channel].tolist()


def test_a_cell_is_drawn_on_the_centre_of_what_it_sees(frames):
    agent = Agent(channels=1, hidden=1, pool="average").double()
    seen = []
    with agent.hooks({"stem": seen.append, SITE: seen.append}):
        agent(frames[:1])
    pixels = torch.autograd.grad(seen[1][0, 0, 7, 9], seen[0])[0][0, 0].nonzero()
    row, column = ((pixels.amin(dim=0) + pixels.amax(dim=0)) / 2).tolist()

    spectrum, x = eigen.decompose(agent, SITE, channel=0), eigen.layer_input(agent, SITE, frames[:1])
    image = plot_activations(spectrum, x[0], frames[0]).axes[1].images[0]
    left, right, bottom, top = image.get_extent()
    assert (top + 7.5 * (bottom - top) / 16, left + 9.5 * (right - left) / 16) == (row, column)
    assert np.array_equal(image.get_array(), spectrum.activations(x)[0, 0])


@pytest.mark.parametrize("shape", [{}, {"stride": 2, "kernel": 1, "pool_size": 5}])
@pytest.mark.parametrize("site", ["stage0.block1.gate", SITE])
def test_the_receptive_field_is_the_pixels_that_a_cell_has_a_gradient_for(frames, shape, site):
    agent, seen = Agent(channels=1, hidden=1, pool="average", **shape).double(), []
    agent.stem.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad_()))
    with agent.hooks({site: seen.append}):
        agent(frames[:1])
    rows = torch.autograd.grad(seen[1][0, 0, 8, 8], seen[0])[0][0, 0].nonzero()[:, 0]
    assert agent.receptive_field(site) == rows.max() - rows.min() + 1


def test_crops_are_centred_where_a_filter_is_most_positive_and_most_negative(agent, frames):
    top = eigen.decompose(agent, SITE, channel=0).top(1)
    maps = top.activations(eigen.layer_input(agent, SITE, frames))[:, 0]
    peaks = {sign: eigen.top_frames(agent, SITE, top, frames, count=1, sign=sign) for sign in (1, -1)}
    figure = plot_responses(top, peaks, frames.numpy(), 25, frames[0].numpy(), maps[:1], {"mouse": (3, 5)})
    first, *crops = figure.axes
    assert first.lines[0].get_xydata().tolist() == [[3, 5]] and f"λ = {top.values[0]:+.3g}" in first.get_title()
    for axis, place in zip(crops, (maps.argmax(), maps.argmin()), strict=True):
        frame, row, column = np.unravel_index(int(place), maps.shape)
        assert np.array_equal(axis.images[0].get_array(), frames[frame])
        assert (*axis.get_xlim(), np.mean(axis.get_ylim())) == (4 * column - 12.5, 4 * column + 12.5, 4 * row)

    boxes = panels(png(figure))
    assert len(boxes) == 3
    for axis, (left, _, width, *_) in zip(figure.axes, boxes, strict=True):
        assert left <= axis.bbox.x0 < axis.bbox.x1 <= left + width < axis.bbox.x1 + 60
