"""Train an agent, or any other Lightning module, from a config."""

import contextlib
import logging
import os
import shlex
import signal
import sys
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch import nn
from torch.utils.tensorboard.summary import hparams

from bimpala.envs import Environment
from bimpala.errors import InputError, RunError, first_line
from bimpala.hardware import tf32
from bimpala.hardware.cores import usable_cores
from bimpala.nn.file import read_checkpoint
from bimpala.ppo import PPO, Rollouts
from bimpala.run import Run, formats
from bimpala.run.claim import check_resumable, claimed, set_history_aside
from bimpala.run.settings import check_same, flatten
from bimpala.run.writer import PARTIAL_CHECKPOINT
from bimpala.storage.files import check_format
from bimpala.storage.paths import PathLike
from bimpala.storage.tensors import fingerprint
from bimpala.training import configs, stored
from bimpala.training.ending import command, ending
from bimpala.training.request import Overrides, Request, read_request
from bimpala.training.trainer import FitCLI

_FOLDER_VARIABLE = "BIMPALA_RUN_DIR"  # tells the processes that Lightning starts which folder rank 0 chose
_QUIET = (
    "LightningCLI's args parameter",
    r".*configure_optimizers` will be overridden",
    r".*does not have many workers",
    r".*isinstance\(treespec, LeafSpec\)",
    "The number of training batches",
)


def fit(
    config: PathLike | Sequence[PathLike] = (),
    overrides: Overrides = (),
    *,
    run_dir: PathLike | None = None,
    resume: bool = False,
    ckpt_path: PathLike | None = None,
    start_from: PathLike | None = None,
    allow_import: str | Sequence[str] = (),
) -> Run:
    """Train as `bimpala fit` does, to the same weights, and return the run.

    Args:
        config: A bundled name or a YAML file; or several, the later over the earlier.
        overrides: Settings by their names on the command line, as in `{"optimizer.lr": 3e-4}`; or that line's words.
        run_dir: By default, the next `logs/<config>/version_<n>`.
        resume: Continue the run in `run_dir`. Without a config, it has its own settings.
        ckpt_path: Continue from this checkpoint in a new run, and leave the checkpoint's own run as it is.
        start_from: Begin a new run at step 0, with this run's last weights and, under any others given, its settings.
            Unless a seed is given it gets a new one, and so meets new levels.
        allow_import: Your own modules, which the settings of a stored run may import.
    """
    if _FOLDER_VARIABLE in os.environ and _rank():
        run_dir = os.environ[_FOLDER_VARIABLE]
    allowed = [allow_import] if isinstance(allow_import, str) else allow_import
    request = read_request(config, overrides, run_dir, resume, ckpt_path, start_from, allowed)
    if not request.layers and not any(word.startswith(("--model", "--help", "-h")) for word in request.words):
        raise InputError(f"give --config: a YAML file, or one of {', '.join(configs.bundled())}")
    return train(request)


def train(request: Request) -> Run:
    with _quiet(), contextlib.ExitStack() as stack:
        cli = FitCLI(request.layers, request.words)
        nodes = cli.config.trainer.num_nodes
        launched = max(int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "SLURM_NTASKS"))
        if request.run is None and max(nodes, launched) > 1:
            raise InputError("give --run_dir, so that every process of this job uses the same folder")
        run = request.run or Run.new(request.logs)
        checkpoint = run.checkpoint if request.resume and run.checkpoint.exists() else request.checkpoint
        saved = read_checkpoint(checkpoint) if checkpoint else None
        # Until there is a trainer, Lightning takes the first process of every node for rank 0.
        if _rank() == 0 and (nodes == 1 or int(os.environ.get("NODE_RANK", 0)) == 0):
            _claim(stack, run, request, cli)
        resumed_step = -1 if request.resume else None
        if checkpoint and saved:
            resumed_step = _reached(checkpoint, saved, cli)
        else:
            cli.load_first_weights()
        _train(cli, cli.build_trainer(run, resumed_step), run, checkpoint)
    return run


class Rehearsal(NamedTuple):
    """What a run of PPO would begin with: its config, and a fingerprint of its weights."""

    config: dict[str, Any]
    weights: str


class _Ready(Exception):
    """Training was about to take its first step."""


def rehearse(request: Request, on_cpu: bool) -> Rehearsal:
    """Meet every refusal that comes before a run's first step, in a scratch folder and without the user's loggers."""

    def stop(*_: object) -> None:
        raise _Ready

    with _quiet(), tempfile.TemporaryDirectory() as scratch:
        cli = FitCLI(request.layers, request.words)
        given = cli.config_init.trainer
        if not isinstance(cli.model, PPO) or given.fast_dev_run:
            raise InputError("a sweep needs runs of PPO that are saved")
        devices = len(given.devices) if isinstance(given.devices, list) else given.devices
        if given.num_nodes > 1 or str(devices) != "1":
            raise InputError("each run of a sweep trains on one device")
        given.logger = None
        if on_cpu:  # the machine that submits the runs may have no GPU
            given.update(Namespace(accelerator="cpu", devices=1))
        cli.load_first_weights()
        run = Run(scratch, check=False)
        trainer = cli.build_trainer(run, None)
        trainer.callbacks.append(LambdaCallback(on_train_start=stop))  # type: ignore[attr-defined]
        with contextlib.suppress(_Ready):
            _train(cli, trainer, run, None)
    return Rehearsal(cli.settings, fingerprint(cli.model.network.state_dict()))


def rebuild(run: Run, allowed: Collection[str]) -> tuple[nn.Module, Environment]:
    """A stored run's network, untrained, and its environment. They may import only the modules that are allowed."""
    with _quiet():
        cli = FitCLI([stored.settings_of(run, allowed)], [])
    if not isinstance(cli.model, PPO) or not isinstance(cli.datamodule, Rollouts):
        raise InputError(f"{run} is not a run of PPO")
    return cli.model.network, cli.datamodule.env


def _claim(stack: contextlib.ExitStack, run: Run, request: Request, cli: FitCLI) -> None:
    """Lock the run's folder, and tell the processes that Lightning starts which it is."""
    stack.enter_context(claimed(run, resume=request.resume))
    check_resumable(run)
    earlier = request.source or run
    if earlier.config_file.exists():
        check_same(earlier, earlier.settings, dict(flatten(cli.settings)))
    if not run.checkpoint.exists():
        set_history_aside(run)  # that of a run which stopped before its first checkpoint, and starts over
    os.environ[_FOLDER_VARIABLE] = str(run.path.resolve())
    stack.callback(os.environ.pop, _FOLDER_VARIABLE)


def _rank() -> int:
    return getattr(rank_zero_only, "rank", 0)


def _reached(path: Path, checkpoint: Mapping[str, Any], cli: FitCLI) -> int:
    """The step that a checkpoint's curves had reached, if training can go on from there."""
    check_format(path, "checkpoint", checkpoint.get("bimpala", {}).get("format", 1), formats.CHECKPOINT)
    if not checkpoint.get("whole_iteration", True):
        raise InputError(PARTIAL_CHECKPOINT)
    if not checkpoint.get("optimizer_states"):
        raise InputError(f"{path} holds only weights: to start from them, use --weights_from")
    step = checkpoint.get("bimpala_agent", {}).get("steps", checkpoint["global_step"] - 1)
    if isinstance(cli.model, PPO):
        data = checkpoint.get(type(cli.datamodule).__qualname__, {})
        if cli.model.total_steps <= step - step / max(data.get("iteration", 1), 1):
            raise InputError(f"total_steps is {cli.model.total_steps:,}, but the run has already trained for {step:,}")
    return step


def _train(cli: FitCLI, trainer: Trainer, run: Run, checkpoint: Path | None) -> None:
    # Deterministic mode would otherwise fill every new buffer with NaN, at a cost in speed.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    tf32.allow_in_convolutions(False)  # 32-true should be float32, or convolutions cannot be attributed exactly
    opening = LambdaCallback(on_train_start=lambda *_: _announce(cli.settings, trainer, run))
    trainer.callbacks.insert(0, opening)  # type: ignore[attr-defined]
    interrupt = signal.getsignal(signal.SIGINT)
    threads = torch.get_num_threads()
    resuming = ["fit", "--resume", run, *stored.permission(stored.imports(cli.settings))]
    beside_gpu = trainer.strategy.root_device.type == "cuda"  # where the cores are for the games
    torch.set_num_threads(cli.config.threads or (1 if beside_gpu else min(threads, usable_cores())))
    try:
        trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint, weights_only=True)
    except MisconfigurationException as error:
        raise InputError(first_line(error)) from error
    except RunError as error:
        raise RunError(f"{error}; the last good checkpoint in {run} is kept") from error
    except RuntimeError as error:
        kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        remedy = "--trainer.deterministic=warn"
        how = f"continue with: {command(*resuming, remedy)}" if run.config_file.exists() else f"add {remedy}"
        raise InputError(
            f"the network needs {kernel}, which has no deterministic kernel, so a resume or a replay would not give "
            f"the same weights. To train it all the same, {how}"
        ) from error
    except SystemExit as exit:  # Lightning turns Ctrl-C into status 1, and SIGTERM into status 0
        advice = f"continue with: {command(*resuming)}"
        if isinstance(exit.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt(f"stopped by SIGINT; {advice}") from None
        if not isinstance(exit, SIGTERMException):
            raise
        print(f"bimpala: stopped by SIGTERM; {advice}", file=sys.stderr)
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        if signal.getsignal(signal.SIGINT) is not interrupt:
            signal.signal(signal.SIGINT, interrupt)
        torch.set_num_threads(threads)
    if trainer.is_global_zero:
        print(ending(trainer, run))


@rank_zero_only
def _announce(settings: dict[str, Any], trainer: Trainer, run: Run) -> None:
    """Say where the run is, and give its settings to the loggers."""
    print(f"Run folder: {run}  (curves: tensorboard --logdir {shlex.quote(str(run))})", file=sys.stderr)
    chosen = {key: value for key, value in flatten(settings) if value is not None}
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger) and isinstance(trainer.lightning_module, PPO):
            # TensorBoard shows hyperparameters only beside a declared metric. Lightning would also log a value for it.
            shown = {key: x if isinstance(x, int | float | str) else str(x) for key, x in chosen.items()}
            for summary in hparams(shown, {"charts/episodic_return": 0, "charts/held_out_return": 0}):
                logger.experiment.file_writer.add_summary(summary)
        else:
            logger.log_hyperparams(chosen)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence Lightning's banners and its advice where that does not apply, and undo its choice of kernels after."""
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        for message in _QUIET:
            warnings.filterwarnings("ignore", message)
        for logger in (logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        warned = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(
            torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=warned
        )
        yield
