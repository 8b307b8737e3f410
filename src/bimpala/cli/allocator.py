"""Tuning of memory management, for the command line's own process."""

import contextlib
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameter numbers


def keep_freed_memory() -> None:
    """Keep large freed buffers for reuse. Otherwise each step returns them to the kernel and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_TRIM_THRESHOLD, 1 << 30)


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Hide what importing torch makes from the garbage collector, which would search it for a third of the start-up."""
    if "torch" in sys.modules:  # a program that is under way may have garbage, which must not be kept
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
