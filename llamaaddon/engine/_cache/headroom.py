"""Hands out the host's memory as the cache grows, since other programs and Engines draw on the same."""

from __future__ import annotations

from llamaaddon._host import system

_GRANT = 32 << 20  # bytes, after which the system is asked again


def margin() -> int:
    """The bytes that are left free for everything else."""
    return min(max(system.memory()["total"] // 32, 2 * _GRANT), 1 << 30)


def spare() -> int:
    return system.memory()["free"] - margin()


class Headroom:
    def __init__(self) -> None:
        self._granted = 0

    def has(self, size: int) -> bool:
        return size <= self._granted or size <= spare()

    def take(self, size: int, is_vital: bool = False) -> bool:
        """For bytes that are used at once. What `is_vital` may eat into the margin and the swap."""
        if size > self._granted:
            room = system.memory()["free"] + system.swap_space()["free"] - _GRANT if is_vital else spare()
            if size > room:
                return False
            self._granted = size if is_vital else min(room, size + _GRANT)
        self._granted -= size
        return True
