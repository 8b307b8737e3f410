"""Reading what `torch.save` wrote. Torch's own restricted reader does it, so nothing in a file is imported or run."""

import pickle
import warnings
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from bimpala.errors import InputError, first_line

_ZIP = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # with which files from before torch 1.6 begin
_WEIGHTS_ALONE = "If you trust it, open it yourself and save its weights alone: torch.save(network.state_dict(), file)"


def is_torch_file(path: Path) -> bool:
    start = _start(path)
    return start.startswith(_ZIP) or _OLD_MAGIC in start


def read_torch(path: Path) -> Any:
    """A file of plain data and tensors only."""
    saved, skipped = read_torch_skipping(path)
    if skipped:
        raise more_than_data(path, skipped)
    return saved


def read_torch_skipping(path: Path) -> tuple[Any, list[str]]:
    """The file, with an empty stand-in for every object of another kind, and the names of those kinds."""
    if not is_torch_file(path):
        raise not_weights(path, "damaged, or is no file of torch.save's: it does not begin like one")
    skipped = _other_kinds(path) if _start(path).startswith(_ZIP) else []
    stand_ins: list[Any] = [(_STAND_INS.get(name.rpartition(".")[2], _Skipped), name) for name in skipped]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(path, map_location="cpu", weights_only=True), skipped
    except Exception as error:  # unpickling can raise nearly anything, and torch's words advise trusting the file
        if skipped or isinstance(error, pickle.UnpicklingError):
            raise more_than_data(path, skipped) from error
        raise InputError(f"{path} is damaged: {first_line(error)}") from error


def more_than_data(path: Path, kinds: list[str]) -> InputError:
    named = f" ({', '.join(kinds[:3])})" if kinds else ""
    return InputError(
        f"{path} holds more than plain data and tensors{named}, and opening that could run code. {_WEIGHTS_ALONE}"
    )


def not_weights(path: Path, otherwise: str) -> InputError:
    """Say what a file is, if its first bytes show one of the things that people download in place of weights."""
    start = _start(path)
    if start.startswith(b"version https://git-lfs"):
        return InputError(f"{path} is a pointer of Git LFS: fetch the file that it points to with `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return InputError(f"{path} is a web page: download the raw file")
    if start.startswith(pickle.PROTO):
        return InputError(f"{path} is a plain pickle, and opening that could run code. {_WEIGHTS_ALONE}")
    return InputError(f"{path} is {otherwise}")


class _Skipped:
    """Whatever the file asks of it, it makes an empty mapping. Torch lets a `Counter` be given items and a state."""

    def __new__(cls, *arguments: object) -> Any:
        empty: Any = Counter()
        empty.__setstate__ = lambda state: None
        return empty


#: A deque is filled like a list, and a NumPy scalar may be a key.
_STAND_INS: dict[str, Any] = {"deque": lambda *arguments: [], "scalar": lambda *arguments: None}


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _other_kinds(path: Path) -> list[str]:
    """The classes and functions in an archive that torch does not count as plain data."""
    _check_archive(path)
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} was saved with a `pickle_protocol` that torch reads only by trusting the file. {_WEIGHTS_ALONE}"
        ) from error
    except Exception as error:  # as in `read_torch_skipping`
        raise InputError(f"{path} is damaged: {first_line(error)}") from error


def _check_archive(path: Path) -> None:
    """Torch itself skips the archive's checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            too_large = sum(item.file_size for item in archive.filelist) > 100 * path.stat().st_size + 2**26
            broken = None if too_large else archive.testzip()
    except Exception as error:  # each kind of compression has errors of its own
        raise InputError(f"{path} is damaged, or was cut short: {first_line(error)}") from error
    if too_large:
        raise InputError(f"{path} unpacks to over a hundred times its size, which is the limit")
    if broken is not None:
        raise InputError(f"{path} is damaged: {broken} fails its checksum")
    if any(name.endswith("/constants.pkl") for name in names):
        raise InputError(f"{path} is a TorchScript program, and opening that could run code. {_WEIGHTS_ALONE}")
    if not any(name.endswith("/data.pkl") for name in names):
        raise InputError(f"{path} is a zip of other files ({', '.join(names[:3])}): unpack it, and give the weights")
