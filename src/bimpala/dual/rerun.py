"""Training again from a snapshot, on the taped experience, with the same arithmetic as the run."""

import copy
import os
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from bimpala.dual.layers import Weights, find
from bimpala.dual.tape import Experience, PlannedStep, check_frames
from bimpala.dual.taps import Tap
from bimpala.envs.vector import VectorEnv, default_workers
from bimpala.errors import InputError
from bimpala.ppo.data import minibatch, on_device
from bimpala.ppo.module import PPO, channels_last, clip_norm

_ACTING_BATCH = 128
_OPTIMIZERS = {kind.__name__: kind for kind in (SGD, Adam, AdamW)}


@dataclass(frozen=True)
class Update:
    """One optimiser step of the tape. Its frames stay in the rollouts until `batches` gathers them."""

    plan: PlannedStep
    rollouts: list[tuple[dict[str, Tensor], Int[Tensor, "minibatch sample"]]]  # samples and order, by rank

    def batches(self) -> Iterator[dict[str, Tensor]]:
        for samples, order in self.rollouts:
            for rows in order[self.plan.first : self.plan.last]:
                yield minibatch(samples, rows)


class Snapshot:
    """The state before an iteration."""

    def __init__(self, experience: Experience, iteration: int) -> None:
        self.iteration = iteration
        self._tensors, self.settings = experience.snapshot(iteration, 0)
        if self.settings["run"] != experience.settings["run"]:
            raise InputError(f"the snapshot of iteration {iteration:,} in {experience.history} belongs to another run")
        if self.settings["obstacle"]:
            raise InputError(f"replay cannot account for {self.settings['obstacle']}")
        self.weights = self._under("weights/")

    def optimizer_state(self, parameter: str) -> dict[str, Tensor]:
        return self._under(f"optimizer/{parameter}/")

    def _under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x.clone() for name, x in self._tensors.items() if name.startswith(prefix)}


def replay_device(experience: Experience) -> torch.device:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # as Lightning does for deterministic training
    return torch.device("cuda" if experience.settings["device"] == "cuda" and torch.cuda.is_available() else "cpu")


def updates(experience: Experience, first: int, last: int) -> list[Update]:
    """Regenerate the frames of iterations `first` ≤ t < `last`, of which the first has a snapshot."""
    if experience.env is None:
        raise InputError("this run has an environment of its own: in Python, pass it as `env` to replay it")
    device, games = replay_device(experience), experience.games
    rollouts: dict[int, list[Any]] = {iteration: [] for iteration in range(first, last)}
    limit, workers = experience.settings["max_episode_steps"], default_workers(device.type, games)
    with closing(VectorEnv(experience.env, [0] * games, limit, workers)) as envs:
        for rank in range(experience.ranks):
            state = experience.snapshot(first, rank, ["episode_steps", *(f"games/{i}" for i in range(games))])[0]
            steps = state["episode_steps"].tolist()
            envs.set_state([(zlib.decompress(state[f"games/{i}"].numpy().tobytes()), steps[i]) for i in range(games)])
            for iteration, ranks in rollouts.items():
                piece = experience.piece(iteration)
                table = experience.read(piece, rank)
                columns = {
                    name: column[iteration - piece.first].copy() for name, column in table.items() if name != "plan"
                }
                frames = torch.empty(experience.steps, *envs.frames.shape, dtype=torch.uint8, device=device)
                for t, actions in enumerate(columns["action"]):
                    check_frames(envs.table["checksum"], columns["checksum"][t])
                    frames[t].copy_(torch.from_numpy(envs.frames))
                    envs.step(actions)
                first_id = iteration * experience.per_iteration + rank * experience.steps * games
                ranks.append(
                    (on_device(frames, columns, first_id), torch.from_numpy(columns["order"]).to(device).long())
                )
    pieces = dict.fromkeys(experience.piece(iteration) for iteration in rollouts)
    rows = [row for piece in pieces for row in experience.read(piece, 0)["plan"].tolist()]
    plans = [PlannedStep(int(i), int(a), int(b), int(n), lr, momentum) for i, a, b, n, lr, momentum in rows]
    return [Update(plan, rollouts[plan.iteration]) for plan in plans if plan.iteration in rollouts]


class Learner:
    """A network and its optimiser, outside Lightning."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self.network, self.device = copy.deepcopy(network).to(device).requires_grad_(True), device
        channels_last(self.network)
        self.settings: dict[str, Any] = {}
        self.module: PPO

    def start_from(self, snapshot: Snapshot) -> None:
        self.adopt(snapshot.settings)
        self.network.load_state_dict(snapshot.weights)
        name, options = (snapshot.settings["optimizer"][key] for key in ("name", "options"))
        self.optimizer = _OPTIMIZERS[name](self.network.parameters())
        states = {}
        for i, (name, parameter) in enumerate(self.network.named_parameters()):
            if state := snapshot.optimizer_state(name):
                # A fused optimiser walks memory in order, so the moments must be laid out like their parameter.
                states[i] = {key: torch.empty_like(parameter).copy_(x) if x.ndim else x for key, x in state.items()}
        groups = [self.optimizer.state_dict()["param_groups"][0] | options | {"capturable": False}]
        self.optimizer.load_state_dict({"state": states, "param_groups": groups})

    def adopt(self, settings: dict[str, Any]) -> None:
        """Take on the arithmetic of a part of the run. After a resume it may have changed."""
        compiled = settings["compiled"] and settings["device"] == self.device.type
        if not self.settings or compiled != self.module.compiled:
            for name in settings["tapped"] if compiled and not self.settings else ():
                Tap(find(self.network, name).mapper, None)  # so that the compiler fuses, and rounds, as it did then
            self.module = PPO(self.network, **settings["loss"], compile=compiled)
            self.module.prepare()
        self.settings = settings

    @property
    def mixed(self) -> bool:
        return self.settings["precision"] == "bf16-mixed"

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed, cache_enabled=False)

    def backward(self, update: Update, dropped: Int[Tensor, " id"] | None = None) -> None:
        """Leave the update's gradient in the network. A dropped sample's loss counts as zero."""
        self.optimizer.zero_grad()
        with torch.enable_grad():
            for batch in update.batches():
                with self.autocast():
                    losses = self.module.loss(batch)[0]
                if dropped is not None:
                    losses = losses * torch.isin(batch["id"], dropped, invert=True)
                (losses.mean() / update.plan.accumulate / len(update.rollouts)).backward()

    def log_probs(self, samples: dict[str, Tensor]) -> Float[Tensor, " sample"]:
        """Of a rollout's actions, under the present weights."""
        with torch.no_grad(), self.autocast():
            logits = torch.cat([self.network(frames)[0] for frames in samples["frames"].split(_ACTING_BATCH)])
        return logits.float().log_softmax(dim=1).gather(1, samples["action"].long()[:, None])[:, 0]

    def step(self, update: Update) -> None:
        group = self.optimizer.param_groups[0]
        group["lr"] = update.plan.lr
        group |= (
            {"betas": (update.plan.momentum, group["betas"][1])}
            if "betas" in group
            else {"momentum": update.plan.momentum}
        )
        clip_norm(self.network, self.settings["gradient_clip"])
        self.optimizer.step()

    def weights(self) -> Weights:
        return {name: tensor.clone() for name, tensor in self.network.state_dict().items()}

    @contextmanager
    def rounding_as_trained(self) -> Iterator[None]:
        """How a sum is split over threads decides how it rounds."""
        threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        warning = torch.is_deterministic_algorithms_warn_only_enabled()
        filling = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        torch.set_num_threads(min(self.settings["threads"], os.cpu_count() or 1))
        torch.use_deterministic_algorithms(self.settings["deterministic"], warn_only=True)
        tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, self.settings.get("tf32", False)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(deterministic, warn_only=warning)
            torch.backends.cudnn.allow_tf32 = tf32
            torch.utils.deterministic.fill_uninitialized_memory = filling  # type: ignore[attr-defined]
