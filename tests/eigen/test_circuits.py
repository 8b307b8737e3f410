"""Circuits, against dense algebra, a planted circuit, and edits of the weights."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bimpala import Agent, eigen
from bimpala.eigen.circuits.finding import activation_maps, pixel_maps
from bimpala.errors import InputError
from bimpala.nn import MLP, GatedConv2d, GatedLinear, Impala, wrap

SMALL = {"channels": 3, "hidden": 6, "actions": 4}
PATCHES = SMALL | {"crop": 28, "stride": 4}


def noise(count=1):
    return torch.randint(256, (count, 64, 64, 3), dtype=torch.uint8)


def whitened():
    agent = Agent(**PATCHES, whiten=True, normalise=True, bias=True)
    agent.fit_whitening(noise(2) // torch.tensor([1, 2, 5], dtype=torch.uint8))
    return agent


def edited():
    agent = eigen.remove(Agent(**PATCHES, bias=True), "stage1.block0.gate", torch.randn(3), [0, 2])
    return eigen.truncate(eigen.truncate(agent, 1, sites="stage0.block1.gate"), 3, basis="actions")


class Own(nn.Module):
    """A user's network, with a distribution for a policy and a ReLU that works in place."""

    def __init__(self, *middle):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.ReLU(inplace=True), *middle, nn.Flatten())
        self.actor, self.critic = nn.Linear(128, 4), nn.Linear(128, 1)

    def forward(self, x):
        hidden = self.body(x)
        return torch.distributions.Categorical(logits=self.actor(hidden)), self.critic(hidden)


def own(*middle, prepare=lambda x: x):
    return wrap(Own(*middle), prepare=lambda frames: prepare(frames.permute(0, 3, 1, 2) / 255))


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def trained(norm):
    for tensor in norm.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return norm


NETWORKS = {
    "plain": lambda: Agent(**SMALL),
    "biases and average pools": lambda: Agent(**SMALL, crop=16, bias=True, pool="average", centre=False),
    "whitened and normalised": whitened,
    "edited": edited,
    "relu": lambda: Agent(**PATCHES, gate="relu", bias=True, normalise=True),
    "impala": lambda: Impala(channels=(2, 3, 3), hidden=8, actions=4),
    "a user's": lambda: own(nn.Conv2d(2, 2, 3, padding=1)),
    "a user's, with a gate": lambda: own(GatedConv2d(2, 2, bias=True)),
    "group and batch norm": lambda: own(trained(nn.GroupNorm(2, 2)), trained(nn.BatchNorm2d(2))).eval(),
    "layer and RMS norm": lambda: own(trained(nn.LayerNorm([2, 8, 8])), trained(nn.RMSNorm(8))),
    "a division": lambda: own(Applying(lambda x: (x - x.mean(1, True)) / (x.std((1, 2, 3), keepdim=True) + 1))),
    "an inverse": lambda: own(
        Applying(lambda x: F.normalize(x * (1 / (1 + x.norm(dim=1, keepdim=True))) - x.mean(1, True)))
    ),
    "a constant channel": lambda: own(prepare=lambda x: torch.cat([x[:, :2], torch.ones_like(x[:, 2:])], dim=1)),
}


def assert_adds_up(found):
    assert found.base + float(found.pixels.sum()) == pytest.approx(found.output, rel=1e-9)
    inflow = found.edges.groupby("target").score.sum()
    expected = dict(zip(found.nodes.node, found.nodes.score, strict=True)) | {"output": found.output}
    assert inflow.to_dict() == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_parts_add_up_to_the_networks_own_output(kind):
    agent, frames = NETWORKS[kind](), noise()
    before = {name: weight.clone() for name, weight in agent.state_dict().items()}
    with torch.inference_mode():
        logits, value = agent(frames)
        choice = eigen.circuit(agent, frames[0], action=2, versus=0, nodes=6)
    worth = eigen.circuit(agent, frames[0].numpy(), action="value", nodes=6)
    assert choice.output == pytest.approx(float(logits[0, 2] - logits[0, 0]), rel=1e-3, abs=3e-7)
    assert worth.output == pytest.approx(float(value), rel=1e-4)
    for found in (choice, worth):
        assert found.pixels.shape == (64, 64) and found.residual < 1e-9
        assert_adds_up(found)
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in agent.parameters())


def test_the_bundled_agents_decision_adds_up_and_its_circuit_keeps_it(maze, frames):
    found = eigen.circuit(maze, frames[3])
    assert_adds_up(found)
    assert sum(found.counts.values()) == 172_032 + 512 and len(found.nodes) == 60
    assert_adds_up(found.pruned(found.kept[3:9]))
    assert found.decision.action == max(found.policy.mean, key=found.policy.mean.get)
    assert found.interventions.only.unchanged == 1
    assert found.interventions.without.output < found.interventions.without_random.output


def dense_account(agent, frame, weights):
    """Every node and edge, from the held network's matrices. The stream is a matrix over all sources so far."""
    agent = agent.double().requires_grad_(False)
    seen = (frame[28:36, 28:36].permute(2, 0, 1).double() / 255 - 0.5).flatten()
    names = ["pixels"] * len(seen) + ["biases"]
    values = torch.cat([seen, torch.ones(1)])
    direct = {}

    def matrix(function, x):
        return torch.autograd.functional.jacobian(function, x, vectorize=True).reshape(-1, x.numel())

    x = agent.stem(seen.view(1, 3, 8, 8))
    stream = torch.cat(
        [matrix(agent.stem, seen.view(1, 3, 8, 8)), agent.stem(0 * seen.view(1, 3, 8, 8)).view(-1, 1)], 1
    )

    def add(labels, eigenvalue, reader, offset):
        nonlocal values
        read = reader @ stream[:, : len(values)]
        read[:, len(seen)] += offset
        activations = read @ values
        for label, a, row in zip(labels, activations, read, strict=True):
            direct[len(names)] = eigenvalue * a * row
            names.append(label)
        values = torch.cat([values, eigenvalue * activations**2])

    stream = F.pad(stream, (0, 200))
    for stage in range(3):
        if stage:
            pool = agent.get_submodule(f"stage{stage}.pool")[0]
            stream, x = matrix(pool, x) @ stream, pool(x)
            factor = (x.square().mean() + 1e-6) ** -0.5
            stream, x = stream * factor, x * factor
        side = x.shape[-1]
        for block in (f"stage{stage}.block0", f"stage{stage}.block1"):
            written = torch.zeros_like(stream)
            for channel in range(2):
                spectrum = eigen.decompose(agent, f"{block}.gate", channel)
                for i in range(2):
                    places = [f"@{r},{c}" * (side > 1) for r in range(side) for c in range(side)]
                    reader = matrix(lambda x, f=spectrum.filters[i, None]: F.conv2d(x, f, padding=1), x)
                    rows = slice(channel * side**2, (channel + 1) * side**2)
                    written[rows, len(names) : len(names) + side**2] = torch.eye(side**2)
                    add(
                        [f"{block}/{channel}.{i}{at}" for at in places], spectrum.values[i], reader, spectrum.offsets[i]
                    )
            stream, x = stream + written, agent.get_submodule(block)(x)
    stream = stream * (x.square().mean() + 1e-6) ** -0.5
    spectrum, first = eigen.decompose(agent, "fc", weights @ agent.logits.weight), len(names)
    for i, (eigenvalue, vector, offset) in enumerate(zip(*vars(spectrum).values(), strict=True)):
        add([f"fc/{i}"], eigenvalue, vector[None], offset)
    jacobian, head = torch.zeros(len(names), len(names)).double(), torch.zeros(len(names)).double()
    for target, row in direct.items():
        jacobian[target, : len(row)] = row
    head[first:], head[len(seen)] = 1, weights @ agent.logits.bias
    gradient = head @ torch.linalg.inv(torch.eye(len(names)) - jacobian)
    return np.array(names), values * gradient, gradient[:, None] * jacobian * values


@pytest.mark.parametrize("pool", ["max", "average"])
def test_nodes_and_edges_are_those_of_the_dense_jacobian(pool):
    agent = Agent(channels=2, hidden=3, actions=3, crop=8, stride=2, bias=True, normalise=True, pool=pool)
    nn.init.normal_(agent.logits.bias)
    frame = noise()[0]
    found = eigen.circuit(agent, frame, action=1, versus=2, nodes=15)
    names, scores, edges = dense_account(agent, frame, torch.tensor([0.0, 1, -1]).double())

    torch.testing.assert_close(found.pixels[28:36, 28:36], scores[:192].view(3, 8, 8).sum(0))
    assert found.pixels.count_nonzero() <= 64 and found.base == pytest.approx(float(scores[192]))
    assert found.nodes.score.tolist() == pytest.approx([float(scores[names == name]) for name in found.nodes.node])
    inner = [(abs(float(s)), name) for s, name in zip(scores, names, strict=True) if name.startswith("stage")]
    assert {name for _, name in sorted(inner)[-15:]} == {name for name in found.nodes.node if name.startswith("stage")}
    sources = np.where(np.isin(names, [*found.nodes.node, "pixels", "biases"]), names, "remainder")
    for target in found.nodes.node:
        row = edges[names == target][0]
        expected = {str(source): float(row[sources == source].sum()) for source in set(sources)}
        assert dict.fromkeys(expected, 0) | found.inflow(target) == pytest.approx(expected, abs=1e-13)
    assert found.edges.source.str.startswith("stage").any()


def planted():
    """Red at a cell is squared into channel 1, that is squared into channel 2 a stage on, and fc squares that."""
    agent = Agent(**PATCHES, centre=False).requires_grad_(False)
    for weight in agent.parameters():
        weight.normal_(std=1e-4)
    agent.stem.weight[0, 0] = 1 / 16
    for gate, channel in ((agent.stage0.block1.gate, 1), (agent.stage1.block0.gate, 2)):
        gate.left.weight[channel, channel - 1, 1, 1] = gate.right.weight[channel, channel - 1, 1, 1] = 1
    agent.fc.left.weight[0, 9] = agent.fc.right.weight[0, 9] = 1  # channel 2, row 0, column 1
    agent.logits.weight[3, 0] = 5
    agent.logits.bias[1] = 1
    frame = torch.zeros(64, 64, 3, dtype=torch.uint8)
    frame[18:22, 34:38, 0] = 255  # row 0 and column 4 of the stem
    frame[38:42, 22:26, 1] = 255  # green, which nothing reads
    return agent, frame


def test_a_planted_circuit_is_found_and_passes_its_test():
    agent, frame = planted()
    found = eigen.circuit(agent, frame, nodes=2)
    chain = ["pixels", "stage0.block1/1.0@0,4", "stage1.block0/2.0@0,2", "fc/0", "output"]
    assert set(found.nodes.node) == set(chain[1:-1])
    strong = found.edges[found.edges.score.abs() > 0.1]
    assert set(zip(strong.source, strong.target, strict=True)) == set(pairwise(chain))
    assert strong.score.tolist() == pytest.approx([5] * 4, rel=0.03)
    for pixels in (found.pixels, found.pixels_of(chain[2])[chain[2]]):
        assert float(pixels[18:22, 34:38].sum()) == pytest.approx(5, rel=0.03)
    assert found.centre("stage0.block1.gate", (0, 4)) == (35.5, 19.5)
    tests = found.interventions
    outcomes = [tests.only, tests.only_random, tests.without, tests.without_random, found.knock_out(2)]
    assert [outcome.unchanged for outcome in outcomes] == [1, 0, 0, 1, 0]
    assert [outcome.output for outcome in outcomes] == pytest.approx([5, 0, 0, 5, 0], abs=0.15)


def test_a_knock_out_also_removes_the_node_that_stands_in():
    agent, frame = planted()
    for gate in (agent.stage0.block1.gate, agent.stage1.block0.gate):
        for half in (gate.left, gate.right):
            half.weight.masked_fill_(half.weight != 1, 0)
    frame[18:26, 30:42, 0] = 240  # five more cells under the same pools
    frame[18:22, 34:38, 0] = 255
    found = eigen.circuit(agent, frame, nodes=1)
    assert found.interventions.without.unchanged == 1 and found.knock_out(20).unchanged == 0


def test_top_frames_are_where_a_filter_fires():
    agent, frame = planted()
    others = torch.stack([frame // 2, 0 * frame, frame.roll(8, 0)])
    name = "stage0.block1/1.0@0,4"
    peaks = eigen.circuit(agent, frame, nodes=2).top_frames([name], others, count=2)[name]
    assert (peaks.indices[0].tolist(), peaks.positions[0].tolist()) == ([2, 0], [[2, 4], [0, 4]])
    assert peaks.activations[0].tolist() == pytest.approx([1, 0.25], rel=0.02)


def test_a_mean_circuit_is_the_mean_of_its_frames_and_its_test_is_an_edit_of_the_weights():
    agent = Agent(channels=2, hidden=3, actions=3, crop=8, stride=4, bias=True, normalise=True)
    frames = noise(3)
    mean = eigen.mean_circuit(agent, frames, action=0, centred=True, nodes=4)
    assert_adds_up(mean)
    each = [eigen.circuit(agent, frame, action=0, centred=True, nodes=1000) for frame in frames]
    torch.testing.assert_close(mean.pixels, torch.stack([found.pixels for found in each]).mean(0))
    scores = sum(found.nodes.groupby("filter").score.sum() for found in each) / 3
    assert mean.nodes.score.tolist() == pytest.approx(scores[mean.nodes.node].tolist())
    for (source, target), flow in mean.flows.items():
        if "/" in source and "/" in target:
            pairs = [(s.split("@")[0], t.split("@")[0], x) for found in each for (s, t), x in found.flows.items()]
            assert flow == pytest.approx(sum(x for *pair, x in pairs if pair == [source, target]) / 3)

    for (site, channel), own_nodes in mean.nodes.dropna(subset="channel").groupby(["site", "channel"]):
        agent = eigen.remove(agent, site, int(channel), own_nodes["index"].tolist())
    logits = agent(frames)[0].detach()
    assert mean.interventions.without.output == pytest.approx(float((logits[:, 0] - logits.mean(1)).mean()), rel=1e-4)


def test_an_mlps_inputs_get_their_part_of_its_quadratic_form():
    agent, x = MLP(["a", "b", "c"], actions=2, hidden=5, scale=[1, 10, 1]), torch.tensor([0.5, -0.2, 2.0])
    found = eigen.circuit(agent, x, action=1)
    scaled = torch.tensor([0.5, -2, 2, 1]).double()
    parts = scaled * (eigen.quadratic_form(agent, "fc", eigen.as_direction(agent, "fc", action=1)) @ scaled)
    torch.testing.assert_close(found.pixels, parts[:3])
    assert found.inputs(3) == pytest.approx(dict(zip("abc", parts.tolist(), strict=False)))
    assert found.base == pytest.approx(float(parts[3]))
    assert_adds_up(found)
    only = eigen.keep(agent, "fc", eigen.as_direction(agent, "fc", action=1), found.nodes["index"].tolist())(x[None])[
        0
    ].detach()
    assert len(found.nodes) == 2 and found.interventions.only.output == pytest.approx(float(only[0, 1]), rel=1e-4)


def test_each_frames_map_is_that_of_its_own_action():
    agent, frames, actions = whitened(), noise(3), ["2", "0", "2"]
    each = [eigen.circuit(agent, f, action=a, nodes=1).pixels for f, a in zip(frames, actions, strict=True)]
    torch.testing.assert_close(pixel_maps(agent, frames, actions), torch.stack(each).float(), rtol=1e-3, atol=1e-8)


def test_a_pixel_gets_its_own_part_wherever_the_network_moves_it():
    agent, frame = (
        own(prepare=lambda x: x[:, :, 3:35, 20:52].flip(3).repeat_interleave(2, 2).repeat_interleave(2, 3)),
        noise(),
    )
    pixels = frame.float().requires_grad_()
    (gradient,) = torch.autograd.grad(agent(pixels)[1].sum(), pixels)  # with only ReLUs, nothing needs holding
    found = eigen.circuit(agent, frame[0], action="value", nodes=2)
    torch.testing.assert_close(found.pixels.float(), (pixels * gradient).detach()[0].sum(dim=2))
    assert found.centre("body.0", (1, 2)) == pytest.approx((41.5, 8.5), abs=0.3)


@pytest.mark.parametrize("readout", ["flatten", "mean", "max"])
def test_the_pixels_of_an_eigenvector_add_up_to_its_activation(readout):
    agent, frames = Agent(**PATCHES, readout=readout, normalise=True).double(), noise()
    nn.init.zeros_(agent.stem.bias)
    top = eigen.decompose(agent, "fc", "value").top(3)
    maps = activation_maps(agent, "fc", top, frames[0])
    torch.testing.assert_close(maps.sum(dim=(1, 2)), top.activations(eigen.layer_input(agent, "fc", frames))[0])


def test_a_head_of_zeros_has_an_empty_circuit():
    agent = Agent(**PATCHES)
    nn.init.zeros_(agent.logits.weight)
    found = eigen.circuit(agent, noise()[0])
    assert (found.output, found.residual, len(found.nodes), len(found.edges)) == (0, 0, 0, 0)


def test_two_logits_that_are_tied_have_a_circuit_that_adds_up_to_nothing():
    agent = Agent(**PATCHES | {"channels": 4, "hidden": 4}, kernel=1, readout="max", symmetric=True)
    assert eigen.circuit(agent, noise()[0], action=0, versus=1).output == pytest.approx(0, abs=1e-15)


class Clipped(GatedConv2d):
    def forward(self, x):
        return super().forward(x).clamp(min=0)


def twice():
    gate = GatedConv2d(2, 2)
    return own(gate, gate)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Agent(**PATCHES, gate="gelu"), "gelu gate"),
        (lambda: own(nn.Tanh()), "account for"),
        (lambda: own(nn.Softmax(1)), "account for"),
        (lambda: own(prepare=lambda x: x.transpose(2, 3)), "turns, resizes or mixes"),
        (lambda: own(prepare=lambda x: F.avg_pool2d(x, 3, 1, 1)), "mixes a frame's pixels"),
        (lambda: own(prepare=lambda x: x - x.mean(dim=(2, 3), keepdim=True)), "mixes a frame's pixels"),
        (lambda: own(Clipped(2, 2)), "not the sum of its eigenfilters"),
        (twice, "more than once"),
        (lambda: own(nn.Flatten(2), GatedLinear(64, 64)), "neither a batch of vectors"),
    ],
)
def test_a_network_without_an_exact_account_is_refused(make, why):
    with pytest.raises(InputError, match=why):
        eigen.circuit(make(), noise()[0])


def test_a_hook_is_accounted_for_or_refused():
    agent, frames = Agent(**PATCHES), noise()
    with agent.hooks({"stage1.block0.gate": lambda y: 30 * y}):
        value = float(agent(frames)[1].detach())
        assert eigen.circuit(agent, frames[0], action="value").output == pytest.approx(value, rel=1e-5)
    with agent.hooks({"stage1": lambda y: y + 1}), pytest.raises(InputError, match="no exact circuit"):
        eigen.circuit(agent, frames[0])


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"action": "jump"}, "unknown action"),
        ({"action": 1, "versus": "1"}, "must differ"),
        ({"action": "value", "versus": 1}, "do not go with the value"),
        ({"nodes": 1001}, "nodes must be between"),
        ({"seed": -1}, "seed must be between"),
        ({"frame": np.zeros((64, 64, 3))}, "must be uint8"),
        ({"frame": np.zeros((2, 64, 64, 3), np.uint8)}, "must be uint8"),
        ({"frame": "maze.png"}, "array of numbers"),
    ],
)
def test_bad_questions_are_refused(options, why):
    with pytest.raises(InputError, match=why):
        eigen.circuit(Agent(**PATCHES), **{"frame": noise()[0]} | options)
