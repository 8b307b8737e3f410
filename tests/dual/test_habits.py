"""Ordinary ways to train. Each gives the right scores, or names what is no sample's, or is refused at once."""

import copy
import shutil
import tempfile
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning import Callback, LightningModule, Trainer
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, prune
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CyclicLR, StepLR
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import bimpala
from bimpala import InputError, dual
from bimpala.dual.recording import sizing

RANDOM = torch.Generator().manual_seed(0)
X, Y = torch.randn(24, 4, generator=RANDOM), torch.randn(24, 2, generator=RANDOM)
BATCHES = [{"x": X[ids], "y": Y[ids], "id": ids} for ids in torch.arange(24).split(4)]
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


class Plain(LightningModule):
    optimizer, scheduler, cause = partial(Adam, lr=0.02), None, None

    def __init__(self, width=8, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.out = nn.Linear(4, width, bias=bias), nn.Linear(width, 2)

    def forward(self, x):
        return self.out(self.hidden(x.to(self.dtype)).tanh())

    def loss(self, x, y):
        return F.mse_loss(self(x), y.to(self.dtype))

    def training_step(self, batch):
        return self.loss(batch["x"], batch["y"])

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        schedulers = [{"scheduler": self.scheduler(optimizer), "interval": "step"}] if self.scheduler else []
        return [optimizer], schedulers

    def fit(self, trainer):
        trainer.fit(self, DataLoader(BATCHES, batch_size=None))


class FitTwice(Plain):
    def fit(self, trainer):
        super().fit(trainer)
        trainer.fit_loop.max_epochs += 1
        super().fit(trainer)


class InputGradient(Plain):
    def training_step(self, batch):
        x = batch["x"].clone().requires_grad_()
        torch.autograd.grad(self.loss(x, batch["y"]), x)
        return super().training_step(batch)


class SaliencyOfOne(Plain):
    def training_step(self, batch):
        x = batch["x"][:1].clone().requires_grad_()
        torch.autograd.grad(self(x).sum(), x)
        return super().training_step(batch)


class LogsWeightGradients(Plain):
    def training_step(self, batch):
        torch.autograd.grad(super().training_step(batch), self.hidden.weight)
        return super().training_step(batch)


class KeepsLoss(Plain):
    def training_step(self, batch):
        self.kept = [super().training_step(batch)]
        return self.kept[0]


class Compiled(Plain):
    def fit(self, trainer):
        trainer.fit(torch.compile(self, backend="aot_eager"), DataLoader(BATCHES, batch_size=None))


class Checkpointed(Plain):
    def loss(self, x, y):
        return F.mse_loss(checkpoint(self, x.clone().requires_grad_(), use_reentrant=True), y.to(self.dtype))


class ByKeyword(Plain):
    def forward(self, x):
        return self.out(self.hidden(input=x.to(self.dtype)).tanh())


class ClipsByHand(Plain):
    def on_after_backward(self):
        clip_grad_norm_(self.parameters(), 0.05)


class ScalesInAHook(Plain):
    def on_fit_start(self):
        self.hidden.weight.register_hook(lambda gradient: 0.1 * gradient)


class Skips(Plain):
    def training_step(self, batch):
        return None if 8 in batch["id"] else super().training_step(batch)


class ZeroesNaN(Plain):
    def training_step(self, batch):
        return self.loss(batch["x"] * (torch.nan if 8 in batch["id"] else 1), batch["y"])

    def on_after_backward(self):
        if not self.hidden.weight.grad.isfinite().all():
            self.zero_grad(set_to_none=bool(self.current_epoch % 2))


class Unfreezes(Plain):
    def on_train_epoch_start(self):
        self.hidden.requires_grad_(self.current_epoch > 0)


class ResetsOptimiser(Plain):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].state.clear()


class Penalty(Plain):
    cause = "a penalty"

    def training_step(self, batch):
        loss = super().training_step(batch)
        return loss and loss + 0.1 * (self.global_step > 4) * self.hidden.weight.square().sum()


class GradientPenalty(Plain):
    cause = "a penalty"

    def training_step(self, batch):
        x = batch["x"].clone().requires_grad_()
        loss = self.loss(x, batch["y"])
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


class Noise(Plain):
    cause = "noise"

    def on_before_optimizer_step(self, _):
        for weight in self.parameters():
            weight.grad += 0.1 * torch.randn_like(weight)


class Clamps(Plain):
    cause = "clamping"

    def on_train_batch_end(self, *_):
        self.hidden.weight.data.clamp_(-0.2, 0.2)


class HalvesMomentum(Plain):
    cause = "momentum"

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].state[self.hidden.weight]["exp_avg"] /= 2


class AveragesAtTheEnd(Plain):
    cause = "averaging"

    def on_train_end(self):
        self.hidden.weight.data.lerp_(Plain(*self.hidden.weight.shape[:1]).hidden.weight.data.to(self.dtype), 0.5)


class Scaled(Plain):
    def __init__(self):
        super().__init__()
        self.hidden.forward = lambda x: F.linear(x, 0.25 * self.hidden.weight, self.hidden.bias)


class HookedOutput(Plain):
    def __init__(self):
        super().__init__()
        self.hidden.register_forward_hook(lambda _, __, y: 2 * y)


class ClipsByValue(Plain):
    def on_after_backward(self):
        clip_grad_value_(self.parameters(), 0.01)


class Masks(Plain):
    def on_fit_start(self):
        self.hidden.weight.register_hook(torch.triu)


class Sequences(Plain):
    """Four samples of four steps each, so that the shape does not tell which axis is which."""

    axis = 1

    def forward(self, x):
        return self.out(self.hidden(torch.stack([x * t for t in range(4)], self.axis).to(self.dtype)).mean(self.axis))


class TimeFirst(Sequences):
    axis = 0


class Reorders(Plain):
    def training_step(self, batch):
        return self.loss(batch["x"].flip(0), batch["y"].flip(0))


def train(folder, model, *callbacks, **options):
    options = {"max_epochs": 3, "precision": "64-true"} | options
    callbacks = [dual.Recorder(["hidden"]), *callbacks]
    model.fit(Trainer(default_root_dir=folder, accelerator="cpu", callbacks=callbacks, **QUIET, **options))
    return dual.attribute(folder, dual.layer_output(model, "hidden", X[:1].to(model.dtype), 0), top=24)[0]


def scores(answer):
    return {sample.id: sample.score for sample in answer.attended}


def assert_sums_to_the_truth(answer, model, first):
    with torch.no_grad():
        output, base = (each.hidden(X[:1].to(each.dtype))[0, 0].item() for each in (model, first))
    size = abs(base) + sum(map(abs, scores(answer).values())) + abs(answer.unattributed)
    assert answer.output == pytest.approx(output, abs=1e-6)
    assert abs(answer.base + answer.attributed + answer.unattributed - output) < 1e-5 * size
    assert answer.base == pytest.approx(base, abs=1e-6) or getattr(model.optimizer, "func", None) is AdamW


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), Plain())


@pytest.mark.filterwarnings("error:.*(unattributed|scores miss)")
@pytest.mark.parametrize(
    "habit",
    [
        InputGradient,
        LogsWeightGradients,
        KeepsLoss,
        pytest.param(Compiled, marks=pytest.mark.slow),
        Checkpointed,
        ByKeyword,
    ],
)
def test_a_habit_that_changes_no_weight_changes_no_score(tmp_path, plain, habit):
    assert scores(train(tmp_path, habit())) == pytest.approx(scores(plain), rel=1e-4)


@pytest.mark.filterwarnings("error:.*(unattributed|scores miss)")
@pytest.mark.parametrize("habit", [FitTwice, ClipsByHand, ScalesInAHook, Skips, ZeroesNaN, Unfreezes, ResetsOptimiser])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_factors_skips_and_fresh_optimisers_are_the_samples_doing(tmp_path, habit, accumulate):
    answer = train(tmp_path, model := habit(), accumulate_grad_batches=accumulate, precision="32-true")
    assert_sums_to_the_truth(answer, model, Plain())
    assert (answer.unattributed, answer.causes, 8 in scores(answer)) == (0, (), habit not in (Skips, ZeroesNaN))


def test_clipping_by_hand_gives_the_scores_of_lightnings_clipping(tmp_path):
    by_hand, usual = train(tmp_path / "a", ClipsByHand()), train(tmp_path / "b", Plain(), gradient_clip_val=0.05)
    assert scores(by_hand) == pytest.approx(scores(usual), rel=1e-4)


@pytest.mark.parametrize("habit", [Penalty, GradientPenalty, Noise, Clamps, HalvesMomentum, AveragesAtTheEnd])
def test_a_change_that_is_no_samples_is_named(tmp_path, habit):
    with pytest.warns(UserWarning, match=f"hidden, at optimiser step .*{habit.cause}"):
        answer = train(tmp_path, model := habit(), gradient_clip_val=0.3)
    assert_sums_to_the_truth(answer, model, Plain())
    assert abs(answer.unattributed) > 1e-4 and len(answer.causes) == 1 and habit.cause in answer.causes[0]


def test_under_sgd_the_unattributed_part_of_a_penalty_has_a_closed_form(tmp_path):
    model, before = Penalty(), []
    model.optimizer = partial(SGD, lr=0.1)
    model.on_before_backward = lambda _: before.append(float(model.hidden.weight.data[0] @ X[0].double()))
    with pytest.warns(UserWarning, match="is no sample's: hidden, in 13 of the optimiser steps 5 to 17"):
        assert train(tmp_path, model).unattributed == pytest.approx(-0.1 * 0.2 * sum(before[5:]), rel=1e-5)


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        (Scaled, "not W·x"),
        (HookedOutput, "not W·x"),
        (ClipsByValue, "by value"),
        (Masks, "masked"),
        (TimeFirst, "axis"),
        (Reorders, "order"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused_at_the_first_step(tmp_path, habit, cause):
    with pytest.raises(InputError, match=f"hidden.*{cause}"):
        train(tmp_path, model := habit())
    assert model.global_step == 0
    assert train(tmp_path, Sequences()).residual < 1e-4  # in the same folder


def test_a_layer_that_stops_being_linear_is_refused_at_that_step_and_in_a_question(tmp_path):
    class Prune(Callback):
        def on_train_epoch_end(self, trainer, model):
            prune.l1_unstructured(model.hidden, "weight", 0.5)

    with pytest.raises(InputError, match="hidden at optimiser step 6 is not W·x"):
        train(tmp_path, Plain(), Prune())
    with pytest.raises(InputError, match="not W·x"):
        dual.layer_output(HookedOutput(), "hidden", X, 0)
    with pytest.raises(InputError, match="first axis"):
        dual.layer_output(TimeFirst(), "hidden", X[:4], 0)


@pytest.mark.parametrize("ids", ["id", None])
def test_a_pass_of_another_size_that_trains_nothing_changes_no_score(tmp_path, ids):
    tables = []
    for model in (Plain(), SaliencyOfOne()):
        folder = tmp_path / type(model).__name__
        model.fit(Trainer(default_root_dir=folder, max_epochs=1, callbacks=dual.Recorder(["hidden"], ids=ids), **QUIET))
        tables += [dual.attribute(folder, dual.layer_output(model, "hidden", X[:1], 0))[0].table("sample")]
    assert tables[0].equals(tables[1]) and len(tables[0]) == 24


def test_a_layer_that_is_replaced_is_refused_at_that_step(tmp_path):
    class Replace(Callback):
        def on_train_epoch_end(self, trainer, model):
            model.hidden = nn.Linear(4, 8)

    with pytest.raises(InputError, match=r"hidden\.weight was replaced at step 6"):
        train(tmp_path, Plain(), Replace())


@settings(max_examples=15, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(
    habits=st.sets(
        st.sampled_from([FitTwice, InputGradient, ClipsByHand, Skips, Penalty, Clamps, Unfreezes]), max_size=3
    ),
    optimizer=st.sampled_from(
        [
            partial(SGD, lr=0.1),
            partial(SGD, lr=0.05, momentum=0.8),
            partial(Adam, lr=0.02),
            partial(AdamW, lr=0.02, weight_decay=1),
        ]
    ),
    scheduler=st.sampled_from(
        [None, partial(StepLR, step_size=2), partial(CyclicLR, base_lr=0.01, max_lr=0.05, step_size_up=3)]
    ),
    width=st.integers(1, 9),
    bias=st.booleans(),
    accumulate=st.integers(1, 4),
    clip=st.sampled_from([None, 0.1]),
    shard_steps=st.sampled_from([1, 3, 512]),
    precision=st.sampled_from(["32-true", "64-true"]),
)
def test_any_mix_of_habits_sums_to_the_truth(
    habits, optimizer, scheduler, width, bias, accumulate, clip, shard_steps, precision
):
    bases = (*sorted(habits, key=lambda habit: habit.__name__), Plain)
    model = type("Mixed", bases, {"optimizer": optimizer, "scheduler": scheduler})(width, bias)
    first = copy.deepcopy(model)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setattr(sizing, "SHARD_STEPS", shard_steps)
        answer = train(folder, model, accumulate_grad_batches=accumulate, gradient_clip_val=clip, precision=precision)
    assert_sums_to_the_truth(answer, model, first)
    assert answer.unattributed == 0 or habits & {Penalty, Clamps}


@pytest.mark.usefixtures("blank_figures")
def test_a_lost_index_is_built_again_and_no_shard_is_deleted(cli, small_run, frames):
    run = shutil.copytree(small_run, cli.folder / "run")
    (run / "history/records/rank0/index.json").unlink()
    shards = sorted(run.glob("history/records/rank0/0*"))
    hidden = shards[1].rename(run / "aside")
    assert f"{shards[1].name} is missing" in cli.run("fit", "--resume", run, "--total_steps=576")[2]
    hidden.rename(shards[1])
    cli.text("fit", "--resume", run, "--total_steps=576")
    assert all(shard.exists() for shard in shards)
    assert cli.json("attribute", run, "--no_replay", "--top=1")["samples"] == 576


@pytest.mark.usefixtures("blank_figures")
def test_records_that_begin_late_say_what_share_of_the_change_they_hold(cli, small_run, frames):
    run = shutil.copytree(small_run, cli.folder / "run", ignore=shutil.ignore_patterns("records"))
    cli.text("fit", "--resume", run, "--total_steps=576")
    first, middle, last = (
        nn.utils.parameters_to_vector(bimpala.load(run, step=s).logits.parameters()).data for s in (0, 512, 576)
    )
    question = dual.decision(bimpala.load(run), frames[0])
    covered = dual.attribute(run, question, replay=False)[0].coverage
    assert covered.share == pytest.approx(
        float((last - middle) @ (last - first) / (last - first).square().sum()), rel=1e-4
    )
    shutil.rmtree(run / "agents")
    assert "an unknown share" in cli.text("attribute", run, "--no_replay", "--top=1")
