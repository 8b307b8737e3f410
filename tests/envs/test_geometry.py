import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from bimpala import Agent
from bimpala.envs.geometry import Geometry, geometry_of
from bimpala.envs.maze import Maze
from bimpala.viz.eigenfilters import show_map


@pytest.mark.parametrize(("crop", "stride"), [(64, 1), (30, 1), (28, 4), (60, 4), (60, 3), (64, 2)])
def test_each_entry_of_a_map_is_centred_on_the_pixels_that_reach_it(crop, stride):
    agent = Agent(channels=1, hidden=1, kernel=1, pool="average", crop=crop, stride=stride).double()
    torch.nn.init.ones_(agent.stem.weight)
    sites = ["stem", "stage0.pool", "stage1.pool", "stage2.pool"]
    frames = torch.zeros(65, 64, 64, 3, dtype=torch.uint8)
    frames[range(64), range(64)] = 255  # one lit row each, and a dark frame
    with agent.hooks({f"stage{i}.block{j}.gate": torch.zeros_like for i in range(3) for j in range(2)}):
        cache = agent.run_with_cache(frames, sites)[1]
    for site, side in zip(sites, agent.geometry.sides, strict=True):
        assert cache[site].shape[2:] == (side, side)
        if side > 2:  # row 1 is clear of the padding
            reach = (cache[site][:64] - cache[site][64])[:, 0, 1, 1]
            first, step = agent.geometry.centres(side)
            assert np.average(range(64), weights=reach) == pytest.approx(first + step)


def test_the_quickstarts_patches_are_the_cells_of_its_mazes_and_are_drawn_over_them():
    small, maze = Geometry(28, 4), Maze.from_text("MC")
    for row, column in np.ndindex(7, 7):
        cell = (4 + column, 10 - row)
        assert maze.cell_at(row, column, side=7, geometry=small) == cell
        rows, columns = maze.pixels(cell, side=7, geometry=small)
        assert rows.start <= row < rows.stop and columns.start <= column < columns.stop
    assert maze.pixels((0, 7), side=7, geometry=small)[1] == slice(0, 0)
    image = show_map(Figure().subplots(), torch.ones(7, 7), 1, small)
    assert list(image.get_extent()) == [17.5, 45.5, 45.5, 17.5]


class OffCentre(nn.Module):
    def __init__(self, resize=lambda x: x):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 1, (4, 2), (2, 1)), nn.Conv2d(1, 1, 3, 2, padding=2, dilation=2)
        self.resize = resize

    def forward(self, frames):
        x = self.resize(frames[:, 10:58, 6:46:2].permute(0, 3, 1, 2) / 255)
        return self.second(F.avg_pool2d(self.first(x), 2))


def test_the_maps_of_a_users_network_are_found_where_their_pixels_are():
    network, frame = OffCentre(), torch.ones(1, 64, 64, 3, requires_grad=True)
    output = network(frame)[0, 0]
    pixels = torch.autograd.grad(output[2, 3], frame)[0][0, :, :, 0].nonzero()
    row, column = ((pixels.amin(dim=0) + pixels.amax(dim=0)) / 2).tolist()
    geometry = geometry_of(network)
    assert geometry.centre((2, 3), output.shape) == (column, row) and geometry.margin == 6
    assert not geometry_of(OffCentre(lambda x: F.interpolate(x, 30, mode="bilinear"))).placed
