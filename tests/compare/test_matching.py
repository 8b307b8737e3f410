import copy

import numpy as np
import pytest
import torch

from bimpala import Agent, InputError, eigen
from bimpala.compare import match_eigenvectors


@pytest.fixture
def noise():
    return torch.randint(256, (96, 64, 64, 3), dtype=torch.uint8)


def small():
    return Agent(channels=4, hidden=8, pool="average")


@torch.no_grad()
def test_an_agent_with_shuffled_channels_matches_itself_though_its_vectors_do_not(noise):
    agent, order = small().double(), torch.tensor([1, 2, 3, 0])
    twin = copy.deepcopy(agent)
    for name, weight in twin.named_parameters():
        if name.startswith("stem"):
            weight.copy_(weight[order])
        elif name.startswith("stage"):
            weight.copy_(weight[order][:, order])
        elif name.startswith("fc"):
            weight.copy_(weight.unflatten(1, (4, 64))[:, order].flatten(1))
    torch.testing.assert_close(twin(noise), agent(noise))
    assert eigen.overlap(*(eigen.decompose(each, "fc", "up").top(3) for each in (agent, twin))).max() < 0.5

    matches = match_eigenvectors([agent, twin], noise, top=3)
    assert len(matches) == 2 * 5 * 3
    assert all(m.recurs and m.partner == m.eigenvector and m.correlation > 0.9999 for m in matches)


@torch.no_grad()
def test_a_feature_that_is_used_the_other_way_does_not_recur(noise):
    agent = small()
    contrary = copy.deepcopy(agent)
    contrary.logits.weight.neg_()
    for match in match_eigenvectors([agent, contrary], noise):
        assert match.correlation > 0.9999
        assert match.recurs == (match.direction == "value")


def test_unrelated_agents_share_nothing_and_their_correlations_are_numpys(noise):
    agents = [small(), small()]
    matches = [m for m in match_eigenvectors(agents, noise, top=2) if m.agent == 0]
    assert not any(match.recurs for match in matches)
    assert all(0.1 < match.chance < 0.5 for match in matches)

    activations = []
    for agent in agents:
        left, right = (side.weight.detach().double().numpy() for side in (agent.fc.left, agent.fc.right))
        form = left.T @ np.diag(agent.value.weight.detach().numpy()[0]) @ right
        values, vectors = np.linalg.eigh(form + form.T)
        x = agent.run_with_cache(noise, ["stage2"])[1]["stage2"].flatten(1).numpy()
        activations.append((x @ vectors[:, np.argsort(-abs(values))[:2]]).T)
    r = abs(np.corrcoef(*activations)[:2, 2:])
    best = max(r.diagonal(), r[:, ::-1].diagonal(), key=sum)
    assert [m.correlation for m in matches if m.direction == "value"] == pytest.approx(best, abs=1e-4)


def test_frames_that_never_change_match_nothing(noise):
    agent = small()
    assert {m.correlation for m in match_eigenvectors([agent, agent], noise[:1].expand(20, -1, -1, -1))} == {0}


def test_a_relu_agent_is_refused(noise):
    with pytest.raises(InputError, match="no eigenfilters"):
        match_eigenvectors([small(), Agent(gate="relu", channels=4)], noise)
