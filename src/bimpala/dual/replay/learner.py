"""Training again from a snapshot, on the taped experience, with the same arithmetic as the run."""

import os
import weakref
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from bimpala.dual.core.history import Record
from bimpala.dual.core.hooks import BackwardHook
from bimpala.dual.core.layers import Weights, find
from bimpala.dual.core.passes import private_copy
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.settings import Settings
from bimpala.dual.replay.updates import Update
from bimpala.errors import InputError
from bimpala.hardware.devices import check_compiler, compile_exactly, deterministic, find_device
from bimpala.hardware.tf32 import TF32
from bimpala.policies.contract import copy_network
from bimpala.ppo import PPO
from bimpala.ppo.weights import channels_last, clip_norm, module_state, named_parameters
from bimpala.run.progress import Progress

_ACTING_BATCH = 128
_OPTIMIZERS = {kind.__name__: kind for kind in (SGD, Adam, AdamW)}


class Snapshot:
    """The state before an iteration."""

    def __init__(self, experience: Experience, iteration: int) -> None:
        self.iteration = iteration
        self._tensors, self.settings = experience.snapshot(iteration, 0)
        if self.settings.run != experience.settings.run:
            raise InputError(f"the snapshot of iteration {iteration:,} in {experience.run} belongs to another run")
        if self.settings.obstacle:
            raise InputError(f"replay cannot account for {self.settings.obstacle}")
        self.weights = self._under("weights/")

    def optimizer_state(self, parameter: str) -> dict[str, Tensor]:
        return self._under(f"optimizer/{parameter}/")

    def _under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x.clone() for name, x in self._tensors.items() if name.startswith(prefix)}


def replay_device(experience: Experience, device: str | torch.device | None) -> torch.device:
    """By default, the kind of device that trained the run, if there is one here."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # as Lightning does for deterministic training
    return find_device(device or (experience.settings.device if torch.cuda.is_available() else "cpu"))


class Learner:
    """A network and its optimiser, outside Lightning. `backward` returns the records of the layers in `keep`."""

    def __init__(
        self, network: nn.Module, device: torch.device, keep: Collection[str] = (), module: PPO | None = None
    ) -> None:
        self.module = PPO(nn.Identity()) if module is None else private_copy(module)
        self.network = self.module.network = copy_network(network)
        self.module.to(device).train().requires_grad_(True)
        channels_last(self.network)
        self.device = device
        self.settings: Settings
        self._prepared: tuple[bool, bool] | None = None  # whether it is compiled, and keeps its casts
        self._caught: list[tuple[str, Tensor, Tensor]] = []
        self._tapped = set(keep)
        for name in keep:
            tap = BackwardHook(find(self.network, name).mapper, partial(_catch, self._caught, name))
            weakref.finalize(self, tap.remove)

    def start_from(self, snapshot: Snapshot) -> None:
        self.adopt(snapshot.settings)
        self.load(snapshot.weights)
        assert snapshot.settings.optimizer is not None  # only a run with an obstacle has none
        name = snapshot.settings.optimizer["name"]
        options = snapshot.settings.optimizer["options"]
        parameters = named_parameters(self.module)
        parameters = {key: parameters[key] for key in snapshot.settings.optimised or parameters}
        self.optimizer = _OPTIMIZERS[name](parameters.values())
        states = {}
        for i, (name, parameter) in enumerate(parameters.items()):
            if state := snapshot.optimizer_state(name):
                # A fused optimiser walks memory in order, so the moments must be laid out like their parameter.
                states[i] = {key: torch.empty_like(parameter).copy_(x) if x.ndim else x for key, x in state.items()}
        groups = [self.optimizer.state_dict()["param_groups"][0] | options | {"capturable": False}]
        self.optimizer.load_state_dict({"state": states, "param_groups": groups})

    def load(self, weights: Weights) -> None:
        own = module_state(self.module)
        if misfits := [name for name in own.keys() | weights.keys() if name not in own or name not in weights]:
            raise InputError(f"the module and the run's tape do not both have {misfits[0]}: pass the run's `module`")
        for name, tensor in own.items():
            tensor.copy_(weights[name])

    def adopt(self, settings: Settings) -> None:
        """Take on the arithmetic of a part of the run. After a resume it may have changed."""
        compiled = settings.compiled and settings.device == self.device.type
        if self._prepared != (compiled, settings.keeps_casts):
            if compiled:
                check_compiler(self.device)
                for name in tapped_layers(self.network, settings) - self._tapped:
                    BackwardHook(find(self.network, name).mapper, None)  # so that the compiler fuses as it did then
                    self._tapped.add(name)
            compiler = compile_exactly if settings.keeps_casts else partial(torch.compile, dynamic=False)
            self._loss = compiler(self.module.loss) if compiled else self.module.loss
            self._prepared = compiled, settings.keeps_casts
        self.module.loss_settings = dict(settings.loss)
        self.settings = settings

    @property
    def mixed(self) -> bool:
        return self.settings.precision == "bf16-mixed"

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed, cache_enabled=False)

    def losses(self, batch: dict[str, Tensor], update: Update) -> Float[Tensor, " sample"]:
        self.module.progress = Progress(iteration=update.plan.iteration + 1, per_iteration=update.per_iteration)
        losses, _ = self._loss(batch, mixed=self.mixed)
        return losses

    def backward(self, update: Update, dropped: Int[Tensor, " id"] | None = None) -> list[Record]:
        """Leave the update's gradient in the network. A dropped sample's loss counts as zero."""
        self.module.zero_grad()
        records, ranks = [], len(update.rollouts)
        with torch.enable_grad():
            for batch in update.batches():
                losses = self.losses(batch, update)
                if dropped is not None:
                    losses = losses * torch.isin(batch["id"], dropped, invert=True)
                (losses.mean() / update.plan.accumulate / ranks).backward()
                records += [Record(name, batch["id"], keys, errors * ranks) for name, keys, errors in self._caught]
                self._caught.clear()
        return records

    def log_probs(self, samples: dict[str, Tensor]) -> Float[Tensor, " sample"]:
        """Of a rollout's actions, under the present weights."""
        with torch.no_grad(), self.autocast():
            logits = torch.cat([self.network(frames)[0] for frames in samples["frames"].split(_ACTING_BATCH)])
        return logits.float().log_softmax(dim=1).gather(1, samples["action"].long()[:, None])[:, 0]

    def step(self, update: Update) -> None:
        group = self.optimizer.param_groups[0]
        group["lr"] = update.plan.lr
        if "betas" in group:
            group["betas"] = (update.plan.momentum, group["betas"][1])
        else:
            group["momentum"] = update.plan.momentum
        clip_norm(self.module, self.settings.gradient_clip)
        self.optimizer.step()

    def weights(self) -> Weights:
        return {name: tensor.clone() for name, tensor in module_state(self.module).items()}

    @contextmanager
    def rounding_as_trained(self) -> Iterator[None]:
        """How a sum is split over threads decides how it rounds."""
        threads = torch.get_num_threads()
        torch.set_num_threads(min(self.settings.threads, os.cpu_count() or 1))
        try:
            with deterministic(self.settings.deterministic), TF32(self.settings.tf32, self.settings.matmul).applied():
                yield
        finally:
            torch.set_num_threads(threads)


def tapped_layers(network: nn.Module, settings: Settings) -> set[str]:
    """The layers that the run's recorder watched."""
    return {find(network, name).layer.name for name in settings.tapped}


def _catch(caught: list[tuple[str, Tensor, Tensor]], layer: str, keys: Tensor, errors: Tensor, _: Tensor) -> None:
    caught.append((layer, keys.clone(), errors.to(torch.float32, copy=True)))
