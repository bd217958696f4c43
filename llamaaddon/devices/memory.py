"""Works out the memory that a model and a context will take on each device, without reading the weights."""

from __future__ import annotations

import bisect
import contextlib
import re
from collections.abc import Iterator, Sequence

from llamaaddon._core import arguments, runtime
from llamaaddon._core import model as models
from llamaaddon._core.model import EXPERTS, Model, Outline
from llamaaddon._host import llama_log, model_file, system
from llamaaddon.types import ContextOptions, DeviceEstimate, MemoryEstimate, ModelOptions, StrPath, _Device

__all__ = ["choose_gpu_layers", "estimate_memory"]

# Drivers take memory that llama.cpp does not plan: kernels, scratch pools, rounding.
_LEAST_SPARE, _SPARE_FRACTION, _MOST_SPARE = 256 << 20, 0.05, 1 << 30


def estimate_memory(
    path: StrPath, model_options: ModelOptions | None = None, context_options: ContextOptions | None = None
) -> MemoryEstimate:
    """What `AddonModel(path, model_options)` and one context with `context_options` would take.

    Raises what loading them would, except for lack of memory.
    """
    return estimate_among(path, model_options, model_options, context_options)


def estimate_among(
    path: StrPath, offered: ModelOptions | None, used: ModelOptions | None, context: ContextOptions | None
) -> MemoryEstimate:
    """The estimate for the options `used`, with an entry for each device of `offered`, even an idle one."""
    with contextlib.closing(Planner(path, used, context)) as planner:
        layers = (used or {}).get("gpuLayers")
        return planner.estimate(-1 if layers is None else layers, offered_devices(path, offered or {}))


def offered_devices(path: StrPath, options: ModelOptions) -> list[_Device]:
    """All that the options allow, whether or not they get a layer."""
    with contextlib.closing(Planner(path, {**options, "gpuLayers": None}, None)) as planner:
        return planner.devices


def choose_gpu_layers(
    path: StrPath, model_options: ModelOptions | None = None, context_options: ContextOptions | None = None
) -> int:
    """The largest `gpuLayers` that fits the devices now, with that context. The option itself is ignored.

    Without a GPU or an RPC worker it is 0, and the file is not opened.
    """
    options: ModelOptions = {**(model_options or {}), "gpuLayers": None}
    with contextlib.closing(Planner(path, options, context_options)) as planner:
        return planner.most_layers()


def room_on(device: _Device) -> int:
    """The bytes that may be planned for a GPU or a worker."""
    spare = min(max(int(device["total"] * _SPARE_FRACTION), _LEAST_SPARE), _MOST_SPARE)
    return max(_free_on(device) - spare, 0)


def _free_on(device: _Device) -> int:
    return device["free"] if device["total"] else system.memory()["free"]  # with no figures, it uses RAM


def fits_devices(estimate: MemoryEstimate) -> bool:
    return all(use["fits"] for name, use in estimate["devices"].items() if name != "CPU")


class Planner:
    """Keeps the workers connected and the file's index at hand over several estimates."""

    def __init__(self, path: StrPath, model: ModelOptions | None, context: ContextOptions | None) -> None:
        self._model = Model(path, model)
        self._path = arguments.path(path, "path")
        if (model or {}).get("vocabOnly"):
            raise ValueError("a model loaded with vocabOnly has no weights and no context to estimate")
        self._context = context or {}
        self._device_set = models.devices_of(self._model)
        self._whole: MemoryEstimate | None = None
        self._sizes: dict[str, int] = {}
        self._outlined: tuple[int, Outline] | None = None
        self._head: Planner | None = None
        self._head_layers = 0
        self.devices: list[_Device] = self._device_set.chosen

    def add_head(self, path: StrPath, options: ModelOptions) -> None:
        """Count a draft head that is in a file of its own."""
        self._head, self._head_layers = Planner(path, options, None), options["gpuLayers"] or 0

    def outline(self, layers: int) -> Outline:
        """Good until the next, or `close`."""
        if self._outlined is None or self._outlined[0] != layers:
            self._drop_outline()
            parts = model_file.check(self._path)
            self._outlined = layers, models.outline(self._model, self._device_set, layers)
            self._sizes = self._sizes or models.tensor_sizes(parts)
            models.refuse_a_head(self._model, self._sizes)
        return self._outlined[1]

    def _drop_outline(self) -> None:
        if self._outlined:
            self._outlined[1].drop()
        self._outlined = None

    def close(self) -> None:
        self._drop_outline()
        self._device_set.close()
        if self._head:
            self._head.close()
        runtime.flush_log()

    def whole(self) -> MemoryEstimate:
        """With every layer offloaded."""
        self._whole = self._whole or self.estimate(-1)
        return self._whole

    def layer_sizes(self) -> list[tuple[int, int]]:
        """The bytes of each layer with its cache, and apart from that of its experts. The output is last."""
        estimate = self.whole()
        count, cache = estimate["layers"], sum(use["cache"] for use in estimate["devices"].values())
        sizes = [[cache // count, 0] for _ in range(count)]
        for name, size in self._sizes.items():
            if layer := re.match(r"blk\.(\d+)\.", name):
                sizes[min(int(layer[1]), count - 1)][bool(re.search(EXPERTS, name))] += size
        sizes[-1][0] += self._sizes.get("output.weight") or self._sizes.get("token_embd.weight", 0)
        return [(rest, experts) for rest, experts in sizes]

    def most_layers(self) -> int:
        """That fit the devices."""
        if not self.devices:
            return 0
        everything = self.whole()
        if fits_devices(everything):
            return everything["layers"]
        counts = range(1, everything["layers"])
        return bisect.bisect_left(counts, True, key=lambda n: not fits_devices(self.estimate(n)))

    def estimate(
        self,
        layers: int,
        listed: Sequence[_Device] = (),
        context: ContextOptions | None = None,
        saved_states: int = 0,
    ) -> MemoryEstimate:
        """With the draft head, and with this many copies in RAM of a sequence's recurrent state."""
        planned = self.outline(layers)
        own_head = planned if models.is_read_with_its_head(self._model) else None
        head = self._head.outline(self._head_layers) if self._head else own_head
        logs = planned.rehearse(context or self._context, head)
        log = planned.log + logs[0]
        names = self._device_set.log_names()

        def bytes_on(device: str, uses: list[tuple[str, int]]) -> int:
            return sum(size for where, size in uses if names.get(where, "CPU") == device)

        tensors = [*llama_log.weights(log, self._sizes)]
        if self._head and head:
            tensors += llama_log.weights(head.log, self._head._sizes)
        caches = [*llama_log.caches("".join(logs)), ("CPU", saved_states * llama_log.state_size(log))]
        uses = tensors, caches, [use for each in logs for use in llama_log.compute_buffers(each)]
        devices: dict[str, DeviceEstimate] = {}
        for name, free, room in _capacities(listed or self.devices):
            weights, cache, compute = (bytes_on(name, use) for use in uses)
            total = weights + cache + compute
            devices[name] = {
                "weights": weights,
                "cache": cache,
                "compute": compute,
                "total": total,
                "free": free,
                "fits": total <= room,
            }
        return {
            "layers": len(llama_log.find("layer", log)),
            "offloaded_layers": llama_log.offloaded_layers(log),
            "cpu_experts": llama_log.layers_with_cpu_experts(log),
            "total": sum(device["total"] for device in devices.values()),
            "fits": all(device["fits"] for device in devices.values()),
            "devices": devices,
        }


def _capacities(devices: Sequence[_Device]) -> Iterator[tuple[str, int, int]]:
    """The CPU's and each device's name, free bytes, and how many of those may be taken."""
    host = system.memory()["free"]
    yield "CPU", host, host
    for device in devices:
        yield device["name"], _free_on(device), room_on(device)
