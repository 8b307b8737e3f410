"""`dual.record` on plain loops."""

import copy
import io
import shutil
import signal
import sys
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

import bimpala
from bimpala import InputError, dual
from bimpala.dual.recording import sizing
from bimpala.dual.recording.columns import Batch
from bimpala.hardware.tf32 import TF32
from bimpala.ppo import PPO, Rollouts

RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(24, 4, generator=RANDOM)
ACTIONS = torch.randint(3, (24,), generator=RANDOM)
RETURNS = torch.randn(24, generator=RANDOM)
BATCHES = torch.arange(24).split([4, 9, 4, 7])
ADAM = partial(Adam, lr=0.02)
pytestmark = pytest.mark.filterwarnings("error:.*(unattributed|scores miss)")


class Policy(nn.Module):
    def __init__(self, middle=nn.Tanh, actions=3):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), middle())
        self.pi = nn.Linear(8, actions)
        self.v = nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.pi(hidden), self.v(hidden)


def losses(network, ids):
    logits, value = network(X[ids])
    return F.cross_entropy(logits, ACTIONS[ids], reduction="none") + (value[:, 0] - RETURNS[ids]) ** 2


def update(network, optimizer, ids):
    optimizer.zero_grad()
    losses(network, ids).mean().backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()


def columns(ids):
    return {
        "level": ids // 8,
        "episode": (ids // 4).tolist(),
        "action": ACTIONS[ids],
        "advantage": RETURNS[ids, None],
        "reward": 1.0,
        "colour": [("red", "=blue", "green")[i // 8] for i in ids],
        "speed": X[ids, 0].numpy(),
        "observation": X[ids],
    }


def train(folder, network, optimizer=ADAM, step=update, epochs=3, **options):
    optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer(network.parameters())
    with dual.record(network, optimizer, folder, **options) as history:
        for ids in epochs * BATCHES:
            history.batch(ids, **columns(ids))
            step(network, optimizer, ids)
    return network


def first_action(logits, value):
    return logits.softmax(1)[:, 0]


def ask(folder, network, **options):
    return dual.attribute(folder, dual.behaviour(network, X, first_action), **options)[0]


def scores(answer):
    return answer.table("sample")["score"].to_numpy()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return ask(folder, train(folder, Policy()), top=3)


@pytest.mark.parametrize(
    "optimizer",
    [partial(SGD, lr=0.1, momentum=0.5), partial(RMSprop, lr=0.005), ADAM, partial(AdamW, lr=0.02, weight_decay=1)],
    ids=["SGD", "RMSprop", "Adam", "AdamW"],
)
def test_the_whole_network_is_attributed_from_the_records_and_training_is_unchanged(tmp_path, optimizer, monkeypatch):
    monkeypatch.setattr(sizing, "SHARD_STEPS", 5)
    network = train(tmp_path, Policy(nn.ReLU), optimizer)
    unwatched = Policy(nn.ReLU)
    own = optimizer(unwatched.parameters())
    for ids in 3 * BATCHES:
        update(unwatched, own, ids)
    assert all(a.equal(b) for a, b in zip(network.parameters(), unwatched.parameters(), strict=True))
    assert not any(layer._forward_hooks for layer in network.modules())

    questions = [
        dual.behaviour(network, X, first_action),
        dual.decision(network, X[1], site="network", action=0, versus=1),
        dual.decision(network, X[1], action="value", site="value"),
    ]
    answers = dual.attribute(tmp_path, questions)
    assert answers[0].output == pytest.approx(first_action(*network(X)).mean().item(), abs=1e-6)
    assert max(answer.residual for answer in answers) < 1e-2
    assert [list(answer.totals["layer"]) for answer in answers] == [["body.0", "pi", "v"]] * 2 + [["v"]]


def test_scores_of_the_whole_network_equal_a_plain_loop_over_each_samples_gradient(tmp_path):
    def step(network, optimizer, ids):
        parameters = list(network.parameters())
        moves = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses(network, ids)]
        before = copy.deepcopy(network)
        optimizer.zero_grad()
        losses(network, ids).sum().backward()
        optimizer.step()
        for old, new in zip(before.parameters(), parameters, strict=True):
            old.data.lerp_(new.data, 0.5)
        slopes = torch.autograd.grad(before(X[:1])[0][0, 2], list(before.parameters()), materialize_grads=True)
        for sample, move in zip(ids, moves, strict=True):
            expected[sample] -= 0.002 * sum(float((a * b).sum()) for a, b in zip(move, slopes, strict=True))

    expected = np.zeros(24)
    network = train(tmp_path, Policy(), partial(SGD, lr=0.002), step)
    (answer,) = dual.attribute(tmp_path, dual.decision(network, X[:1], site="network", action=2))
    np.testing.assert_allclose(scores(answer), expected, atol=1e-3 * np.abs(expected).max())


def test_columns_come_out_by_sample_episode_and_level(plain):
    samples, episodes, levels = (plain.table(by) for by in ("sample", "episode", "level"))
    assert samples["action"].tolist() == ACTIONS.tolist() and samples["advantage"].tolist() == RETURNS.tolist()
    np.testing.assert_allclose(episodes["score"], scores(plain).reshape(6, 4).sum(1))
    np.testing.assert_allclose(levels["score"], scores(plain).reshape(3, 8).sum(1))
    assert episodes["level"].tolist() == [0, 0, 1, 1, 2, 2]
    assert list(levels) == ["level", "score", "episodes", "samples", "return", "colour", "mean_speed"]
    assert levels.iloc[1, 2:6].tolist() == [2, 8, 4.0, "=blue"]
    np.testing.assert_allclose(levels["mean_speed"], X[:, 0].view(3, 8).mean(1), rtol=1e-5)
    assert dual.average([levels, levels.drop(index=0)])["score"][0] == pytest.approx(levels["score"][0] / 2)

    assert plain.totals["level"] == pytest.approx(dict(zip(levels["level"], levels["score"], strict=True)))
    assert plain.totals["advantage"]["positive"] == pytest.approx(scores(plain)[RETURNS > 0].sum())
    best = plain.supporting[0]
    assert (best.level, best.action, best.frame.tolist()) == (best.id // 8, ACTIONS[best.id], X[best.id].tolist())


def test_without_columns_there_is_only_a_table_by_sample_and_a_network_needs_no_value(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    optimizer = ADAM(network.parameters())
    with dual.record(network, optimizer, tmp_path) as history:
        for ids in BATCHES:
            history.batch(ids.tolist())
            F.cross_entropy(network(X[ids]), ACTIONS[ids]).backward()
            optimizer.step()
            optimizer.zero_grad()
    answer = ask(tmp_path, network)
    assert answer.residual < 1e-2 and list(answer.table("sample")) == ["sample", "score"]
    assert dual.attribute(tmp_path, dual.decision(network, X[0], site="network"))[0].residual < 1e-2
    with pytest.raises(InputError, match="no `level`"):
        answer.table("level")
    with pytest.raises(InputError, match="no value"):
        dual.attribute(tmp_path, dual.decision(network, X[0], site="network", action="value"))


def test_ids_go_with_the_forward_pass_when_batches_overlap(tmp_path):
    def asked(folder, network):
        return scores(dual.attribute(folder, dual.decision(network, X[0], site="network"))[0])

    network = Policy()
    optimizer = ADAM(network.parameters())
    with dual.record(network, optimizer, tmp_path) as history:
        for ids in 3 * BATCHES:
            total = 0
            for half in ids.chunk(2):
                history.batch(half)
                total += losses(network, half).sum() / len(ids)
            optimizer.zero_grad()
            total.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
    expected = asked(tmp_path / "plain", train(tmp_path / "plain", Policy()))
    np.testing.assert_allclose(asked(tmp_path, network), expected, atol=1e-4 * np.abs(expected).max())


def with_a_closure(network, optimizer, ids):
    def closure():
        optimizer.zero_grad()
        losses(network, ids).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)

    optimizer.step(closure)


def after_a_discarded_pass(network, optimizer, ids):
    (losses(network, ids).sum() * 9).backward()
    update(network, optimizer, ids)


def beside_a_saliency_and_a_copy(network, optimizer, ids):
    x = X[:2].clone().requires_grad_()
    torch.autograd.grad(network(x)[0].sum(), x)
    twin = copy.deepcopy(network)
    optimizer.zero_grad()
    (losses(network, ids).mean() + losses(twin, ids).sum()).backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()


def before_an_actors_loss_that_passes_through_it(network, optimizer, ids):
    update(network, optimizer, ids)
    network(X[:3])[1].mean().backward()


def under_the_newer_tf32_api(network, optimizer, ids):
    with TF32().applied():
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        update(network, optimizer, ids)


@pytest.mark.parametrize(
    "step",
    [
        with_a_closure,
        after_a_discarded_pass,
        before_an_actors_loss_that_passes_through_it,
        beside_a_saliency_and_a_copy,
        under_the_newer_tf32_api,
    ],
)
def test_a_habit_that_changes_no_weight_changes_no_score(tmp_path, plain, step):
    np.testing.assert_allclose(scores(ask(tmp_path, train(tmp_path, Policy(), step=step))), scores(plain), atol=1e-6)


def test_changes_that_are_no_samples_are_followed_through_the_whole_network(tmp_path):
    def step(network, optimizer, ids):
        optimizer.zero_grad()
        (losses(network, ids).mean() + network.pi.weight.square().sum()).backward()
        optimizer.step()
        network.body[0].weight.data.clamp_(-0.3, 0.3)

    with pytest.warns(UserWarning, match="unattributed|no sample's"):
        answer = ask(tmp_path, train(tmp_path, Policy(), step=step))
    assert answer.residual < 1e-2 and abs(answer.unattributed) > 1e-3 and len(answer.causes) == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_bias_before_batchnorm_moves_on_noise_which_is_no_samples(tmp_path, seed):
    network = Policy(partial(nn.BatchNorm1d, 8))
    torch.manual_seed(seed)
    network.body[0].reset_parameters()
    first = network.body[0].bias.detach().clone()
    with pytest.warns(UserWarning, match="rounding noise"):
        train(tmp_path, network, epochs=10)
        (answer,) = dual.attribute(tmp_path, dual.layer_output(network, "body.0", X[:1], 0))
    assert answer.unattributed == pytest.approx((network.body[0].bias - first)[0].item(), rel=1e-3)
    assert answer.residual < 1e-4 and len(answer.causes) == 1


def test_a_history_without_a_step_says_so(tmp_path):
    with pytest.raises(InputError, match="no optimiser step was saved"):
        ask(tmp_path, train(tmp_path, Policy(), epochs=0))


def terminate():
    assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL  # or the tests would end here
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("stop", [partial(signal.default_int_handler, signal.SIGINT, None), terminate])
def test_ctrl_c_or_sigterm_leaves_every_finished_step(tmp_path, request, stop):
    def step(network, optimizer, ids):
        losses(network, ids).mean().backward()
        if 23 in ids:
            stop()
        update(network, optimizer, ids)

    request.addfinalizer(partial(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_DFL)))
    network = Policy()
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        train(tmp_path, network, step=step)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    answer = ask(tmp_path, network)
    assert (answer.coverage.last, answer.samples) == (3, 17) and answer.residual < 1e-2


def test_a_killed_loop_opens_at_its_last_saved_step_and_goes_on_from_there(tmp_path, monkeypatch):
    def step(network, optimizer, ids):
        update(network, optimizer, ids)
        if optimizer.state[network.pi.bias]["step"] == 11:  # what is on disk now is what a kill would leave
            shutil.copytree(tmp_path / "whole", killed)

    monkeypatch.setattr(sizing, "SHARD_STEPS", 4)
    killed = tmp_path / "killed"
    train(tmp_path / "whole", Policy(), step=step)
    network = bimpala.load(killed, into=Policy())
    answer = ask(killed, network)
    assert answer.coverage.last == 8 and answer.residual < 1e-2

    with pytest.raises(InputError, match="resume=True"):
        train(killed, network)
    with pytest.raises(InputError, match=r"bimpala\.load"):
        train(killed, train(tmp_path / "other", Policy(), SGD, epochs=1), resume=True)
    answer = ask(killed, train(killed, network, epochs=1, resume=True))
    assert (answer.coverage.first, answer.coverage.last) == (0, 12) and answer.residual < 1e-2


def test_a_resume_from_earlier_weights_sets_the_later_steps_aside(tmp_path):
    network = train(tmp_path, Policy(), epochs=1)
    earlier = copy.deepcopy(network)
    train(tmp_path, network, epochs=2, resume=True)
    train(tmp_path, earlier, partial(SGD, lr=0.1), epochs=1, resume=True)
    assert ask(tmp_path, earlier).coverage.last == 8
    aside = ask(tmp_path / "abandoned-0", bimpala.load(tmp_path / "abandoned-0", into=Policy()))
    assert (aside.coverage.first, aside.coverage.last) == (4, 12)
    assert aside.output == pytest.approx(first_action(*network(X)).mean().item(), abs=1e-6)


def test_a_kill_between_the_first_shard_and_its_network_leaves_a_run_that_resumes(tmp_path):
    def step(network, optimizer, ids):
        shutil.copy(tmp_path / "agent.safetensors", tmp_path / "first")
        update(network, optimizer, ids)

    train(tmp_path, Policy(), step=step, epochs=1)
    (tmp_path / "first").replace(tmp_path / "agent.safetensors")
    network = train(tmp_path, bimpala.load(tmp_path, into=Policy()), epochs=1, resume=True)
    assert ask(tmp_path, network).residual < 1e-2


def test_a_resume_with_another_optimisers_momentum_still_adds_up(tmp_path):
    network = train(tmp_path, Policy(), epochs=1)
    optimizer = ADAM(network.parameters())
    weights = copy.deepcopy(network.state_dict())
    update(network, optimizer, BATCHES[0])
    network.load_state_dict(weights)
    with pytest.warns(UserWarning, match="momentum"):
        answer = ask(tmp_path, train(tmp_path, network, optimizer, epochs=1, resume=True))
    assert answer.residual < 1e-2 and abs(answer.unattributed) > 1e-4


@pytest.mark.filterwarnings("ignore:.*(unattributed|no sample's)")
def test_wherever_ctrl_c_lands_the_finished_steps_open(tmp_path, monkeypatch):
    def calls_until(folder, limit):
        """Trains five steps and saves. The fifth step closes a shard."""
        calls = []

        def count(frame, event, _):
            if event == "call" and ("dual" in frame.f_code.co_filename or "optim" in frame.f_code.co_filename):
                calls.append(frame)
                if len(calls) == limit:
                    raise KeyboardInterrupt

        network = nn.Sequential(nn.Linear(4, 3))
        optimizer = ADAM(network.parameters())
        with suppress(KeyboardInterrupt), torch.enable_grad(), dual.record(network, optimizer, folder) as history:
            for step in range(5):
                sys.setprofile(count if step == 4 else None)
                history.batch(BATCHES[0] + 4 * step)
                optimizer.zero_grad()
                network(X[:4]).square().mean().backward()
                optimizer.step()
            sys.setprofile(None)
        return len(calls)

    monkeypatch.setattr(sizing, "SHARD_STEPS", 5)
    calls = calls_until(tmp_path / "whole", 0)
    for limit in range(1, calls, calls // 24):
        folder = tmp_path / str(limit)
        calls_until(folder, limit)
        network = bimpala.load(folder, into=nn.Sequential(nn.Linear(4, 3)))
        (answer,) = dual.attribute(folder, dual.layer_output(network, "0", X[:1], 0))
        assert answer.coverage.last in (4, 5) and answer.samples == 4 * answer.coverage.last
        assert answer.residual < 1e-3


def test_past_its_budget_a_loop_stops_with_every_step_and_resumes_with_a_larger_one(tmp_path):
    network = Policy()
    with pytest.raises(InputError, match="larger `budget`"):
        train(tmp_path, network, budget=20_000)
    stopped = ask(tmp_path, network).coverage
    assert stopped.first == 0 < stopped.last < 12
    resumed = ask(tmp_path, train(tmp_path, network, epochs=1, resume=True)).coverage
    assert (resumed.first, resumed.last) == (0, stopped.last + 4)

    with pytest.raises(InputError, match="would take about"):
        train(tmp_path / "long", Policy(), budget=20_000, steps=1000)
    network = train(tmp_path / "long", Policy(), budget=20_000, steps=1000, drop_oldest=True)
    assert sum(file.stat().st_size for file in tmp_path.glob("long/history/records/rank0/0*")) <= 20_000
    answer = ask(tmp_path / "long", network)
    assert 0 < answer.coverage.first < answer.coverage.last == 12 and answer.residual < 1e-2


def test_saving_again_rewrites_no_part_of_the_history_and_a_long_text_is_stored_once(tmp_path):
    def files():
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob("history/records/rank0/*")}

    network = Policy()
    optimizer = ADAM(network.parameters())
    notes = ["x" * 100_000] + 23 * ["short"]
    with dual.record(network, optimizer, tmp_path) as history:
        for _ in range(2):
            before = files()
            history.batch(np.arange(24), note=notes)
            update(network, optimizer, torch.arange(24))
            history.save()
            assert before.items() < files().items()
    assert Batch.of(np.arange(24), {"note": notes}).nbytes < 1000
    assert max(file.stat().st_size for file in files()) < 120_000
    assert ask(tmp_path, network).table("sample")["note"].tolist() == notes


def test_copies_and_pickles_of_a_recorded_network_hold_nothing_of_the_recorder(tmp_path, plain):
    def step(network, optimizer, ids):
        torch.save(network, saved := io.BytesIO())
        assert b"bimpala" not in saved.getvalue()
        assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in copy.deepcopy(network).modules())
        update(network, optimizer, ids)

    network = train(tmp_path, Policy(), step=step)
    assert [set(vars(layer)) for layer in network.modules()] == [set(vars(layer)) for layer in Policy().modules()]
    np.testing.assert_allclose(scores(ask(tmp_path, network)), scores(plain), atol=1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_a_grad_scaler_skips_gives_its_samples_no_credit(tmp_path, fused):
    def step(network, optimizer, ids):
        optimizer.zero_grad()
        scaler.scale(losses(network, ids).mean() * (torch.inf if 4 in ids else 1)).backward()
        scaler.step(optimizer)
        scaler.update()

    scaler = torch.amp.GradScaler("cpu")
    answer = ask(tmp_path, train(tmp_path, Policy(), partial(ADAM, fused=fused), step))
    assert answer.residual < 1e-2 and answer.unattributed == 0
    assert answer.table("sample")["sample"].tolist() == [*range(4), *range(13, 24)]


@pytest.mark.parametrize("column", ["episode", "colour", "observation", "reward"])
@pytest.mark.parametrize("resumed", [False, True])
def test_an_id_that_names_two_samples_is_refused(tmp_path, column, resumed):
    network = train(tmp_path, Policy(), epochs=resumed)
    ids = BATCHES[0]
    with dual.record(network, ADAM(network.parameters()), tmp_path, resume=True) as history:
        if not resumed:
            history.batch(ids, **columns(ids))
            history.batch(ids, **columns(ids) | {"advantage": 0.5})
        with pytest.raises(InputError, match=f"id 0 has come before with another `{column}`"):
            history.batch(ids, **columns(ids) | {column: (columns(ids + 8) | {"reward": 0.5})[column]})
        history.batch(ids + 24, **columns(ids + 8))


class Arranged(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        self.arrange = arrange
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        return self.layer(self.arrange(x))


def steps_of(x, axis):
    return torch.stack([x + t for t in range(4)], axis)


@pytest.mark.parametrize(
    ("arrange", "call", "size", "refusal"),
    [
        (partial(steps_of, axis=1), "__call__", 4, None),
        (lambda x: x - x.mean(0) + torch.randn_like(x), "__call__", 4, None),
        (partial(steps_of, axis=0), "__call__", 4, "first axis"),
        (lambda x: x.flip(0), "__call__", 4, "in their order"),
        (partial(steps_of, axis=1), "forward", 4, "a batch of another size"),
        (partial(steps_of, axis=1), "forward", 5, None),
    ],
)
def test_the_rows_of_a_layers_input_are_tested_to_be_the_samples(tmp_path, arrange, call, size, refusal):
    network = Arranged(arrange)
    optimizer = ADAM(network.parameters())
    outcome = pytest.raises(InputError, match=refusal) if refusal else nullcontext()
    with outcome, dual.record(network, optimizer, tmp_path) as history:
        history.batch(np.arange(size))
        getattr(network, call)(X[:size]).sum().backward()
        random = torch.get_rng_state()
        optimizer.step()
        assert random.equal(torch.get_rng_state()) and network.training


def test_chosen_layers_answer_alone_and_another_optimisers_are_left_out(tmp_path):
    network = Policy()
    train(tmp_path, network, ADAM(network.pi.parameters()))
    assert dual.attribute(tmp_path, dual.behaviour(network, X, first_action, site="logits"))[0].residual < 1e-2
    with pytest.raises(InputError, match=r"body\.0 was not recorded \(only pi\): ask with one of those"):
        ask(tmp_path, network)


@pytest.mark.parametrize(
    ("ids", "given", "cause"),
    [
        ([0.5, 1], {}, "whole numbers"),
        ([[0], [1]], {}, "vector"),
        ([0, 1], {"level": [1, 2, 3]}, r"`level` has shape \[3\] for a batch of 2"),
        ([0, 1], {"level": [None, 1]}, "numbers, booleans or text"),
        ([0, 1], {"level": [[1], [2, 3]]}, "cannot be made into an array"),
        ([0, 1], {"score": 1}, "another name"),
        ([0, 1], {"level": "a"}, "the same columns"),
        ([0, 1, 2], {"level": 0}, r"shape \[2, 4\] for a batch of 3"),
    ],
)
def test_a_bad_batch_is_refused(tmp_path, ids, given, cause):
    network = Policy()
    optimizer = ADAM(network.parameters())
    with pytest.raises(InputError, match=cause), dual.record(network, optimizer, tmp_path) as history:
        history.batch([0, 1], level=0)
        history.batch(ids, **given)
        update(network, optimizer, [0, 1])
    train(tmp_path, Policy(), epochs=1)  # the folder is still free


def test_a_step_without_a_batch_and_other_misuses_are_refused(tmp_path):
    network = Policy()
    optimizer = ADAM(network.parameters())
    with (
        pytest.raises(InputError, match=r"step 1 .* history\.batch"),
        dual.record(network, optimizer, tmp_path) as history,
    ):
        history.batch([0, 1])
        for _ in range(2):
            update(network, optimizer, [0, 1])
    with pytest.raises(InputError, match="outside the block"):
        history.batch([0])
    with dual.record(network, optimizer, tmp_path / "busy"), pytest.raises(InputError, match="in use"):
        train(tmp_path / "busy", Policy())
    with pytest.raises(InputError, match="Adagrad"):
        dual.record(network, torch.optim.Adagrad(network.parameters()), tmp_path)
    with pytest.raises(InputError, match="nothing to record"):
        dual.record(Policy(), optimizer, tmp_path)


def test_a_layer_that_stops_being_linear_is_refused_and_the_steps_before_open(tmp_path, monkeypatch):
    def step(network, optimizer, ids):
        update(network, optimizer, ids)
        if optimizer.state[network.pi.bias]["step"] == 6:
            network.pi.register_forward_hook(lambda _, __, output: 2 * output, prepend=True)

    monkeypatch.setattr(sizing, "SHARD_STEPS", 4)
    with pytest.raises(InputError, match="pi at optimiser step 6 is not W·x"):
        train(tmp_path, Policy(), step=step)
    with pytest.warns(UserWarning, match="steps that the recorder refused"):
        answer = ask(tmp_path, bimpala.load(tmp_path, into=Policy()))
    assert answer.coverage.last == 6 and answer.residual < 1e-2


def test_the_lightning_recorder_knows_a_wrapped_networks_head_and_its_tape_replays(tmp_path):
    network = bimpala.wrap(Policy(actions=2), example=X)
    data = Rollouts(bimpala.envs.Gymnasium(), num_envs=2, rollout_steps=4, minibatch_size=8, passes=1)
    callbacks = [dual.Recorder(["logits"]), dual.Tape()]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(default_root_dir=tmp_path, max_epochs=2, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(PPO(network), data)
    question = dual.decision(network, X[0], action=0)
    recorded, replayed = (dual.attribute(tmp_path, question, replay=replay)[0] for replay in (False, True))
    assert list(recorded.totals["layer"]) == ["pi"]
    np.testing.assert_allclose(scores(recorded), scores(replayed), atol=1e-6)


@pytest.mark.parametrize("sample", ["loop", "loop3"])
def test_a_stored_history_keeps_its_answer_and_its_columns(sample):
    folder = Path(__file__).parent.parent / "stored" / sample
    answer = ask(folder, bimpala.load(folder, into=Policy()))
    levels = answer.table("level")
    assert levels["colour"].tolist() == ["red", "=blue", "green"]
    assert levels["score"].tolist() == pytest.approx([-0.032845, -0.023206, -0.0068769], rel=1e-3)
    assert answer.supporting[0].frame.shape == (4,)
