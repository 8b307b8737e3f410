"""From the kinds behind a behaviour to the command that trains on more of one."""

import hashlib
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from bimpala.dual.kinds import Kinds, ScoredKind
from bimpala.envs import Environment
from bimpala.envs.behaviours import Behaviour
from bimpala.envs.kinds import parse_kind
from bimpala.envs.level_files import MAX_LEVELS
from bimpala.envs.mixing import Mixing
from bimpala.errors import InputError
from bimpala.results import UNSAVED
from bimpala.run import Run
from bimpala.storage.files import write_bytes

_TRIED = 100  # levels of a kind


@dataclass(frozen=True)
class Cure:
    """The command that should `raise` or `lower` a behaviour, as `aim` says, with more levels of a kind.

    If the environment lacks the facts to find that kind, the command names a `file`, which is to hold `levels`.
    """

    aim: str
    kind: str
    command: str
    file: Path | None = field(default=None, compare=False, metadata=UNSAVED)
    levels: bytes = field(default=b"", repr=False, compare=False, metadata=UNSAVED)

    def in_words(self) -> str:
        return f"To {self.aim} it, train on more levels where {self.kind}"


def cures(behaviour: Behaviour, kinds: Kinds, run: Run, env: Environment, folder: Path) -> tuple[Cure, ...]:
    """More of the supporting kind for what is desirable, more of the opposing kind for what is not, and else both."""
    if not isinstance(env, Mixing) or not run.config_file.exists():
        return ()
    ends = {"raise": kinds.supporting, "lower": kinds.opposing}
    if behaviour.desirable is not None:
        del ends["lower" if behaviour.desirable else "raise"]
    return tuple(_cure(aim, end[0], run, env, folder) for aim, end in ends.items() if end)


def write_level_lists(found: Iterable[Cure]) -> None:
    """Write the files that the commands name."""
    for cure in found:
        if cure.file and not cure.file.exists():
            write_bytes(cure.file, cure.levels)


def _cure(aim: str, kind: ScoredKind, run: Run, env: Environment, folder: Path) -> Cure:
    command = ["bimpala", "fit", "--from", str(run), "--data.env.more_of"]
    if _can_find(env, kind):
        return Cure(aim, kind.kind, shlex.join([*command, kind.kind]))
    levels = "".join(f"{line}\n" for line in ("level", *kind.members[:MAX_LEVELS])).encode()
    file = folder / f"levels-{hashlib.sha256(levels).hexdigest()[:8]}.csv"  # so that no list takes another's name
    return Cure(aim, kind.kind, shlex.join([*command, str(file)]), file, levels)


def _can_find(env: Environment, kind: ScoredKind) -> bool:
    """Whether the environment's own facts say what a kind means."""
    try:
        return bool(parse_kind(kind.kind).holds(env.facts(kind.members[:_TRIED])).all())
    except InputError:
        return False
