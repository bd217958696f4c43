"""Back-end modules: finding them, saying why one is unused, and choosing among their devices."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from llamaaddon.errors import BackendError
from llamaaddon.types import BackendStatus, _Device

GPU_BACKENDS = ("cuda", "hip", "metal", "vulkan")
_FAMILIES = {"rocm": "hip", "mtl": "metal"}
_MODULE = re.compile(r"(?:lib)?ggml-(?!(?:base|cpu|llamaaddon)\.)(\w+)\.(?:so|dll)")
_NO_DEVICE = "it found no usable device"


def family(registered_name: str) -> str:
    """A back end's name as its module and its build flag spell it, given the one that it registers."""
    return _FAMILIES.get(registered_name.lower(), registered_name.lower())


def modules_in(folder: str) -> list[tuple[str, str]]:
    """The name and file of each module but the CPU's. The order puts Vulkan after a vendor's back end."""
    found = [_MODULE.fullmatch(file) for file in sorted(os.listdir(folder))]
    return [(match[1], os.path.join(folder, match[0])) for match in found if match]


def statuses(
    loaded: Sequence[str], messages: Mapping[str, str], devices: Sequence[_Device]
) -> dict[str, BackendStatus]:
    """The state of each GPU back end and RPC, and of any other that a module was found for."""
    found: dict[str, BackendStatus] = {}
    for name in dict.fromkeys([*GPU_BACKENDS, "rpc", *messages, *loaded]):
        own = [device for device in devices if device["backend"] == name]
        listed = ", ".join(d["name"] + (f" ({d['problem']})" if d["problem"] else "") for d in own)
        if any(not device["problem"] for device in own) or (name == "rpc" and name in loaded):
            found[name] = {"status": "ready", "detail": listed}
        elif name in loaded:
            found[name] = {"status": "no device", "detail": listed or messages.get(name) or _NO_DEVICE}
        elif name in messages:
            found[name] = {"status": "failed to load", "detail": messages[name]}
        else:
            command = f"pip install . -C cmake.define.GGML_{name.upper()}=ON"
            found[name] = {"status": "not built in", "detail": command}
    del found["cpu"]
    return found


def built_for_gpus(backends: Mapping[str, BackendStatus]) -> dict[str, BackendStatus]:
    """The GPU back ends that this build has, working or not."""
    return {name: backends[name] for name in GPU_BACKENDS if backends[name]["status"] != "not built in"}


def why_no_gpu(backends: Mapping[str, BackendStatus]) -> str:
    """One sentence on why no layer went to a GPU."""
    built = built_for_gpus(backends)
    if any(backend["status"] == "ready" for backend in built.values()):
        return "the devices option names no GPU"
    if not built:
        return (
            f"no GPU back end is built in; reinstall with `{backends['cuda']['detail']}`, "
            "or with GGML_HIP, GGML_METAL or GGML_VULKAN"
        )
    return "; ".join(f"{name}: {backend['status']} ({backend['detail']})" for name, backend in built.items())


def find_devices(devices: Sequence[_Device], names: Sequence[str]) -> list[_Device]:
    """The devices with those names, in any letter case."""
    known = {device["name"].lower(): device for device in devices}
    for name in names:
        if name.lower() not in known:
            present = ", ".join(device["name"] for device in devices)
            raise BackendError(
                f"there is no device {name!r}, only {present}; `llamaaddon probe` says why a GPU is missing"
            )
    if len({name.lower() for name in names}) < len(names):
        raise ValueError(f"name each device once, not {', '.join(names)}")
    return [known[name.lower()] for name in names]


def choose_devices(devices: Sequence[_Device], names: Sequence[str] | None) -> list[_Device]:
    """The GPUs among those named. By default each usable discrete GPU once, or else the integrated ones."""
    if names is not None:
        return [device for device in find_devices(devices, names) if device["kind"] in ("gpu", "igpu")]
    usable = [device for device in devices if not device["problem"]]
    discrete: dict[str, _Device] = {}
    for device in usable:
        if device["kind"] == "gpu":
            discrete.setdefault(device["id"] or device["name"], device)  # two back ends may see one card
    integrated = [device for device in usable if device["kind"] == "igpu"]
    return [*discrete.values()] or [gpu for gpu in integrated if gpu["backend"] == integrated[0]["backend"]]


def check_usable(devices: Sequence[_Device]) -> None:
    """Raise if a device's driver has refused it, as when it is full or another process has it exclusively."""
    for device in devices:
        if device["problem"]:
            raise BackendError(f"the device {device['name']} cannot be used: {device['problem']}")


def check_split(devices: Sequence[_Device], shares: Sequence[float] | None, limit: int) -> None:
    """Raise unless llama.cpp can divide a model among `devices` by `shares`."""
    names = ", ".join(device["name"] for device in devices) or "none"
    if len(devices) >= limit:  # the CPU takes one place
        raise ValueError(f"a model can use at most {limit - 1} devices, not {names}")
    if shares is not None and len(shares) != len(devices):
        raise ValueError(f"tensorSplit needs one share for each device ({names}), not {len(shares)}")
