"""The settings of a run, as `config.yaml` keeps them."""

import inspect
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from bimpala.errors import InputError
from bimpala.storage.plain import is_plain, plain

#: Settings that do not decide what is learnt, beyond rounding: what is logged and saved, where, and on which machine.
_INCIDENTAL = re.compile(
    r"(format|only_in_python|checkpoint_seconds|keep_agents|threads|data\.workers|model\.compile"
    r"|data\.env\.(input|action)_names|recorder|tape|held_out|spectra|attention_maps"
    r"|trainer\.(accelerator|deterministic|benchmark|default_root_dir|logger|enable_\w+|profiler|log_every_n_steps))"
    r"(\.|$)"
)
#: A resume may also change these, since its checkpoint does not depend on them.
_FREE_ON_RESUME = re.compile(r"(total_steps|weights_from|trainer\.(max_\w+|devices|precision))$")
#: But not these, or the run's history would have two halves that do not fit.
_HISTORY = ("recorder", "tape")
_OF_THE_TRAINER = ("gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches", "precision", "num_nodes")


def flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under the name that the command line knows it by, such as `data.env.game`."""
    if not isinstance(settings, Mapping):
        yield prefix, settings
        return
    for key, value in settings.items():
        yield from flatten(value, prefix if key == "init_args" else f"{prefix}.{key}".lstrip("."))


def deciding(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's flattened settings that decide what it learns."""
    return {key: value for key, value in settings.items() if not _INCIDENTAL.match(key)}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The settings that decide what is learnt and on which two runs differ, each with its two values.

    >>> differences({"optimizer.lr": 1, "threads": 1}, {"optimizer.lr": 2, "threads": 8})
    {'optimizer.lr': (1, 2)}
    """
    return changes(deciding(before), deciding(now))


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The flattened settings on which two runs differ, each with its two values.

    One that only one side names belongs to another class or release, or to a part that the other has off. But keyword
    arguments are the user's own, and count even then.

    >>> changes({"data.env.kwargs.g": 9, "later": 1}, {"data.env.kwargs.wind": 2})
    {'data.env.kwargs.g': (9, None), 'data.env.kwargs.wind': (None, 2)}
    """
    changed = {key: (before[key], now[key]) for key in before if key in now and not _same(before[key], now[key])}
    alone = sorted(before.keys() ^ now.keys())
    changed |= {key: (before.get(key), now.get(key)) for key in alone if "kwargs." in key}
    changed |= {key: (None, "on") for key in before if before[key] is None and _has_part(now, key)}
    return changed | {key: ("on", None) for key in now if now[key] is None and _has_part(before, key)}


def _has_part(settings: Mapping[str, Any], part: str) -> bool:
    return any(key.startswith(f"{part}.") for key in settings)


def _same(one: Any, other: Any) -> bool:
    """A file may be named from the working folder in one config, and by its whole path in the other."""
    paths = isinstance(one, str) and isinstance(other, str)
    return one == other or (paths and os.path.realpath(one) == os.path.realpath(other))


def check_same(folder: object, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to resume under other settings: the checkpoint would silently win over some, and break on others."""
    changed = changes(before, now)
    history = [key for key in changed if key.startswith(_HISTORY)]
    learning = [key for key in differences(before, now) if not _FREE_ON_RESUME.match(key)]
    if learning or history:
        key = [*learning, *history][0]
        had, asked = changed[key]
        raise InputError(
            f"cannot resume {folder} with {key} = {asked}: the run has {'it on' if had == 'on' else had}. "
            f"To continue with the run's own settings, pass only --resume {shlex.quote(str(folder))}"
        )


def config_of(trainer: Any) -> dict[str, Any]:
    """The config of a run that a user's own Trainer makes. `only_in_python` lists what a config cannot say of it."""
    module = trainer.lightning_module
    optimizer = trainer.optimizers[0]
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
        "seed_everything": trainer.datamodule.progress.seed % 2**32,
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
