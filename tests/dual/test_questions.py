"""An answer is about the network's own output, or its label says what else it is about."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bimpala
from bimpala import InputError, dual
from bimpala.dual.core.history import Record
from bimpala.dual.recording.history import Recorded
from bimpala.viz.observations import picture

X = torch.randn(6, 2, generator=torch.Generator().manual_seed(0))


def trained(network, folder, frames=X, **options):
    optimizer = torch.optim.SGD(network.parameters(), 0.05)
    with dual.record(network, optimizer, folder, **options) as history:
        for _ in range(6):
            history.batch(np.arange(len(frames)))
            optimizer.zero_grad()
            (network(frames)[:, 0] - 3).square().mean().backward()
            optimizer.step()
    return network.eval()


def value(question):
    return question.value(question.weights).tolist()


class States(nn.Module):
    """Takes a state as its number, or as a one-hot vector."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(F.one_hot(x.long(), 4).float() if x.ndim == 1 else x.float())


@pytest.mark.parametrize(
    ("given", "states"), [(torch.arange(4), [0, 1, 2, 3]), (np.int64(2), [2]), (np.eye(4, dtype=int)[1], [1])]
)
def test_the_network_tells_a_batch_of_states_from_one_vector(given, states):
    network = States()
    expected = network(torch.tensor(states))[:, 0].tolist()
    assert value(dual.decision(network, given, action=0)) == pytest.approx(expected, abs=1e-6)


def test_one_grid_of_real_numbers_is_one_query():
    network = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    assert value(dual.decision(network, X, action=1)) == pytest.approx([network(X[None])[0, 1].item()], abs=1e-6)


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.advantage = nn.Linear(2, 3)
        self.state = nn.Linear(2, 1)

    def forward(self, x):
        advantages = self.advantage(x)
        return self.state(x) + advantages - advantages.mean(1, keepdim=True)


def test_a_head_that_is_only_a_part_of_the_logit_is_named():
    network = Dueling()
    logits = network(X[:1])[0]
    part = dual.decision(network, X[:1], action=0, site="advantage")
    assert part.labels == ["advantage along the logit of 0"]
    assert value(part) == pytest.approx([(logits[0] - network.state(X[0])).item()], abs=1e-6)
    whole = dual.decision(network, X[:1], action=0, site="network")
    assert value(whole) == pytest.approx([logits[0].item()], abs=1e-6)


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.8)
        return x - self.mean


@pytest.mark.filterwarnings("ignore:.*is no sample's")
def test_what_running_statistics_did_is_unattributed(tmp_path, monkeypatch):
    network = nn.Sequential(Centres(), nn.Linear(2, 2))
    first = copy.deepcopy(network).eval()
    frames = X + 5
    trained(network, tmp_path, frames)
    questions = [
        dual.decision(network, frames[:1], action=0, site="network"),
        dual.behaviour(network, frames[:1], lambda logits, _: logits[:, 0]),
    ]
    for answer in dual.attribute(tmp_path, questions):
        assert answer.base == pytest.approx(first(frames)[0, 0].item(), abs=1e-5)
        assert answer.unattributed == pytest.approx(-(first[1].weight[0] @ network[0].mean).item(), abs=1e-5)
        assert answer.residual < 1e-4 and "0.mean" in answer.causes[0]

    monkeypatch.setattr(Recorded, "initial", lambda _: None)  # as in a history that did not keep them
    assert dual.attribute(tmp_path, questions[0])[0].label.endswith("with the final values of its buffers")


def test_scores_that_miss_their_sum_are_refused_and_rounded_ones_are_not(tmp_path, monkeypatch):
    network = trained(nn.Sequential(nn.Linear(2, 2)), tmp_path, dtype="bfloat16")
    question = dual.decision(network, X[:1], action=0)
    assert 1e-6 < dual.attribute(tmp_path, question)[0].residual < 1e-2
    honest = Record.float
    monkeypatch.setattr(Record, "float", lambda own, *to: honest(own._replace(errors=1.03 * own.errors), *to))
    with pytest.raises(InputError, match=r"add up to .* but it changed by"):
        dual.attribute(tmp_path, question)


def test_long_steps_across_the_kinks_of_a_relu_add_up_for_each_query_alone(tmp_path):
    network = trained(nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)), tmp_path, 2 * X)
    together, alone = (dual.decision(network, frames, action=0, site="network") for frames in (X, X[:1]))
    *answers, single = dual.attribute(tmp_path, [together, alone])
    assert max(answer.residual for answer in answers) < 1e-2
    assert single.attributed == pytest.approx(answers[0].attributed, rel=1e-5)
    together.halvings = 0
    assert max(answer.residual for answer in dual.attribute(tmp_path, together)) > 1e-2


def test_a_layer_of_a_model_without_forward_is_refused():
    with pytest.raises(InputError, match="no `forward`"):
        dual.layer_output(nn.ModuleDict({"actor": nn.Linear(2, 2)}), "actor", X, 0)


def test_a_number_means_the_same_as_its_text():
    agent = bimpala.nn.MLP(2, actions=3)
    for one in (1, "1"):
        assert value(dual.decision(agent, X[0], action=one)) == pytest.approx([agent(X)[0][0, 1].item()], abs=1e-6)
        assert dual.layer_output(agent, "fc", X[:1], one).labels == ["output 1 of fc"]
        with pytest.raises(InputError, match="channel=1"):
            dual.eigenvalue(agent, "fc", one)
    for named in ({"action": 1}, {"action": "1"}, {"channel": 1}):
        expected = bimpala.eigen.decompose(agent, "fc", **named).values[0].item()
        assert value(dual.eigenvalue(agent, "fc", **named)) == pytest.approx([expected])
    with pytest.raises(InputError, match=r"use dual\.decision"):
        dual.layer_output(agent, "fc", X, "left")


def test_states_that_are_numbers_have_pictures_of_their_own():
    assert picture(np.int64(3)).shape == (64, 64, 3) and not np.array_equal(picture(np.int64(3)), picture(np.int64(4)))
