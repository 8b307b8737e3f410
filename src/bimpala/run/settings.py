"""The settings of a run, as `config.yaml` keeps them."""

import inspect
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bimpala.envs import ProcGen
from bimpala.envs.levels import TrainingLevels
from bimpala.envs.task import Task
from bimpala.errors import InputError
from bimpala.storage.plain import is_plain, plain

FORMAT = 1
#: Options that configs of earlier releases lack, with the values that those releases had, under a key that they name.
_LATER: dict[str, dict[str, Any]] = {
    "model.network.kernel": {"crop": 64, "stride": 1, "whiten": False, "normalise": False, "centre": True},
    "data.env.game": {"four_moves": False, "random_start": False, "vary_start": False}
    | dict.fromkeys(["min_size", "max_size", "corner_share", "without_levels", "more_of"])
    | {"more_share": 0.5},
    "data.env.id": {"without_levels": None, "more_of": None, "more_share": 0.5},
}
#: Settings that may differ when a run is resumed, because the checkpoint does not depend on them.
_FREE_ON_RESUME = re.compile(
    r"(total_steps|checkpoint_seconds|weights_from|threads|data\.workers|model\.compile|held_out|spectra|attention_maps"
    r"|trainer\.(max_\w+|accelerator|devices|precision|logger|enable_\w+|profiler|log_every_n_steps))(\.|$)"
)
_OF_THE_TRAINER = ("gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches", "precision", "num_nodes")


def flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under the name that the command line knows it by, such as `data.env.game`."""
    if not isinstance(settings, Mapping):
        yield prefix, settings
        return
    for key, value in settings.items():
        yield from flatten(value, prefix if key == "init_args" else f"{prefix}.{key}".lstrip("."))


def completed(settings: Any) -> dict[str, Any]:
    """A run's flattened settings, with those that its release had no option for."""
    flat = dict(flatten(settings))
    if "data.num_envs" in flat and not any(key.startswith("data.level_replay") for key in flat):
        flat["data.level_replay"] = None
    for known in _LATER.keys() & flat.keys():
        flat = {f"{known.rpartition('.')[0]}.{name}": value for name, value in _LATER[known].items()} | flat
    return flat


def task_in(settings: Mapping[str, Any], known: Task | None) -> Task | None:
    """The task of a run from before agents held theirs, from its flattened settings and what its agent does say."""
    if "data.env.game" not in settings:
        if known is None or "num_levels" not in known.init_args:
            return known
        return replace(known, levels=TrainingLevels(0, known.init_args["num_levels"]))
    options = {name: settings[key] for name in ProcGen().options if (key := f"data.env.{name}") in settings}
    task = ProcGen(**options).as_task()
    return replace(task, subclass=known.subclass, levels=None) if known and known.subclass else task


def differences(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The settings on which a checkpoint depends and two configs differ, each with its two values."""
    before = completed(saved)
    now = completed(given)
    # A setting that only one side names is an option that another release of a library added or dropped.
    changed = [key for key in before if key in now and not _same(before[key], now[key])]
    switched = [key for a, b in ((before, now), (now, before)) for key in a if a[key] is None and key not in b]
    changed += [key for key in switched if any(other.startswith(f"{key}.") for other in before | now)]
    return {key: (before.get(key, "on"), now.get(key, "on")) for key in changed if not _FREE_ON_RESUME.match(key)}


def _same(one: Any, other: Any) -> bool:
    """A file may be named from the working folder in one config, and by its whole path in the other."""
    paths = isinstance(one, str) and isinstance(other, str)
    return one == other or (paths and os.path.realpath(one) == os.path.realpath(other))


def check_same(folder: object, saved: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse to resume under other settings: the checkpoint would silently win over some, and break on others."""
    if changed := differences(saved, given):
        key, (before, now) = next(iter(changed.items()))
        raise InputError(
            f"cannot resume {folder} with {key} = {now}: the run has {'it on' if before == 'on' else before}. "
            f"To continue with the run's own settings, pass only --resume {shlex.quote(str(folder))}"
        )


def config_of(trainer: Any) -> dict[str, Any]:
    """The config of a run that a user's own Trainer makes. `only_in_python` lists what a config cannot say of it."""
    module, optimizer = trainer.lightning_module, trainer.optimizers[0]
    unsaid: list[str] = []

    def described(thing: Any, **known: Any) -> dict[str, Any]:
        known = vars(thing) | getattr(thing, "options", {}) | getattr(thing, "hparams", {}) | known
        arguments = {}
        for name in _arguments(type(thing)):
            if name in ("network", "env", "level_replay") and known.get(name) is not None:
                arguments[name] = described(known[name])
            elif name in known and is_plain(known[name]):
                arguments[name] = plain(known[name])
            elif name != "params":
                unsaid.append(f"`{name}` of {type(thing).__name__}")
        return {"class_path": class_path(type(thing)), "init_args": arguments}

    config = {
        "seed_everything": trainer.datamodule.seed % 2**32,
        "total_steps": module.total_steps,
        "model": described(module, network=module.network),
        "data": described(trainer.datamodule),
        "optimizer": described(optimizer, **optimizer.defaults),
        "trainer": {name: plain(getattr(trainer, name)) for name in _OF_THE_TRAINER} | {"devices": trainer.num_devices},
    }
    config["model"]["init_args"].pop("total_steps", None)
    for callback in trainer.callbacks:
        if key := getattr(callback, "config_key", None):
            config[key] = described(callback)
        elif not type(callback).__module__.startswith(("lightning.", "bimpala.")):
            unsaid.append(f"the callback {type(callback).__name__}")
    if trainer.lr_scheduler_configs or len(optimizer.param_groups) > 1:
        unsaid.append("its scheduler or parameter groups")
    return config | ({"only_in_python": unsaid} if unsaid else {})


def class_path(kind: type) -> str:
    """The shortest name by which a class can be imported, which is the one that LightningCLI writes."""
    parts = kind.__module__.split(".")
    homes = (".".join(parts[:depth]) for depth in range(1, len(parts)))
    home = next((home for home in homes if getattr(sys.modules.get(home), kind.__name__, None) is kind), None)
    return f"{home or kind.__module__}.{kind.__qualname__}"


def _arguments(kind: type) -> Iterator[str]:
    """Those of a class's constructor, and of the ones to which it hands on its `**kwargs`."""
    for own in (vars(each)["__init__"] for each in kind.__mro__[:-1] if "__init__" in vars(each)):
        _, *parameters = inspect.signature(own).parameters.values()
        yield from (each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        if not any(each.kind == each.VAR_KEYWORD for each in parameters):
            return
