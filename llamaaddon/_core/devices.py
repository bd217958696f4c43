"""Devices, local and on RPC workers: describing them, connecting to them, and choosing a model's."""

from __future__ import annotations

from collections.abc import Sequence

from llamaaddon import _addon
from llamaaddon._core import runtime
from llamaaddon._host import backends, rpc
from llamaaddon.types import BackendStatus, _Device

kernel_sets = _addon._kernel_sets
_problems: dict[str, str] = {}  # by name: what the driver said when the device was last measured


def _describe(handle: int, measure: bool = True) -> _Device:
    device = _addon._describe_device(handle, measure)
    if measure:
        _problems[device["name"]] = device["problem"]
    return device | {
        "backend": backends.family(device["backend"]),
        "problem": _problems.get(device["name"], ""),
    }


def local(measure: bool = False) -> list[_Device]:
    """This machine's devices. Measuring starts the driver on a CUDA device, which then takes memory there."""
    runtime.start()
    with runtime.registry_lock:
        return [_describe(handle, measure) for handle in _addon._device_handles()]


def in_use(measure: bool = True) -> list[_Device]:
    """This machine's devices, then those of the workers that are connected."""
    return local(measure) + [device for remote in _addon._live_remotes() for device in _offered_by(remote)]


def statuses() -> dict[str, BackendStatus]:
    with runtime.registry_lock:
        devices = local()
        return backends.statuses(runtime.loaded_backends(), runtime.module_messages, devices)


def _offered_by(remote: _addon._Remote) -> list[_Device]:
    """Empty if the worker is gone, which asking it for its memory reveals."""
    address, found = remote.address, [_describe(handle) for handle in remote.device_handles()]
    for index, device in enumerate(found):
        device["name"] = address if len(found) == 1 else f"{address}/{index}"
        device["description"] = f"RPC worker {address}"
    return found if remote.device_handles() else []


def _connect(address: str) -> _addon._Remote:
    """A worker serves one connection at a time, so all models share it."""
    with rpc.connecting:
        if known := [one for one in _addon._live_remotes() if one.address == address and _offered_by(one)]:
            return known[0]
        endpoint, relayed = address, None
        with rpc.connect(address) as worker:
            if _addon._can_relay() and rpc.wants_relay():
                with rpc.listen() as listener:
                    endpoint = "{}:{}".format(*listener.getsockname())
                    relayed = listener.detach(), worker.detach(), rpc.TIMEOUT
        try:
            with _addon._Transcript() as transcript:
                return _addon._Remote(address, endpoint, relayed)
        except RuntimeError as error:
            logged = transcript.text(2).strip().partition("\n")[0]
            raise rpc.unreachable(address, str(error) or logged or "it offers no device") from None


def choose(
    names: Sequence[str] | None, workers: Sequence[str] = (), shares: Sequence[float] | None = None
) -> _addon._DeviceSet:
    """The workers' devices, then the named GPUs or by default all. Close the result to let the workers go."""
    addresses, present = rpc.addresses(workers), local(measure=names is None)
    gpus = backends.choose_devices(present, names)
    remotes = [_connect(address) for address in addresses]
    try:
        chosen = [device for remote in remotes for device in _offered_by(remote)]
        list(map(_addon._Remote.check, remotes))
        chosen += gpus if names is None else [_describe(gpu["handle"]) for gpu in gpus]
        backends.check_usable(chosen)
        if names is None and shares is not None and len(shares) > len(chosen):
            backends.check_usable(present)  # the split counts a card that was passed over
        backends.check_split(chosen, shares, _addon._most_devices())
        return _addon._DeviceSet(chosen, remotes, shares, not gpus or _can_pin_memory(gpus[0], present))
    finally:
        remotes.clear()  # or a traceback would keep them connected


def _can_pin_memory(gpu: _Device, present: Sequence[_Device]) -> bool:
    """Weights in pinned RAM belong to the back end's first device, so a load with them fails if that does."""
    first = next(device for device in present if device["backend"] == gpu["backend"])
    return not _describe(first["handle"])["problem"]


def serve(endpoint: str, names: Sequence[str], threads: int) -> None:
    """Offer the named devices at an IPv4 "address:port". Blocks for good, or raises `BackendError`."""
    served = [_describe(device["handle"]) for device in backends.find_devices(local(), names)]
    backends.check_usable(served)
    _addon._serve_rpc(endpoint, [device["handle"] for device in served], threads)
