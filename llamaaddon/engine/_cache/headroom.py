"""Hands out the host's memory as the cache grows, since other programs and Engines draw on the same."""

from __future__ import annotations

from llamaaddon._host import system

_GRANT = 32 << 20  # bytes, after which the system is asked again


def margin() -> int:
    """The bytes that are left free for everything else."""
    return min(max(system.memory()["total"] // 32, _GRANT), 1 << 30)


class Headroom:
    def __init__(self) -> None:
        self._granted = 0

    def take(self, size: int, is_vital: bool = False) -> bool:
        """Whether that many more bytes may be used. What `is_vital` may eat into the margin and the swap."""
        if size > self._granted:
            spare = system.memory()["free"]
            spare += system.swap_space()["free"] - _GRANT if is_vital else -margin()
            if size > spare:
                return False
            self._granted = size if is_vital else min(spare, size + _GRANT)
        self._granted -= size
        return True
