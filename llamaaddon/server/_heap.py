"""Gives an unloaded model's memory back. glibc would keep hundreds of megabytes in its threads' heaps."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters


def trim() -> None:
    """Left alone, both thresholds rise with each large block that is freed, and then nothing is trimmed."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 4 << 20)
        libc.malloc_trim(0)
