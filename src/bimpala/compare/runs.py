"""Reading a run folder's settings and curves."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jaxtyping import Float

from bimpala.errors import InputError, first_line
from bimpala.files import check_format
from bimpala.settings import FORMAT, completed

TAGS = {
    "return": "charts/episodic_return",
    "entropy": "losses/entropy",
    "unexplained_variance": "losses/unexplained_variance",
    "held_out": "charts/held_out_return",
}
_TIMEOUTS = {"bigfish": 6000, "bossfight": 4000, "leaper": 500, "maze": 500, "plunder": 4000}  # the others have 1000


@dataclass(frozen=True)
class Run:
    """A PPO run on ProcGen. `settings` go by their command-line names; a curve is a row of steps and one of values."""

    folder: Path
    game: str
    gate: str
    seed: Any
    settings: Mapping[str, Any] = field(repr=False)
    curves: Mapping[str, Float[np.ndarray, "2 point"]] = field(repr=False)

    @property
    def steps(self) -> int:
        """How far its curves go."""
        return int(self.curves["entropy"][0].max(initial=0))

    @property
    def first_timeout(self) -> int:
        """The step before which no episode can have run out of time, so that only the short ones are in the return."""
        cut, *counts = map(
            self.settings.get, ("data.max_episode_steps", "data.num_envs", "trainer.devices", "trainer.num_nodes")
        )
        timeout = _TIMEOUTS.get(self.game.partition(" ")[0], 1000)
        sizes = [len(count) if isinstance(count, list) else count for count in counts]
        return min(cut or timeout, timeout) * math.prod(size for size in sizes if isinstance(size, int) and size > 0)


def read_run(folder: str | Path) -> Run:
    folder = Path(folder).expanduser()
    config = folder / "config.yaml"
    if not config.is_file():
        raise InputError(f"{folder} is not a run folder: it has no config.yaml (an agent alone has no curves)")
    try:
        settings = completed(yaml.safe_load(config.read_bytes()))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{config} is damaged: {first_line(error)}") from error
    check_format(config, "config", settings.get("format"), FORMAT)
    if "data.env.game" not in settings:
        raise InputError(f"{folder} is not a run of PPO on a ProcGen game")
    game, mode = (str(settings.get(f"data.env.{key}", "easy")).strip().lower() for key in ("game", "mode"))
    gate = settings.get("model.network.gate") or settings.get("model.network.class_path") or "bilinear"
    # Returns in another variant of a game, or under another limit, are on another scale.
    size, limit = settings["data.env.max_size"], settings.get("held_out.max_steps")
    variant = {
        mode: mode != "easy",
        f"up to {size}×{size}": size,
        "random start": settings["data.env.random_start"],
        "four moves": settings["data.env.four_moves"],
        f"{limit} steps": limit,
    }
    name = f"{game} ({', '.join(words for words, on in variant.items() if on)})".removesuffix(" ()")
    return Run(folder, name, str(gate).strip().lower(), settings.get("seed_everything"), settings, _curves(folder))


def _curves(folder: Path) -> dict[str, Float[np.ndarray, "2 point"]]:
    """As TensorBoard shows them: what a killed run logged after its last checkpoint gives way to the resumed run."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = logging.getLogger("tensorboard")  # it warns of a crash at every resume
    disabled, logger.disabled = logger.disabled, True
    try:
        events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 1}).Reload()
    finally:
        logger.disabled = disabled
    present = events.Tags()["scalars"]
    logged: dict[str, list[Any]] = {name: events.Scalars(tag) if tag in present else [] for name, tag in TAGS.items()}
    points = {name: {event.step: event.value for event in found} for name, found in logged.items()}
    return {name: np.array(sorted(found.items()), float).reshape(-1, 2).T for name, found in points.items()}
