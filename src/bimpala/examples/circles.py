"""Two concentric circles and a small tanh network: the dual form on a problem that can be drawn whole."""

import math
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset

from bimpala.dual import attribute, layer_output
from bimpala.errors import InputError, check_range
from bimpala.run.writer import run_of
from bimpala.storage.files import atomic
from bimpala.viz.circles import plot_circles

_RADII = (1.0, 0.5)  # of class 0 and of class 1
_LAYERS = ("hidden0", "hidden1", "hidden2", "out")


class Circles(LightningDataModule):
    """Noisy points on two circles. Each batch carries its points' ids, for the recorder.

    Args:
        points: Training points; as many again are held out.
        noise: Standard deviation around the circles.
        batch_size: Points in a batch.
        flipped: Give the wrong label to this many points of the outer circle, those nearest to (1, 0).
    """

    def __init__(self, *, points: int = 1000, noise: float = 0.1, batch_size: int = 50, flipped: int = 0) -> None:
        super().__init__()
        check_range("points", points, 4, 1_000_000)
        check_range("noise", noise, 0, 10)
        check_range("batch_size", batch_size, 1, points)
        check_range("flipped", flipped, 0, points // 2)
        self.batch_size = batch_size
        self.points, self.labels = _draw(points, noise)
        self.held_out = _draw(points, noise)
        distance = (self.points - torch.tensor([1.0, 0.0])).norm(dim=1).masked_fill(self.labels == 1, math.inf)
        self.flipped = distance.argsort()[:flipped]
        self.labels[self.flipped] = 1

    def train_dataloader(self) -> DataLoader:
        columns: dict[str, Any] = {"point": self.points, "label": self.labels, "id": torch.arange(len(self.points))}
        return DataLoader(StackDataset(**columns), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        columns: dict[str, Any] = {"point": self.held_out[0], "label": self.held_out[1]}
        return DataLoader(StackDataset(**columns), len(self.points))


def _draw(count: int, noise: float) -> tuple[Float[Tensor, "point 2"], Int[Tensor, " point"]]:
    labels = torch.arange(count) % 2
    angles = 2 * math.pi * torch.rand(count)
    on_circle = torch.tensor(_RADII)[labels, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    return on_circle + noise * torch.randn(count, 2), labels


class Classifier(LightningModule):
    """Three tanh layers, `hidden0` to `hidden2`, and a linear layer `out` with a logit for each circle.

    Args:
        width: Units in each hidden layer.
    """

    def __init__(self, *, width: int = 32) -> None:
        super().__init__()
        check_range("width", width, 1, 4096)
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for i in range(3):
            layers |= {f"hidden{i}": nn.Linear(width if i else 2, width), f"tanh{i}": nn.Tanh()}
        self.network = nn.Sequential(layers | {"out": nn.Linear(width, 2)})

    def forward(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "point 2"]:
        return self.network(points)

    def training_step(self, batch: dict[str, Tensor]) -> Float[Tensor, ""]:
        loss = F.cross_entropy(self(batch["point"]), batch["label"])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        right = self(batch["point"]).argmax(dim=1) == batch["label"]
        self.log("accuracy", right.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


class DrawAttention(Callback):
    """After training, draws each layer's attention for a point inside each class and one on the boundary."""

    @torch.no_grad()
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        run = run_of(trainer)
        if not isinstance(data, Circles):
            raise InputError("DrawAttention needs the Circles data")
        if not trainer.is_global_zero or not run.history.is_dir():
            return
        ray = torch.linspace(_RADII[1], _RADII[0], 200)[:, None] * torch.tensor([-0.6, 0.8])
        boundary = ray[pl_module(ray).diff().abs().argmin()]
        tests = torch.stack([torch.tensor([_RADII[1], 0.0]), torch.tensor([0.0, -_RADII[0]]), boundary])
        # Raw attention depends on a layer's input alone, so any direction of its output will do.
        questions = [layer_output(pl_module, layer, tests, 0) for layer in _LAYERS]
        attention = np.full((len(_LAYERS) * len(tests), len(data.points)), np.nan)
        for row, answer in zip(attention, attribute(run, questions, top=len(data.points)), strict=True):
            row[[sample.id for sample in answer.attended]] = [sample.attention for sample in answer.attended]
        side = torch.linspace(-1.4, 1.4, 200)
        chance = pl_module(torch.cartesian_prod(side, side)).softmax(dim=1)[:, 1].view(len(side), -1).T
        by_layer = dict(zip(_LAYERS, np.split(attention, len(_LAYERS)), strict=True))
        figure = plot_circles(
            data.points.numpy(), data.labels.numpy(), side.numpy(), chance.numpy(), tests.numpy(), by_layer
        )
        with atomic(file := run.analyses / "circles.png") as scratch:
            figure.savefig(scratch, dpi=110)
        accuracy = (pl_module(data.held_out[0]).argmax(dim=1) == data.held_out[1]).float().mean()
        print(f"Held-out accuracy {accuracy:.1%}. Attention is drawn in {file}")
