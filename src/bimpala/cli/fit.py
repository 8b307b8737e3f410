"""Train an agent, or any other Lightning module, from a config."""

import contextlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch.utils.tensorboard.summary import hparams

from bimpala.cli import checkpoints, config, run_folder
from bimpala.cli.arguments import Parser
from bimpala.cli.ending import command, ending
from bimpala.cli.trainer import FitCLI
from bimpala.cores import usable_cores
from bimpala.errors import InputError, RunError, first_line
from bimpala.files import check_format, write_bytes
from bimpala.nn.file import read_checkpoint
from bimpala.ppo import PPO
from bimpala.settings import FORMAT, flatten

_FOLDER_VARIABLE = "BIMPALA_RUN_DIR"  # tells the processes that Lightning starts which folder rank 0 chose
_QUIET = (
    "LightningCLI's args parameter",
    r".*configure_optimizers` will be overridden",
    r".*does not have many workers",
    r".*isinstance\(treespec, LeafSpec\)",
    "The number of training batches",
)


def run(argv: list[str]) -> None:
    parser = Parser(prog="bimpala fit", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--run_dir", "--trainer.default_root_dir", type=Path)
    parser.add_argument("--resume", nargs="?", const=True, default=False)
    args, overrides = parser.parse_known_args(argv)
    files = [config.find(source) for source in args.config]
    name, resume = files[-1].stem if files else "fit", args.resume not in (False, "false", "False")
    folder = args.run_dir or (None if args.resume in (True, "true", "True") or not resume else Path(args.resume))
    if _FOLDER_VARIABLE in os.environ and _rank():
        folder = Path(os.environ[_FOLDER_VARIABLE])
    if resume and not files:
        folder = folder or run_folder.latest_folder(name)
        files = [folder / "config.yaml"]
        if not files[0].is_file():
            raise InputError(f"{folder} holds no run to resume")
    if not files and not any(word.startswith(("--model", "--help", "-h")) for word in overrides):
        raise InputError(f"give --config: a YAML file, or one of {', '.join(config.bundled())}")

    layers = [layer for file in files for layer in config.layers(file)]
    for layer in reversed(layers):
        for written in (layer.pop("run_dir", None), dict(flatten(layer)).get("trainer.default_root_dir")):
            folder = folder or (Path(str(written)) if written else None)
    if resume:
        folder = folder or run_folder.latest_folder(name)
    words = ["=".join(str(config.number(part)) for part in word.split("=")) for word in overrides]
    with _quiet(), contextlib.ExitStack() as stack:
        cli = FitCLI(layers, words)
        nodes = cli.config.trainer.num_nodes
        if folder is None and max(nodes, *(int(os.environ.get(n, 1)) for n in ("WORLD_SIZE", "SLURM_NTASKS"))) > 1:
            raise InputError("give --run_dir, so that every process of this job uses the same folder")
        folder = folder or run_folder.new_folder(name)
        # Until there is a trainer, Lightning takes the first process of every node for rank 0.
        first = _rank() == 0 and (nodes == 1 or int(os.environ.get("NODE_RANK", 0)) == 0)
        if first:
            stack.enter_context(run_folder.claim(folder, resume))
            if (folder / "config.yaml").exists():
                run_folder.check_same_run(folder, config.read(folder / "config.yaml"), cli.settings)
            os.environ[_FOLDER_VARIABLE] = str(folder.resolve())
            stack.callback(os.environ.pop, _FOLDER_VARIABLE)
        last = folder / "checkpoints" / "last.ckpt"
        checkpoint = last if resume and last.exists() else None
        if resume and checkpoint is None and first:
            run_folder.start_over(folder)
        resumed_step = _checkpoint_step(checkpoint) if checkpoint else -1 if resume else None
        _fit(cli, cli.build_trainer(folder, resumed_step), folder, checkpoint)


def _rank() -> int:
    return getattr(rank_zero_only, "rank", 0)


def _checkpoint_step(path: Path) -> int:
    """The step that a checkpoint's curves had reached."""
    checkpoint = read_checkpoint(path)
    check_format(path, "checkpoint", checkpoint.get("bimpala", {}).get("format"), checkpoints.FORMAT)
    return checkpoint.get("bimpala_agent", {}).get("steps", checkpoint["global_step"] - 1)


def _fit(cli: FitCLI, trainer: Trainer, folder: Path, checkpoint: Path | None) -> None:
    # Deterministic mode would otherwise fill every new buffer with NaN, at a cost in speed.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.allow_tf32 = False  # 32-true should be float32, or convolutions cannot be attributed exactly
    # The config is written once every callback has accepted its settings, so a refused run leaves its folder free.
    opening = LambdaCallback(on_train_start=lambda *_: _describe(cli.settings, trainer, folder))
    trainer.callbacks.insert(0, opening)  # type: ignore[attr-defined]
    interrupt, threads = signal.getsignal(signal.SIGINT), torch.get_num_threads()
    beside_gpu = trainer.strategy.root_device.type == "cuda"  # where the cores are for the games
    torch.set_num_threads(cli.config.threads or (1 if beside_gpu else min(threads, usable_cores())))
    try:
        trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint, weights_only=True)
    except MisconfigurationException as error:
        raise InputError(first_line(error)) from error
    except RunError as error:
        raise RunError(f"{error}; the last good checkpoint in {folder} is kept") from error
    except SystemExit as exit:  # Lightning turns Ctrl-C into status 1, and SIGTERM into status 0
        if not isinstance(exit, SIGTERMException) and not isinstance(exit.__context__, KeyboardInterrupt):
            raise
        stop = signal.SIGTERM if isinstance(exit, SIGTERMException) else signal.SIGINT
        print(f"bimpala: stopped by {stop.name}; continue with: {command('fit', '--resume', folder)}", file=sys.stderr)
        raise SystemExit(128 + stop) from None
    finally:
        signal.signal(signal.SIGINT, interrupt)
        torch.set_num_threads(threads)
    if trainer.is_global_zero:
        print(ending(trainer, folder))


@rank_zero_only
def _describe(settings: dict[str, Any], trainer: Trainer, folder: Path) -> None:
    """Write the run's settings, to its config and to TensorBoard."""
    write_bytes(folder / "config.yaml", yaml.safe_dump({"format": FORMAT} | settings, sort_keys=False).encode())
    print(f"Run folder: {folder}  (curves: tensorboard --logdir {folder})", file=sys.stderr)
    chosen = {key: value for key, value in flatten(settings) if value is not None}
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger) and isinstance(trainer.lightning_module, PPO):
            # TensorBoard shows hyperparameters only beside a declared metric. Lightning would also log a value for it.
            plain = {
                key: value if isinstance(value, int | float | str) else str(value) for key, value in chosen.items()
            }
            for summary in hparams(plain, {"charts/episodic_return": 0, "charts/held_out_return": 0}):
                logger.experiment.file_writer.add_summary(summary)
        else:
            logger.log_hyperparams(chosen)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence Lightning's banners, and its advice where that does not apply here."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _QUIET:
            warnings.filterwarnings("ignore", message)
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
