"""A linear probe of one site. `bimpala probe` solves for its weights, and `bimpala fit` descends to the same ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import lightning as L
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torchmetrics import functional as metrics

from bimpala.errors import InputError, RunError, check_range, choice, first_line
from bimpala.probes.examples import Split
from bimpala.probes.ridge import MAX_RIDGE, standardise_
from bimpala.run.writer import run_of
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.plain import plain
from bimpala.storage.tensors import fingerprint, read_tensors, write_tensors

FORMAT = 1
TASKS = ("binary", "classes", "number")
Batch = Sequence[Tensor]
_CONVERGED = 1e-3  # of the gradient at zero weights


class Probe(L.LightningModule):
    """Least squares on standardised activations, with an L2 penalty.

    A class reads 1 where it holds and −1 elsewhere, and a number reads as itself. Once fitted, a probe has a `site`,
    a `task` (binary, classes or number), `classes`, test `scores`, and a `source` that says what it was fitted on.

    Args:
        ridge: The penalty on the squared length of the weights.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, *, ridge: float = 1e-4) -> None:
        super().__init__()
        check_range("ridge", ridge, 0, MAX_RIDGE)
        self.ridge = ridge  # not by save_hyperparameters, whose look up the stack keeps callers' activations alive
        # The data settles the shapes, but LightningCLI hands these to an optimiser before there is any.
        self.weight, self.bias = nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0))
        self.scores: dict[str, float] = {}

    def forward(self, activations: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch output"]:
        if activations.shape[1:] != self.mean.shape:
            shapes = list(self.mean.shape), list(activations.shape[1:])
            raise InputError(f"this probe reads {self.site} with shape {shapes[0]}, not {shapes[1]}")
        return (activations.to(self.mean) - self.mean).flatten(1) @ (self.weight / self.scale).flatten(1).T + self.bias

    def linear_map(self, label: str | None = None) -> tuple[Float[Tensor, "..."], float]:
        """The weights, in float64, and the bias of one output on activations as they are, not standardised."""
        row = self.output(label)
        weight = self.weight[row].detach().cpu().double() / self.scale.cpu()
        return weight, self.bias[row].item() - float((weight * self.mean.cpu()).sum())

    def output(self, label: str | None) -> int:
        """Which output reads the class `label`. A probe without classes has one output, and takes None."""
        if label is None and self.classes:
            raise InputError(f"this probe reads classes, so choose a label: {', '.join(self.classes)}")
        if label is not None and not self.classes:
            raise InputError(f"this probe has no classes, so it has none called {label!r}")
        return 0 if label is None else self.classes.index(choice("label", label, self.classes))

    @property
    def decodable(self) -> bool:
        """Whether the test AUROC is at least 0.8, or R² at least 0.5."""
        return self.scores.get("auroc", 0) >= 0.8 or self.scores.get("r2", 0) >= 0.5

    @torch.no_grad()
    def score(self, activations: Tensor, targets: Float[Tensor, "batch output"]) -> dict[str, float]:
        """F1, accuracy and AUROC, or R² for a number. F1 and AUROC are means over classes."""
        readings = torch.cat([self(batch) for batch in activations.split(128)]).double()
        targets = targets.to(readings)
        if self.task == "number":
            return {"r2": metrics.r2_score(readings[:, 0], targets[:, 0]).item()}
        # torchmetrics squashes scores outside [0, 1], which can tie or reorder them; ranks pass unchanged.
        ranks = readings.unique(return_inverse=True)[1] / readings.numel()
        task: dict[str, Any]
        if self.task == "binary":
            task = {"task": "binary"}
            ranks = ranks[:, 0]
            guess, truth = (readings[:, 0] > 0).long(), (targets[:, 0] > 0).long()
        else:
            task = {"task": "multiclass", "num_classes": len(self.classes)}
            guess, truth = readings.argmax(dim=1), targets.argmax(dim=1)
        return {
            "f1": float(metrics.f1_score(guess, truth, average="macro", **task)),
            "accuracy": float(metrics.accuracy(guess, truth, average="micro", **task)),
            "auroc": float(metrics.auroc(ranks, truth, average="macro", **task)),  # type: ignore[arg-type]
        }

    def save(self, path: PathLike) -> None:
        """Write a probe file, atomically."""
        write_tensors(as_path(path), self.state_dict(), {"format": FORMAT, "probe": self._description()})

    @classmethod
    def load(cls, path: PathLike) -> "Probe":
        """Read a probe file."""
        tensors, metadata = read_tensors(as_path(path), "probe file", FORMAT, mark="probe")
        try:
            probe = cls(ridge=metadata["probe"]["ridge"])
            probe._restore(metadata["probe"], tensors)
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} is not a probe file: {type(error).__name__} {first_line(error)}") from error
        return probe.requires_grad_(False).eval()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["bimpala_probe"] = self._description()
        checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {"ridge": float(self.ridge)})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if hasattr(self, "mean"):  # resuming: the data has already shaped it
            return
        if "bimpala_probe" not in checkpoint:
            raise InputError("this checkpoint does not name its site: use Probe.load on its run's probe.safetensors")
        self._restore(checkpoint["bimpala_probe"], checkpoint["state_dict"])

    def _description(self) -> dict[str, Any]:
        return plain({name: getattr(self, name) for name in ("site", "task", "classes", "ridge", "scores", "source")})

    def _restore(self, about: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        task = choice("task", about["task"], TASKS)
        self._shape(str(about["site"]), task, about["classes"], about["source"], tensors["mean"], tensors["scale"])
        self.load_state_dict(tensors)
        self.scores = dict(about["scores"])

    def prepare(self, agent: nn.Module, site: str, split: Split, mean: Tensor, scale: Tensor) -> None:
        """Take zero weights, shaped for a site whose training activations have this mean and scale."""
        source = {**split.source, "weights": fingerprint(agent.state_dict())}
        self._shape(site, split.task, split.classes, source, mean, scale)
        self.bias.data.copy_(split.targets[split.train].mean(dim=0))

    def _shape(
        self, site: str, task: str, classes: Sequence[str], source: Mapping[str, Any], mean: Tensor, scale: Tensor
    ) -> None:
        self.site = site
        self.task = task
        self.classes = tuple(classes)
        self.source = dict(source)
        self.register_buffer("mean", mean.clone())
        self.register_buffer("scale", scale.clone())
        self.weight.data = torch.zeros(len(classes) or 1, *mean.shape)
        self.bias.data = torch.zeros(len(classes) or 1)

    def setup(self, stage: str) -> None:
        data = self._data()
        if not hasattr(self, "mean"):
            activations = data.activations[data.split.train]
            mean, scale = (part.view(activations.shape[1:]) for part in standardise_(activations.flatten(1).clone()))
            self.prepare(data.network, data.site, data.split, mean, scale)

    def _data(self) -> Any:
        data = getattr(self.trainer, "datamodule", None)
        if not hasattr(data, "activations"):
            raise InputError("a Probe trains on a bimpala.probes.ProbeData: give one as the data module")
        return data

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self._data().batch_size is not None:
            raise InputError("L-BFGS needs the whole training set in each step: with batch_size, choose an --optimizer")
        return torch.optim.LBFGS(self.parameters(), max_iter=25, tolerance_change=1e-12, line_search_fn="strong_wolfe")

    def loss(self, activations: Tensor, targets: Float[Tensor, "batch output"]) -> Float[Tensor, ""]:
        errors = (self(activations).double() - targets.double()).square().sum(dim=1)
        return errors.mean() + self.ridge * self.weight.double().square().sum()

    def training_step(self, batch: Batch) -> Tensor:
        return self.loss(*batch)

    def validation_step(self, batch: Batch) -> None:
        scores = {f"validation/{name}": value for name, value in self.score(*batch).items()}
        self.log_dict(scores, batch_size=len(batch[0]))

    def on_train_epoch_end(self) -> None:
        loss, gradient = self._progress()
        self.log_dict({"train/loss": loss, "train/gradient": gradient})

    def _progress(self) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
        """The loss on the whole training set, and its gradient's length as a share of that at zero weights."""
        data = self._data()
        activations, targets = (
            part[data.split.train].to(self.device) for part in (data.activations, data.split.targets)
        )
        with torch.enable_grad():
            loss = self.loss(activations, targets)
            gradient = torch.autograd.grad(loss, self.weight)[0].norm()
        centred = (targets - targets.mean(dim=0)).to(activations)
        at_zero = (2 * centred.T @ activations.flatten(1) / self.scale.flatten() / len(targets)).norm()
        return loss.detach(), gradient / at_zero.clamp(min=1e-30)

    def on_train_end(self) -> None:
        gradient = float(self._progress()[1])
        if not gradient <= _CONVERGED:
            raise RunError(
                f"the probe has not converged, so it is neither scored nor saved: {gradient:.1e} of its first gradient "
                f"is left, and the limit is {_CONVERGED:.0e}. Go on with --resume and a larger --trainer.max_epochs, "
                "or solve for it exactly with `bimpala probe`"
            )
        data = self._data()
        self.scores = self.score(data.activations[data.split.test], data.split.targets[data.split.test])
        for logger in self.loggers:
            logger.log_metrics({f"test/{name}": value for name, value in self.scores.items()}, self.global_step)
        if self.trainer.is_global_zero:
            path = run_of(self.trainer).probe_file
            self.save(path)
            scores = ", ".join(f"{name} {value:.3f}" for name, value in self.scores.items())
            self.print(f"{self.site} on the test levels: {scores}. Saved as {path}")
