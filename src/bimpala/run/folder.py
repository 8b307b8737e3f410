"""A run folder's layout, and what can be read from it."""

import contextlib
import itertools
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from bimpala.envs.met import Met
from bimpala.envs.origins import make_again
from bimpala.envs.task import Task
from bimpala.errors import InputError
from bimpala.nn import Origin
from bimpala.nn.file import read_agent, read_description
from bimpala.run import config_file, curves, formats
from bimpala.run.settings import flatten
from bimpala.storage.files import write_bytes
from bimpala.storage.paths import PathLike, as_path


class Run:
    """A folder that training wrote. It is accepted wherever a run's path is.

    Args:
        path: The folder.
        check: Whether to refuse a folder that holds no run.
    """

    def __init__(self, path: PathLike, *, check: bool = True) -> None:
        self.path = as_path(path)
        self.config_file = self.path / "config.yaml"
        self.curves_file = self.path / "curves.jsonl"
        self.agent_file = self.path / "agent.safetensors"
        self.met_file = self.path / "met.safetensors"
        self.probe_file = self.path / "probe.safetensors"
        self.checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.extra_checkpoints = self.path / "checkpoints" / "extra"  # those of a user's ModelCheckpoint
        self.history = self.path / "history"
        self.analyses = self.path / "analyses"
        self.finished_file = self.path / "finished.json"  # a sweep writes it
        self.lock_file = self.path / ".lock"
        if check and not self.exists():
            raise InputError(f"{self} is not a run folder: it has no config.yaml, agent.safetensors or history")

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.path.resolve() == other.path.resolve()

    def __hash__(self) -> int:
        return hash(self.path.resolve())

    def exists(self) -> bool:
        """Whether the folder holds any part of a run."""
        return any(part.exists() for part in (self.config_file, self.agent_file, self.checkpoint, self.history))

    @property
    def finished(self) -> bool:
        """Whether a sweep has trained it to its end."""
        return self.finished_file.exists()

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, nested as in config.yaml."""
        if not self.config_file.is_file():
            raise InputError(f"{self} has no config.yaml, so its settings and curves are not known")
        return formats.config(self.config_file, config_file.read(self.config_file))

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, under the name that the command line knows it by, such as `data.env.game`."""
        return dict(flatten(self.config))

    @property
    def task(self) -> Task | None:
        """The description of what it trained on. An earlier release's is put together from its config."""
        about = read_description(self.agent_file) if self.agent_file.exists() else {}
        task = Origin.from_stored(about).task
        if about.get("task") or not self.config_file.exists():
            return task
        return formats.task(self, task)

    @property
    def env(self) -> Any:
        """The environment that it trained in, with its range of levels."""
        task = self.task
        if task is None or (env := make_again(task)) is None:
            name = (task and task.subclass) or "an environment"
            raise InputError(
                f"{self} was trained in {name} that needs your code, which it never imports: make your own"
            )
        return env

    @property
    def curves(self) -> dict[str, curves.Curve]:
        """What it logged, by tag, whichever logger it had. A resumed run has each step once."""
        return curves.read(self.curves_file) if self.curves_file.exists() else formats.logged_curves(self.path)

    def agent(self, step: int | None = None, *, into: nn.Module | None = None) -> Any:
        """One of its agents.

        Args:
            step: The last agent saved at or before this environment step. By default, the last of all.
            into: For a network of your own class, an instance to fill.
        """
        return self.stamp(read_agent(self.agent_file_at(step), into))

    def stamp(self, agent: Any) -> Any:
        """Tell one of its agents which levels trained it. An early agent is told of the whole run's."""
        if agent.origin.task and agent.origin.task.levels is None:
            agent.origin = replace(agent.origin, task=self.task)
        run = Run(self.path.absolute(), check=False)
        agent.origin = replace(agent.origin, met=run.met, max_steps=run.max_steps)
        return agent

    def max_steps(self) -> int | None:
        """The steps that its tests on held-out levels allowed an episode, if it set a limit."""
        return self.settings.get("held_out.max_steps") if self.config_file.exists() else None

    def met(self) -> Met | None:
        """All the levels that its weights have trained on. None if they are not known."""
        return Met.load(self.met_file) if self.met_file.exists() else self._met_on_tape

    @cached_property
    def _met_on_tape(self) -> Met | None:
        return formats.met(self)

    def agent_file_at(self, step: int | None) -> Path:
        if step is None:
            if not self.agent_file.exists():
                raise InputError(f"{self} holds no agent: it has no agent.safetensors")
            return self.agent_file
        if not (earlier := [file for saved_at, file in self.saved_agents().items() if saved_at <= step]):
            raise InputError(f"{self} has no agent from step {step:,} or earlier")
        return earlier[-1]

    def saved_agents(self) -> dict[int, Path]:
        """The files of the agents that were kept along the way, by rising environment step."""
        return {int(file.stem): file for file in sorted(self.path.glob("agents/*.safetensors")) if file.stem.isdigit()}

    def kept_agent_file(self, step: int) -> Path:
        return self.path / "agents" / f"{step:012d}.safetensors"

    def records(self, rank: int = 0) -> Path:
        return self.history / "records" / f"rank{rank}"

    def tape(self, rank: int = 0) -> Path:
        return self.history / "tape" / f"rank{rank}"

    @classmethod
    def holding(cls, file: PathLike) -> "Run | None":
        """The run among whose agents or checkpoints a file lies, if any."""
        for folder in as_path(file).parents[:4] or [Path()]:
            run = cls(folder, check=False)
            if run.agent_file.exists() or run.checkpoint.exists():
                inside = as_path(file).relative_to(folder).parts[0]
                return run if inside in ("agent.safetensors", "agents", "checkpoints", "lightning_logs") else None
        return None

    @classmethod
    def new(cls, parent: Path) -> "Run":
        """Create the next `version_<n>` in a folder. Runs that start together get different ones."""
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(max(_versions(parent), default=-1) + 1):
            with contextlib.suppress(FileExistsError):
                (parent / f"version_{number}").mkdir()
                break
        return cls(parent / f"version_{number}", check=False)

    @classmethod
    def latest(cls, parent: Path) -> "Run":
        if not (found := _versions(parent)):
            raise InputError(f"there is no run under {parent} to resume: name one with --run_dir")
        return cls(parent / f"version_{max(found)}", check=False)

    def write_config(self, config: dict[str, Any]) -> None:
        write_bytes(self.config_file, yaml.safe_dump({"format": formats.CONFIG} | config, sort_keys=False).encode())


def _versions(parent: Path) -> list[int]:
    numbers = (path.name.removeprefix("version_") for path in parent.glob("version_*"))
    return [int(number) for number in numbers if number.isdigit()]
