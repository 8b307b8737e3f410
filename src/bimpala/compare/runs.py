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
from bimpala.run.settings import deciding
from bimpala.storage.paths import PathLike

TAGS = {
    "return": "charts/episodic_return",
    "entropy": "losses/entropy",
    "unexplained_variance": "losses/unexplained_variance",
    "held_out": "charts/held_out_return",
}
#: Options of an environment that choose the levels that train. They do not change how a held-out level is played.
_OF_TRAINING = ("start_level", "num_levels", "without_levels", "more_of", "more_share", "vary_start")
#: Seeds of one experiment may differ in these. The gate is named apart, and runs are read at the same step.
_OF_A_SEED = ("seed_everything", "weights_from", "model.network.gate", "total_steps", "trainer.max_")


@dataclass(frozen=True)
class Trial:
    """A run of PPO.

    Attributes:
        variant: In words, what sets its task apart from the plain game.
        settings: By their command-line names.
        curves: Each is a row of steps and one of values.
        levels_known: Whether its task says which levels train.
        by_content: Whether it kept what its training levels held, and so was tested on mazes unlike those.
    """

    folder: Path
    game: str
    variant: tuple[str, ...]
    gate: str
    seed: Any
    settings: Mapping[str, Any] = field(repr=False)
    curves: Mapping[str, Float[np.ndarray, "2 point"]] = field(repr=False)
    levels_known: bool
    by_content: bool

    @property
    def steps(self) -> int:
        """How far its curves go."""
        return int(self.curves["entropy"][0].max(initial=0))

    @property
    def first_timeout(self) -> int:
        """The step before which no episode can have run out of time, so that only the short ones are in the return."""
        timeouts = [self.settings.get("data.max_episode_steps"), TIMEOUTS.get(self.game)]
        counts = [self.settings.get(key) for key in ("data.num_envs", "trainer.devices", "trainer.num_nodes")]
        sizes = [len(count) if isinstance(count, list) else count for count in counts]
        games = math.prod(size for size in sizes if isinstance(size, int) and size > 0)
        return games * min(filter(None, timeouts), default=0)

    def experiment(self) -> dict[str, Any]:
        """The settings that the seeds of one experiment share."""
        shared = {key: value for key, value in deciding(self.settings).items() if not key.startswith(_OF_A_SEED)}
        shared["pretrained"] = bool(self.settings.get("weights_from"))
        shared["anneal.steps"] = self.settings.get("total_steps") if self.settings.get("model.anneal") else None
        return shared

    def title(self, score: str) -> str:
        """The game, with its variant and the step limit under which a "held_out" or a "training" score was earned."""
        limit = self.settings.get("held_out.max_steps" if score == "held_out" else "data.max_episode_steps")
        words = [*self.variant, f"{limit} steps"] if limit else self.variant
        return f"{self.game} ({', '.join(words)})" if words else self.game

    def conditions(self, score: str) -> dict[str, Any]:
        """The other settings that decide what such a score means. Runs that differ in one are not set side by side."""
        if score == "training":
            return {key: x for key, x in self.settings.items() if key.startswith(("data.env.", "data.level_replay"))}
        found = {key: x for key, x in self.settings.items() if key.startswith("data.env.")}
        for name in _OF_TRAINING:
            found.pop(f"data.env.{name}", None)
        found["held_out.start_level"] = self.settings.get("held_out.start_level")
        if self.game == "maze":
            found["held_out_by"] = "content" if self.by_content else "number"
        if self.game not in TIMEOUTS and not self.settings.get("held_out.max_steps"):
            # A task that has no timeout of its own is tested under the limit of training.
            found["data.max_episode_steps"] = self.settings.get("data.max_episode_steps")
        return found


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

    task = run.task
    game = settings.get("data.env.id") or settings.get("data.env.class_path", "maze")
    variant = []
    if task and task.game:
        env = ProcGen(**{name: value for name, value in task.init_args.items() if name != "more_of"})
        game = env.game
        variant = env.variant
    if task and task.subclass:
        variant.append(task.subclass)
    logged = run.curves
    return Trial(
        folder=run.path,
        game=game,
        variant=tuple(variant),
        gate=str(gate).strip().lower(),
        seed=settings.get("seed_everything"),
        settings=settings,
        curves={metric: np.array(logged.get(tag, ([], [])), float) for metric, tag in TAGS.items()},
        levels_known=bool(task and task.levels),
        by_content=run.met_file.exists(),
    )
