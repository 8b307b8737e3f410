"""Tuning of memory management, for the command line's own process."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from bimpala.hardware.allocator import keep_freed_memory


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Hide what importing torch makes from the garbage collector, which would search it for a third of the start-up."""
    keep_freed_memory()
    if "torch" in sys.modules:  # a program that is under way may have garbage, which must not be kept
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
