import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from bimpala import Agent, InputError, eigen
from bimpala.eigen.spectrum import eigenvalues
from bimpala.eigen.survey import principal_direction
from bimpala.nn import GatedConv2d, GatedLinear

DAMAGE = {
    "none": lambda left, right: None,
    "a square": lambda left, right: right.copy_(left),
    "nearly a square": lambda left, right: right.copy_(left + 1e-6 * right),
    "one half zero": lambda left, right: right.zero_(),
    "all zero": lambda left, right: (left.zero_(), right.zero_()),
    "a dead output": lambda left, right: left[0].zero_(),
    "equal outputs": lambda left, right: (left.copy_(left[0].clone()), right.copy_(right[0].clone())),
    "lopsided": lambda left, right: (left.mul_(1e6), right.mul_(1e-6)),
}


def random_layer(seed, bias, damage="none"):
    """A float64 layer of random shape, and an input for it."""
    torch.manual_seed(seed)
    inputs, outputs = torch.randint(1, 7, (2,)).tolist()
    kernel = (0, 1, 3, 5, 7)[seed % 5]
    gate = GatedConv2d(inputs, outputs, kernel, bias=bias) if kernel else GatedLinear(3 * inputs, outputs, bias=bias)
    with torch.no_grad():
        for left, right in zip(gate.left.parameters(), gate.right.parameters(), strict=True):
            DAMAGE[damage](left, right)
    return gate.double(), torch.randn((2, inputs, 4, 6) if kernel else (2, 3 * inputs), dtype=torch.float64)


def form_by_loop(gate, direction):
    form = 0
    for c, weight in enumerate(direction):
        left, right = (torch.cat([p[c].flatten() for p in half.parameters()]) for half in (gate.left, gate.right))
        form = form + weight * (torch.outer(left, right) + torch.outer(right, left)) / 2
    return form.detach()


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("bias", [False, True])
def test_spectra_agree_with_dense_eigh(bias, damage):
    for seed in range(15):
        gate, x = random_layer(seed, bias, damage)
        direction = torch.randn(len(gate.left.weight), dtype=torch.float64)
        direction[: seed % 3] = 0
        spectrum, form = eigen.decompose(gate, "", direction), form_by_loop(gate, direction)
        values = spectrum.values
        vectors = torch.cat([spectrum.filters.flatten(1), spectrum.offsets[:, None][:, : int(bias)]], dim=1)
        exact = {"atol": 1e-12, "rtol": 0}
        assert_close(F.pad(values, (0, len(form) - len(values))).sort().values, torch.linalg.eigvalsh(form), **exact)
        assert_close(vectors.T * values @ vectors, form, **exact)
        assert_close(vectors @ vectors.T, torch.eye(len(values)).double(), **exact)
        assert_close(eigenvalues(gate, "", direction), values, **exact)
        assert_close(eigen.quadratic_form(gate, "", direction), form, **exact)
        assert_close(spectrum.contributions(x).sum(dim=1), gate(x).movedim(1, -1) @ direction, atol=1e-10, rtol=0)
        assert (values.abs().diff() <= 1e-14).all()
        assert (vectors.amax(dim=1) >= -vectors.amin(dim=1)).all()


def test_eigenfilters_rebuild_every_layer_on_real_frames_borders_included(maze, frames):
    _, cache = maze.run_with_cache(frames)
    assert len(eigen.bilinear_sites(maze)) == 7
    for site in eigen.bilinear_sites(maze):
        direction = torch.randn(cache[site].shape[1], dtype=torch.float64)
        expected = cache[site].double().movedim(1, -1) @ direction
        error = eigen.decompose(maze, site, direction).contributions(eigen.layer_input(maze, site, frames)).sum(1)
        error -= expected
        assert error.abs().max() < 1e-5 * expected.abs().max()
        relative = float(error.norm() / expected.norm())
        assert eigen.residual(maze, site, direction, frames) == pytest.approx(relative, rel=1e-3)


def test_a_channel_has_the_two_eigenvalues_of_the_closed_form(maze):
    gate = maze.stage2.block0.gate
    left, right = (half.weight[5].detach().flatten().double() for half in (gate.left, gate.right))
    expected = (left @ right + torch.tensor([-1, 1]) * left.norm() * right.norm()) / 2
    assert_close(eigen.decompose(maze, "stage2.block0.gate", 5).values.sort().values, expected)


def test_rounding_is_not_counted_as_rank():
    gate, _ = random_layer(2, bias=True, damage="a square")
    assert eigen.decompose(gate, "", 0).values.count_nonzero() == 1


def test_of_two_equal_sizes_the_positive_comes_first():
    gate = GatedLinear(4, 1).double()
    for _ in range(10):
        gate.left.weight.data, gate.right.weight.data = torch.linalg.qr(torch.randn(4, 2).double()).Q.T[:, None]
        assert eigen.decompose(gate, "", 0).values.tolist() == pytest.approx([0.5, -0.5])


@pytest.mark.parametrize("sparse", [False, True])
def test_a_batch_gives_each_direction_its_own_spectrum(sparse):
    gate = GatedConv2d(3, 5, bias=True)
    directions, x = torch.randn(4, 5), torch.randn(2, 3, 4, 4)
    directions = directions.triu(1) if sparse else directions
    spectra = eigen.decompose(gate, "", directions)
    for j, direction in enumerate(directions):
        alone = eigen.decompose(gate, "", direction)
        count = len(alone.values)
        assert_close(vars(spectra.top(count)[j]), vars(alone))
        assert_close(spectra.contributions(x)[:, j, :count], alone.contributions(x))
        assert not spectra.values[j, count:].any()


def test_the_interaction_tensor_gives_every_output_from_a_patch():
    gate, x = GatedConv2d(2, 3, 5, bias=True).double(), torch.randn(1, 2, 4, 4).double()
    tensor, patches = eigen.interaction_tensor(gate, ""), F.pad(F.unfold(x, 5, padding=2)[0], (0, 0, 0, 1), value=1)
    assert torch.equal(tensor, tensor.mT)
    assert_close(torch.einsum("ip,cij,jp->cp", patches, tensor, patches), gate(x)[0].flatten(1))


def test_the_principal_direction_is_the_top_singular_vector_of_the_tensor():
    gate = GatedConv2d(2, 4, bias=True)
    expected = torch.linalg.svd(eigen.interaction_tensor(gate, "").flatten(1), full_matrices=False).U[:, 0]
    assert abs(principal_direction(gate, "") @ expected) == pytest.approx(1)


def test_effective_rank_and_overlap_of_planted_filters():
    gate = GatedLinear(3, 3)
    gate.left.weight.data = gate.right.weight.data = torch.tensor([[1.0, 0, 0], [0, 1, 0], [3, -4, 0]])
    axes, slanted = eigen.decompose(gate, "", [3, -1, 0]).top(2), eigen.decompose(gate, "", 2).top(1)
    assert axes.effective_rank == pytest.approx(math.exp(-0.75 * math.log(0.75) - 0.25 * math.log(0.25)))
    assert eigen.overlap(axes, slanted).flatten().tolist() == pytest.approx([0.6, 0.8])


def test_overlap_counts_offsets_and_takes_batches():
    spectra = eigen.decompose(GatedConv2d(2, 3, bias=True), "", torch.randn(2, 3))
    cosines = eigen.overlap(spectra, spectra[1])
    assert cosines.shape == (2, 6, 6)
    assert_close(cosines[1], torch.eye(6).double())
    with pytest.raises(InputError, match="cannot be compared"):
        eigen.overlap(spectra, eigen.decompose(GatedLinear(2, 3), "", 0))


@pytest.mark.parametrize("site", ["stage2.block0.gate", "fc"])
def test_top_frames_are_those_of_a_plain_search(site, frames):
    agent = Agent(channels=4, hidden=8).double()
    many = torch.cat([frames.roll(shift, 2) for shift in range(5)])
    spectrum = eigen.decompose(agent, site, channel=1)
    found = eigen.top_frames(agent, site, spectrum, many, count=3)
    maps = spectrum.activations(eigen.layer_input(agent, site, many)).reshape(40, 2, *found.grid)
    for i in range(2):
        assert found.indices[i].tolist() == sorted(range(40), key=lambda n: -maps[n, i].abs().max())[:3]
        peaks = maps[found.indices[i], i, found.positions[i, :, 0], found.positions[i, :, 1]]
        assert_close(found.activations[i], peaks)
        assert_close(peaks.abs(), maps[found.indices[i], i].abs().amax(dim=(1, 2)))


@pytest.mark.parametrize("kind", ["relu", "sigmoid", "gelu", "silu"])
def test_other_gates_are_refused_with_the_reason(kind):
    with pytest.raises(InputError, match=f"fc has a {kind} gate, so its output is not a quadratic form"):
        eigen.decompose(Agent(gate=kind, channels=2, hidden=4), "fc", 0)


def test_bad_requests_are_refused_before_any_work(maze, frames):
    with pytest.raises(InputError, match=r"did you mean 'stage1\.block0\.gate'"):
        eigen.decompose(maze, "stage1.block0", 0)
    with pytest.raises(InputError, match="the limit is"):
        eigen.interaction_tensor(maze, "fc")
    with pytest.raises(InputError, match="the limit is"):
        eigen.decompose(maze, "fc", torch.ones(300, 256))
    with pytest.raises(InputError, match="layer_input"):
        eigen.decompose(maze, "fc", channel=0).activations(frames)
    maze.fc.left.weight.data[0, 0] = math.nan
    with pytest.raises(InputError, match="not finite"):
        eigen.decompose(maze, "fc", channel=1)
