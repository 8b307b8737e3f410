import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bimpala
from bimpala import Agent, InputError, eigen
from bimpala.nn import GatedConv2d, GatedLinear
from bimpala.storage.tensors import fingerprint

SITE = "stage1.block0.gate"


def own_model():
    return nn.Sequential(GatedConv2d(2, 5, 3, bias=True), nn.Flatten(), GatedLinear(45, 6, bias=True)).double()


def dense_terms(model, site, direction, x):
    """Eigenvalues and contributions [batch, term, ...] by dense eigh, in its rising order."""
    values, vectors = torch.linalg.eigh(eigen.quadratic_form(model, site, direction))
    patches = x if x.ndim == 2 else nn.functional.unfold(x, 3, padding=1).unflatten(2, x.shape[2:]).movedim(1, -1)
    patches = nn.functional.pad(patches.double(), (0, len(values) - patches.shape[-1]), value=1)
    return values, (values * (patches @ vectors) ** 2).movedim(-1, 1)


@pytest.mark.parametrize("site", ["0", "2"])
@pytest.mark.parametrize("share", [0, 0.2, 0.5, 0.9, 1])
def test_each_direction_gets_its_chosen_terms_and_nothing_else_changes(site, share):
    model = own_model()
    x = eigen.layer_input(model, site, torch.randn(4, 2, 3, 3).double())
    before = model.get_submodule(site)(x).movedim(1, -1)
    directions = torch.randn(3, before.shape[-1]).double()
    others = torch.linalg.svd(directions).Vh[3:]
    terms = eigen.decompose(model, site, directions).contributions(x).movedim((1, 2), (-2, -1))
    chosen = torch.rand(terms.shape[-2:]) < share
    for edit, staying in ((eigen.keep, chosen), (eigen.remove, ~chosen)):
        after = edit(model, site, directions, chosen).get_submodule(site)(x).movedim(1, -1)
        assert_close(after @ directions.T, (terms * staying).sum(dim=-1))
        assert_close(after @ others.T, before @ others.T)


def test_an_edited_layer_is_decomposed_and_edited_like_any_other():
    model, direction, x = own_model(), torch.randn(5).double(), torch.randn(2, 2, 3, 3).double()
    values = eigen.decompose(model, "0", direction).values
    once = eigen.remove(model, "0", direction, [0, 2])
    assert_close(eigen.decompose(once, "0", direction).values[:3], values[[1, 3, 4]])
    twice = eigen.remove(once, "0", direction, [0])
    assert_close(twice(x), eigen.remove(model, "0", direction, [0, 1, 2])(x))
    rising, terms = dense_terms(twice, "0", 3, x)
    assert_close(eigen.truncate(twice, 1)[0](x)[:, 3], terms[:, rising.abs().argmax()])


def test_rounding_in_a_float32_edit_is_not_counted_as_rank(maze):
    direction = torch.randn(32)
    models = (maze, eigen.remove(maze, SITE, direction, [0, 1, 5]), eigen.keep(maze, SITE, direction, [0, 1, 5]))
    assert [eigen.decompose(model, SITE, direction).rank for model in models] == [64, 61, 3]


def test_two_terms_a_channel_leave_the_logits_unchanged(maze, frames):
    edited = eigen.truncate(maze.double(), 2, sites=eigen.bilinear_sites(maze))
    assert not torch.allclose(edited.fc.left.weight, maze.fc.left.weight, atol=1e-3)  # it was really rebuilt
    assert_close(edited(frames), maze(frames))


@pytest.mark.parametrize("site", ["0", "2"])
@pytest.mark.parametrize("rank_by", ["size", "signed"])
def test_one_term_a_channel_is_the_top_term_of_dense_eigh(site, rank_by):
    model = own_model()
    x = eigen.layer_input(model, site, torch.randn(4, 2, 3, 3).double())
    output = eigen.truncate(model, 1, sites=site, rank_by=rank_by).get_submodule(site)(x)
    for channel in range(output.shape[1]):
        values, terms = dense_terms(model, site, channel, x)
        assert_close(output[:, channel], terms[:, (values.abs() if rank_by == "size" else values).argmax()])


def test_no_terms_switch_off_the_named_layers_only(maze, frames):
    with maze.double().hooks({SITE: torch.zeros_like, "stage2.block1.gate": torch.zeros_like}):
        expected = maze(frames)
    assert_close(eigen.truncate(maze, 0, sites=[SITE, "Stage2.Block1.Gate"])(frames), expected)


@pytest.mark.parametrize(("rank_by", "centred"), [("size", False), ("signed", False), ("size", True)])
def test_each_logit_is_its_top_terms_and_the_value_stays(rank_by, centred, frames):
    agent = Agent(channels=2, hidden=20, bias=True).double()
    nn.init.normal_(agent.logits.weight), nn.init.normal_(agent.logits.bias)
    logits, value = eigen.truncate(agent, 3, basis="actions", rank_by=rank_by, centred=centred)(frames)
    x, mean_row = eigen.layer_input(agent, "fc", frames), agent.logits.weight.mean(dim=0) * centred
    for action, row in enumerate(agent.logits.weight):
        values, terms = dense_terms(agent, "fc", row - mean_row, x)
        top = (values.abs() if rank_by == "size" else values).topk(3).indices
        assert_close(logits[:, action], terms[:, top].sum(dim=1) + agent.fc(x) @ mean_row + agent.logits.bias[action])
    assert_close(value, agent(frames)[1])


def test_the_control_keeps_k_real_terms_drawn_by_its_seed_alone():
    agent = Agent(channels=2, hidden=20).double()
    state = torch.get_rng_state()
    first, again, other = (eigen.truncate(agent, 3, basis="actions", rank_by="random", seed=s) for s in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert fingerprint(first.state_dict()) == fingerprint(again.state_dict()) != fingerprint(other.state_dict())
    kept, whole = (eigen.decompose(model, "fc", "up").values for model in (first, agent))
    distances, places = (kept[:3, None] - whole).abs().min(dim=1)
    assert distances.max() < 1e-12 and kept[3].abs() < 1e-12 and places.tolist() != [0, 1, 2]


def test_an_edited_agent_saves_and_reloads_and_the_original_is_untouched(maze, frames, tmp_path):
    weights, outputs = fingerprint(maze.state_dict()), maze(frames)
    edited = eigen.remove(eigen.truncate(maze, 1, sites="stage2.block1.gate"), SITE, torch.randn(2, 32), [0, 1])
    edited = eigen.keep(eigen.keep(edited, "fc", "up", [0]), "stage0.block0.gate", 3, [])
    bimpala.save(edited, tmp_path / "edited.safetensors")
    loaded = bimpala.load(tmp_path / "edited.safetensors")
    assert torch.equal(loaded(frames)[0], edited(frames)[0]) and not torch.allclose(loaded(frames)[0], outputs[0])
    assert (type(loaded), loaded.origin, loaded.options) == (Agent, maze.origin, maze.options)
    assert fingerprint(maze.state_dict()) == weights and torch.equal(maze(frames)[0], outputs[0])


@pytest.mark.parametrize(
    "edit", [lambda agent: eigen.truncate(agent, 1), lambda agent: eigen.keep(agent, SITE, 0, [0])]
)
def test_an_edit_made_under_hooks_has_them_only_until_their_block_ends(maze, frames, edit):
    with maze.hooks({"fc": torch.zeros_like}):
        edited = edit(maze)
        assert_close(edited(frames)[0], maze.logits.bias.expand(8, -1))
    assert torch.equal(edited(frames)[0], edit(maze)(frames)[0])


def test_an_edited_model_of_your_own_reloads_into_a_plain_one(tmp_path):
    edited, x = eigen.keep(own_model(), "0", torch.randn(5), [1]), torch.randn(2, 2, 3, 3).double()
    bimpala.save(edited, tmp_path / "own.safetensors")
    assert torch.equal(bimpala.load(tmp_path / "own.safetensors", into=own_model())(x), edited(x))
    edited[0].edit.mix.data = edited[0].edit.mix.data[:, 1:]
    bimpala.save(edited, tmp_path / "own.safetensors")
    with pytest.raises(InputError, match="does not fit"):
        bimpala.load(tmp_path / "own.safetensors", into=own_model())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda agent: eigen.remove(agent, SITE, torch.ones(2, 32), [0]), "linearly dependent"),
        (lambda agent: eigen.remove(agent, SITE, torch.zeros(32), [0]), "zero"),
        (lambda agent: eigen.keep(agent, SITE, 0, [2]), "between 0 and 1"),
        (lambda agent: eigen.keep(agent, SITE, 0, [0.5]), "list of indices"),
        (lambda agent: eigen.keep(agent, SITE, 0, [True] * 3), "mask of shape"),
        (lambda agent: eigen.truncate(agent, -1), "k must be"),
        (lambda agent: eigen.truncate(agent, 1, centred=True), "only the basis of actions"),
        (lambda agent: eigen.truncate(agent, 1, basis="actions", sites=SITE), "only fc"),
    ],
)
def test_an_impossible_edit_is_refused(maze, edit, message):
    with pytest.raises(InputError, match=message):
        edit(maze)


def test_loading_weights_into_an_edited_agent_keeps_its_parameters():
    agent, other = (eigen.truncate(bimpala.Agent(channels=2, hidden=32), 1, basis="actions") for _ in range(2))
    before = list(agent.parameters())
    agent.load_state_dict(other.state_dict())
    assert all(a is b for a, b in zip(before, agent.parameters(), strict=True))
    assert torch.equal(agent.fc.edit.filters, other.fc.edit.filters)
