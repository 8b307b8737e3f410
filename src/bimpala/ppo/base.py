"""What makes a module that trains an agent a part of a run: its folder, its progress, its log and its checkpoints."""

import inspect
import math
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn

from bimpala.envs import Environment
from bimpala.envs.task import Task
from bimpala.errors import InputError, RunError, check_range
from bimpala.hardware import tf32
from bimpala.hardware.devices import check_compiler
from bimpala.nn import Agent, Origin
from bimpala.nn.file import checkpoint_agent, describe
from bimpala.ppo.actor import check_outputs
from bimpala.ppo.data import Rollouts
from bimpala.ppo.statistics import Statistics
from bimpala.ppo.weights import channels_last
from bimpala.run import Run
from bimpala.run.progress import Progress, progress_of
from bimpala.run.writer import RunWriter, callbacks_of, run_of
from bimpala.storage.plain import is_plain, plain

GRADIENT_CLIP = 0.5
_OCCASIONAL = ("charts/episodic_", "charts/held_out_")  # tags that an iteration may lack
_WHITENING_LEVELS = 256


class AgentModule(LightningModule):
    """Everything of `PPO` that is not the algorithm.

    Attributes:
        run_progress: That of the run which it trains, or replays.
        earlier_task: That on which its weights trained before this fit, if any.
        reported: What `report` was given in this iteration.
        iterations: The length of the schedule. The trainer's own limits may stop the run sooner.
    """

    def __init__(self, network: nn.Module | None, total_steps: int, compile: bool | None) -> None:
        super().__init__()
        check_range("total_steps", total_steps, 1, 10**11)
        given = collect_init_args(inspect.currentframe(), [], (AgentModule,))  # type: ignore[arg-type]
        objects = [name for each in given for name, value in each.items() if name == "network" or not is_plain(value)]
        self.save_hyperparameters(ignore=objects, logger=False)  # a checkpoint holds only plain data
        self.network = (Agent() if network is None else network).train()
        self.total_steps = math.ceil(total_steps)
        self.run_progress = Progress()
        self.run_statistics = Statistics()
        self.earlier_task: Task | None = None
        self.reported: dict[str, float] = {}
        self.whole_iteration = True
        self._network_given = network is not None
        self._compile = compile
        self._attached = False

    def loss_names(self) -> list[str]:
        """Those of the statistics that a training step adds up."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Called as training starts, after the callbacks have put their hooks on."""

    def start_iteration(self) -> None:
        """Called before an iteration's first minibatch."""

    @property
    def acting_network(self) -> nn.Module:
        """What acts."""
        return self.network

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        # Every hook comes after Lightning has turned "no limit given" into 1,000 epochs.
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        self._attached = isinstance(trainer, Trainer)
        if self._attached and not callbacks_of(trainer, Iterations):
            trainer.fit_loop.max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
            trainer.callbacks.append(Iterations())
            if not (trainer.fast_dev_run or callbacks_of(trainer, RunWriter)):
                trainer.callbacks.append(RunWriter(checkpoints=bool(trainer.checkpoint_callbacks)))

    @property
    def run(self) -> Run:
        """The run that training writes."""
        return run_of(self.trainer)

    @property
    def rollouts(self) -> Rollouts:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, Rollouts):
            raise InputError("PPO needs bimpala.ppo.Rollouts as its datamodule")
        return data

    @property
    def env_steps(self) -> int:
        """Environment steps so far: the x axis of every curve."""
        return self.run_progress.env_steps

    @property
    def compiled(self) -> bool:
        return self.device.type == "cuda" if self._compile is None else self._compile

    @property
    def recent_return(self) -> float | None:
        """Mean return of the last 500 or so episodes, or of the last tenth of the run if that has fewer."""
        return self.run_statistics.recent_return

    def report(self, metrics: Mapping[str, float]) -> None:
        """Log against environment steps, and offer the values to callbacks such as EarlyStopping."""
        metrics = {name: float(value) for name, value in metrics.items()}
        self.reported |= metrics
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(metrics), step=self.env_steps)

    def trained_task(self) -> Task:
        """The environment's task, with all the levels on which these weights have trained."""
        return self.rollouts.env.as_task().after(self.earlier_task)

    def stamped(self) -> nn.Module:
        """The network, with its `origin` brought up to date."""
        origin = Origin(self.trained_task(), self.env_steps)
        setattr(self.network, "origin", origin)  # noqa: B010 (a user's class declares no such attribute)
        return self.network

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.precision not in ("32-true", "bf16-mixed"):
            raise InputError(f"precision {trainer.precision} is unsafe for PPO: use 32-true or bf16-mixed")
        if trainer.gradient_clip_val is None:
            trainer.gradient_clip_val = GRADIENT_CLIP
        check_range("gradient_clip_val", trainer.gradient_clip_val, 0, math.inf)
        tf32.allow_in_convolutions(False)  # it would round them too coarsely to attribute them
        for stopping in callbacks_of(trainer, EarlyStopping):
            stopping.strict &= not stopping.monitor.startswith(_OCCASIONAL)
        if self.run_progress is not progress_of(trainer):
            self.run_progress = progress_of(trainer)
            self.run_statistics = Statistics()
        self.earlier_task = _trained_on(self.network) or self.earlier_task
        if self.run_progress.iteration and not trainer.ckpt_path:
            _check_same_levels(self.earlier_task, self.rollouts.env.as_task())
        else:
            self.run_progress.per_iteration = self.rollouts.size * trainer.world_size
        self.iterations = math.ceil(self.total_steps / (self.rollouts.size * trainer.world_size))
        callbacks_of(trainer, Iterations)[0].limit(trainer, self.iterations)
        if isinstance(self.network, Agent):
            _introduce(self.network, self.rollouts.env)
        check_outputs(self.acting_network, self.rollouts.env, self.rollouts.num_envs)
        channels_last(self.network)
        if self.compiled:
            check_compiler(self.device)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["bimpala_agent"] = describe(self.stamped())
        checkpoint["recent_episodes"] = list(self.run_statistics.recent)
        checkpoint["whole_iteration"] = self.whole_iteration
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {  # a subclass may have saved objects too
            name: plain(x) if isinstance(x, np.generic) else x for name, x in self.hparams.items() if is_plain(x)
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.run_statistics.recent = deque(checkpoint.get("recent_episodes", ()))
        saved = checkpoint.get("bimpala_agent", {}).get("network")
        own = describe(self.network)["network"]
        if self._attached:
            self.earlier_task = _stored_task(checkpoint.get("bimpala_agent", {}))
            _check_same_levels(self.earlier_task, self.rollouts.env.as_task())
        else:  # load_from_checkpoint
            if self.CHECKPOINT_HYPER_PARAMS_NAME not in checkpoint:
                warnings.warn("this checkpoint has no loss settings: pass those of its run's config.yaml", stacklevel=1)
            if not self._network_given and own is not None:
                if saved is None:
                    raise InputError("this checkpoint's network is of your own class: pass an instance as `network`")
                self.network = checkpoint_agent("the checkpoint", checkpoint, None)
                own = saved
            checkpoint_agent("the checkpoint", checkpoint, self.network).train()
        for name in saved or ():
            if own and own.get(name) != saved[name]:
                raise InputError(
                    f"the checkpoint's network has {name} = {saved[name]}, but this one has {own.get(name)}"
                )


class Iterations(Callback):
    """Begins and ends each iteration for an `AgentModule`, whose own hooks are left for its subclasses."""

    def __init__(self) -> None:
        self._users_limit = -1
        self._our_limit: int | None = None

    def limit(self, trainer: Trainer, iterations: int) -> None:
        """Stop after this many, or at the user's own `max_epochs`."""
        if trainer.max_epochs != self._our_limit:  # a second `fit` must not take the first one's length for the user's
            self._users_limit = trainer.max_epochs or 0
        self._our_limit = iterations if self._users_limit == -1 else min(iterations, self._users_limit)
        trainer.fit_loop.max_epochs = self._our_limit

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.whole_iteration = True
        module.run_statistics.begin(module.loss_names(), module.device)
        module.prepare()

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        module.whole_iteration = batch_idx + 1 == trainer.num_training_batches
        if batch_idx == 0:
            module.reported.clear()
            module.start_iteration()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Once an iteration, since it waits for the device, and before any callback sees the iteration end.
        if module.whole_iteration or trainer.global_step == trainer.max_steps:
            finite = torch.stack([module.run_statistics.finite(), *(x.isfinite().all() for x in module.parameters())])
            if not trainer.strategy.reduce_boolean_decision(bool(finite.all())):
                raise RunError(f"the loss or the weights are not finite at step {module.env_steps:,}")

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.report(module.run_statistics.finish(trainer, module.rollouts.rollout, module.iterations))


def _stored_task(about: Mapping[str, Any]) -> Task | None:
    return Task.from_stored(about["task"]) if about.get("task") else None


def _trained_on(network: nn.Module) -> Task | None:
    """A new network may have been given an origin by hand, and has trained on nothing."""
    origin = getattr(network, "origin", None)
    return (
        origin.task if isinstance(origin, Origin) and (origin.steps or (origin.task and origin.task.levels)) else None
    )


def _check_same_levels(before: Task | None, now: Task) -> None:
    """A saved ProcGen game holds its range of levels, and would go on drawing from that."""
    if before is None or before.game is None or now.game is None:
        return
    for name in ("start_level", "num_levels"):
        if name in before.init_args and before.init_args[name] != now.init_args[name]:
            raise InputError(
                f"a run cannot go on with {name} = {now.init_args[name]}, since its games hold "
                f"{before.init_args[name]}: begin a new run with its weights, by `fit --from` or with a new Trainer "
                "and no checkpoint"
            )


def _introduce(agent: Agent, env: Environment) -> None:
    """Refuse a crop that hides part of the maze, and fit a new agent's whitening to the first frames of some levels."""
    env.check_in_view(agent)
    if agent.whitening is not None and not agent.whitening.fitted:
        game = env.fastest().make(0)
        frames = []
        for _ in range(_WHITENING_LEVELS):
            frames.append(game.frame.copy())
            game.reset()
        agent.fit_whitening(np.stack(frames))
