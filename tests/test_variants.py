"""Whatever its shape, an agent trains, saves, replays, decomposes, is probed, and has an exact circuit."""

import numpy as np
import pytest
import torch
from torch import nn
from training import SMALL

import bimpala
from bimpala import Agent, analyses, dual, eigen, probes
from bimpala.envs import ProcGen
from bimpala.envs.geometry import geometry_of
from bimpala.nn import GatedConv2d, Origin
from bimpala.nn.agent import Block

CHOICES = {
    "blocks": [[1], [3], [1, 1], [3, 1], [1, 2, 1], [1, 1, 1, 1]],
    "kernel": [1, 3],
    "pool": ["max", "average"],
    "bias": [False, True],
    "whiten": [False, True],
    "normalise": [False, True],
    "stride": [2, 4],
}
READOUTS = ("flatten", "mean", "max")
SMALL_MAZES = ProcGen("maze", backgrounds=False, max_size=7, four_moves=True)


def draw(seed):
    random = np.random.default_rng(seed)
    drawn = {name: values[random.integers(len(values))] for name, values in CHOICES.items()}
    drawn |= {"crop": 30, "grid": 15} if seed % 2 else {"crop": 28}
    readout = READOUTS[seed % len(READOUTS)]
    if readout != "flatten" and seed < 3:
        drawn |= {"symmetric": True, "kernel": 3, "blocks": drawn["blocks"][:2]}  # one cell alone has no left or right
    return drawn | {"readout": readout}


class Deeper(Agent):
    """It has one more block, and a forward pass of its own, with another crop."""

    def __init__(self):
        super().__init__(channels=3, hidden=4, actions=4, crop=28, stride=4, blocks=[1, 1], readout="mean")
        self.stage0.add_module("extra", Block(GatedConv2d(3, 3)))
        self.norm = nn.GroupNorm(1, 3)

    def forward(self, frames):
        x = self.stem(torch.as_tensor(frames)[:, 14:46, 18:50].permute(0, 3, 1, 2).to(self.stem.weight) / 255)
        hidden = self.fc(self.readout(self.stage1(self.norm(self.stage0(x)))))
        return self.logits(hidden), self.value(hidden)[:, 0]


@pytest.fixture(scope="module")
def examples():
    return probes.Concept("distance").examples(SMALL_MAZES, pairs=12)


def assert_analyses_are_exact(agent, examples):
    frames = examples.frames[:4]
    (logits, _), cache = agent.run_with_cache(frames)
    gates = eigen.bilinear_sites(agent)
    for gate in gates:
        assert eigen.residual(agent, gate, torch.randn(cache[gate].shape[1]), frames) < 1e-4
    torch.testing.assert_close(eigen.truncate(agent, 2)(frames)[0], logits)  # a channel has only two terms

    found = eigen.circuit(agent, frames[0], action=0, versus=1, nodes=3)
    assert found.output == pytest.approx(float((logits[0, 0] - logits[0, 1]).detach()), rel=1e-3, abs=1e-6)
    assert found.residual < 1e-9 and set(found.counts) == set(gates)
    assert sum(found.inflow("output").values()) == pytest.approx(found.output)

    table = probes.probe_sites(agent, examples, sites=["stage0"])
    probe = table.probes["stage0"]
    split = probes.decompose_probe(agent, probe, frames[:2], frames[2:])
    assert split.gate == [site for site in agent.sites if site.startswith("stage0") and site in gates][-1]
    assert split.residual < 1e-4
    assert probe.weight.equal(probes.fit_probe(agent, examples, "stage0").weight)


@pytest.mark.parametrize("seed", range(6))
def test_a_drawn_variant_is_analysed_exactly(seed, examples):
    assert_analyses_are_exact(Agent(channels=4, hidden=4, actions=4, **draw(seed)), examples)


def test_a_subclass_is_analysed_exactly(examples):
    agent = Deeper()
    assert_analyses_are_exact(agent, examples)
    assert eigen.circuit(agent, examples.frames[0], nodes=1).centre("stage0.extra.gate", (0, 1)) == (23.5, 15.5)


def test_an_action_is_no_direction_in_a_gate_that_the_heads_do_not_read_directly():
    class Rectified(Agent):
        def forward(self, frames):
            hidden = self.fc(self.readout(self.stage0(self.stem(frames.permute(0, 3, 1, 2) / 255)))).relu()
            return self.logits(hidden), self.value(hidden)[:, 0]

    agent = Rectified(channels=2, hidden=16, stride=8, blocks=[1])
    with pytest.raises(bimpala.InputError, match="no linear head reads a gate directly"):
        eigen.decompose(agent, "fc", action=0)
    assert eigen.circuit(agent, agent.usual_frames()[0], nodes=2).residual < 1e-9


@pytest.mark.parametrize("seed", range(6))
def test_a_variants_maps_lie_where_it_says(seed):
    agent = Agent(channels=4, hidden=4, actions=4, **draw(seed))
    measured = geometry_of(nn.Sequential(agent))  # which says nothing, and so is run
    assert measured.crop == agent.geometry.crop
    for line in measured.rows[1:]:
        ends = [
            first + i * step
            for first, step in (agent.geometry.centres(line.side), line[1:])
            for i in (0, line.side - 1)
        ]
        assert ends[:2] == pytest.approx(ends[2:], abs=0.6 if agent.geometry.grid else 0)  # a cell is no whole pixels


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (3, 5))])
def test_a_drawn_variant_trains_saves_and_replays(seed, train, examples):
    options = draw(seed)
    shape = [f"--model.network.{name}={value}" for name, value in options.items()]
    run = train("--total_steps=128", *shape, base=SMALL)
    agent = bimpala.load(run)
    assert options.items() <= agent.options.items()
    assert_analyses_are_exact(agent, examples)

    questions = [dual.decision(agent, examples.frames[0], site=site) for site in ("stage0.block0.gate", "fc")]
    in_a_gate, in_fc = dual.attribute(run, questions, replay=True, maps=True, top=1)
    assert in_a_gate.residual < 1e-2 and in_fc.residual < 1e-2
    for sample in (*in_a_gate.supporting, *in_a_gate.opposing):
        assert sample.where.sum() == pytest.approx(sample.score, rel=1e-3)
    has_maps = {sample.where is not None for sample in (*in_fc.supporting, *in_fc.opposing)}
    assert has_maps == {options["readout"] == "flatten"}


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("make", [Deeper, lambda: Agent(channels=4, hidden=8, actions=4, **draw(1))])
def test_every_command_takes_a_variant(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = make()
    agent.origin = Origin(SMALL_MAZES.as_task())
    play = {"levels": 2, "max_steps": 2}
    assert analyses.decompose(agent, action="up", top=1, levels=2, step=0).result.residual < 1e-4
    assert analyses.circuit(agent, nodes=2).result.residual < 1e-9
    assert analyses.explain(agent, pairs=12, remove=1, **play).result.residual < 1e-4
    study = analyses.ablate(agent, keep=[2], **play).result
    assert study.top[0].mean_steps == study.intact.mean_steps
