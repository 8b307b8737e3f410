"""What joins PPO to a run: its checks, its length, its log and its checkpoints. None of this changes an update.

`RunModule.configure_callbacks` adds the two callbacks that every run has: `Iterations`, below, and `RunWriter`.
"""

import inspect
import math
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn
from typing_extensions import Self

from bimpala.envs import Environment
from bimpala.envs.met import Met
from bimpala.envs.task import Task
from bimpala.errors import InputError, RunError, check_range
from bimpala.hardware import tf32
from bimpala.hardware.devices import check_compiler
from bimpala.nn import Agent, Origin
from bimpala.nn.agent import Frames, Outputs
from bimpala.nn.file import checkpoint_agent, describe
from bimpala.ppo.actor import check_outputs
from bimpala.ppo.collect import Rollouts
from bimpala.ppo.statistics import Statistics
from bimpala.ppo.weights import channels_last
from bimpala.run import Run, formats
from bimpala.run.progress import LevelsMet, Progress, progress_of
from bimpala.run.writer import RunWriter, callbacks_of, run_of
from bimpala.storage.plain import is_plain, plain

GRADIENT_CLIP = 0.5
_LIGHTNINGS_EPOCHS = 1000  # what it puts for a `max_epochs` that was not given, before any hook can look
_OCCASIONAL = ("charts/episodic_", "charts/held_out_", "charts/test_")  # tags that an iteration may lack
_WHITENING_LEVELS = 256


class RunModule(LightningModule):
    """Everything of `PPO` that is not the algorithm.

    Attributes:
        progress: That of the run which it trains, or replays.
        earlier_task: That on which its weights trained before this fit, if any.
        reported: What `report` was given in this iteration.
        iterations: The length of the schedule. The trainer's own limits may stop the run sooner.
    """

    anneal: bool

    def __init__(self, network: nn.Module | None, total_steps: int, compile: bool | None) -> None:
        super().__init__()
        check_range("total_steps", total_steps, 1, 10**11)
        given = collect_init_args(inspect.currentframe(), [], (RunModule,))  # type: ignore[arg-type]
        objects = [name for each in given for name, value in each.items() if name == "network" or not is_plain(value)]
        self.save_hyperparameters(ignore=objects, logger=False)  # a checkpoint holds only plain data
        self.network = (Agent() if network is None else network).train()
        self.total_steps = math.ceil(total_steps)
        self.progress = Progress()
        self.statistics = Statistics()
        self.earlier_task: Task | None = None
        self.reported: dict[str, float] = {}
        self.whole_iteration = True
        self._network_given = network is not None
        self._compile = compile
        self._set_up = False

    def start_training(self) -> None:
        """Called before the first iteration, after the other callbacks have put their hooks on."""

    def start_iteration(self) -> None:
        """Called before an iteration's first minibatch."""

    @property
    def loss_settings(self) -> dict[str, float]:
        raise NotImplementedError

    def forward(self, frames: Frames) -> Outputs:
        """The network's logits and values."""
        return self.network(frames)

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
        return self.progress.env_steps

    @property
    def compiled(self) -> bool:
        return self.device.type == "cuda" if self._compile is None else self._compile

    def report(self, metrics: Mapping[str, float]) -> None:
        """Log against environment steps, and offer the values to callbacks such as EarlyStopping.

        Args:
            metrics: Numbers, by their tags.
        """
        metrics = {name: float(value) for name, value in metrics.items()}
        self.reported |= metrics
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(metrics), step=self.env_steps)

    def is_due(self, times: int) -> bool:
        """Whether the iteration that just ended is the last, or one of some evenly spaced ones.

        Args:
            times: How many of those the run has.
        """
        trainer = self.trainer
        done = self.progress.iteration
        last = done == trainer.max_epochs or trainer.global_step == trainer.max_steps or trainer.should_stop
        return last or done * times // self.iterations > (done - 1) * times // self.iterations

    def stamped(self) -> nn.Module:
        """The network, with its `origin` brought up to date."""
        task = self.rollouts.env.as_task().after(self.earlier_task)
        origin = Origin(task, self.env_steps, self.progress.met)
        setattr(self.network, "origin", origin)  # noqa: B010 (a user's class declares no such attribute)
        return self.network

    def configure_callbacks(self) -> list[Callback]:
        """Lightning adds these to the trainer's own. `fit` gives both itself, with its settings."""
        trainer: Any = self.trainer
        needed: list[Callback] = []
        if not callbacks_of(trainer, Iterations):
            needed.append(Iterations())
        if not (callbacks_of(trainer, RunWriter) or trainer.fast_dev_run):
            needed.append(RunWriter(checkpoints=bool(trainer.checkpoint_callbacks)))
        return needed

    def setup(self, stage: str) -> None:
        self._check_class()
        _suit(self.trainer)
        self._join_run()
        self._note_settings()
        if isinstance(self.network, Agent):
            _introduce(self.network, self.rollouts.env)
        check_outputs(self.network, self.rollouts.env, self.rollouts.num_envs)
        channels_last(self.network)
        if self.compiled:
            check_compiler(self.device)
        self._set_up = True

    def _check_class(self) -> None:
        name = type(self).__name__
        if type(self).forward is not RunModule.forward:
            raise InputError(
                f"{name} overrides `forward`, but the network alone acts, trains and is saved as the agent: "
                "move that code into the network's own `forward`"
            )
        if not callbacks_of(self.trainer, Iterations):
            raise InputError(f"{name}.configure_callbacks must also return those of super().configure_callbacks()")

    def _join_run(self) -> None:
        """Take on the progress of this trainer's run, and what the weights have already trained on."""
        trainer = self.trainer
        env = self.rollouts.env
        if self.progress is not progress_of(trainer):
            self.progress = progress_of(trainer)
            self.statistics = Statistics()
        self.earlier_task = _trained_on(self.network) or self.earlier_task
        per_iteration = self.rollouts.size * trainer.world_size
        if self.progress.iteration and not trainer.ckpt_path:
            _check_same_levels(self.earlier_task, env.as_task())
        else:
            self.progress.per_iteration = per_iteration
            self.progress.met = LevelsMet(env, Met() if self.earlier_task is None else _met_by(self.network))
        self.iterations = math.ceil(self.total_steps / per_iteration)
        callbacks_of(trainer, Iterations)[0].limit(trainer, self.iterations)

    def _note_settings(self) -> None:
        """Configs and checkpoints hold the constructor's arguments, and these attributes may have been set since."""
        now = self.loss_settings | {"anneal": self.anneal}
        self.hparams.update({name: value for name, value in now.items() if name in self.hparams})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._note_settings()
        checkpoint["bimpala_agent"] = describe(self.stamped())
        checkpoint["recent_episodes"] = list(self.statistics.recent)
        checkpoint["whole_iteration"] = self.whole_iteration
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {  # a subclass may have saved objects too
            name: plain(x) if isinstance(x, np.generic) else x for name, x in self.hparams.items() if is_plain(x)
        }

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **given: Any) -> Self:
        """The module of a checkpoint, with the settings that it trained under.

        Args:
            checkpoint_path: The file.
            *args: As in Lightning.
            **given: Arguments of the constructor, in place of the checkpoint's. A network of your own class must be
                given as `network`.
        """
        module = super().load_from_checkpoint(checkpoint_path, *args, **given)
        if not module._settings_were_saved:
            vars(module).update(formats.module_settings(Run.holding(checkpoint_path), given))
        return module

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.statistics.recent = deque(checkpoint.get("recent_episodes", ()))
        about = checkpoint.get("bimpala_agent", {})
        if self._set_up:  # a fit goes on from it
            self.earlier_task = Task.from_stored(about["task"]) if about.get("task") else None
            _check_same_levels(self.earlier_task, self.rollouts.env.as_task())
            self.progress.rate_left = _rate_left(checkpoint)
        else:
            self._settings_were_saved = self.CHECKPOINT_HYPER_PARAMS_NAME in checkpoint
            self._load_network(checkpoint)
        own = describe(self.network)["network"]
        for name, saved in (about.get("network") or {}).items():
            if own and own.get(name) != saved:
                raise InputError(f"the checkpoint's network has {name} = {saved}, but this one has {own.get(name)}")

    def _load_network(self, checkpoint: dict[str, Any]) -> None:
        """Unless the constructor was given a network, or made one of a user's class, build the checkpoint's own."""
        keep = self._network_given or describe(self.network)["network"] is None
        if not keep and checkpoint.get("bimpala_agent", {}).get("network") is None:
            raise InputError("this checkpoint's network is of your own class: pass an instance as `network`")
        self.network = checkpoint_agent("the checkpoint", checkpoint, self.network if keep else None).train()


class Iterations(Callback):
    """Begins and ends each iteration of a `RunModule`, so that a subclass can override any of the module's hooks.

    Args:
        max_epochs: The user's own limit, or −1 for none. By default, the trainer's.
    """

    def __init__(self, max_epochs: int | None = None) -> None:
        self._users_limit = max_epochs
        self._our_limit: int | None = None

    def limit(self, trainer: Trainer, iterations: int) -> None:
        """Stop after this many, or at the user's own `max_epochs`."""
        changed_since = self._our_limit is not None and trainer.max_epochs != self._our_limit
        if self._users_limit is None or changed_since:
            self._users_limit = _epochs_given(trainer, iterations)
        self._our_limit = iterations if self._users_limit == -1 else min(iterations, self._users_limit)
        trainer.fit_loop.max_epochs = self._our_limit

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        next_rate = 1 - module.progress.iteration / module.iterations
        if module.anneal and not trainer.lr_scheduler_configs and next_rate > module.progress.rate_left:
            raise InputError(
                f"this run's learning rate has fallen towards zero, and total_steps = {module.total_steps:,} would "
                "raise it again: to train further, begin a new run with its weights, by `bimpala fit --from RUN`"
            )

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.whole_iteration = True
        module.start_training()

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        module.whole_iteration = batch_idx + 1 == trainer.num_training_batches
        if batch_idx == 0:
            module.reported.clear()
            module.progress.met.add(_levels_of_all_ranks(trainer, module.rollouts))
            module.start_iteration()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Once an iteration, since it waits for the device, and before any callback sees the iteration end.
        if module.whole_iteration or trainer.global_step == trainer.max_steps:
            finite = torch.stack([module.statistics.finite(), *(x.isfinite().all() for x in module.parameters())])
            if not trainer.strategy.reduce_boolean_decision(bool(finite.all())):
                raise RunError(f"the loss or the weights are not finite at step {module.env_steps:,}")

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.report(module.statistics.finish(trainer, module.rollouts.rollout, module.iterations))


def _suit(trainer: Trainer) -> None:
    """Refuse the settings of a trainer that are unsafe for PPO, and fill in those that it leaves open."""
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise InputError(f"precision {trainer.precision} is unsafe for PPO: use 32-true or bf16-mixed")
    if trainer.gradient_clip_val is None:
        trainer.gradient_clip_val = GRADIENT_CLIP
    check_range("gradient_clip_val", trainer.gradient_clip_val, 0, math.inf)
    tf32.allow_in_convolutions(False)  # it would round them too coarsely to attribute them
    for stopping in callbacks_of(trainer, EarlyStopping):
        if stopping.monitor.startswith(_OCCASIONAL):
            stopping.strict = False


def _epochs_given(trainer: Trainer, iterations: int) -> int:
    """A trainer's `max_epochs`, or −1 if that is Lightning's default."""
    if trainer.max_epochs != _LIGHTNINGS_EPOCHS:
        return trainer.max_epochs or 0
    if iterations > _LIGHTNINGS_EPOCHS:
        warnings.warn(
            f"max_epochs = 1000 is Lightning's default, so PPO goes on to its total_steps, {iterations:,} epochs. "
            "To stop sooner, lower total_steps; to say that there is no limit, pass max_epochs=-1",
            stacklevel=1,
        )
    return -1


def _levels_of_all_ranks(trainer: Trainer, data: Rollouts) -> np.ndarray:
    own = np.unique(data.rollout.columns["level"])
    ranks = [own] * trainer.world_size
    if len(ranks) > 1:
        dist.all_gather_object(ranks, own)
    return np.concatenate(ranks)


def _rate_left(checkpoint: Mapping[str, Any]) -> float:
    """The share of its first learning rate with which a checkpoint's last iteration trained."""
    groups = [group for state in checkpoint.get("optimizer_states", ()) for group in state["param_groups"]]
    return next((group["lr"] / group["initial_lr"] for group in groups if group.get("initial_lr")), 1.0)


def _trained_on(network: nn.Module) -> Task | None:
    """A new network may have been given an origin by hand, and has trained on nothing."""
    origin = getattr(network, "origin", None)
    if isinstance(origin, Origin) and (origin.steps or (origin.task and origin.task.levels)):
        return origin.task
    return None


def _met_by(network: nn.Module) -> Met | None:
    met = getattr(network, "origin", Origin()).met
    return None if met is None else met()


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
        game = env.make(0)
        frames = []
        for _ in range(_WHITENING_LEVELS):
            frames.append(game.frame.copy())
            game.reset()
        agent.fit_whitening(np.stack(frames))
