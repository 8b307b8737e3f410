import pytest
import torch
import torch.nn.functional as F

import bimpala
from bimpala import Agent, InputError
from bimpala.nn import SITES, GatedConv2d, GatedLinear

SIGMAS = {"bilinear": lambda x: x, "sigmoid": torch.sigmoid, "gelu": F.gelu, "silu": F.silu}


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [*SIGMAS, "relu"])
def test_a_gate_equals_its_halves_applied_separately(kind, bias):
    layers = {
        GatedConv2d(3, 4, 5, gate=kind, bias=bias): (2, 3, 6, 7),
        GatedLinear(6, 4, gate=kind, bias=bias): (2, 5, 6),
    }
    for gate, shape in layers.items():
        gate, x = gate.double(), torch.randn(shape).double()
        expected = gate.left(x).relu() if kind == "relu" else SIGMAS[kind](gate.left(x)) * gate.right(x)
        torch.testing.assert_close(gate(x), expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("maze", [[2.7075, 13.7090, 4.4613], [-0.3006, 13.0126, 3.7853]]),
        ("maze_relu", [[1.6678, 5.4525, 9.9120], [0.3857, 3.2529, 3.0411]]),
    ],
)
def test_bundled_agents_give_the_outputs_that_they_had_when_trained(name, expected, frames):
    logits, value = bimpala.load(name)(frames[:2].numpy())
    found = torch.stack([logits[:, 1], logits[:, 5], value], dim=1)
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-3, rtol=0)


def test_the_cache_holds_22_sites_that_follow_from_each_other(maze, frames):
    (logits, value), cache = maze.run_with_cache(frames)
    assert set(cache) == set(SITES) and len(SITES) == 22
    assert cache["stage1.block0"].shape == (8, 32, 16, 16)
    torch.testing.assert_close(cache["stage1.pool"], F.max_pool2d(cache["stage0"], 3, 2, 1))
    torch.testing.assert_close(cache["stage1.block0"], cache["stage1.pool"] + cache["stage1.block0.gate"])
    assert torch.equal(cache["logits"], logits) and torch.equal(cache["value"][:, 0], value)


def test_hooks_change_a_site_only_inside_the_block(maze, frames):
    before = maze(frames)[0]
    with maze.hooks({"fc": lambda x: x * 0}):
        (logits, _), cache = maze.run_with_cache(frames)
    torch.testing.assert_close(logits, maze.logits.bias.expand(8, -1))
    assert not cache["fc"].any()
    with pytest.raises(InputError, match="did you mean 'stage0"), maze.hooks({"fc": torch.zeros_like, "stage_0": id}):
        pass
    assert torch.equal(maze(frames)[0], before)


def test_a_hook_that_works_in_place_leaves_earlier_sites_intact(maze, frames):
    with torch.no_grad(), maze.hooks({"stage0": torch.Tensor.zero_}):
        cache = maze.run_with_cache(frames)[1]
    assert cache["stage0.block1"].any() and not cache["stage0"].any()


def test_average_pooling_and_wide_kernels_keep_the_shapes(frames):
    cache = Agent(channels=2, kernel=7, pool="Average", pool_size=7, bias=True).run_with_cache(frames)[1]
    torch.testing.assert_close(cache["stage0.pool"], F.avg_pool2d(cache["stem"], 7, 2, 3))
    assert cache["stage2"].shape == (8, 2, 8, 8)


def test_heads_stay_float32_under_bfloat16(frames):
    with torch.autocast("cpu", torch.bfloat16):
        (logits, value), cache = Agent(channels=2).run_with_cache(frames)
    assert (cache["fc"].dtype, logits.dtype, value.dtype) == (torch.bfloat16, torch.float32, torch.float32)


@pytest.mark.parametrize(
    "options", [{"kernel": 4}, {"channels": 0}, {"gate": "tanh"}, {"channels": 1024, "hidden": 65_536}]
)
def test_impossible_networks_are_refused(options):
    with pytest.raises(InputError):
        Agent(**options)


def test_frames_of_another_type_or_layout_are_refused(maze, frames):
    for wrong in (frames / 255, frames.permute(0, 3, 1, 2), frames[0]):
        with pytest.raises(InputError, match="uint8"):
            maze(wrong)


def test_a_normalised_agents_value_is_bounded_by_its_spectrum_however_large_its_activations(frames):
    agent = Agent(channels=4, hidden=8, normalise=True).double()
    agent.stem.weight.data *= 20
    (_, value), cache = agent.run_with_cache(frames)
    assert cache["stage0"].abs().max() > 50 > cache["stage2"].abs().max()
    torch.testing.assert_close(cache["stage1.pool"], F.rms_norm(F.max_pool2d(cache["stage0"], 3, 2, 1), [4, 16, 16]))
    torch.testing.assert_close(cache["fc"], agent.fc(F.rms_norm(cache["stage2"].flatten(1), [256], eps=1e-6)))
    largest = bimpala.eigen.decompose(agent, "fc", "value").values.abs().max()
    assert (value - agent.value.bias).abs().max() <= 256 * largest


@pytest.mark.parametrize("readout", ["flatten", "mean", "max"])
@pytest.mark.parametrize("shape", [{"blocks": [5], "stride": 4, "normalise": True}, {"blocks": [3, 1, 1, 1]}])
def test_a_variants_sites_are_the_layers_that_run_and_its_file_gives_it_back(shape, readout, frames, tmp_path):
    class Traced(Agent):
        def forward(self, frames):
            return super().forward(frames)

    options = {"channels": 2, "hidden": 4, "readout": readout, **shape}
    agent = Agent(**options)
    (logits, _), cache = agent.run_with_cache(frames)
    assert tuple(cache) == agent.sites == Traced(**options).sites
    assert sum(site.endswith("gate") for site in cache) == sum(shape["blocks"])
    last = cache[f"stage{len(shape['blocks']) - 1}"]
    read = {"flatten": last.flatten(1), "mean": last.mean((2, 3)), "max": last.amax((2, 3))}[readout]
    if "normalise" in shape:
        read = F.rms_norm(read, read.shape[1:], eps=1e-6)
    torch.testing.assert_close(cache["fc"], agent.fc(read))
    bimpala.save(agent, tmp_path / "agent.safetensors")
    assert bimpala.load(tmp_path / "agent.safetensors")(frames)[0].equal(logits)


@pytest.mark.parametrize("options", [{"blocks": []}, {"blocks": 3}, {"blocks": [2, 0]}, {"readout": "sum"}])
def test_impossible_variants_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Agent(**options)
