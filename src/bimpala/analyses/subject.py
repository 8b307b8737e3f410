"""The agent that an analysis is about: loading it, its environment, and where its analyses are kept."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from bimpala.analyses.analysis import Destination
from bimpala.envs import Environment, Gymnasium, ProcGen
from bimpala.envs.origins import environment_of, make_again
from bimpala.envs.testing import TestLevels, choose_levels, step_limit
from bimpala.errors import InputError, instance
from bimpala.hardware.devices import find_device
from bimpala.nn import Origin, wrap
from bimpala.nn.sites import admit
from bimpala.policies.contract import copy_network
from bimpala.run import Run, load
from bimpala.run.agents import locate
from bimpala.storage.paths import PathLike
from bimpala.storage.tensors import fingerprint

Source = PathLike | nn.Module
Device = str | torch.device | None
_PLAYED = 32  # steps of random play, from which the frames come on which a network is examined


@dataclass(frozen=True)
class Subject:
    """An agent, ready to be analysed. `Subject.open` makes one.

    Attributes:
        agent: The network, with its named sites.
        name: As the user gave it.
        weights: A fingerprint of its weights.
        run: The run whose last agent it is, if any.
        holder: The run that holds it, as its last agent, an earlier one or a checkpoint.
        home: The folder of its analyses.
        given_env: The environment that the user chose, if any.
        flags: What a command needs besides its name, to open it in the same way.
    """

    agent: Any
    name: str
    weights: str
    run: Run | None
    holder: Run | None
    home: Path
    given_env: Environment | None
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
        if env is not None and (game or mode):
            raise InputError("give either `env`, or `game` and `mode`")
        named = {"--game": game, "--mode": mode, "--into": _class_path(into), "--env": _env_name(env)}
        flags = tuple(word for flag, value in named.items() if value for word in (flag, value))
        found = _find(source, at, instance(into))
        given_env = None if env is None else _environment(found.network, env)

        origin = getattr(found.network, "origin", None) or Origin()
        if game or mode:
            origin = origin.in_game(game, mode)
        agent = _with_sites(found.network, origin, given_env).to(find_device(device or "cpu"))
        weights = fingerprint(agent.state_dict())
        return cls(agent, found.name, weights, found.run, found.holder, found.home, given_env, flags)

    @property
    def has_env(self) -> bool:
        """Whether it was given an environment, or names one."""
        return bool(self.given_env or self.agent.origin.task)

    @property
    def env(self) -> Any:
        """The environment in which it is analysed."""
        if not self.has_env:
            raise InputError(f"{self.name} names no task: choose a ProcGen game with --game, or pass `env` or --env")
        return self.given_env or environment_of(self.agent)

    @property
    def task(self) -> str | None:
        """The title of that environment."""
        return self.given_env.title if self.given_env else _title_of_task(self.agent)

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
        return step_limit(self.env, given, self.agent)


class _Found(NamedTuple):
    network: nn.Module
    name: str
    home: Path
    run: Run | None = None
    holder: Run | None = None


def _find(source: Source, at: int | None, into: nn.Module | None) -> _Found:
    """A copy of the network, so that the user's own is left as it is."""
    if isinstance(source, nn.Module):
        if at is not None or into is not None:
            raise InputError("`at` and `into` are for an agent that is loaded, and this one is a network already")
        name = type(source).__name__
        return _Found(copy_network(source), name, Path("analyses", name.lower()))
    file = locate(source, at)
    network = load(file) if into is None else load(file, into=copy_network(into))
    name = os.fspath(source)
    holder = Run.holding(file)
    if holder is None:
        return _Found(network, name, Path("analyses", file.stem))
    if file.name == holder.agent_file.name:
        return _Found(network, name, holder.analyses, run=holder, holder=holder)
    return _Found(network, name, holder.analyses / file.stem, holder=holder)


def _with_sites(network: nn.Module, origin: Origin, env: Environment | None) -> Any:
    """Examined on frames of its task, if it has one. `admit` has frames of its own for ProcGen."""
    network.eval()
    if env is None and origin.game is None:
        env = make_again(origin.task)
    if env is not None:
        agent = admit(network, env.random_frames(_PLAYED)[:: _PLAYED // 4])
    else:
        agent = admit(network) if origin.game else wrap(network)
    agent.origin = origin
    return agent


def _title_of_task(agent: nn.Module) -> str | None:
    try:
        return environment_of(agent).title
    except InputError:
        return None


def _environment(agent: nn.Module, given: Any) -> Environment:
    """A Gymnasium id has a version after a dash, and so is no import path."""
    is_import_path = isinstance(given, str) and re.fullmatch(r"[\w.]+[.:]\w+", given)
    return environment_of(agent, instance(given) if is_import_path else given)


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
