"""The callback that writes a PPO run's tape."""

import math
import platform
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from bimpala.dual.core.optimiser import obstacle
from bimpala.dual.recording.recorder import Recorder
from bimpala.dual.replay.experience import Piece, PlannedStep, listing, snapshot_file
from bimpala.dual.replay.settings import FORMAT, Settings, arithmetic, processor
from bimpala.errors import InputError, integer
from bimpala.hardware.devices import background
from bimpala.hardware.tf32 import TF32
from bimpala.ppo import PPO
from bimpala.ppo.weights import module_state, named_parameters
from bimpala.run.writer import callbacks_of, run_of
from bimpala.storage.tensors import fingerprint, read_tensors, write_tensors

_CLOSEST = 16


class Tape(Callback):
    """Keeps what is needed to find any sample's frame and to replay the run: about 30 bytes a step, and snapshots.

    Args:
        every: Iterations between snapshots. Replay holds the frames and weights of this many in memory.
        spare_bytes: Snapshots come more often while they take no more than this in all, down to every 16 optimiser
            steps. A short stretch leaves rounding no time to grow, so the run also replays on another kind of CPU.
    """

    config_key = "tape"

    def __init__(self, *, every: int = 24, spare_bytes: int = 100_000_000) -> None:
        self.spare_bytes = int(spare_bytes)
        self.every = integer("the tape's `every`", every, 1, 10_000)
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: list[Future[None]] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, PPO):
            raise InputError("a tape needs a PPO model")
        if not pl_module.progress.iteration and (reason := _obstacle(trainer)):  # a run that has begun may go on
            raise InputError(f"a tape cannot replay {reason}: change that, or train without a tape (--tape null)")
        self._module = pl_module

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._folder = run_of(trainer).tape(trainer.global_rank)
        self._first = self._module.progress.iteration
        self._run = self._join_tape()
        self._iterations: list[dict[str, np.ndarray]] = []
        self._plan: list[PlannedStep] = []
        self._batch = self._taken = 0
        snapshot = 3 * sum(parameter.nbytes for parameter in pl_module.parameters())
        affordable = math.ceil(self._module.iterations * snapshot / max(self.spare_bytes, 1))
        self._every = min(self.every, max(affordable, math.ceil(_CLOSEST / trainer.num_training_batches)))
        self._clock = time.monotonic()
        self._thread = background("tape", pl_module.device)
        self._snapshot(trainer)  # also on a resume, which may be on other hardware

    def _join_tape(self) -> str:
        """The name of the run. On a resume, what is about to be trained again is dropped."""
        snapshots, pieces = listing(self._folder)
        weights = fingerprint(self._module.network.state_dict())
        if not snapshots:
            return weights
        if self._first == 0:
            raise InputError(f"{self._folder} already holds a tape: give the trainer another default_root_dir")
        ends = [self._header(piece.file)["weights"] for piece in pieces if piece.last == self._first]
        if ends and ends[0] != weights:
            raise InputError(f"the tape in {self._folder} does not lead to these weights")
        run = self._header(snapshot_file(snapshots[0]))["run"]
        stale = [snapshot_file(i) for i in snapshots if i > self._first]
        for name in stale + [piece.file for piece in pieces if piece.last > self._first]:
            (self._folder / name).unlink()
        return run

    def _header(self, name: str) -> dict[str, Any]:
        return read_tensors(self._folder / name, "file of the tape", FORMAT, [])[1]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batch = batch_idx
        if batch_idx == 0:
            self._taken = 0

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        group = optimizer.param_groups[0]
        momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
        place = (self._module.progress.iteration - 1, self._taken, self._batch + 1)
        self._plan.append(PlannedStep(*place, trainer.accumulate_grad_batches, float(group["lr"]), float(momentum)))
        self._taken = self._batch + 1

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = self._module.rollouts
        if self._first + len(self._iterations) == self._module.progress.iteration:  # a flush has been here first
            return
        order = data.order.astype(np.int16 if data.size <= 2**15 else np.int32)
        self._iterations.append(data.rollout.columns | {"order": order})
        if self._module.progress.iteration % self._every == 0:
            self._write_piece(trainer)
            self._snapshot(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.flush(trainer)  # a checkpoint must never be ahead of the tape

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flush(trainer)
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def flush(self, trainer: Trainer) -> None:
        """Put every finished iteration on disk. All ranks must call this together."""
        if self._thread is not None:
            if self._batch + 1 == trainer.num_training_batches and self._taken > self._batch:
                self.on_train_epoch_end(trainer, self._module)  # whichever callback asks, and whenever
            if self._first + len(self._iterations) == self._module.progress.iteration:
                self._write_piece(trainer)
            self._wait()
            trainer.strategy.barrier()

    def _close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
        self._thread = None

    def _later(self, job: Callable[[], None]) -> None:
        assert self._thread is not None
        self._wait(keep=1)
        self._jobs.append(self._thread.submit(job))

    def _wait(self, keep: int = 0) -> None:
        while len(self._jobs) > keep:
            self._jobs.pop(0).result()

    def _write_piece(self, trainer: Trainer) -> None:
        iterations, plan = self._iterations, self._plan
        if not iterations:
            return
        piece = Piece(self._first, self._first + len(iterations))
        self._first = piece.last
        self._iterations = []
        self._plan = []
        weights = fingerprint(self._module.network.state_dict())
        header = {"format": FORMAT, "run": self._run, "step": trainer.global_step, "weights": weights}
        header["seconds"] = time.monotonic() - self._clock
        self._clock = time.monotonic()

        def write() -> None:
            tensors = {name: torch.from_numpy(np.stack([each[name] for each in iterations])) for name in iterations[0]}
            write_tensors(
                self._folder / piece.file, tensors | {"plan": torch.tensor(plan, dtype=torch.float64)}, header
            )

        self._later(write)

    def _snapshot(self, trainer: Trainer) -> None:
        module, optimizer = self._module, trainer.optimizers[0]
        games = module.rollouts.own_state()["collector"]["games"]
        tensors = {"episode_steps": torch.tensor([step for _, step in games])}
        if trainer.is_global_zero:
            tensors |= {f"weights/{name}": weight.clone() for name, weight in module_state(module).items()}
            for name, parameter in named_parameters(module).items():
                state = optimizer.state.get(parameter, {}).items()
                tensors |= {f"optimizer/{name}/{key}": x.clone() for key, x in state if isinstance(x, Tensor)}
        header = _settings(trainer, module, self._run).header()
        path = self._folder / snapshot_file(module.progress.iteration)

        def write() -> None:
            for i, (state, _) in enumerate(games):
                tensors[f"games/{i}"] = torch.tensor(np.frombuffer(zlib.compress(state.cpu().numpy(), 1), np.uint8))
            write_tensors(path, tensors, header)

        self._later(write)


def _obstacle(trainer: Trainer) -> str | None:
    return obstacle(trainer) or ("several parameter groups" if len(trainer.optimizers[0].param_groups) > 1 else None)


def _settings(trainer: Trainer, module: PPO, run: str) -> Settings:
    data = module.rollouts
    optimizer = trainer.optimizers[0]
    reason = _obstacle(trainer)  # a callback may have added a parameter group since the start
    optimised = {id(parameter) for parameter in optimizer.param_groups[0]["params"]}
    options = {key: value for key, value in optimizer.param_groups[0].items() if key in optimizer.defaults}
    task = data.env.as_task()
    tf32 = TF32.current()
    return Settings(
        run=run,
        step=trainer.global_step,
        task=task,
        procgen=getattr(data.env, "drawn_by", None),
        ranks=trainer.world_size,
        num_envs=data.num_envs,
        rollout_steps=data.rollout_steps,
        max_episode_steps=data.max_episode_steps,
        given_levels=data.level_replay is not None,
        obstacle=reason,
        loss=dict(module.loss_settings),
        module=type(module).__name__,
        own_loss=any(map(module.overrides, ("extra_loss", "loss"))),
        optimised=[name for name, own in named_parameters(module).items() if id(own) in optimised],
        optimizer=None if reason else {"name": type(optimizer).__name__, "options": options | {"lr": 0.0}},
        gradient_clip=trainer.gradient_clip_val,
        precision=str(trainer.precision),
        compiled=module.compiled,
        keeps_casts=True,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        tf32=tf32.convolutions,
        matmul=tf32.matmul,
        tapped=[name for recorder in callbacks_of(trainer, Recorder) for name in recorder.layers],
        device=module.device.type,
        threads=torch.get_num_threads(),
        arithmetic=arithmetic(module.device, torch.get_num_threads()),
        processor=processor(module.device),
        machine=f"{platform.machine()}, torch {torch.__version__}",
    )
