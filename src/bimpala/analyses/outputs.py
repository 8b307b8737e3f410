"""The one owner of what commands write. A command replaces only what it made itself, and never what it reads.

A hidden ledger in the folder has a line for each file made: its name, its maker and its checksum. The line is written
before the file is, and is only ever appended, so neither a kill nor a second command at the same time loses one.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bimpala.errors import InputError
from bimpala.storage.files import atomic

LEDGER = ".bimpala-outputs"
FORMAT = 1


class _Made(NamedTuple):
    name: str
    maker: str
    sha256: str


@dataclass(frozen=True)
class Outputs:
    """One command's files in one folder. Names are relative to the folder.

    Attributes:
        maker: The command, as messages name it.
        option: The option with which a user chooses another place.
        inputs: The files that the command reads.
    """

    folder: Path
    maker: str
    option: str = "--out"
    inputs: Collection[Path] = ()

    def check(self, names: Iterable[str]) -> None:
        """Refuse, before the long work, if one of these could not be written or is not this command's to replace."""
        ledger = self._ledger()
        for name in names:
            file = self.folder / name
            self._check_folder(file.parent)
            if not os.path.lexists(file):
                continue
            if self._is_input(file):
                raise InputError(f"`{self.maker}` reads {file}, and would replace it: choose another {self.option}")
            if not self._owns(name, ledger):
                why = self._why_not(name, ledger)
                raise InputError(
                    f"`{self.maker}` would replace {file}, {why}: move it, or choose another {self.option}"
                )

    def own(self) -> list[str]:
        """The files that this command made here before, and that are still as it left them."""
        ledger = self._ledger()
        return [name for name in dict.fromkeys(made.name for made in ledger) if self._owns(name, ledger)]

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        """Have `save` write a file at a scratch path, which takes the name only when it is whole."""
        with atomic(self.folder / name) as scratch:
            save(scratch)
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
            self.check([name])  # the work since the first check may have taken hours
            self._note(name, scratch)

    def write_bytes(self, name: str, content: bytes) -> None:
        self.write(name, lambda path: path.write_bytes(content))

    def clear(self, keep: Collection[str] = ()) -> None:
        """Remove what this command made here before."""
        for name in self.own():
            if name not in keep and not self._is_input(self.folder / name):
                (self.folder / name).unlink(missing_ok=True)

    def lists(self, name: str) -> bool:
        """Whether the ledger knows of a file of this name. Earlier releases kept none."""
        return any(made.name == name for made in self._ledger())

    def adopt(self, names: Iterable[str]) -> None:
        """Enter files that are known in another way to be this command's."""
        self._check_folder(self.folder)
        for name in names:
            if (self.folder / name).is_file():
                self._note(name, self.folder / name)

    def _ledger(self) -> list[_Made]:
        """A line that cannot be read proves nothing, so its file is spared."""
        file = self.folder / LEDGER
        entries = []
        for line in file.read_bytes().splitlines() if file.is_file() else ():
            with contextlib.suppress(ValueError, TypeError, KeyError):
                entry = json.loads(line)
                name = Path(entry["name"])
                if entry["format"] == FORMAT and not name.is_absolute() and ".." not in name.parts:
                    entries.append(_Made(entry["name"], entry["maker"], entry["sha256"]))
        return entries

    def _note(self, name: str, content: Path) -> None:
        made = _Made(name, self.maker, _sha256(content))
        if made not in self._ledger():
            with (self.folder / LEDGER).open("a") as ledger:
                ledger.write(json.dumps({"format": FORMAT, **made._asdict()}) + "\n")

    def _owns(self, name: str, ledger: Iterable[_Made]) -> bool:
        file = self.folder / name
        sums = {made.sha256 for made in ledger if made.name == name and made.maker == self.maker}
        return bool(sums) and file.is_file() and not file.is_symlink() and _sha256(file) in sums

    def _why_not(self, name: str, ledger: Iterable[_Made]) -> str:
        makers = [made.maker for made in ledger if made.name == name]
        if not makers:
            return "and has no record of making it"
        return "which has changed since it made it" if makers[-1] == self.maker else f"which `{makers[-1]}` made"

    def _is_input(self, file: Path) -> bool:
        return file.exists() and any(each.exists() and each.samefile(file) for each in self.inputs)

    def _check_folder(self, folder: Path) -> None:
        nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        if not nearest.is_dir():
            raise InputError(f"cannot save in {folder}: {nearest} is not a folder; choose another {self.option}")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"cannot save in {folder}: {nearest} is read-only; choose another {self.option}")


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()
