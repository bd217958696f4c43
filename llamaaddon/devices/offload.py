"""Decides how many of a model's layers leave the CPU, and for which devices, when the user leaves it open."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence

from llamaaddon._core.devices import local, statuses
from llamaaddon._host import backends
from llamaaddon.devices.memory import Planner, estimate_among, room_on
from llamaaddon.types import ContextOptions, MemoryEstimate, ModelOptions, StrPath, _Device

_NO_DEVICES: ModelOptions = {"gpuLayers": 0, "devices": [], "rpc": None, "tensorSplit": None}


def expects_a_gpu() -> bool:
    """Whether this machine has a GPU, or this build a back end for one. It takes no memory there."""
    return bool(backends.choose_devices(local(), None) or backends.built_for_gpus(statuses()))


def estimate_offloaded(
    path: StrPath, model_options: ModelOptions | None = None, context_options: ContextOptions | None = None
) -> MemoryEstimate:
    """Like `estimate_memory`, with the layers placed as an Engine would: as many as fit, where they fit."""
    planned = plan_offload(path, model_options or {}, context_options or {})
    return estimate_among(path, model_options, planned, context_options)


def plan_offload(path: StrPath, model: ModelOptions, context: ContextOptions) -> ModelOptions:
    """`model` with the most `gpuLayers` that fit, and the devices and split that they fit on.

    Warns if that is none, unless the options or the build rule every device out.
    """
    model = model | {"gpuLayers": None}
    best, most = model | _NO_DEVICES, 0
    with contextlib.closing(Planner(path, model, context)) as whole:
        for options in _splits(model, whole.devices) if model.get("tensorSplit") is None else [model]:
            with contextlib.closing(Planner(path, options, context)) as planner:
                layers, are_all = planner.most_layers()
            if layers > most:
                best, most = options | {"gpuLayers": layers}, layers
            if are_all:
                break
    if most == 0 and (whole.devices or (model.get("devices") is None and expects_a_gpu())):
        reason = _no_room(whole.devices) if whole.devices else backends.why_no_gpu(statuses())
        warnings.warn(f"the layers of {os.path.basename(path)} all run on the CPU: {reason}", stacklevel=1)
    return best


def _no_room(devices: Sequence[_Device]) -> str:
    free = ", ".join(f"{device['name']} has {device['free'] >> 20} MiB free" for device in devices)
    return f"not one fits with this context ({free})"


def _splits(model: ModelOptions, devices: Sequence[_Device]) -> Iterator[ModelOptions]:
    """Shares by room: over every device that has some, then each time without the fullest.

    llama.cpp gives the first device a layer however small its share, and uses a GPU that has no layer too.
    """
    rooms = {device["name"]: room_on(device) for device in devices}
    ranked = sorted(filter(rooms.get, rooms), key=rooms.__getitem__, reverse=True)
    for count in range(len(ranked), 0, -1):
        kept = ranked[:count]
        owners = {_owner(name) for name in kept}
        listed = [device for device in devices if _owner(device["name"]) in owners]
        workers = [_owner(device["name"]) for device in listed if device["backend"] == "rpc"]
        yield model | {
            "rpc": [*dict.fromkeys(workers)],
            "devices": [device["name"] for device in listed if device["backend"] != "rpc"],
            "tensorSplit": [rooms[device["name"]] if device["name"] in kept else 0 for device in listed],
        }


def _owner(device: str) -> str:
    """What options name to get a device: itself, or its worker, whose devices only come together."""
    return device.partition("/")[0]
