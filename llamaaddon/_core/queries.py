"""The addon's questions about GPUs and memory."""

from __future__ import annotations

import platform
import sys
from typing import Literal

from llamaaddon import _addon
from llamaaddon._core import devices, runtime
from llamaaddon._host import system
from llamaaddon.errors import BackendError
from llamaaddon.types import GpuDeviceInfo, MemoryInfo, SwapInfo, VramInfo, _Device

_GPU_TYPES: dict[str, Literal["cuda", "vulkan", "metal"]] = {
    **dict.fromkeys(("cuda", "hip", "musa"), "cuda"),
    "metal": "metal",
    "vulkan": "vulkan",
}


def _gpus(measure: bool) -> list[_Device]:
    return [device for device in devices.in_use(measure) if device["kind"] in ("gpu", "igpu")]


def getSupportsGpuOffloading() -> bool:
    """Whether layers can be offloaded: there is a GPU, or the RPC back end is built in."""
    runtime.start()
    return _addon._supports_offloading()


def getGpuType() -> Literal["cuda", "vulkan", "metal", False] | None:
    """The family of the first local GPU (ROCm and MUSA count as "cuda"); False when there is none."""
    found = [_GPU_TYPES[device["backend"]] for device in devices.local() if device["backend"] in _GPU_TYPES]
    return found[0] if found else False


def getGpuSupportsMmap() -> bool:
    """Whether that GPU, or else the CPU, can compute straight from a memory-mapped file."""
    local = devices.local(measure=True)
    preferred = [d for d in local if d["backend"] in _GPU_TYPES] + [d for d in local if d["kind"] == "cpu"]
    return bool(preferred) and preferred[0]["maps_host_memory"] and _addon.getSupportsMmap()


def getGpuVramInfo() -> VramInfo:
    """Bytes summed over all GPUs and the RPC workers in use. `unifiedSize` is the part shared with RAM."""
    gpus, is_apple = _gpus(measure=True), platform.machine() == "arm64"
    unified = [gpu for gpu in gpus if gpu["kind"] == "igpu" or (is_apple and gpu["backend"] == "metal")]
    return {
        "total": sum(gpu["total"] for gpu in gpus),
        "used": sum(max(gpu["total"] - gpu["free"], 0) for gpu in gpus),
        "unifiedSize": sum(gpu["total"] for gpu in unified),
    }


def getGpuDeviceInfo() -> GpuDeviceInfo:
    """The description of each GPU, then of each device of the RPC workers in use."""
    return {"deviceNames": [gpu["description"] for gpu in _gpus(measure=False)]}


def ensureGpuDeviceIsSupported() -> None:
    """Raise `BackendError` if this is a Vulkan build and Vulkan offers no usable device."""
    vulkan = devices.statuses()["vulkan"]
    if vulkan["status"] in ("failed to load", "no device"):
        raise BackendError(f"this build uses Vulkan, but no Vulkan 1.2 device is usable: {vulkan['detail']}")


def getMathCores() -> int:
    """The physical cores that this process may use, within its affinity and its container's CPU quota."""
    return system.math_cores()


def getProcessMemoryInfo() -> MemoryInfo:
    """`total` is the virtual size of this process in bytes, not the machine's RAM."""
    import psutil

    return {"total": psutil.Process().memory_info().vms}


def getMemoryInfo() -> MemoryInfo:
    """The same as `getProcessMemoryInfo`, under its name before node-llama-cpp 3.21."""
    return getProcessMemoryInfo()


def getSwapInfo() -> SwapInfo:
    """Swap space in bytes. `maxSize` is -1 where it grows on demand."""
    swap = system.swap_space()
    most = -1 if sys.platform == "darwin" else swap["total"]
    return {"total": swap["total"], "maxSize": most, "free": swap["free"]}
