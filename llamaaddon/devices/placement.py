"""Decides which of a model's layers and experts leave the CPU, for which devices, and beside what context."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llamaaddon._core.devices import local, statuses
from llamaaddon._host import backends
from llamaaddon.devices.memory import Planner, estimate_among, fits_devices, room_on
from llamaaddon.types import ContextOptions, MemoryEstimate, ModelOptions, StrPath, _Device

_NO_DEVICES: ModelOptions = {"devices": [], "rpc": None, "tensorSplit": None}


class Placement(NamedTuple):
    layers: int  # that are offloaded, counted from the last
    cpu_experts: int  # layers whose experts stay on the CPU, counted from the first
    spread: ModelOptions  # the devices, and their shares
    context: ContextOptions  # whose size, and batch, fit beside them

    def of(self, model: ModelOptions) -> ModelOptions:
        return model | self.spread | {"gpuLayers": self.layers, "cpuExperts": self.cpu_experts}


def expects_a_gpu() -> bool:
    """Whether this machine has a GPU, or this build a back end for one. It takes no memory there."""
    return bool(backends.choose_devices(local(), None) or backends.built_for_gpus(statuses()))


def local_gpus(devices: Sequence[_Device]) -> list[_Device]:
    return [device for device in devices if device["backend"] != "rpc"]


def uploads_weights(devices: Sequence[_Device], estimate: MemoryEstimate) -> bool:
    """Whether some weights stay in RAM, and cross the bus to a card for each batch of a prompt."""
    has_card = any(gpu["kind"] == "gpu" and gpu["backend"] != "metal" for gpu in local_gpus(devices))
    return has_card and (0 < estimate["offloaded_layers"] < estimate["layers"] or estimate["cpu_experts"] > 0)


def estimate_offloaded(
    path: StrPath, model_options: ModelOptions | None = None, context_options: ContextOptions | None = None
) -> MemoryEstimate:
    """Like `estimate_memory`, with the layers placed as an Engine would: as many as fit, where they fit."""
    placed = place(path, model_options or {}, context_options or {})
    return estimate_among(path, model_options, placed.of(model_options or {}), placed.context)


def place(path: StrPath, model: ModelOptions, context: ContextOptions) -> Placement:
    """The most layers that fit; and of their experts as many as fit, unless `cpuExperts` says.

    Warns if that is no layer, unless the options or the build rule every device out.
    """
    model = model | {"gpuLayers": None}
    with contextlib.closing(Planner(path, model, context)) as whole:
        search, given = _Search(path, model, context, whole), model.get("cpuExperts")
        count = search.layers_with_experts() if given is None and whole.devices else 0
        best = search.every_layer(given or 0)
        if not best and count:
            best = search.most_experts(count)
        best = best or search.most_layers(given or count)
        if not best.layers and (whole.devices or (model.get("devices") is None and expects_a_gpu())):
            reason = _no_room(whole.devices) if whole.devices else backends.why_no_gpu(statuses())
            warnings.warn(
                f"the layers of {os.path.basename(path)} all run on the CPU: {reason}", stacklevel=1
            )
    return best


class _Search:
    def __init__(self, path: StrPath, model: ModelOptions, context: ContextOptions, whole: Planner) -> None:
        self._path, self._model, self._context, self._whole = path, model, context, whole

    def layers_with_experts(self) -> int:
        """Up to the last that has some."""
        return max(
            (at + 1 for at, (_, experts) in enumerate(self._whole.layer_sizes()) if experts), default=0
        )

    def most_experts(self, count: int) -> Placement | None:
        """Beside every layer. Each try takes a while, so the first are near what the devices lack in all."""
        uses = self._whole.whole()["devices"]
        lack = sum(uses[device["name"]]["total"] - room_on(device) for device in self._whole.devices)
        spared = itertools.accumulate(experts for _, experts in self._whole.layer_sizes())
        guess, low, high = min(1 + bisect.bisect_left([*spared], lack), count), 1, count + 1
        tried = functools.cache(self.every_layer)
        for near in guess, guess + 1, guess - 1:
            if low <= near < high:
                low, high = (low, near) if tried(near) else (near + 1, high)
        fewest = bisect.bisect(range(high), False, low, key=lambda n: bool(tried(n)))
        return tried(fewest) if fewest <= count else None

    def every_layer(self, cpu_experts: int) -> Placement | None:
        for spread in self._spreads(cpu_experts) if self._whole.devices else ():
            with self._planner(spread, cpu_experts) as planner:
                if fits_devices(estimate := planner.whole()):
                    return Placement(estimate["layers"], cpu_experts, spread, self._context)
        return None

    def most_layers(self, cpu_experts: int) -> Placement:
        best = Placement(0, 0, _NO_DEVICES, self._context)
        for spread in self._spreads(cpu_experts):
            with self._planner(spread, cpu_experts) as planner:
                if (layers := planner.most_layers()) > best.layers:
                    best = Placement(layers, cpu_experts, spread, self._context)
        return best

    def _planner(self, spread: ModelOptions, cpu_experts: int) -> contextlib.closing[Planner]:
        options = self._model | spread | {"cpuExperts": cpu_experts}
        return contextlib.closing(Planner(self._path, options, self._context))

    def _spreads(self, cpu_experts: int) -> Iterator[ModelOptions]:
        if self._model.get("tensorSplit") is not None:
            yield {}
            return
        for spread in _splits(self._whole.devices):
            if cpu_experts and len(rooms := spread["tensorSplit"] or ()) > 1:
                sizes = enumerate(self._whole.layer_sizes())
                loads = [rest + experts * (at >= cpu_experts) for at, (rest, experts) in sizes]
                spread["tensorSplit"] = _layer_counts(loads, list(rooms))
            yield spread


def _layer_counts(loads: Sequence[int], rooms: Sequence[float]) -> list[int]:
    """For layers of unequal bytes: how many each device takes in turn, so that they fill alike."""
    middles = [end - load / 2 for end, load in zip(itertools.accumulate(loads), loads, strict=True)]
    ends = [bisect.bisect(middles, sum(loads) * room / sum(rooms)) for room in itertools.accumulate(rooms)]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def _no_room(devices: Sequence[_Device]) -> str:
    free = ", ".join(f"{device['name']} has {device['free'] >> 20} MiB free" for device in devices)
    return f"not one fits with this context ({free})"


def _splits(devices: Sequence[_Device]) -> Iterator[ModelOptions]:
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
        yield {
            "rpc": [*dict.fromkeys(workers)],
            "devices": [device["name"] for device in listed if device["backend"] != "rpc"],
            "tensorSplit": [rooms[device["name"]] if device["name"] in kept else 0 for device in listed],
        }


def _owner(device: str) -> str:
    """What options name to get a device: itself, or its worker, whose devices only come together."""
    return device.partition("/")[0]
