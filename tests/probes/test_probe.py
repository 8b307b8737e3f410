import gc
import weakref

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu

import bimpala
from bimpala import Agent, InputError
from bimpala.envs import ProcGen
from bimpala.nn import SITES
from bimpala.probes import Concept, Examples, Probe, activations, fit_probe, probe_sites
from bimpala.probes.ridge import RIDGES, solve, standardise_


def outputs(agent, frames, site):
    with torch.no_grad():
        return agent.run_with_cache(frames, [site])[1][site]


@pytest.mark.parametrize(("count", "features"), [(40, 7), (40, 90), (520, 530)])
def test_solve_picks_the_least_squares_fit_with_the_least_validation_error(count, features):
    x = torch.randn(count + 30, features) * torch.logspace(-1, 1, features) + 3
    mean, scale = standardise_(x[:count])
    x[count:] = (x[count:] - mean) / scale
    targets = torch.stack([x @ torch.randn(features, 2), torch.randn(len(x), 2)]).double() + 5
    weights, ridges = solve(x[:count], x[count:], targets, RIDGES)
    z = x.double().numpy()
    for y, weight, ridge in zip(targets.numpy(), weights, ridges, strict=True):
        y = y - y[:count].mean(axis=0)
        padded = np.vstack([y[:count], np.zeros((features, 2))])
        stacks = {r: np.vstack([z[:count], (count * r) ** 0.5 * np.eye(features)]) for r in RIDGES}
        fits = {r: np.linalg.lstsq(stack, padded, rcond=None)[0] for r, stack in stacks.items()}
        assert ridge == min(RIDGES, key=lambda r: np.square(z[count:] @ fits[r] - y[count:]).sum())
        np.testing.assert_allclose(weight.T, fits[ridge], atol=1e-3 * np.abs(fits[ridge]).max())


def test_standardised_features_have_one_variance_and_constant_ones_vanish():
    x = torch.randn(100, 4) * torch.tensor([1.0, 2, 3, 0]) + 1234.567
    z = x.clone()
    mean, scale = standardise_(z)
    torch.testing.assert_close(z * scale + mean, x)
    torch.testing.assert_close(z.var(dim=0, correction=0), torch.tensor([0.25, 0.25, 0.25, 0]), atol=1e-3, rtol=0)
    assert not z[:, 3].any()


def test_features_too_large_to_square_in_float32_are_standardised_like_any_others():
    x = torch.randn(100, 4)
    huge = 1e25 * x
    standardise_(x), standardise_(huge)
    torch.testing.assert_close(huge, x)


@pytest.mark.parametrize("concept", ["mouse_at", "next_move", "distance"])
def test_scores_are_those_counted_by_hand_on_the_test_levels(small, concept):
    examples = Concept(concept).examples(ProcGen(), pairs=80)
    probe, split = fit_probe(small, examples, "fc"), examples.split()
    readings, y = probe(outputs(small, split.frames[split.test], "fc")).numpy(), split.targets[split.test].numpy()
    if concept == "distance":
        expected = {"r2": 1 - np.square(readings - y).mean() / y.var()}
    else:
        guess, truth = readings > 0 if concept == "mouse_at" else readings == readings.max(1, keepdims=True), y > 0
        wins = [mannwhitneyu(r[t], r[~t])[0] / t.sum() / (~t).sum() for r, t in zip(readings.T, truth.T, strict=True)]
        expected = {
            "f1": np.mean(2 * (guess & truth).sum(0) / (guess.sum(0) + truth.sum(0))),
            "accuracy": (guess == truth).all(axis=1).mean(),
            "auroc": np.mean(wins),
        }
    assert probe.scores == pytest.approx(expected, abs=1e-5)


def test_the_test_levels_have_no_part_in_the_fit(small, cheese):
    tested = np.isin(cheese.levels, cheese.split().levels[cheese.split().test])
    frames = np.where(tested[:, None, None, None], 255 - cheese.frames, cheese.frames)
    other = Examples(frames, cheese.labels ^ tested, cheese.levels)
    first, second = (fit_probe(small, examples, "stage1.block0") for examples in (cheese, other))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.scores != second.scores


@pytest.mark.parametrize("name", ["maze", "maze_relu"])
def test_gate_outputs_give_the_cheese_away_and_shuffled_labels_do_not(name):
    examples = Concept().examples(ProcGen(), pairs=100)
    table = probe_sites(bimpala.load(name), examples, sites=["stage1.block1.gate"])
    controls = table.controls["stage1.block1.gate"]
    assert table.probes["stage1.block1.gate"].scores["f1"] > 0.95 and controls["pixels"]["f1"] > 0.95
    assert controls["shuffled"]["accuracy"] < 0.75
    assert table.split == {"train": 140, "validation": 20, "test": 40}


def test_the_untrained_control_does_not_see_the_agents_weights(small, cheese):
    for weight in small.parameters():
        weight.data.zero_()
    table = probe_sites(small, cheese, sites="stem")
    assert table.probes["stem"].scores["auroc"] == 0.5 and table.controls["stem"]["untrained"]["auroc"] > 0.95


def test_a_table_made_in_many_passes_holds_each_sites_own_probe(small, cheese, monkeypatch):
    monkeypatch.setattr(activations, "_PASS_BYTES", 2**21)
    state = torch.get_rng_state()
    table = probe_sites(small, cheese)
    assert torch.equal(state, torch.get_rng_state()) and tuple(table.probes) == SITES
    for site in ("stem", "stage0", "stage1.block0.gate", "stage2.block1", "value"):
        assert table.probes[site].site == site
        torch.testing.assert_close(table.probes[site].state_dict(), fit_probe(small, cheese, site).state_dict())


def test_each_pass_frees_its_activations_without_waiting_for_the_garbage_collector(small, cheese, monkeypatch):
    held = []

    def collect(*args):
        assert all(earlier() is None for earlier in held)
        found = activations.collect(*args)
        held.extend(map(weakref.ref, found.values()))
        return found

    monkeypatch.setattr("bimpala.probes.table.collect", collect)
    gc.disable()
    try:
        probe_sites(small, cheese, sites=["stem"])
    finally:
        gc.enable()
    assert len(held) == 2


def test_a_site_too_large_is_refused_before_it_is_collected(cheese, monkeypatch):
    monkeypatch.setattr(activations, "MAX_SITE_BYTES", 2**20)
    with pytest.raises(InputError, match="120 examples at stem would take"):
        probe_sites(Agent(channels=4), cheese)


def test_a_saved_probe_reads_the_same(small, tmp_path):
    examples = Concept("next_move").examples(ProcGen(), pairs=60)
    probe = fit_probe(small, examples, "stage2.pool")
    probe.save(tmp_path / "probe.safetensors")
    loaded, x = Probe.load(tmp_path / "probe.safetensors"), outputs(small, examples.frames, "stage2.pool")
    assert torch.equal(loaded(x), probe(x))
    assert (loaded.classes, loaded.scores, loaded.ridge) == (("down", "left", "right", "up"), probe.scores, probe.ridge)
    weight, bias = loaded.linear_map("Right")
    torch.testing.assert_close((x * weight).sum(dim=(1, 2, 3)) + bias, probe(x)[:, 2].double(), atol=1e-4, rtol=0)
    bimpala.save(small, tmp_path / "agent.safetensors")
    with pytest.raises(InputError, match="not a probe file"):
        Probe.load(tmp_path / "agent.safetensors")
