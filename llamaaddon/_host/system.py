"""The processors and memory that this process may use."""

from __future__ import annotations

import math
import os
import re
import sys
from pathlib import Path

from llamaaddon.types import MemoryAmount

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_UNLIMITED = 1 << 62  # version 1 spells "no limit" as a number above this


def logical_cores() -> int:
    """Logical CPUs, within the affinity mask and the container's quota."""
    return max(1, min(len(_allowed_cpus()), _cpu_quota() or sys.maxsize))


def math_cores() -> int:
    """Physical cores within the same limits, leaving out the efficiency cores of a hybrid CPU."""
    allowed = _allowed_cpus()
    allowed = allowed - _cpu_list(_read(Path("/sys/devices/cpu_atom/cpus"))) or allowed
    siblings = {_read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")) for cpu in allowed}
    if "" not in siblings:
        return min(len(siblings), logical_cores())
    import psutil

    return min(_apples_performance_cores() or psutil.cpu_count(logical=False) or sys.maxsize, logical_cores())


def _apples_performance_cores() -> int:
    """0 on any other machine."""
    import ctypes

    count, size = ctypes.c_int(0), ctypes.c_size_t(4)
    if sys.platform == "darwin":
        name, read = b"hw.perflevel0.physicalcpu", ctypes.CDLL(None).sysctlbyname
        read(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def memory() -> MemoryAmount:
    """RAM. What the system can take back from its file cache counts as free."""
    import psutil

    machine = psutil.virtual_memory()
    limits = [(machine.total, machine.available)]
    for group in _control_groups("memory"):
        limit = _number(group / "memory.max", group / "memory.limit_in_bytes")
        if limit is not None:
            used = _number(group / "memory.current", group / "memory.usage_in_bytes") or 0
            limits.append((limit, limit - max(used - _file_cache(group), 0)))
    return _tightest(limits)


def wired_memory() -> int | None:
    """Bytes of RAM that can never be paged out, where the system says."""
    import psutil

    found = re.search(r"^Unevictable: +(\d+) kB", _read(Path("/proc/meminfo")), re.MULTILINE)
    return int(found[1]) << 10 if found else getattr(psutil.virtual_memory(), "wired", None)


def address_space() -> int:
    """The bytes that may still be mapped, used or not, under `ulimit -v` and `ulimit -d`."""
    if sys.platform != "linux":
        return _UNLIMITED
    import resource

    import psutil

    used = psutil.Process().memory_info()
    limits = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: used.data}
    return max(min(resource.getrlimit(kind)[0] % _UNLIMITED - taken for kind, taken in limits.items()), 0)


def return_freed_memory() -> None:
    """Or glibc would keep it, and it would not count as free."""
    import ctypes

    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def has_huge_pages() -> bool:
    """Whether the kernel gives transparent huge pages to memory that asks for them."""
    mode = _read(Path("/sys/kernel/mm/transparent_hugepage/enabled"))
    return "[always]" in mode or "[madvise]" in mode


def swap_space() -> MemoryAmount:
    import psutil

    machine = psutil.swap_memory()
    limits = [(machine.total, machine.free)]
    for group in _control_groups("memory"):
        if (limit := _number(group / "memory.swap.max")) is not None:
            limits.append((limit, limit - (_number(group / "memory.swap.current") or 0)))
        elif (both := _number(group / "memory.memsw.limit_in_bytes")) is not None and both < _UNLIMITED:
            # Version 1 counts RAM and swap together.
            limit = both - (_number(group / "memory.limit_in_bytes") or 0)
            used = _number(group / "memory.memsw.usage_in_bytes") or 0
            limits.append((limit, limit - used + (_number(group / "memory.usage_in_bytes") or 0)))
    return _tightest(limits)


def _tightest(limits: list[tuple[int, int]]) -> MemoryAmount:
    total, free = map(min, zip(*limits, strict=True))
    return {"free": max(min(free, total), 0), "total": total}


def _file_cache(group: Path) -> int:
    counters = dict(line.split()[:2] for line in _read(group / "memory.stat").splitlines())
    kinds = ("active_file", "inactive_file")
    return sum(int(counters.get(f"total_{kind}", counters.get(kind, 0))) for kind in kinds)


def _number(*files: Path) -> int | None:
    """The first number found. A missing file and "max" both mean no limit."""
    return next((int(text) for text in map(_read, files) if text.isdigit()), None)


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cpu_list(text: str) -> set[int]:
    ranges = [part.partition("-") for part in text.split(",") if part]
    return {cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _cpu_quota() -> int | None:
    """Whole CPUs that the tightest control group allows."""
    quotas = []
    for group in _control_groups("cpu"):
        limit = _read(group / "cpu.max") or " ".join(
            _read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")
        )
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():
            quotas.append(max(1, math.floor(int(quota) / int(period))))
    return min(quotas, default=None)


def _control_groups(controller: str) -> list[Path]:
    """This process's group and its ancestors, in version 2 and under version 1's `controller`."""
    groups = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            own = Path(path.lstrip("/"))
            groups += [root / group for group in (own, *own.parents)]
    return groups


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
