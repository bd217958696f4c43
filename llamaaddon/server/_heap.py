"""Keeps glibc from holding on to hundreds of megabytes of unloaded models in its threads' heaps."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters


def pin_thresholds() -> None:
    """Left alone, both rise with each large block that is freed, and then no heap ever shrinks."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 4 << 20)
