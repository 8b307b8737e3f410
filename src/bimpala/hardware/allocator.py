"""Tuning of glibc's allocator, for processes that are ours: the command line's, and a sweep's workers."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameter numbers


def keep_freed_memory() -> None:
    """Keep large freed buffers for reuse. Otherwise each step returns them to the kernel and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
