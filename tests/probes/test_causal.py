import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from bimpala import Agent, InputError, eigen
from bimpala.eigen import layer_input
from bimpala.envs import ProcGen
from bimpala.envs.maze import render
from bimpala.probes import Concept, causal, decompose_probe, explain, fit_probe, patch, patching, removal, steering
from bimpala.probes.verdicts import judge, paired_share

GATE, PLAIN = "stage0.block0.gate", ProcGen(backgrounds=False)
ABOVE_THE_MOUSE = Concept("cheese_at", cell=(0, 1))


def planted(channel_read):
    """Channel 0 sees yellow, and the first gate squares it into channel 1, beside filters that see the mouse.

    The mouse goes up if `channel_read` fires, and otherwise stays.
    """
    agent = Agent(channels=4, hidden=1, pool_size=7).requires_grad_(False)
    for weight in agent.parameters():
        weight.zero_()
    colours = torch.tensor([[0.0, 1, -2], [0, 0, 0], [-1, 1, 0], [-1, 0.95, 0]])
    agent.stem.weight[:, :, 1, 1], agent.stem.bias[:] = colours, colours.sum(dim=1) / 2  # black gives 0
    gate = agent.get_submodule(GATE)
    for half, sign in ((gate.left, 1), (gate.right, -1)):
        half.weight[1, 0, 1, 1], half.weight[1, 2, 1, 1] = 1, sign / 2
        half.weight[2:, 2:] = torch.randn(2, 2, 3, 3)
    for half in (agent.fc.left, agent.fc.right):
        half.weight.view(4, 8, 8)[channel_read, 7, 0] = 1
    agent.logits.bias[4], agent.logits.weight[5] = 12, 5000
    return agent


@pytest.fixture(scope="module")
def examples():
    return ABOVE_THE_MOUSE.examples(PLAIN, pairs=40)


@pytest.fixture(scope="module")
def pairs():
    return ABOVE_THE_MOUSE.contrasts(PLAIN, pairs=110)


@pytest.fixture(autouse=True)
def few_cells(monkeypatch):
    monkeypatch.setattr("bimpala.probes.scenes._CELLS", 1)


def distance(first, second):
    change = first[0].softmax(dim=1) - second[0].softmax(dim=1)
    moves = ([0, 1, 2], [3], [5], [6, 7, 8], [4, *range(9, 15)])
    return sum(change[:, actions].sum(dim=1).abs() for actions in moves).mean().item() / 2


def verdicts(result):
    return [(effect.intervention, effect.measure, effect.verdict) for effect in result.interventions]


def test_a_planted_detector_is_ranked_first_and_judged_causal(examples, pairs):
    agent = planted(channel_read=1)
    result = explain(agent, fit_probe(agent, examples, GATE), pairs[:32], k=1, max_steps=1)
    for by in ("contribution", "importance"):
        assert result.decomposition.top(1, by=by).filters[0, 0, 1, 1] > 0.999
    assert [verdict for *_, verdict in verdicts(result)] == ["carries the probe output"] + ["causal"] * 6
    solved, steered = result.interventions[2], result.interventions[-1]
    assert (solved.baseline.mean, solved.treated.mean, steered.baseline.mean, steered.treated.mean) == (1, 0, 0, 1)
    difference = result.illustration.maps["positive"][0] - result.illustration.maps["positive"][1]
    assert difference[pairs[0][0].pixels((0, 1), side=32)].max() == difference.max() > 0


def test_a_decodable_feature_that_nothing_reads_is_judged_not_used(examples, pairs):
    agent = planted(channel_read=0)
    probe = fit_probe(agent, examples, GATE)
    result = explain(agent, probe, pairs, k=1, max_steps=1, patch_sites=[GATE, "stage0.pool"])
    assert probe.scores["f1"] == 1 and result.interventions[2].treated.mean == 1
    assert verdicts(result) == [
        ("removal", "probe_output", "carries the probe output"),
        ("removal", "policy", "decodable, but not used"),
        ("removal", "solved", "decodable, but not used"),
        ("patching", "policy", "not used"),
        ("patching", "policy", "causal"),  # the skip path, which this agent does read
        ("patching", "policy", "decodable, but not used"),
        *[("steering", "reached", "decodable, but not used")] * 2,
    ]


def test_a_removal_that_leaves_the_reading_does_not_call_a_used_concept_unused(examples, pairs):
    agent = planted(channel_read=0)  # it reads the cheese from the skip path, and so does most of this probe
    probe = fit_probe(agent, examples, "stage0.block0")
    found = decompose_probe(agent, probe, *(render(mazes) for mazes in zip(*pairs[:4], strict=True)))
    found = replace(found, contributions=-found.contributions)  # so that the top term adds nothing to the gap
    reading, arrows, _ = removal(agent, probe, found, pairs[:4], k=1, max_steps=1)
    assert probe.decodable and (reading.verdict, arrows.verdict) == ("does not carry the probe output", "not used")


def test_beating_the_mean_random_set_is_not_enough_to_be_causal(examples, pairs, monkeypatch):
    agent, draw, calls = planted(channel_read=1), causal._stand_ins, itertools.count()
    # One draw in five is the top set itself, and so exactly as harmful.
    monkeypatch.setattr(causal, "_stand_ins", lambda *args: draw(*args) if next(calls) % 5 else args[1])
    probe = fit_probe(agent, examples, GATE)
    found = decompose_probe(agent, probe, *(render(mazes) for mazes in zip(*pairs[:4], strict=True)))
    for effect in removal(agent, probe, found, pairs[:10], k=1, max_steps=1)[1:]:
        assert effect.excess.low > effect.margin and effect.verdict == "a random set does as much"


def test_steering_shows_nothing_if_real_cheese_is_out_of_reach_too():
    agent, far = planted(channel_read=1), Concept("cheese_at", cell=(0, 2))
    probe, pairs = fit_probe(agent, far.examples(PLAIN, pairs=20), GATE), far.contrasts(PLAIN, pairs=56)
    effects = steering(agent, probe, pairs[:2], pairs[2:], max_steps=1)
    assert probe.decodable and [(e.effect.high < e.margin, e.verdict) for e in effects] == [(True, "inconclusive")] * 2


def test_a_removals_policy_is_that_of_the_maze_with_the_concept(maze):
    concept, env = Concept("mouse_at", cell=(7, 7)), ProcGen()
    probe, pairs = fit_probe(maze, concept.examples(env, pairs=20), "fc"), concept.contrasts(env, pairs=3)
    present, absent = (render(mazes) for mazes in zip(*pairs, strict=True))
    found = decompose_probe(maze, probe, present, absent)
    edited = eigen.remove(maze, "fc", found.channels, found.ranking()[:8, 1])
    arrows = removal(maze, probe, found, pairs, max_steps=1)[1]
    assert arrows.treated.mean == pytest.approx(distance(maze(present), edited(present)), rel=1e-2, abs=1e-6)


def test_random_removals_are_other_terms_and_change_the_gate_as_much(small, cheese):
    frames, random = cheese.frames[:2], np.random.default_rng(0)
    found = decompose_probe(small, fit_probe(small, cheese, GATE), frames[:1], frames[1:])
    top, x = causal.top_terms(found, 3, "contribution"), layer_input(small, GATE, frames)
    removed, draws = causal._Removal(small, found, top), [causal._stand_ins(found.sizes, top, random) for _ in range(4)]
    assert not all(torch.equal(draw, draws[0]) for draw in draws)
    for draw in draws:
        assert draw.sum() == 3 and not (draw & top).any()
        agents = removed.edited, removed.control(frames, random)
        ours, theirs = (agent.get_submodule(GATE)(x) - small.get_submodule(GATE)(x) for agent in agents)
        assert theirs.norm().item() == pytest.approx(ours.norm().item(), rel=1e-3)


def test_a_random_turn_keeps_the_size_at_each_position_and_favours_no_direction():
    change, random = torch.randn(2, 5, 3, 3), np.random.default_rng(0)
    turned = torch.stack([causal._turn(change, random) for _ in range(500)])
    torch.testing.assert_close(turned.norm(dim=2), change.norm(dim=1).expand(500, -1, -1, -1))
    assert turned.mean(dim=0).norm() < 0.1 * change.norm()


@torch.no_grad()
def test_patching_takes_the_masked_activations_from_the_source(small, frames):
    source, target = frames[:4], frames[4:]
    for site in ("stem", "stage1", "fc"):
        torch.testing.assert_close(patch(small, site, source, target), small(source))
    mask = torch.rand(32, 32) < 0.5
    donated, own = (small.run_with_cache(each)[1] for each in (source, target))
    x = own["stage0.pool"] + own[GATE] + mask * (donated[GATE] - own[GATE])
    expected = small.logits(small.fc(small.stage2(small.stage1(small.stage0.block1(x))).flatten(1)))
    torch.testing.assert_close(patch(small, GATE, source, target, mask=mask)[0], expected)
    with pytest.raises(InputError, match="does not fit"):
        patch(small, "fc", source, target, mask=mask)


def test_patching_measures_the_distance_between_the_twins_moves(maze):
    pairs = Concept("distance").contrasts(ProcGen(), pairs=6)
    apart = distance(*(maze(render(mazes)) for mazes in zip(*pairs, strict=True)))
    whole, idle = patching(maze, "stage1", pairs), patching(maze, "value", pairs)
    assert (whole.baseline.mean, whole.treated.mean) == pytest.approx((apart, 0), abs=1e-4)
    assert (whole.effect.mean, idle.effect.mean, idle.verdict) == (pytest.approx(apart, abs=1e-4), 0, "not used")


@pytest.mark.parametrize(
    ("shares", "verdict"),
    [
        ((90, 20, 85), "causal"),
        ((90, 90, 30), "decodable, but not used"),
        ((90, 20, 20), "no more than random"),
        ((50, 90, 50), "opposite effect"),
        ((90, 87, 90), "inconclusive"),
        ((0, 0, 0), "inconclusive"),
    ],
)
def test_verdicts_on_solving_fewer_mazes(shares, verdict):
    samples = [np.arange(100) < share for share in shares]
    assert judge(("", "", ""), *samples, rises=False, margin=0.05, decodable=True).verdict == verdict


def test_a_small_but_sure_excess_is_not_called_no_more_than_random():
    control = np.linspace(0.1, 0.2, 100)
    samples = np.zeros(100), control + np.linspace(0.004, 0.006, 100), control
    assert judge(("", "", ""), *samples, rises=True, margin=0.01, decodable=True).verdict == "little more than random"


@pytest.mark.parametrize("probabilities", [(0.02, 0.98, 0), (0.1, 0.6, 0.3), (0.01, 0.09, 0.9)])
def test_the_paired_interval_covers_the_true_change(probabilities):
    draws = np.random.default_rng(0).choice([-1.0, 0, 1], (1000, 100), p=probabilities)
    covered = [e.low <= probabilities[2] - probabilities[0] <= e.high for e in map(paired_share, draws)]
    assert 0.93 <= np.mean(covered) < 1
