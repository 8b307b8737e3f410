"""The agent that an analysis is about: loading it, its environment, and where its analyses are kept."""

import contextlib
import hashlib
import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bimpala.analyses import results
from bimpala.analyses.analysis import Destination
from bimpala.analyses.numbers import Numbers
from bimpala.analyses.outputs import Outputs
from bimpala.envs import GAMES, Environment, Gymnasium, ProcGen
from bimpala.envs.gymnasium_env import as_environment
from bimpala.envs.origins import can_make, environment_of, make_again
from bimpala.envs.task import GYMNASIUM, PROCGEN, Task, task_of
from bimpala.envs.testing import TestLevels, choose_levels, step_limit
from bimpala.errors import InputError, choice, instance
from bimpala.hardware.devices import find_device
from bimpala.nn import Origin, wrap
from bimpala.nn.layouts import HardMode
from bimpala.nn.sites import admit
from bimpala.policies.contract import copy_network
from bimpala.run import Run, load
from bimpala.run.agents import locate
from bimpala.storage.files import write_bytes
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.tensors import fingerprint

Source = PathLike | nn.Module
Device = str | torch.device | None
_PLAYED = 32  # steps of random play, from which the frames come on which a network is examined


@dataclass(frozen=True)
class Subject:
    """An agent, ready to be analysed.

    Attributes:
        name: As the user gave it.
        run: The run whose last agent it is, if any.
        holder: The run that holds it, as its last agent or an earlier one.
        home: The folder of its analyses.
        own_task: The title of the environment that it names itself, if any.
        flags: What a command needs besides its name, to open it in the same way.
    """

    agent: Any
    name: str
    weights: str
    run: Run | None
    holder: Run | None
    home: Path
    given_env: Environment | None
    own_task: str | None
    flags: tuple[str, ...]

    @classmethod
    def open(
        cls,
        source: Source,
        *,
        at: int | None = None,
        game: str | None = None,
        mode: str | None = None,
        env: Environment | str | None = None,
        into: nn.Module | str | None = None,
        device: Device = None,
    ) -> "Subject":
        """Load an agent. Every command hands its further options on to this.

        Args:
            source: A bundled name, a run folder, a file, or a network.
            at: For a run folder, take its last agent at or before this environment step.
            game: The ProcGen game, if the agent names none or another.
            mode: ProcGen's easy or hard. By default, the agent's own.
            env: Another environment: a Gymnasium id, or a `package.Class` or function that makes one without
                arguments. In Python, also the environment itself.
            into: A network of your own to load the weights into: a `package.Class` that takes no arguments, or in
                Python an instance.
            device: cpu (the default), cuda, or cuda:N.
        """
        if env is not None and mode is not None:
            raise InputError("give either `env` or `mode`")
        named = {"--game": game, "--mode": mode, "--into": _class_path(into), "--env": _env_name(env)}
        flags = tuple(word for pair in named.items() if pair[1] for word in pair if word)
        into = instance(into)
        env = None if env is None else _environment(env)

        agent: Any
        example = None
        run = holder = None
        parent = Path("analyses")
        if isinstance(source, nn.Module):
            agent = copy_network(source).eval()
            name = type(source).__name__
            stem = name.lower()
        else:
            file = locate(source, at)
            with warnings.catch_warnings():
                if mode or env:
                    warnings.simplefilter("ignore", HardMode)
                agent = load(file, into=into)
            name = os.fspath(source)
            stem = file.stem
            if holder := Run.holding(file):
                run = holder if file.name == holder.agent_file.name else None
                parent = holder.analyses

        own_task = _task_of(agent)
        origin = _moved(getattr(agent, "origin", None) or Origin(), game, mode)
        if played := env or (None if origin.game else make_again(task_of(agent))):
            example = played.random_frames(_PLAYED)[:: _PLAYED // 4]
        agent = admit(agent, example) if example is not None or origin.game else wrap(agent)
        agent.origin = origin
        weights = fingerprint(agent.state_dict())
        home = run.analyses if run else _own_folder(parent, stem, weights)
        return cls(agent.to(find_device(device or "cpu")), name, weights, run, holder, home, env, own_task, flags)

    @property
    def has_env(self) -> bool:
        return bool(self.given_env or self.agent.origin.game or can_make(self.agent.origin.task) or self._needs_imports)

    @property
    def _needs_imports(self) -> bool:
        task = self.agent.origin.task
        return task is not None and task.class_path == GYMNASIUM

    @property
    def env(self) -> Any:
        if not self.has_env:
            raise InputError(
                f"{self.name} was not trained on a ProcGen game: name one with --game, or pass `env` or --env"
            )
        return self.given_env or environment_of(self.agent)

    @property
    def task(self) -> str | None:
        """The title of the environment in which it is analysed."""
        return self.given_env.title if self.given_env else _task_of(self.agent)

    @property
    def training(self) -> Task | None:
        """The task that it trained on, if it is analysed in that game, where a level's number means the same."""
        trained = task_of(self.agent)
        if trained is None or self.given_env is None:
            return trained
        return trained if trained.same_game(self.given_env.as_task()) else None

    def warn_if_trained_on(self, levels: Sequence[int]) -> None:
        known = self.training and self.training.levels
        if known and (met := known.among(levels)):
            start = known.held_out(len(levels)).start
            words = f"{len(met):,} of these {len(levels):,} levels are training levels of {self.name}"
            warnings.warn(f"{words}: its held-out ones begin at --start_level {start}", stacklevel=3)

    @property
    def about(self) -> dict[str, Any]:
        """What every result says of its agent."""
        return {"weights": self.weights, "environment": self.task}

    def destination(self, words: Sequence[object], settings: Mapping[str, Any], out: PathLike | None) -> Destination:
        """Where to save a result about this agent. See `Destination.choose`."""
        return Destination.choose(self.home, words, self.about | dict(settings), out)

    def choose_levels(
        self,
        count: int,
        start_level: int | None = None,
        *,
        kind: str | None = None,
        listed: int | Sequence[int] | None = None,
    ) -> TestLevels:
        """The levels on which to test it. See `envs.testing.choose_levels`."""
        return choose_levels(self.agent, self.env, count, start_level, kind=kind, listed=listed)

    def step_limit(self, given: int | None = None) -> int:
        """The steps that a test episode is allowed: those given, or else as in the run's own tests."""
        if given is None and self.holder and self.holder.config_file.exists() and self.task == self.own_task:
            given = self.holder.settings.get("held_out.max_steps")
        return step_limit(self.env, given)

    def old_step_limit(self, usual: int) -> int:
        """A usual limit suits ProcGen. Elsewhere it may end episodes before they can be solved."""
        return usual if isinstance(env := self.env, ProcGen) or math.isinf(env.timeout) else int(env.timeout)

    def folder(self, out: PathLike | None, *words: object) -> Path:
        """Where to save: in `out`, or in a folder of the agent's that is named by the words that are not empty."""
        elsewhere = self.own_task not in (None, self.task) and self.task
        name = re.sub(r"[^\w.+]+", "-", " ".join(str(word) for word in (*words, elsewhere) if word))[:160]
        return self.home / name if out is None else as_path(out)

    def reserve(
        self,
        kind: type[Numbers],
        folder: Path,
        *,
        pictures: Iterable[str] | None = None,
        files: Iterable[str] = (),
        inputs: Iterable[PathLike | None] = (),
    ) -> Outputs:
        """As `results.reserve`. It also notes the folder's place, if the report would miss it."""
        outputs = results.reserve(kind, folder, pictures=pictures, files=files, inputs=inputs)
        if folder.parent.resolve() != self.home.resolve():
            place = os.fsencode(folder.resolve())
            with contextlib.suppress(OSError):  # a run may be read-only
                write_bytes(self.home / f"elsewhere-{hashlib.sha256(place).hexdigest()[:8]}.txt", place)
        return outputs


def saved_in(home: Path) -> list[Path]:
    """The folders of the analyses in a folder, and of those that it notes as saved elsewhere."""
    elsewhere = [Path(os.fsdecode(note.read_bytes())) for note in sorted(home.glob("elsewhere-*.txt"))]
    folders = [home, *sorted(file.parent for file in home.glob(f"*/{results.RESULT}")), *elsewhere]
    return list({folder.resolve(): folder for folder in folders if (folder / results.RESULT).is_file()}.values())


def _task_of(agent: nn.Module) -> str | None:
    try:
        return environment_of(agent).title
    except InputError:
        return None


def _moved(origin: Origin, game: str | None, mode: str | None) -> Origin:
    """As if the agent were at home in this game and mode."""
    if not game and not mode:
        return origin
    if not game and not origin.game:
        raise InputError("--mode is ProcGen's, and this agent names no game of it: add --game")
    game = game and choice("game", game, GAMES)
    mode = mode and choice("mode", mode, ("easy", "hard"))
    return replace(origin, task=(origin.task or Task(PROCGEN)).in_game(game, mode))


def _environment(given: Any) -> Environment:
    """A Gymnasium id has a version after a dash, and so is no import path."""
    is_import_path = isinstance(given, str) and re.fullmatch(r"[\w.]+[.:]\w+", given)
    return as_environment(instance(given) if is_import_path else given)


def _env_name(env: object) -> str | None:
    """What `--env` needs to make it again, where one word can say that."""
    if isinstance(env, str):
        return env
    if type(env) is Gymnasium:
        return env.id if isinstance(env.id, str) and not (env.kwargs or env.wrappers) else None
    return None if type(env) is ProcGen or type(env).__module__.startswith("gymnasium.") else _class_path(env)


def _class_path(given: object) -> str | None:
    if given is None or isinstance(given, str):
        return given
    return f"{type(given).__module__}.{type(given).__qualname__}"


def _own_folder(parent: Path, stem: str, weights: str) -> Path:
    """Agent files often share a name, so one that finds another's analyses under it adds its fingerprint."""
    plain, marked, owners = parent / stem, parent / f"{stem}-{weights[:8]}", set()
    for file in plain.glob(f"*/{results.RESULT}"):
        with contextlib.suppress(InputError):
            owners.add(results.load(file.parent).data.get("weights"))
    return marked if marked.exists() or (owners and weights not in owners) else plain
