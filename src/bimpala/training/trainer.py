"""The LightningCLI: its options, and the trainer that it builds around a run folder."""

import json
from dataclasses import replace
from typing import Any, NoReturn

import torch
import yaml
from jsonargparse import Namespace
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim import Adam, AdamW, Optimizer

from bimpala.callbacks import AttentionMaps, HeldOut, SpectraLogger, StepsBar
from bimpala.dual import Recorder, Tape
from bimpala.envs.mixing import Mixing
from bimpala.errors import InputError, check_range, first_line, imported
from bimpala.nn.mlp import MLP, sizes_for
from bimpala.ppo import Rollouts
from bimpala.ppo.learn import PPO, TOTAL_STEPS
from bimpala.ppo.run_module import Iterations
from bimpala.run import Run, load
from bimpala.run.settings import flatten
from bimpala.run.writer import RunWriter
from bimpala.training.configs import bundled, chosen

#: Callbacks with a key of their own, so that `--held_out.levels 8` tunes one and `--held_out null` removes it.
CALLBACKS: dict[str, type[Callback]] = {
    kind.config_key: kind for kind in (Recorder, Tape, HeldOut, AttentionMaps, SpectraLogger)
}

_NAMING = ("--model", "--model.class_path", "--help", "-h")
_SWITCHES = {*CALLBACKS, "level_replay"}  # parts with settings of their own, which `true` and `false` turn on and off


class TimeLimit(Timer):
    """Lightning's timer counts the time before a resume too, so a run that it had stopped could never go on."""

    def state_dict(self) -> dict[str, Any]:
        return {}


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(_gist(message)) from ex


class FitCLI(LightningCLI):
    """Train an agent, or any other Lightning module, from a config."""

    def __init__(self, layers: list[dict[str, Any]], words: list[str]) -> None:
        """`layers` are configs, the later over the earlier, and `words` the command line, which is over them all."""
        self._layers = layers
        self._words = [_as_parsed(word) for word in words]
        super().__init__(
            args=[],
            run=False,
            parser_class=_Parser,
            parser_kwargs={"prog": "bimpala fit", "description": FitCLI.__doc__},
            save_config_callback=None,
            seed_everything_default=1,
            trainer_defaults={"deterministic": True, "devices": 1, "enable_model_summary": False},
            load_from_checkpoint_support=False,  # a checkpoint then holds no class path
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.epilog = (
            f"--config also takes a bundled name: {', '.join(bundled())}. "
            "--run_dir DIR sets the run folder (default: logs/<config>/version_<n>). "
            "--resume [DIR] continues a run (default: --run_dir, or the config's latest version). "
            "--ckpt_path FILE continues from a checkpoint in a new run. "
            "--from RUN begins a new run with that run's weights and settings. "
            "--allow_import MODULE lets a stored run's settings import your code."
        )
        parser.add_argument("--total_steps", type=int | None, help="Environment steps to train for, under PPO.")
        parser.link_arguments("total_steps", "model.init_args.total_steps", lambda n: TOTAL_STEPS if n is None else n)
        parser.add_argument("--checkpoint_seconds", type=float, default=30.0, help="Time between checkpoints.")
        parser.add_argument("--keep_agents", type=int | None, help="Also keep the agent at this many even steps.")
        parser.add_argument("--weights_from", type=str | None, help="An agent whose weights the network begins with.")
        parser.add_argument("--threads", type=int | None, help="Torch's CPU threads (default: 1 beside a GPU).")
        for key, kind in CALLBACKS.items():
            parser.add_argument(f"--{key}", type=kind | None, help=(kind.__doc__ or "").splitlines()[0])

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        def arguments(settings: dict[str, Any] | None) -> list[str]:
            return [_as_option(layer) for layer in chosen(self._layers, settings)]

        given = {key: value for layer in self._layers for key, value in flatten(layer)}
        named = {"model.class_path", "model"} & given.keys() or any(
            word.partition("=")[0] in _NAMING for word in self._words
        )
        if self._layers and not named:
            raise InputError("the config names no model: begin it with `base: ppo`, or with another config's name")
        settings = None
        if any("only_if" in layer for layer in self._layers):
            words = [word for word in self._words if not word.startswith("--print_config")]
            plain = parser.parse_args([*arguments(None), *words])
            settings = dict(flatten(_dumped(parser, plain)))
        super().parse_arguments(parser, [*arguments(settings), *self._words])
        check_range("seed_everything", self.config.seed_everything, 0, 2**32 - 1)
        if self.config.threads is not None:
            check_range("threads", self.config.threads, 1, 1024)

    def instantiate_classes(self) -> None:
        """Build the model and the data, so that bad settings are refused before there is a run folder."""
        self._size_network()
        self.settings = _dumped(self.parser, self.config)
        try:
            super().instantiate_classes()
        except (ValueError, TypeError) as error:
            raise InputError(_gist(str(error))) from error
        if isinstance(self.datamodule, Rollouts) and isinstance(env := self.datamodule.env, Mixing):
            stored = self.settings["data"]["init_args"]["env"].get("init_args", {})
            for name in stored.keys() & {"without_levels", "more_of"}:
                stored[name] = stored[name] and env.options[name]  # the levels themselves, since a file may change
        if self.config.total_steps is not None and not isinstance(self.model, PPO):
            raise InputError("total_steps is for PPO; limit this model with --trainer.max_epochs")

    def _size_network(self) -> None:
        """Fill in what an MLP leaves to the environment, so that the run's config holds the numbers."""
        network = self.config.get("model.init_args.network")
        env = self.config.get("data.init_args.env")
        if not isinstance(network, Namespace) or not isinstance(env, Namespace):
            return
        given = network.get("init_args", Namespace())
        left = [name for name in ("inputs", "actions", "scale") if name in given and given[name] is None]
        kind = imported(network.class_path)
        if left and isinstance(kind, type) and issubclass(kind, MLP):
            sizes = sizes_for(imported(env.class_path)(**env.as_dict().get("init_args", {})))
            for name in left:
                given[name] = sizes[name]

    def load_first_weights(self) -> None:
        if self.config.weights_from is None:
            return
        if not isinstance(self.model, PPO):
            raise InputError("weights_from is for PPO")
        network = self.model.network
        scale = network.get_buffer("scale").clone() if isinstance(network, MLP) else None
        load(self.config.weights_from, into=network).train()
        if scale is not None and not torch.allclose(scale, trained := network.get_buffer("scale")):
            raise InputError(
                "these weights were trained with another scale of the inputs, which they keep: "
                f"give --model.network.scale '{json.dumps(trained.tolist())}'"
            )
        if isinstance(self.datamodule, Rollouts):  # unless the weights say more, they may have met any level
            self.model.earlier_task = replace(self.datamodule.env.as_task(), levels=None)

    def instantiate_trainer(self, **options: Any) -> Any:
        """Not with the other classes: a trainer needs the run folder."""
        return super().instantiate_trainer(**options) if options else None

    def build_trainer(self, run: Run, resumed_step: int | None) -> Trainer:
        given = self.config_init.trainer
        callbacks = [*_listed(given.callbacks), *filter(None, (self.config_init[key] for key in CALLBACKS))]
        options: dict[str, Any] = {"default_root_dir": str(run), "max_time": None}
        if given.accelerator == "auto":  # on a Mac, Lightning would choose MPS, which has no float64
            options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
        check_range("accumulate_grad_batches", given.accumulate_grad_batches, 1, 10**6)
        if any(word in str(given.strategy) for word in ("spawn", "fork", "notebook")):
            raise InputError(f"the strategy {given.strategy} is not supported: use ddp")
        if not given.fast_dev_run:
            saving = {"seconds": self.config.checkpoint_seconds, "checkpoints": given.enable_checkpointing is not False}
            callbacks.append(RunWriter(run, self.settings, keep_agents=self.config.keep_agents, **saving))
            options["enable_checkpointing"] = True
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(run.extra_checkpoints)  # a checkpoint holds it, and only plain data
        if given.logger in (None, True):
            # On a resume, TensorBoard drops what the killed run logged after its last checkpoint.
            purge = None if resumed_step is None else resumed_step + 1
            options["logger"] = TensorBoardLogger(run.path, "", "", default_hp_metric=False, purge_step=purge)
        if isinstance(self.model, PPO):
            options["max_epochs"] = -1 if given.max_epochs is None else given.max_epochs
            callbacks.append(Iterations(1 if given.fast_dev_run else options["max_epochs"]))
            options["log_every_n_steps"] = 1  # only quiets a warning: PPO logs once an iteration
            options["gradient_clip_val"] = given.gradient_clip_val or 0  # in a config, null means no clipping
            if given.precision is None and given.accelerator in ("auto", "gpu", "cuda") and _has_bfloat16_gpu():
                options["precision"] = "bf16-mixed"
            if given.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
                callbacks.append(StepsBar())
        try:
            if given.max_time is not None:  # stop at the end of an epoch, where a run can be resumed
                callbacks.append(TimeLimit(given.max_time, interval="epoch"))
            return self.instantiate_trainer(callbacks=callbacks, **options)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise InputError(first_line(error)) from error

    @staticmethod
    def configure_optimizers(lightning_module: LightningModule, optimizer: Optimizer, lr_scheduler: Any = None) -> Any:
        if isinstance(lightning_module, PPO) and type(optimizer) in (Adam, AdamW):
            for group in optimizer.param_groups:
                if group["fused"] is None and not group["foreach"]:
                    group["fused"] = True
        return LightningCLI.configure_optimizers(lightning_module, optimizer, lr_scheduler)


def _as_option(settings: dict[str, Any]) -> str:
    return f"--config={json.dumps(_switched(settings), default=str)}"


def _as_parsed(word: str) -> str:
    """On a command line the parser would take `null` for text wherever text is allowed, but not in a config."""
    key, _, value = word.removeprefix("--").partition("=")
    *parents, name = key.split(".")
    is_switch = name in _SWITCHES and value.lower() in ("true", "false")
    if not (is_switch or (value == "null" and not {"kwargs", "dict_kwargs"} & set(parents))):
        return word
    settings = {name: json.loads(value.lower())}
    for parent in reversed(parents):
        settings = {parent: settings}
    return _as_option(settings)


def _switched(value: Any, key: str = "") -> Any:
    """With `true` and `false` for a switch turned into its default settings and null."""
    if isinstance(value, dict):
        return {name: _switched(item, str(name).rpartition(".")[2]) for name, item in value.items()}
    if key in _SWITCHES and isinstance(value, bool):
        return {} if value else None
    return value


def _dumped(parser: LightningArgumentParser, parsed: Namespace) -> dict[str, Any]:
    """Parsed settings as plain data. Parsing has validated them, and doing so again would take most of the time."""
    return yaml.safe_load(parser.dump(parsed, skip_none=False, skip_validation=True))


def _has_bfloat16_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _gist(message: str) -> str:
    """The informative lines of a jsonargparse error, which explains each member of a union that failed."""
    noise = (
        "Does not validate against",
        "Subtypes:",
        "Errors:",
        "Given value",
        "Expected a <class 'NoneType'>",
        "Problem with given class_path",
    )
    lines = [line.strip(" -") for line in message.splitlines()]
    return " ".join(dict.fromkeys(line[:300] for line in lines if line and not line.startswith(noise)))
