"""The dual form beside TracIn (Captum's TracInCP), raw attention and chance, on the circles example.

    pip install ".[benchmarks]"
    python benchmarks/field.py

Every method scores the last linear layer. Times are CPU seconds.
TracIn gets evenly spaced checkpoints, each weighted by the learning rate
times the passes that it stands for, over the batch size: the first-order change that plain SGD would have made.
"""

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from captum.influence import TracInCP
from lightning import Callback, Trainer, seed_everything
from measure import folder_bytes, parser
from torch.utils.data import DataLoader, TensorDataset

from bimpala import dual
from bimpala.cli.allocator import keep_freed_memory
from bimpala.examples import Circles, Classifier

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
CHECKPOINTS = 5


class Keep(Callback):
    """TracIn's checkpoints."""

    def __init__(self, every):
        self.every, self.states = every, []

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch % self.every == self.every // 2:
            self.states.append(copy.deepcopy(module.network.state_dict()))


class Summed(torch.nn.Module):
    reduction = "sum"

    def __init__(self, losses):
        super().__init__()
        self.losses = losses

    def forward(self, outputs, labels):
        return self.losses(outputs, labels).sum()


class Logits(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = copy.deepcopy(network)

    def forward(self, inputs):
        return self.network(inputs)


def score(run, network, layer, inputs, directions, keep, loader, losses, weight):
    """Each method's scores [query, sample], with its median residual, its seconds and its stored bytes."""
    count, question = len(loader.dataset), dual.layer_output(network, layer, inputs, directions)
    start = time.process_time()
    answers = dual.attribute(run, question, top=count, frames=False)
    seconds, stored = time.process_time() - start, folder_bytes(run / "history" / "records")
    ours, attention = np.zeros((2, len(inputs), count))
    for query, answer in enumerate(answers):
        for sample in answer.attended:
            ours[query, sample.id], attention[query, sample.id] = sample.score, sample.attention

    def load(model, state):
        model.network.load_state_dict(state)
        return weight

    start = time.process_time()
    falling = Summed(lambda logits, direction: -(logits * direction).sum(dim=1))
    options = {"loss_fn": Summed(losses), "test_loss_fn": falling, "sample_wise_grads_per_batch": True}
    tracin = TracInCP(Logits(network), loader, keep.states, load, [f"network.{layer}"], **options)
    theirs = tracin.influence((inputs, directions)).numpy()
    their_seconds = time.process_time() - start
    their_bytes = sum(x.nbytes for state in keep.states for x in state.values()) + sum(
        x.nbytes for x in loader.dataset.tensors
    )
    change = np.array([answer.output - answer.base for answer in answers])
    residuals = [np.median(np.abs(change - scores.sum(axis=1)) / np.abs(change)) for scores in (ours, theirs)]
    return {
        "dual form": (ours, residuals[0], seconds, stored),
        "TracIn": (theirs, residuals[1], their_seconds, their_bytes),
        "raw attention": (attention, np.nan, seconds, stored),
    }


def report(title, methods, share, retrain, planted, trials):
    """`retrain` maps sets of dropped ids to the queries' outputs [set, query]."""
    queries, count = methods["dual form"][0].shape
    size, random = round(share * count), np.random.default_rng(0)
    tops = [np.argsort(-row)[:size] for scores, *_ in methods.values() for row in scores]
    values = retrain([[], *(random.choice(count, size, replace=False) for _ in range(trials)), *tops])
    changes = values[1:] - values[0]
    chance, own = changes[:trials], changes[trials:].reshape(len(methods), queries, queries).diagonal(0, 1, 2)
    print(f"\n{title}: {count:,} samples, {queries} queries, {size} dropped, {planted.sum()} planted")
    print(" " * 16 + "residual  mean change  mean |change|  × random  top 10 planted      s      MB")
    for (name, (_, residual, seconds, stored)), change in zip(methods.items(), own, strict=True):
        precision = planted[np.argsort(-methods[name][0])[:, :10]].mean()
        effect = (
            f"{change.mean():+12.3f} {np.abs(change).mean():14.3f} {np.abs(change).mean() / np.abs(chance).mean():9.1f}"
        )
        print(f"{name:14} {residual:9.0e} {effect} {precision:15.0%} {seconds:6.1f} {stored / 1e6:7.2f}")
    print(
        f"{'random':14} {'':9} {chance.mean():+12.3f} {np.abs(chance).mean():14.3f} {1:9.1f} {planted.mean():15.1%}",
        flush=True,
    )


def circles(scratch, epochs, heights, trials):
    class Dropping(Classifier):
        def training_step(self, batch):
            losses = F.cross_entropy(self(batch["point"]), batch["label"], reduction="none")
            return (losses * torch.isin(batch["id"], self.dropped, invert=True)).mean()

    def train(dropped, *callbacks):
        seed_everything(1, verbose=False)
        model, data = Dropping(), Circles(flipped=40)
        model.dropped = torch.tensor(dropped, dtype=torch.long)
        options = {"limit_val_batches": 0, "callbacks": list(callbacks), "default_root_dir": scratch}
        Trainer(accelerator="cpu", max_epochs=epochs, **QUIET, **options).fit(model, datamodule=data)
        return model, data

    keep = Keep(max(1, epochs // CHECKPOINTS))
    model, data = train([], dual.Recorder(["out"]), keep)
    inputs = torch.tensor([[1.0, y] for y in heights])  # among the flipped labels
    directions = torch.tensor([[-1.0, 1.0]] * len(heights))
    loader = DataLoader(TensorDataset(data.points, data.labels), 1000)
    losses = torch.nn.CrossEntropyLoss(reduction="none")
    methods = score(scratch, model.network, "out", inputs, directions, keep, loader, losses, 3e-3 * keep.every / 50)

    def retrain(sets):
        return np.stack([train(ids)[0](inputs).diff()[:, 0].detach() for ids in sets])

    report("Circles", methods, 0.02, retrain, np.isin(np.arange(1000), data.flipped), trials)


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        if args.tiny:
            circles(Path(folder), epochs=1, heights=[0.0], trials=1)
        else:
            circles(Path(folder), epochs=50, heights=[-0.1, -0.05, 0, 0.05, 0.1], trials=10)
