from itertools import pairwise

import pytest
import torch

from bimpala import Agent, InputError, eigen


def pre_activation(agent, site, spectrum, frame, position):
    activation = spectrum.activations(eigen.layer_input(agent, site, frame[None]))[0, 1]
    return float(activation if site == "fc" else activation[position])


@pytest.mark.parametrize("basis", ["singular", "channels"])
@pytest.mark.parametrize(
    "options",
    [{"bias": True}, {"pool": "average", "kernel": 5, "pool_size": 5}, {"crop": 28, "stride": 4, "normalise": True}],
)
def test_the_parts_sum_to_the_pre_activation_in_every_layer(options, basis, frames):
    agent = Agent(channels=3, hidden=4, **options).double()
    last = agent.geometry.sides[-1] - 1
    for earlier, site in pairwise(eigen.bilinear_sites(agent)):
        spectrum = eigen.decompose(agent, site, channel=2)
        for position in [(0, 0)] if site == "fc" else [(0, last), (last // 2, 1)]:
            split = eigen.split(agent, site, spectrum, 1, frames[0], position=position, basis=basis)
            expected = pre_activation(agent, site, spectrum, frames[0], position)
            assert (split.site, split.total) == (earlier, pytest.approx(expected))
            assert split.offset + split.skip + float(split.terms.sum()) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("site", ["stage1.block1.gate", "fc"])
def test_within_a_stage_each_part_is_what_removing_it_takes_away(site, frames):
    agent = Agent(channels=3, hidden=4, bias=True).double()
    spectrum, position = eigen.decompose(agent, site, channel=2), (0, 0) if site == "fc" else (5, 9)
    split = eigen.split(agent, site, spectrum, 1, frames[0], position=position)
    for j, i in split.strongest(3):
        edited = eigen.remove(agent, split.site, split.directions[j], [i])
        lost = split.total - pre_activation(edited, site, spectrum, frames[0], position)
        assert lost == pytest.approx(float(split.terms[j, i]))
    with agent.hooks({split.site: torch.zeros_like}):
        assert pre_activation(agent, site, spectrum, frames[0], position) == pytest.approx(split.offset + split.skip)


def test_across_a_max_pool_a_term_is_the_slope_of_scaling_it(frames):
    agent, site, position = Agent(channels=3, hidden=4).double(), "stage2.block0.gate", (4, 3)
    frame = torch.randint(256, (64, 64, 3), dtype=torch.uint8)  # flat colours would tie in the pool
    spectrum = eigen.decompose(agent, site, channel=2)
    split = eigen.split(agent, site, spectrum, 1, frame, position=position)
    ((j, i),) = split.strongest(1)
    term = split.spectrum[j].contributions(eigen.layer_input(agent, split.site, frame[None]))[0, i]
    with agent.hooks({split.site: lambda y: y + 1e-6 * split.directions[j][:, None, None] * term}):
        slope = (pre_activation(agent, site, spectrum, frame, position) - split.total) / 1e-6
    assert slope == pytest.approx(float(split.terms[j, i]), rel=1e-4)


def test_a_trace_leads_from_a_decision_to_the_first_gate(maze, frames):
    splits = eigen.trace(maze.double(), "fc", "up", frames[1])
    assert [split.site for split in splits] == eigen.bilinear_sites(maze)[::-1]
    assert splits[0].total == pytest.approx((maze(frames[1:2])[0][0, 5] - maze.logits.bias[5]).item(), rel=1e-10)
    assert max(split.residual for split in splits) < 1e-10
    for later, earlier in pairwise(splits):
        j, i = divmod(int(later.terms.abs().argmax()), later.terms.shape[1])
        maps = later.spectrum[j].activations(eigen.layer_input(maze, later.site, frames[1:2]))[0, i]
        assert earlier.total == pytest.approx(float(maps.reshape(later.grid)[tuple(later.peaks[j, i])]))


def test_a_split_needs_an_earlier_gate_and_a_real_position(maze, frames):
    spectrum = eigen.decompose(maze, "stage0.block1.gate", 0)
    with pytest.raises(InputError, match="first gate"):
        eigen.split(maze, "stage0.block0.gate", spectrum, 0, frames[0])
    with pytest.raises(InputError, match="row must be between 0 and 31"):
        eigen.split(maze, "stage0.block1.gate", spectrum, 0, frames[0], position=(-1, 0))
