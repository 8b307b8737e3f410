"""The recorder on a supervised model with every kind of layer."""

import copy
import json
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning import Callback, LightningModule, Trainer
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.optim.lr_scheduler import OneCycleLR
from training import ROUNDING, imbalance

import bimpala
from bimpala import InputError
from bimpala.dual import Recorder, attribute, layer_output
from bimpala.dual.core.history import Step
from bimpala.dual.core.layers import find
from bimpala.dual.recording import history as recorded_module
from bimpala.dual.recording import sizing
from bimpala.dual.recording.history import Recorded
from bimpala.dual.recording.shards import SHARD_FORMAT
from bimpala.dual.replay.history import distance
from bimpala.nn import GatedConv2d, GatedLinear
from bimpala.storage.tensors import read_tensors, write_tensors

LAYERS = ["conv", "strided", "gate", "glu", "rows", "fc", "relu", "out"]
OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1),
    "momentum": partial(SGD, lr=0.05, momentum=0.8, dampening=0.3),
    "adam": partial(Adam, lr=0.01, eps=1e-5),
    "fused adam": partial(Adam, lr=0.01, eps=1e-5, betas=(0.5, 0.9), fused=True),
    "adamw": partial(AdamW, lr=0.01, eps=1e-5, weight_decay=2.0),
}
RANDOM = torch.Generator().manual_seed(0)
X, Y = torch.randn(22, 2, 7, 8, generator=RANDOM), torch.randn(22, 3, generator=RANDOM)
BATCHES = [{"x": X[ids], "y": Y[ids], "id": ids} for ids in torch.arange(22).split(5)]
QUERIES = torch.randn(2, 2, 7, 8, generator=RANDOM)


class Model(LightningModule):
    def __init__(self, optimizer="adam", cycle=False):
        super().__init__()
        torch.manual_seed(0)
        self.make_optimizer, self.cycle = OPTIMIZERS.get(optimizer, optimizer), cycle
        self.conv = nn.Conv2d(2, 4, (2, 3), padding="same", padding_mode="reflect")
        self.strided = nn.Conv2d(4, 4, 3, stride=2, padding=2, dilation=2, groups=2)
        self.gate, self.glu = GatedConv2d(4, 4, bias=True), GatedConv2d(4, 4, gate="gelu")
        self.rows = nn.Linear(16, 3)
        self.fc, self.relu, self.out = GatedLinear(12, 6), GatedLinear(6, 6, gate="relu", bias=True), nn.Linear(6, 3)

    def forward(self, x):
        x = self.strided(self.conv(x.to(self.dtype)).relu_())
        x = self.rows((x + self.glu(x + self.gate(x))).flatten(2)).flatten(1)
        return self.out(self.relu(self.fc(3 * x)))

    def training_step(self, batch):
        return F.mse_loss(self(batch["x"]).to(self.dtype), batch["y"])

    def configure_optimizers(self):
        biases = [p for name, p in self.named_parameters() if name.endswith("bias")]
        weights = [p for name, p in self.named_parameters() if name.endswith("weight")]
        optimizer = self.make_optimizer([{"params": weights}, {"params": biases, "lr": 0.02, "weight_decay": 0}])
        if not self.cycle:
            return optimizer
        return [optimizer], [{"scheduler": OneCycleLR(optimizer, 0.02, total_steps=30), "interval": "step"}]


def fit(folder, model, *callbacks, epochs=4, checkpoint=None, batches=BATCHES, **options):
    if getattr(model.make_optimizer, "func", None) is SGD:  # its steps are so small that float32 weights round them
        model, options["precision"] = model.double(), "64-true"
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(
        accelerator="cpu", default_root_dir=folder, max_epochs=epochs, callbacks=list(callbacks), **quiet, **options
    )
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
    return trainer


def ask(folder, model, layers=LAYERS, **options):
    directions = {
        name: torch.randn(len(find(model, name).parameters[find(model, name).layer.parameters[0]])) for name in layers
    }
    return attribute(folder, [layer_output(model, name, QUERIES, u) for name, u in directions.items()], **options)


def rebuilt_weights(folder, model, layer):
    """Run the optimiser's own equations forward over the history."""
    history = Recorded(bimpala.Run(folder), [layer_output(model, layer, QUERIES, 0)])
    weights, momenta, geometry = history.weights(0), history.momenta(), history.layers[layer]
    for segment in range(len(history.edges) - 1):
        for step in reversed([step for step in history.backward(segment) if isinstance(step, Step)]):
            for name, c in step.coefficients.items():
                gradient = sum(geometry.gradient(record.keys, record.errors)[name] for record in step.records)
                momenta[name] = c.momentum * momenta[name] + c.intake * c.clip * gradient
                weights[name] = c.shrink * weights[name] - step.gains[name] * momenta[name]
    return weights


def assert_exact(folder, model):
    for layer in LAYERS:
        for name, weight in rebuilt_weights(folder, model, layer).items():
            torch.testing.assert_close(weight, model.get_parameter(name).data, atol=2e-6, rtol=1e-5)
    assert imbalance(*ask(folder, model)) < ROUNDING


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("hard", [False, True], ids=["plain", "scheduled, clipped and accumulated"])
def test_the_history_rebuilds_the_weights_of_every_layer_and_training_is_unchanged(tmp_path, optimizer, hard):
    options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2} if hard else {}
    model, unwatched = Model(optimizer, cycle=hard), Model(optimizer, cycle=hard)
    fit(tmp_path, model, Recorder(LAYERS), **options)
    fit(tmp_path, unwatched, **options)
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), unwatched.parameters(), strict=True))
    assert_exact(tmp_path, model)


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
def test_a_folded_and_resumed_history_is_exact_and_says_what_it_covers(tmp_path, optimizer):
    class Save(Callback):
        def on_train_epoch_end(self, trainer, _):
            if trainer.current_epoch == 4:
                trainer.save_checkpoint(tmp_path / "5.ckpt")

    recorder = partial(Recorder, LAYERS, budget=900_000, drop_oldest=True)
    fit(tmp_path, Model(optimizer), recorder(), Save(), epochs=6)  # runs on past its checkpoint
    model = Model(optimizer)
    fit(tmp_path, model, recorder(), epochs=7, checkpoint=tmp_path / "5.ckpt")
    assert_exact(tmp_path, model)
    last_outputs = [layer_output(model, "fc", QUERIES, 5), layer_output(model, "gate", QUERIES, 3)]
    assert imbalance(*attribute(tmp_path, last_outputs)) < ROUNDING
    assert sum(file.stat().st_size for file in tmp_path.glob("history/records/rank0/0*")) <= 900_000

    covered = ask(tmp_path, model, ["out"])[0].coverage
    assert 0 < covered.first < 25 and (covered.last, covered.total) == (35, 35)
    early = Model(optimizer)
    fit(tmp_path, early, epochs=7, max_steps=covered.first)
    first, middle, last = (torch.cat([m.out.weight.flatten(), m.out.bias]).data for m in (Model(), early, model))
    assert covered.share == pytest.approx(
        float((last - middle) @ (last - first) / (last - first).square().sum()), rel=1e-4
    )


@pytest.mark.parametrize("layer", ["strided", "gate", "rows", "fc", "out"])
@pytest.mark.parametrize("unread", [[], [1]], ids=["every output", "one output unread"])
def test_scores_equal_a_plain_loop_that_follows_each_samples_gradient_through_adam(tmp_path, layer, unread):
    model, plain = Model(), Model()
    fit(tmp_path, model, Recorder([layer]), epochs=2, gradient_clip_val=0.3)

    first, optimizer = copy.deepcopy(plain), plain.configure_optimizers()
    parameters = list(getattr(plain, layer).parameters())
    momenta, changes = ([torch.zeros(22, *p.shape, dtype=torch.float64) for p in parameters] for _ in range(2))
    inputs, seen = [], [[] for _ in range(22)]
    for t, batch in enumerate(2 * BATCHES, 1):
        with getattr(plain, layer).register_forward_pre_hook(lambda _, x: inputs.append(x[0].detach())):
            losses = (plain(batch["x"]) - batch["y"]).square().mean(1) / len(batch["y"])
        own = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
        optimizer.zero_grad()
        losses.sum().backward()
        clip = min(1, 0.3 / (nn.utils.clip_grad_norm_(plain.parameters(), 0.3).item() + 1e-6))
        optimizer.step()
        for k, p in enumerate(parameters):
            momenta[k] *= 0.9
            momenta[k][batch["id"]] += 0.1 * clip * torch.stack([gradients[k] for gradients in own])
            scale = (optimizer.state[p]["exp_avg_sq"] / (1 - 0.999**t)).sqrt() + 1e-5
            changes[k] -= (0.02 if p.ndim == 1 else 0.01) * momenta[k] / (1 - 0.9**t) / scale
        for sample, x in zip(batch["id"], inputs[-1], strict=True):
            seen[sample].append(x)

    with getattr(plain, layer).register_forward_pre_hook(lambda _, x: inputs.append(x[0].detach())):
        plain(QUERIES[:1])
    halfway = copy.deepcopy(getattr(plain, layer))  # for a quadratic, the slope halfway is exact
    for p, start in zip(halfway.parameters(), getattr(first, layer).parameters(), strict=True):
        p.data = (p.data + start.data) / 2
    direction = torch.randn_like(halfway(inputs[-1]))
    direction.movedim(1 if direction.ndim == 4 else -1, 0)[unread] = 0
    slopes = torch.autograd.grad((direction * halfway(inputs[-1])).sum(), list(halfway.parameters()))
    expected = sum((change * slope).flatten(1).sum(1) for change, slope in zip(changes, slopes, strict=True))
    attention = torch.tensor([float(torch.stack(xs).mean(0).flatten() @ inputs[-1].flatten()) for xs in seen])

    (answer,) = attribute(tmp_path, layer_output(model, layer, QUERIES[:1], direction), top=22)
    found = sorted(answer.attended, key=lambda sample: sample.id)
    assert [sample.score for sample in found] == pytest.approx(
        expected.tolist(), abs=1e-4 * float(expected.abs().max())
    )
    standardised = (attention - attention.mean()) / attention.std(correction=0)
    assert [sample.attention for sample in found] == pytest.approx(standardised.tolist(), abs=1e-3)
    assert (answer.supporting[0].id, answer.opposing[0].id) == (expected.argmax(), expected.argmin())
    assert answer.cancellation == pytest.approx(float(expected.abs().sum() / expected.sum().abs()), rel=1e-3)
    if layer in ("strided", "gate"):
        assert found[3].where.shape == (4, 4) and found[3].where.sum() == pytest.approx(found[3].score, rel=1e-4)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"precision": "bf16-mixed"}], ids=["stored", "computed"])
def test_bfloat16_closes_to_its_own_rounding(tmp_path, options):
    model, precision = Model(), options.get("precision", "32-true")
    fit(tmp_path, model, Recorder(LAYERS, dtype=options.get("dtype", "float32")), precision=precision)
    for layer in LAYERS:
        rebuilt = rebuilt_weights(tmp_path, model, layer)
        first, final = ({name: each.get_parameter(name).data for name in rebuilt} for each in (Model(), model))
        assert 0 < distance(rebuilt, final) < 1e-2 * distance(first, final)


def test_gains_are_stored_only_for_small_layers_and_rebuilding_them_gives_the_same_answers(tmp_path, monkeypatch):
    answers, rebuilt, rebuild = [], [], recorded_module._rebuild_gains
    monkeypatch.setattr(
        recorded_module, "_rebuild_gains", lambda layer, *rest: (rebuilt[-1].add(layer.name), rebuild(layer, *rest))
    )
    for share in (sizing.GAINS_SHARE, 0):
        monkeypatch.setattr(sizing, "GAINS_SHARE", share)
        folder, model = tmp_path / str(share), Model(cycle=True)
        fit(folder, model, Recorder(LAYERS), gradient_clip_val=0.3)
        rebuilt.append(set())
        answers.append(attribute(folder, [layer_output(model, name, QUERIES, 0) for name in LAYERS], top=22))
    assert rebuilt == [set(LAYERS) - {"conv", "strided"}, set(LAYERS)]
    for a, b in zip(*answers, strict=True):
        first, second = ({sample.id: sample.score for sample in each.attended} for each in (a, b))
        assert first == pytest.approx(second, abs=1e-5 * max(map(abs, second.values())))


def test_queries_that_read_different_outputs_or_none_get_the_answers_that_they_get_alone(tmp_path):
    model = Model("adamw")
    fit(tmp_path, model, Recorder(["fc"]))
    directions = torch.eye(6)[[4, 1]]
    alone = [layer_output(model, "fc", query[None], u) for query, u in zip(QUERIES, directions, strict=True)]
    questions = [
        layer_output(model, "fc", QUERIES, directions),
        *alone,
        layer_output(model, "fc", QUERIES[:1], [0] * 6),
    ]
    assert questions[0].rows().tolist() == [1, 4]
    *answers, nothing = attribute(tmp_path, questions)
    assert [a.attributed for a in answers[:2]] == pytest.approx([a.attributed for a in answers[2:]], rel=1e-4)
    assert imbalance(*answers) < ROUNDING
    assert (nothing.attributed, nothing.supporting, nothing.samples) == (0, (), 22)


@pytest.mark.slow
def test_a_compiled_model_is_recorded_in_one_graph(tmp_path):
    model, unwatched = Model(), Model()
    for each, callbacks in ((model, [Recorder(LAYERS)]), (unwatched, [])):
        torch.compiler.reset()
        each.forward = torch.compile(each.forward, backend="aot_eager", fullgraph=True)
        fit(tmp_path, each, *callbacks, batches=BATCHES[:4], epochs=2)
        del each.forward
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), unwatched.parameters(), strict=True))
    assert_exact(tmp_path, model)


def test_a_frozen_bias_and_batches_without_ids_are_handled(tmp_path):
    model, batches = Model(), [{"x": batch["x"], "y": batch["y"]} for batch in BATCHES]
    model.out.bias.requires_grad_(False)
    with pytest.raises(InputError, match="sample ids"):
        fit(tmp_path / "refused", model, Recorder(["out"]), batches=batches)
    fit(tmp_path, model, Recorder(["out"], ids=None), batches=batches)
    answer = ask(tmp_path, model, ["out"])[0]
    assert answer.samples == 4 * 22 and imbalance(answer) < ROUNDING


@pytest.mark.parametrize(
    ("optimizer", "options", "cause"),
    [
        (torch.optim.Adagrad, {}, "Adagrad"),
        (partial(RMSprop, momentum=0.9), {}, "RMSprop with momentum"),
        (partial(Adam, weight_decay=0.1), {}, "coupled weight decay"),
        (partial(Adam, amsgrad=True), {}, "amsgrad"),
        (partial(SGD, momentum=0.9, nesterov=True), {}, "nesterov"),
        ("adam", {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, "clipping by value"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused_before_training(tmp_path, optimizer, options, cause):
    with pytest.raises(InputError, match=cause):
        fit(tmp_path, Model(optimizer), Recorder(["out"]), **options)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    class Flush(Callback):
        def on_train_epoch_end(self, trainer, _):
            flushed.flush(trainer)

    folder, model, flushed = tmp_path_factory.mktemp("recorded"), Model(), Recorder(["fc", "out"])
    fit(folder, model, flushed, Flush())
    return folder, model


@pytest.fixture
def shards(recorded, tmp_path):
    shutil.copytree(recorded[0], tmp_path, dirs_exist_ok=True)
    return sorted(tmp_path.glob("history/records/rank0/0*"))


def test_zeroing_one_shards_errors_gives_no_answer(recorded, shards, tmp_path):
    tensors, metadata = read_tensors(shards[1], "shard", SHARD_FORMAT)
    write_tensors(shards[1], {name: x * 0 if name.endswith("errors") else x for name, x in tensors.items()}, metadata)
    with pytest.raises(InputError, match="add up to"):
        ask(tmp_path, recorded[1], ["fc", "out"])


@pytest.mark.parametrize("which", [0, 2, 3])
@pytest.mark.parametrize("damage", ["missing", "cut", "flipped", "swapped"])
def test_a_bad_shard_gives_an_error_and_no_answer(recorded, shards, tmp_path, which, damage):
    content = bytearray(shards[which].read_bytes())
    tensors = read_tensors(shards[which], "shard", SHARD_FORMAT)[0]
    content[content.index(tensors["records/1/errors"].numpy().tobytes())] ^= 1
    shards[which].write_bytes({"cut": content[:-9], "swapped": shards[1].read_bytes()}.get(damage, content))
    if damage == "missing":
        shards[which].unlink()
    with pytest.raises(
        InputError, match=f"{shards[which].name} (is missing|is damaged|belongs to another run)|are missing"
    ):
        ask(tmp_path, recorded[1], ["fc", "out"])


def test_other_layers_other_weights_and_other_formats_are_refused(recorded, shards, tmp_path):
    with pytest.raises(InputError, match=r"gate was not recorded \(only fc, out\)"):
        ask(tmp_path, recorded[1], ["gate"])
    other = Model()
    with pytest.raises(InputError, match="no optimiser step"):
        ask(tmp_path, other, ["out"])
    nn.init.zeros_(other.out.weight)
    with pytest.raises(InputError, match="belongs to other weights"):
        ask(tmp_path, other, ["out"])
    with pytest.raises(InputError, match="already holds a history"):
        fit(tmp_path, Model(), Recorder(["out"]))
    index = shards[0].with_name("index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="upgrade"):
        ask(tmp_path, recorded[1], ["out"])


def test_after_an_exception_every_finished_step_opens(tmp_path):
    class Fail(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 7:
                raise ZeroDivisionError

    model = Model()
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, model, Recorder(["out"]), Fail())
    answer = ask(tmp_path, model, ["out"])[0]
    assert answer.coverage.last == 7 and imbalance(answer) < ROUNDING


def test_ids_far_apart_give_the_same_answer_as_ids_close_together(recorded, tmp_path):
    model = Model()
    fit(tmp_path, model, Recorder(["out"]), batches=[batch | {"id": batch["id"] * 10**12 - 5} for batch in BATCHES])
    near, far = (attribute(folder, layer_output(model, "out", QUERIES[:1], 0))[0] for folder in (recorded[0], tmp_path))
    assert [sample.id * 10**12 - 5 for sample in near.supporting] == [sample.id for sample in far.supporting]
    assert far.samples == 22 and far.cancellation == pytest.approx(near.cancellation)
