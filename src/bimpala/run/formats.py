"""What earlier releases wrote in a run folder, turned into what today's writes. Nothing else knows of those."""

import contextlib
import csv
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bimpala.envs import ProcGen
from bimpala.envs.levels import HELD_OUT, TrainingLevels
from bimpala.envs.met import Met
from bimpala.envs.origins import make_again
from bimpala.envs.task import GYMNASIUM, PROCGEN, Task
from bimpala.errors import InputError
from bimpala.nn import Origin
from bimpala.nn.file import read_description
from bimpala.run import config_file, curves
from bimpala.storage.files import check_format
from bimpala.storage.tensors import read_tensors

if TYPE_CHECKING:
    from bimpala.run.folder import Run

#: Today's versions. A checkpoint also holds an agent's description, which has the version of an agent file.
CONFIG = 2
CHECKPOINT = 2
TAPE = 4

_MOVED = {f"bimpala.viz.{name}": f"bimpala.callbacks.{name}" for name in ("HeldOut", "AttentionMaps", "SpectraLogger")}
_UNMIXED = {"without_levels": None, "more_of": None, "more_share": 0.5}
#: Options that a config of format 1 may lack, with what its release did without them.
_LATER: dict[str, dict[str, Any]] = {
    "bimpala.Agent": {"crop": 64, "stride": 1, "whiten": False, "normalise": False, "centre": True}
    | {"blocks": [2, 2, 2], "readout": "flatten", "grid": None, "symmetric": False},
    PROCGEN: {"four_moves": False, "random_start": False, "vary_start": False}
    | {"min_size": None, "max_size": None, "corner_share": None}
    | _UNMIXED,
    GYMNASIUM: _UNMIXED,
}
_MODULE_SETTINGS = ("clip", "value_weight", "entropy_weight", "anneal")


def config(path: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """A run's config, as today's release would have written it."""
    check_format(path, "config", stored.get("format"), CONFIG)
    return stored if stored["format"] == CONFIG else _with_todays_classes(stored) | {"format": CONFIG}


def _with_todays_classes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_todays_classes(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: _with_todays_classes(item) for key, item in value.items()}
    if not isinstance(value.get("class_path"), str):
        return value
    kind = _MOVED.get(value["class_path"], value["class_path"])
    options = _LATER.get(kind, {}) | (value.get("init_args") or {})
    if "rollout_steps" in options:  # Rollouts, or a subclass
        options.setdefault("level_replay", None)
        options.setdefault("without_rewards", None)
        options.setdefault("bootstrap_at_limit", options.get("max_episode_steps") is None)
    if kind == "bimpala.callbacks.HeldOut" and options.get("start_level") == HELD_OUT:
        options["start_level"] = None
    return value | {"class_path": kind} | ({"init_args": options} if options else {})


def module_settings(run: "Run | None", given: Collection[str]) -> dict[str, Any]:
    """The first release's checkpoints have no settings of the loss. Those not `given` come from the run's config."""
    settings = run.settings if run and run.config_file.exists() else {}
    wanted = [name for name in _MODULE_SETTINGS if name not in given]
    if missing := [name for name in wanted if f"model.{name}" not in settings]:
        raise InputError(
            f"this checkpoint does not hold its settings, and is not beside its run's config.yaml: pass {missing}"
        )
    return {name: settings[f"model.{name}"] for name in wanted}


def task(run: "Run", known: Task | None) -> Task | None:
    """The task of a run from before agents held theirs, from its config and what its agent does say."""
    settings = run.settings
    if "data.env.game" not in settings:
        if known is None or "num_levels" not in known.init_args:
            return known
        return replace(known, levels=TrainingLevels(0, known.init_args["num_levels"]))
    options = {name: settings[key] for name in ProcGen().options if (key := f"data.env.{name}") in settings}
    found = ProcGen(**options).as_task()
    return replace(found, subclass=known.subclass, levels=None) if known and known.subclass else found


def met(run: "Run") -> Met | None:
    """The levels of a run from before they were kept, if its tape holds all that its weights have trained on."""
    if not (run.config_file.exists() and run.agent_file.exists()):
        return None
    if config_file.read(run.config_file).get("format") != 1 or not _began_with_new_weights(run.settings):
        return None
    trained_in = run.task
    if trained_in is None or trained_in.subclass or (env := make_again(trained_in)) is None:
        return None
    pieces = sorted(run.history.glob("tape/rank*/piece-*.safetensors"))
    levels = [read_tensors(piece, "tape piece", TAPE, ["level"])[0]["level"].numpy().ravel() for piece in pieces]
    ranks = {piece.parent for piece in pieces}
    ends = {(piece.parent, piece.stem.split("-")[2]) for piece in pieces} | {(rank, f"{0:09d}") for rank in ranks}
    unbroken = all((piece.parent, piece.stem.split("-")[1]) in ends for piece in pieces)
    if not (levels and unbroken) or sum(map(len, levels)) < read_description(run.agent_file)["steps"]:
        return None
    return Met().plus(env, np.concatenate(levels))


def _began_with_new_weights(settings: Mapping[str, Any]) -> bool:
    """Only a run that `fit` made says so. A user's own Trainer may have been given any weights."""
    made_by_fit = "checkpoint_seconds" in settings
    return made_by_fit and not settings.get("weights_from") and "model.network.source" not in settings


def tape_header(header: Mapping[str, Any]) -> dict[str, Any]:
    """A snapshot's header, with what the releases of formats 1 to 3 did where they did not say."""
    if header["format"] == TAPE:
        return dict(header)
    taped = Origin.from_stored(header["agent"]).task
    if header["env"]:
        taped = Task(PROCGEN, header["env"], subclass=header["agent"].get("subclass"))
    subclass = header.get("subclass", {"name": "PPO", "overrides": []})
    unsaid = {"procgen": None, "optimised": None, "keeps_casts": False, "tf32": False, "arithmetic": None}
    later = {
        "task": taped and taped.stored(),
        "module": subclass["name"] if subclass["overrides"] else "PPO",
        "own_loss": bool({"extra_loss", "loss"} & set(subclass["overrides"])),
        "given_levels": False,
        "matmul": "highest",
        "processor": None,
    }
    return unsaid | dict(header) | later


def logged_curves(folder: Path) -> dict[str, curves.Curve]:
    """For a run without curves.jsonl: what Lightning's CSV and TensorBoard loggers left in its folder."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows: list[dict[str, Any]] = []
    for file in sorted(folder.rglob("metrics.csv"), key=lambda file: file.stat().st_mtime):
        with file.open(newline="") as lines, contextlib.suppress(ValueError, TypeError):  # it may be the user's own
            table = [{tag: float(cell) for tag, cell in row.items() if cell} for row in csv.DictReader(lines)]
            rows += [row for row in table if "step" in row]
    logger = logging.getLogger("tensorboard")  # it warns of a crash at every resume
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 1}).Reload()
    finally:
        logger.disabled = was_disabled
    rows += [{tag: e.value, "step": e.step} for tag in events.Tags()["scalars"] for e in events.Scalars(tag)]
    return curves.gathered(rows)
