"""From the kinds behind a behaviour to the command that trains on more of one."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bimpala.dual.kinds import Facts, Kinds, ScoredKind
from bimpala.envs import Environment
from bimpala.envs.behaviours import Behaviour
from bimpala.envs.kinds import parse_kind
from bimpala.envs.level_files import read_table
from bimpala.envs.level_lists import MAX_LEVELS
from bimpala.envs.mixing import Mixing
from bimpala.errors import InputError
from bimpala.run import Run
from bimpala.storage.paths import PathLike

#: Where a kind's levels are listed, if the environment lacks the facts to find them.
LEVEL_FILES = {"raise": "supporting_levels.csv", "lower": "opposing_levels.csv"}
_TRIED = 100  # levels of a kind


@dataclass(frozen=True)
class Cure:
    """The command that should `raise` or `lower` a behaviour, as `aim` says, with more levels of a kind."""

    aim: str
    kind: str
    command: str

    def in_words(self) -> str:
        return f"To {self.aim} it, train on more levels where {self.kind}"


def read_facts(facts: "Facts | PathLike | None") -> "Facts | None":
    if not isinstance(facts, str | os.PathLike):
        return facts
    return read_table(facts)


def cures(
    behaviour: Behaviour, kinds: Kinds, run: Run, env: Environment, folder: Path
) -> tuple[list[Cure], dict[str, Callable[[Path], object]]]:
    """More of the supporting kind for what is desirable, more of the opposing kind for what is not, and else both.

    It also gives the files in `folder` that those commands name, each as a function that writes it.
    """
    if not isinstance(env, Mixing) or not run.config_file.exists():
        return [], {}
    ends = {"raise": kinds.supporting, "lower": kinds.opposing}
    if behaviour.desirable is not None:
        del ends["lower" if behaviour.desirable else "raise"]
    found = []
    files: dict[str, Callable[[Path], object]] = {}
    for aim, kind in {aim: end[0] for aim, end in ends.items() if end}.items():
        more_of = kind.kind
        if not _can_find(env, kind):
            files[LEVEL_FILES[aim]] = partial(_write_levels, kind.members[:MAX_LEVELS])
            more_of = str(folder / LEVEL_FILES[aim])
        command = shlex.join(["bimpala", "fit", "--from", str(run), "--data.env.more_of", more_of])
        found.append(Cure(aim, kind.kind, command))
    return found, files


def _can_find(env: Environment, kind: ScoredKind) -> bool:
    """Whether the environment's own facts say what a kind means."""
    try:
        return bool(parse_kind(kind.kind).holds(env.facts(kind.members[:_TRIED])).all())
    except InputError:
        return False


def _write_levels(levels: Sequence[int], path: Path) -> None:
    path.write_text("".join(f"{line}\n" for line in ("level", *levels)))
