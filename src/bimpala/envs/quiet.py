"""Importing Gym, and what imports it."""

import contextlib
import io
from types import ModuleType


def import_quietly(name: str) -> ModuleType:
    """Import a module without the notice that `gym` prints, about which users can do nothing."""
    with contextlib.redirect_stderr(io.StringIO()):
        return __import__(name)
