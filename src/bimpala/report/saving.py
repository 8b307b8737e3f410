"""Writing a page, so that nothing is lost.

A page ends with a seal: a hash of its text and of the settings that it was written with. Only a page whose seal fits
today's settings is written over. Any other page of ours, such as one that its reader has edited, is renamed.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bimpala.errors import InputError
from bimpala.storage.files import check_writable, write_bytes
from bimpala.storage.plain import plain

_OUR_TITLE = " · bimpala report</title>".encode()
_SEAL = b"\n<!-- seal "


def check_place(path: Path) -> None:
    """Refuse a path to which no page can be written. A report does this before its long work."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"the report is one page: name a file that ends in .html, not {path}")
    check_writable(path.parent, "--out")
    if os.path.lexists(path) and not (path.is_file() and _OUR_TITLE in path.read_bytes()):
        raise InputError(f"{path} is not a report, and is never replaced: move it, or choose another --out")


def save_page(path: Path, html: str, settings: Mapping[str, Any]) -> Path | None:
    """Write the page, and return the new name of the one that was in its way, if any."""
    check_place(path)
    moved = None
    if path.exists():
        earlier = path.read_bytes()
        if earlier != _sealed(earlier.rpartition(_SEAL)[0], settings):
            moved = path.with_stem(f"{path.stem}-{_hash(earlier)[:8]}")
            if os.path.lexists(moved) and moved.read_bytes() != earlier:
                raise InputError(f"{path} is another report, and {moved} is taken: choose another --out")
            write_bytes(moved, earlier)
    write_bytes(path, _sealed(html.encode(errors="replace"), settings))
    return moved


def _sealed(text: bytes, settings: Mapping[str, Any]) -> bytes:
    seal = _hash(text + json.dumps(plain(settings), sort_keys=True).encode())
    return text + _SEAL + f"{seal} -->\n".encode()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
