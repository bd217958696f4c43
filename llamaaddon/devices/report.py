"""Describes the processors, memory, devices and back ends that llamaaddon can use."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from llamaaddon._core import devices, runtime
from llamaaddon._host import llama_log, system
from llamaaddon.types import DeviceReport, KernelsReport, MemoryAmount, Probe, _Device

__all__ = ["probe"]


def probe(rpc: Sequence[str] = ()) -> Probe:
    """This machine, the RPC workers in use, and those in `rpc`, as plain data. Sizes are bytes.

    Raises `BackendError` if a worker in `rpc` cannot be reached.
    """
    with contextlib.closing(devices.choose([], rpc)):
        found = devices.in_use()
    memory = system.memory()
    runtime.flush_log()
    return {
        "llama_cpp": runtime.llama_version(),
        "cpu": {
            "cores": system.math_cores(),
            "logical_cores": system.logical_cores(),
            "variant": runtime.cpu_variant,
            "features": llama_log.cpu_features(runtime.systemInfo()),
        },
        "kernels": _kernels(),
        "memory": memory,
        "swap": system.swap_space(),
        "devices": [_report(device, memory) for device in found],
        "backends": devices.statuses(),
    }


def _kernels() -> KernelsReport:
    obstacles = {name: obstacle for name, (_, obstacle) in devices.kernel_sets().items()}
    available = [*(name for name in obstacles if not obstacles[name]), "llama.cpp"]
    passed_over = list(dict.fromkeys(itertools.takewhile(bool, obstacles.values())))
    if len(available) == 1:
        reason = f"none of ours can run: {passed_over[-1]}"
    else:
        reason = "; ".join(["the fastest of ours that can run", *passed_over])
    return {"name": available[0], "reason": reason, "available": available}


def _report(device: _Device, host: MemoryAmount) -> DeviceReport:
    # llama.cpp calls all of the machine's RAM free, and knows nothing of containers.
    amount = host if device["kind"] == "cpu" else device
    return {
        "name": device["name"],
        "description": device["description"],
        "kind": device["kind"],
        "backend": device["backend"],
        "free": amount["free"],
        "total": amount["total"],
    }
