"""What a comparison needs to know of a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from bimpala.envs import ProcGen
from bimpala.envs.procgen import TIMEOUTS
from bimpala.errors import InputError
from bimpala.nn.file import read_description
from bimpala.run import Run
from bimpala.storage.paths import PathLike

TAGS = {
    "return": "charts/episodic_return",
    "entropy": "losses/entropy",
    "unexplained_variance": "losses/unexplained_variance",
    "held_out": "charts/held_out_return",
}


@dataclass(frozen=True)
class Trial:
    """A run of PPO. `settings` go by their command-line names; a curve is a row of steps and one of values."""

    folder: Path
    game: str
    gate: str
    seed: Any
    settings: Mapping[str, Any] = field(repr=False)
    curves: Mapping[str, Float[np.ndarray, "2 point"]] = field(repr=False)
    levels_known: bool = True

    @property
    def steps(self) -> int:
        """How far its curves go."""
        return int(self.curves["entropy"][0].max(initial=0))

    @property
    def first_timeout(self) -> int:
        """The step before which no episode can have run out of time, so that only the short ones are in the return."""
        limit, *counts = map(
            self.settings.get, ("data.max_episode_steps", "data.num_envs", "trainer.devices", "trainer.num_nodes")
        )
        timeout = TIMEOUTS.get(self.game.partition(" ")[0], 1000) if "data.env.game" in self.settings else limit or 0
        sizes = [len(count) if isinstance(count, list) else count for count in counts]
        return min(limit or timeout, timeout) * math.prod(size for size in sizes if isinstance(size, int) and size > 0)


def read_trial(folder: PathLike) -> Trial:
    run = Run(folder)
    settings = run.settings
    if "data.num_envs" not in settings:
        raise InputError(f"{run} is not a run of PPO")
    if settings.get("model.network.class_path") == "bimpala.load":  # the agent that it started from has the options
        about = read_description(run.agent_file_at(None))
        kind = "bimpala.Agent" if about.get("kind") in (None, "Agent") else f"bimpala.nn.{about['kind']}"
        settings |= {f"model.network.{k}": x for k, x in ((about["network"] or {}) | {"class_path": kind}).items()}
    gate = settings.get("model.network.gate") or settings.get("model.network.class_path") or "bilinear"
    game, variant = (
        settings.get("data.env.name") or settings.get("data.env.id") or settings.get("data.env.class_path", "maze"),
        [],
    )
    task = run.task
    if task and task.game:
        env = ProcGen(**{name: value for name, value in task.init_args.items() if name != "more_of"})
        game, variant = env.game, env.variant
    # Returns in another variant of a game, or under another limit, are on another scale.
    variant += [f"{limit} steps"] if (limit := settings.get("held_out.max_steps")) else []
    name, logged = f"{game} ({', '.join(variant)})".removesuffix(" ()"), run.curves
    curves = {metric: np.array(logged.get(tag, ([], [])), float) for metric, tag in TAGS.items()}
    return Trial(
        run.path,
        name,
        str(gate).strip().lower(),
        settings.get("seed_everything"),
        settings,
        curves,
        bool(task and task.levels),
    )
