"""The safetensors container of agents, records, tapes and probes, with a version and checksums."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bimpala.errors import InputError, first_line
from bimpala.storage.files import check_format, write_bytes
from bimpala.storage.plain import plain

_KEY = "bimpala"


def checksum(tensor: Tensor) -> int:
    """CRC-32 of a tensor's bytes, in row-major order."""
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return zlib.crc32(
        flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy().data
    )  # a lone number may have any stride


def quick_checksum(tensor: Tensor) -> int:
    """The sum of a tensor's 64-bit words, for bulk data. It misses words that swap places, but runs at memory speed."""
    raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    whole = len(raw) - len(raw) % 8
    return int(raw[:whole].view("<u8").sum()) ^ zlib.crc32(raw[whole:].data)


_CHECKS = {"checksums": checksum, "sums": quick_checksum}


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """A short name for exactly these weights, by which results and histories are matched to an agent."""
    listing = [(name, checksum(weights[name])) for name in sorted(weights)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], bulk: bool = False) -> None:
    """Write tensors with a checksum each, and JSON metadata, which must hold a `format` version."""
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    key = "sums" if bulk else "checksums"
    header = {**metadata, key: {name: _CHECKS[key](tensor) for name, tensor in dense.items()}}
    write_bytes(path, safetensors.torch.save(dense, {_KEY: json.dumps(header, default=plain)}))


def is_safetensors(path: Path) -> bool:
    """Whether it begins like one: with a length, and then JSON."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def foreign_tensors(path: Path) -> dict[str, Tensor] | None:
    """The tensors of a safetensors file that another program wrote. None for any other file."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return None if _KEY in (file.metadata() or {}) else {name: file.get_tensor(name) for name in names}
    except (SafetensorError, OSError):
        return None


def read_tensors(
    path: Path, kind: str, newest: int, names: Iterable[str] | None = None, mark: str = "format"
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Map the named tensors (by default all) of a `write_tensors` file, and check them and its version.

    `mark` is a key of the metadata that other kinds of file lack, since their versions mean something else.
    """
    if not path.is_file():
        raise InputError(f"the {kind} {path} is missing")
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(json.loads((file.metadata() or {}).get(_KEY, "{}")))
            if "format" in metadata and mark not in metadata:
                raise InputError(f"{path} is not a {kind}, but another of bimpala's files")
            check_format(path, kind, metadata.get("format"), newest)
            tensors = {name: file.get_tensor(name) for name in (file.keys() if names is None else names)}
    except InputError:
        raise
    except (SafetensorError, ValueError, TypeError) as error:
        raise InputError(f"the {kind} {path} is damaged: {first_line(error)}") from error
    for key, check in _CHECKS.items():
        stored = metadata.pop(key, {})
        for name, tensor in tensors.items():
            if name in stored and check(tensor) != stored[name]:
                raise InputError(f"the {kind} {path} is damaged: {name} fails its checksum")
    return tensors, metadata
