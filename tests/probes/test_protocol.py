import pytest
import torch

from bimpala import Agent, InputError
from bimpala.eigen import layer_input, quadratic_form
from bimpala.probes import decompose_probe, fit_probe
from bimpala.probes.causal import top_terms, without


def gap(agent, probe, frames, site=None):
    with torch.no_grad():
        readings = probe(agent.run_with_cache(frames)[1][site or probe.site])
    return (readings[::2] - readings[1::2]).mean().item()


@pytest.mark.parametrize("options", [{}, {"bias": True, "kernel": 5, "pool": "average"}])
@pytest.mark.parametrize("site", ["stage0.block0", "stage1.block1.gate", "stage2", "fc"])
def test_terms_and_skip_path_sum_to_the_probes_output(cheese, site, options):
    agent = Agent(channels=4, hidden=16, **options)
    probe, frames = fit_probe(agent, cheese, site), cheese.frames[:20]
    found = decompose_probe(agent, probe, frames[::2], frames[1::2])
    assert 0 < found.residual < 1e-4
    assert found.skip + found.contributions.sum().item() == pytest.approx(gap(agent, probe, frames), rel=1e-3)
    before = {"stage0.block0": "stage0.pool", "stage2": "stage2.block0"}.get(site)
    assert found.skip == (0 if before is None else pytest.approx(gap(agent, probe, frames, before), rel=1e-3))
    rebuilt = torch.einsum("j,jc,jhw->chw", found.singular_values, found.channels, found.positions)
    torch.testing.assert_close(rebuilt.flatten(), probe.linear_map()[0].flatten())
    assert (found.positions.amax(dim=(1, 2)) == found.positions.abs().amax(dim=(1, 2))).all()


def test_importance_and_variance_agree_with_dense_eigenvalues(small, cheese):
    probe = fit_probe(small, cheese, "stage1.block0")
    found = decompose_probe(small, probe, cheese.frames[:1], cheese.frames[1:2])
    weight = probe.linear_map()[0].flatten(1)
    variances = torch.linalg.eigvalsh(weight @ weight.T).flip(0)
    torch.testing.assert_close(found.explained_variance, variances / variances.sum())
    count = found.components_for_90
    assert variances[: count - 1].sum() < 0.9 * variances.sum() <= variances[:count].sum()
    dense = torch.linalg.eigvalsh(quadratic_form(small, found.gate, found.channels)) * variances.sqrt()[:, None]
    j, i = found.ranking("importance")[:10].T
    torch.testing.assert_close(found.importance[j, i], dense.flatten()[dense.abs().flatten().topk(10).indices])


def test_removing_terms_takes_their_contribution_from_the_gap_and_their_size_from_the_gate(maze, cheese):
    probe, frames = fit_probe(maze, cheese, "stage2.block0"), cheese.frames[:8]
    found = decompose_probe(maze, probe, frames[::2], frames[1::2])
    assert found.residual < 1e-4
    edited = without(maze, found, top_terms(found, 5, "contribution"))
    lost = found.contributions.flatten().topk(5).values.sum().item()
    assert gap(maze, probe, frames) - gap(edited, probe, frames) == pytest.approx(lost, rel=1e-3)
    one, x = top_terms(found, 1, "contribution"), layer_input(maze, found.gate, frames)
    change = without(maze, found, one).get_submodule(found.gate)(x) - maze.get_submodule(found.gate)(x)
    assert change.square().sum(dim=1).mean().sqrt().item() == pytest.approx(found.sizes[one].item(), rel=1e-3)


def test_the_residual_notices_a_reading_that_the_terms_do_not_give(small, cheese):
    probe = fit_probe(small, cheese, "stage1.block0")
    with small.hooks({"stage1.block0.gate": lambda x: 2 * x}):
        assert decompose_probe(small, probe, cheese.frames[:4], cheese.frames[4:8]).residual > 1e-2


def test_probes_without_a_bilinear_gate_or_of_other_weights_are_refused(small, cheese):
    relu = Agent(channels=4, hidden=16, gate="relu")
    cases = [(small, small, "stage1.pool", "no gate writes"), (relu, relu, "fc", "relu"), (small, relu, "fc", "other")]
    for agent, fitted_to, site, message in cases:
        with pytest.raises(InputError, match=message):
            decompose_probe(agent, fit_probe(fitted_to, cheese, site), cheese.frames[:1], cheese.frames[1:2])
