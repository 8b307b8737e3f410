"""The agent that an analysis is about: loading it, its environment, and where its analyses are kept."""

import contextlib
import copy
import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bimpala.analyses import results
from bimpala.devices import find_device
from bimpala.envs import GAMES, Environment, Gymnasium
from bimpala.envs.base import HELD_OUT
from bimpala.envs.origins import environment_of
from bimpala.errors import InputError, choice
from bimpala.files import fingerprint, write_bytes
from bimpala.nn import Origin, wrap
from bimpala.paths import PathLike, as_path
from bimpala.run import Run, load
from bimpala.run.agents import locate

Source = PathLike | nn.Module
Device = str | torch.device | None


@dataclass(frozen=True)
class Subject:
    """An agent, ready to be analysed.

    Attributes:
        name: As the user gave it.
        run: The run whose last agent it is, if any.
        home: The folder of its analyses.
    """

    agent: Any
    name: str
    weights: str
    run: Run | None
    home: Path
    given_env: Environment | None

    @classmethod
    def open(
        cls,
        source: Source,
        device: Device = None,
        into: nn.Module | None = None,
        game: str | None = None,
        env: Environment | None = None,
        at: int | None = None,
    ) -> "Subject":
        agent: Any
        run, parent = None, Path("analyses")
        if isinstance(source, nn.Module):
            agent, name, stem = copy.deepcopy(source).eval(), type(source).__name__, type(source).__name__.lower()
        else:
            file = locate(source, at)
            agent, name, stem = load(file, into=into), os.fspath(source), file.stem  # type: ignore[type-var]
            if holder := Run.holding(file):
                run, parent = holder if file.name == holder.agent_file.name else None, holder.analyses
        origin = getattr(agent, "origin", None) or Origin()
        agent = wrap(agent, example=None if env is None else np.stack([env.make_level(HELD_OUT).frame] * 2))
        agent.origin = replace(origin, game=choice("game", game, GAMES), subclass=None) if game else origin
        if env is None and not agent.origin.game and (own := Gymnasium.stored(origin.gymnasium_options)):
            agent = wrap(agent, example=np.stack([own.make_level(HELD_OUT).frame] * 2))
        weights = fingerprint(agent.state_dict())
        home = run.analyses if run else _own_folder(parent, stem, weights)
        return cls(agent.to(find_device(device or "cpu")), name, weights, run, home, env)

    @property
    def has_env(self) -> bool:
        return bool(self.given_env or self.agent.origin.game or self.agent.origin.gymnasium_options)

    @property
    def env(self) -> Any:
        if not self.has_env:
            raise InputError(f"{self.name} was not trained on a ProcGen game: name one with --game, or pass `env`")
        return self.given_env or environment_of(self.agent)

    def folder(self, out: PathLike | None, *words: object) -> Path:
        """Where to save: in `out`, or in a folder of the agent's that is named by the words that are not empty."""
        name = re.sub(r"[^\w.+]+", "-", " ".join(str(word) for word in words if word))[:160]
        return self.home / name if out is None else as_path(out)

    def reserve(self, folder: Path) -> Path:
        """Make a folder before long work, so that a bad path fails now. Note its place, if the report would miss it."""
        folder.mkdir(parents=True, exist_ok=True)
        if folder.parent.resolve() != self.home.resolve():
            place = os.fsencode(folder.resolve())
            with contextlib.suppress(OSError):  # a run may be read-only
                write_bytes(self.home / f"elsewhere-{hashlib.sha256(place).hexdigest()[:8]}.txt", place)
        return folder


def saved_in(home: Path) -> list[Path]:
    """The folders of the analyses in a folder, and of those that it notes as saved elsewhere."""
    elsewhere = [Path(os.fsdecode(note.read_bytes())) for note in sorted(home.glob("elsewhere-*.txt"))]
    folders = [home, *sorted(file.parent for file in home.glob(f"*/{results.RESULT}")), *elsewhere]
    return list({folder.resolve(): folder for folder in folders if (folder / results.RESULT).is_file()}.values())


def _own_folder(parent: Path, stem: str, weights: str) -> Path:
    """Agent files often share a name, so one that finds another's analyses under it adds its fingerprint."""
    plain, marked, owners = parent / stem, parent / f"{stem}-{weights[:8]}", set()
    for file in plain.glob(f"*/{results.RESULT}"):
        with contextlib.suppress(InputError):
            owners.add(results.load(file.parent).data.get("weights"))
    return marked if marked.exists() or (owners and weights not in owners) else plain
