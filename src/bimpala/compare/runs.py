"""What a comparison needs to know of a run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import nn

from bimpala.envs import Environment, ProcGen
from bimpala.envs.procgen import TIMEOUTS
from bimpala.errors import InputError
from bimpala.nn.file import read_description
from bimpala.run import Run
from bimpala.run.settings import deciding
from bimpala.run.sweep_folder import SweepFolder, arm_and_seed
from bimpala.storage.paths import PathLike, as_path

TAGS = {
    "return": "charts/episodic_return",
    "entropy": "losses/entropy",
    "unexplained_variance": "losses/unexplained_variance",
    "held_out": "charts/held_out_return",
    "random": "charts/held_out_random_return",
}
#: Seeds of one experiment may differ in these. The gate is named apart, and runs are read at the same step.
_OF_A_SEED = ("seed_everything", "weights_from", "model.network.gate", "total_steps", "trainer.max_")

Rebuild = Callable[[Run], tuple[nn.Module, Environment]]


@dataclass(frozen=True, eq=False)
class Trial:
    """A run of PPO.

    Attributes:
        arm: Its name in its sweep, if it is in one.
        variant: In words, what sets its task apart from the plain game.
        settings: By their command-line names.
        curves: Each is a row of steps and one of values.
        rebuild: Makes its network and its environment, where those need the user's code.
    """

    run: Run
    arm: str | None
    game: str
    variant: tuple[str, ...]
    gate: str
    settings: Mapping[str, Any] = field(repr=False)
    curves: Mapping[str, Float[np.ndarray, "2 point"]] = field(repr=False)
    rebuild: Rebuild | None = field(repr=False)

    @property
    def folder(self) -> Path:
        return self.run.path

    @property
    def seed(self) -> Any:
        return self.settings.get("seed_everything")

    @property
    def steps(self) -> int:
        """How far its curves go."""
        return int(self.curves["entropy"][0].max(initial=0))

    @property
    def is_tested(self) -> bool:
        """Whether it played held-out levels as it trained, or was to."""
        return "held_out.levels" in self.settings or self.curves["held_out"].size > 0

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

    def start(self) -> dict[str, Any]:
        """The settings that decide its first weights."""
        deciders = ("seed_everything", "weights_from", "model.network.")
        return {key: value for key, value in self.settings.items() if key.startswith(deciders)}

    @cached_property
    def saved_steps(self) -> list[int]:
        """The steps of its saved agents."""
        return sorted({*self.run.saved_agents(), self._last_saved})

    @cached_property
    def _last_saved(self) -> int:
        return read_description(self.run.agent_file_at(None))["steps"]

    @cached_property
    def _parts(self) -> tuple[nn.Module, Environment] | InputError:
        try:
            self.run.agent_file_at(None)
            try:
                return self.run.agent(), self.run.env
            except InputError:
                if self.rebuild is None:
                    raise
            return self.rebuild(self.run)
        except InputError as error:
            return error

    @property
    def refusal(self) -> InputError | None:
        """Why its agents cannot be played, if they cannot."""
        return self._parts if isinstance(self._parts, InputError) else None

    @property
    def network(self) -> Any:
        """A network of its shape, for `agent` to fill."""
        if isinstance(self._parts, InputError):
            raise self._parts
        return self._parts[0]

    @property
    def env(self) -> Environment:
        if isinstance(self._parts, InputError):
            raise self._parts
        return self._parts[1]

    @property
    def parameters(self) -> int | None:
        return None if self.refusal else sum(weight.numel() for weight in self.network.parameters())

    def agent(self, step: int) -> Any:
        """Its `network`, with the weights of one of the `saved_steps`."""
        return self.run.agent(None if step == self._last_saved else step, into=self.network).eval()


def run_folders(given: Sequence[PathLike]) -> list[Path]:
    """A sweep's folder stands for its runs, and its other entries, which `DIR/*` names too, for nothing."""
    folders = []
    for path in map(as_path, given):
        sweep = SweepFolder(path)
        holder = SweepFolder(path.parent)
        if arms := sweep.arms():
            folders += [run.path for arm in arms for run in sweep.runs(arm)]
        elif not (holder.arms() and path in holder.own_entries):
            folders.append(path)
    return folders


def place_in_sweep(folder: Path) -> tuple[int, str] | None:
    """The number and the name of a run's arm."""
    whole = folder.absolute()
    arms = SweepFolder(whole.parent).arms()
    place = arm_and_seed(whole)
    return (arms.index(place[0]), place[0]) if place and place[0] in arms else None


def read_trial(folder: Path, rebuild: Rebuild | None) -> Trial:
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
    place = place_in_sweep(folder)
    return Trial(
        run=run,
        arm=place[1] if place else None,
        game=game,
        variant=tuple(variant),
        gate=str(gate).rpartition(".")[2].strip().lower(),
        settings=settings,
        curves={metric: np.array(logged.get(tag, ([], [])), float) for metric, tag in TAGS.items()},
        rebuild=rebuild,
    )
