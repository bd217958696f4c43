"""Decides where an Engine's layers go, and how large a context the free memory allows. Reads no weights."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from llamaaddon._core.model import MemoryKind, has_lazy_pages
from llamaaddon._host import model_file, system
from llamaaddon.devices.memory import Planner, fits_devices, offered_devices, room_on
from llamaaddon.devices.placement import Placement, expects_a_gpu, local_gpus, place, uploads_weights
from llamaaddon.engine._cache import headroom
from llamaaddon.engine._cache.cache import BLOCK, Layout
from llamaaddon.engine._drafts import sources
from llamaaddon.engine._drafts.sources import Sources
from llamaaddon.engine._loop.decoding import SCORED_ROWS
from llamaaddon.engine._loop.pooling import TEXTS_PER_BATCH
from llamaaddon.engine._loop.scheduler import Limits
from llamaaddon.errors import ModelLoadError
from llamaaddon.types import ContextOptions, EngineEstimate, MemoryEstimate, ModelOptions, StrPath

_BATCH_SIZE = 512
_LONG_BATCHES = (4096, 2048, 1024)  # for weights that are uploaded anew for each
_GPU_CHUNK = 256  # tokens of a prompt, below which a GPU reads them more slowly
_MODEST_SIZE = 4096  # the context that layers make room for, and that is tried however short memory is
_LARGEST_CONTEXT = 1 << 24
_LARGEST_POOL = 1 << 20  # cells, unless one request needs more: llama.cpp's tables take 52 bytes for each
_STEP = 1024  # cells
_SNAPSHOTS = 3  # of a recurrent state, and so the longest draft that a network makes for it


@dataclass(frozen=True)
class Settings:
    model: StrPath
    sequences: int
    context_size: int | None
    caps_context_size: bool
    gpu_layers: int | Literal["auto"]
    draft: StrPath | None
    speculate: bool | None  # None is wherever the model allows it
    chat_template: StrPath | None
    model_options: ModelOptions
    context_options: ContextOptions
    cache_ram: int | None
    cache_dir: str | None
    cache_size: int
    projector: StrPath | None
    image_tokens: int | None


@dataclass(frozen=True)
class Plan:
    model: ModelOptions
    placement: Placement
    layout: Layout
    limits: Limits
    estimate: EngineEstimate
    drafts: Sources


def plan(path: Path, settings: Settings) -> Plan:
    drafts = (
        Sources()
        if settings.speculate is False and settings.draft is None
        else sources.find(settings.model, path, settings.draft)
    )
    try:
        planned = _plan(path, settings, drafts)
    except ModelLoadError as error:
        if drafts.head is None:
            raise
        without = _plan(path, settings, Sources())  # which fails too if the model is at fault
        drafts.refuse_head(settings.model, error)
        return without
    is_in_vain = drafts.head and not planned.layout.kind.rolls_back
    return _plan(path, settings, Sources()) if is_in_vain else planned


def head_options(model: ModelOptions) -> ModelOptions:
    """For a draft head in a side file. It joins the model on this machine's GPUs."""
    is_offloaded = model["gpuLayers"] and not model.get("rpc")
    return {
        "gpuLayers": -1 if is_offloaded else 0,
        "devices": model.get("devices") if is_offloaded else None,
        "kernels": model.get("kernels"),
        "useMmap": model.get("useMmap"),
        "_withHead": True,
    }


def _plan(path: Path, settings: Settings, drafts: Sources) -> Plan:
    if drafts.head == path:
        settings = replace(settings, model_options=settings.model_options | {"_withHead": True})
    if drafts.head or drafts.model:
        settings = replace(settings, context_options=settings.context_options | {"_snapshots": _SNAPSHOTS})
    placed = _placement(path, settings)
    options, count = placed.of(settings.model_options), placed.layers
    with contextlib.closing(Planner(path, options, None)) as planner:
        devices = offered_devices(path, settings.model_options) if placed.spread else planner.devices
        shape = _Shape(planner, count, settings, placed.context.get("batchSize") or _BATCH_SIZE)
        if drafts.head and drafts.head != path:
            planner.add_head(drafts.head, head_options(options))
        saved = settings.sequences * (settings.speculate is not False and shape.kind.rolls_back)
        estimate = functools.cache(
            lambda cells: planner.estimate(count, devices, shape.options(cells), saved)
        )
        rooms = {device["name"]: room_on(device) for device in devices}
        # Threads and libraries also map much more than they use.
        rooms["CPU"] = min(headroom.spare(), system.address_space() // 2)

        def fits(cells: int) -> bool:
            least = estimate(shape.least)["devices"]
            return all(
                use["total"] - least[name]["total"]
                <= shape.share(name, cells) * (rooms[name] - least[name]["total"])
                or use["total"] == least[name]["total"]
                for name, use in estimate(cells)["devices"].items()
            )

        sizes = [*range(shape.least + _STEP, shape.most, _STEP), shape.most]
        count_that_fit = (
            len(sizes) if fits(shape.most) else bisect.bisect(sizes, False, key=lambda n: not fits(n))
        )
        cells = sizes[count_that_fit - 1] if count_that_fit else shape.least
        placed = placed._replace(context=shape.options(cells))
        uploads = uploads_weights(planner.devices, estimate(cells))
        limits = Limits(min(settings.sequences, shape.slots), shape.batch, SCORED_ROWS)
        if count and local_gpus(planner.devices):
            limits = limits._replace(least_chunk=shape.batch if uploads else _GPU_CHUNK, mixes=False)
        if options.get("useMmap") is None and _is_worth_copying(path, count, uploads, estimate(cells)):
            options = options | {"useMmap": False}
        layout, whole = _memory(shape, cells, estimate(cells))
        return Plan(options, placed, layout, limits, whole, drafts)


def _placement(path: Path, settings: Settings) -> Placement:
    options, layers = settings.model_options, settings.gpu_layers
    placed = Placement(0 if layers == "auto" else layers, options.get("cpuExperts") or 0, {}, {})
    if not (layers and (options.get("rpc") or expects_a_gpu())):
        return placed
    if layers == "auto":
        with contextlib.closing(Planner(path, {"gpuLayers": 0}, None)) as planner:
            shape = _Shape(planner, 0, settings, _BATCH_SIZE)
        placed = _fitted(path, shape)
    with contextlib.closing(Planner(path, placed.of(options), None)) as planner:
        longer = _shape_for_uploads(planner, placed, settings)
    if longer and layers == "auto":
        return again if (again := _fitted(path, longer)).layers else placed
    return placed._replace(context=longer.modest_options()) if longer else placed


def _fitted(path: Path, shape: _Shape) -> Placement:
    """As many layers as fit beside a modest context for each sequence. A longer one gets what is left."""
    options = shape.settings.model_options
    placed, least = place(path, options, shape.modest_options()), shape.options(shape.least)
    with contextlib.closing(Planner(path, placed.of(options), least)) as planner:
        if not placed.layers or fits_devices(planner.estimate(placed.layers)):
            return placed
    return place(path, options, least)


def _shape_for_uploads(planner: Planner, placed: Placement, settings: Settings) -> _Shape | None:
    """With the longest batch that is worth its room on the cards, if weights are uploaded for each."""
    if not (placed.layers and local_gpus(planner.devices)):
        return None
    usual = _Shape(planner, placed.layers, settings, _BATCH_SIZE)
    before = planner.estimate(placed.layers, context=usual.modest_options())
    if usual.pools or usual.kind.has_encoder or not uploads_weights(planner.devices, before):
        return None
    uses, rooms = before["devices"], {each["name"]: room_on(each) for each in planner.devices}
    if settings.gpu_layers == "auto":  # it pushes more weights into RAM, for which each token pays
        allowed = {name: min(room // 8, uses["CPU"]["weights"] // 4) for name, room in rooms.items()}
    else:  # a draft head or a projector may need the rest
        allowed = {name: (room - uses[name]["total"]) // 4 for name, room in rooms.items()}
    for batch in (each for each in _LONG_BATCHES if each <= usual.size):
        shape = _Shape(planner, placed.layers, settings, batch)
        after = planner.estimate(placed.layers, context=shape.modest_options())["devices"]
        if all(after[name]["total"] - uses[name]["total"] <= most for name, most in allowed.items()):
            return shape
    return None


def _memory(shape: _Shape, cells: int, estimate: MemoryEstimate) -> tuple[Layout, EngineEstimate]:
    host, settings, size = estimate["devices"]["CPU"], shape.settings, min(shape.size, cells)
    left = min(host["free"] - host["weights"], system.address_space() - host["total"])
    ram = max(left, 0) // 4 if settings.cache_ram is None else settings.cache_ram
    ram *= not (shape.pools or shape.kind.has_encoder)
    cell_bytes = (host["cache"] + host["compute"]) // cells if has_lazy_pages() else 0
    cells_in_all = cells if shape.kind.shares_cells or shape.pools else cells * settings.sequences
    layout = Layout(shape.kind, shape.slots, cells_in_all, cell_bytes, ram)
    return layout, EngineEstimate(**estimate, context_size=size, cells=cells_in_all, cache_ram=ram)


def _is_worth_copying(path: Path, layers: int, uploads: bool, estimate: MemoryEstimate) -> bool:
    """The CPU reads a copy on huge pages faster than a mapped file, and a card reads a pinned copy."""
    if layers:
        host = estimate["devices"]["CPU"]
        return uploads and host["total"] <= host["free"] * 2 // 3
    size = sum(map(os.path.getsize, model_file.check(str(path))))
    return system.has_huge_pages() and size <= system.memory()["free"] // 4


class _Shape:
    """The contexts that suit a model, by their cells: in all if they are shared, or else for a sequence."""

    def __init__(self, planner: Planner, layers: int, settings: Settings, batch: int) -> None:
        outline = planner.outline(layers)
        self.settings, self.kind, facts = settings, outline.memory_kind(), _facts(outline.metadata)
        self.pools = facts.get("pooling_type") in ("1", "2", "3", "4")
        self.pools |= facts.get("attention.causal") == "false"
        self.pools |= outline.metadata.get("general.architecture") == "t5encoder"
        self.batch = batch
        self.size = size = _size(facts, self.kind, settings)
        sequences, short = settings.sequences, short_rope(outline.metadata)
        self._ceiling = short if size <= short else _LARGEST_CONTEXT
        if max(size * sequences, batch) > self._ceiling and size <= short:
            self.kind = self.kind._replace(shares_cells=False)
        self.least = size if settings.context_size or not self.kind.has_cells else min(size, _MODEST_SIZE)
        self.most, self.slots = size, sequences
        if self.kind.shares_cells and not self.pools:
            # Windows are not shared, and llama.cpp gives them no more cells than the pool has.
            windows = min(size * sequences, self.kind.window * sequences + batch) if self.kind.window else 0
            self.least = max(self.least, windows)
            self.most = max(min(size * sequences, _LARGEST_POOL), size, self.least)
            # A sequence costs nothing more, unless it has a state, or each token would read its cells.
            is_free = not self.kind.has_state and settings.context_options.get("flashAttention") is not False
            self.slots = min(sequences + (SCORED_ROWS - 1) * is_free, 255)
        if outline.metadata.get("general.architecture") == "plamo2":
            self.slots = 1  # in a batch of several, llama.cpp writes their states to the wrong place

    def share(self, device: str, cells: int) -> float:
        """Of what is left. A GPU keeps some for a projector, and one request comes before many."""
        if device == "CPU" and not has_lazy_pages():
            return 1 / 4
        return 1 / 2 if cells > self.size else 1 if device == "CPU" else 3 / 4

    def options(self, cells: int) -> ContextOptions:
        sequences, kind = self.settings.sequences, self.kind
        options: ContextOptions = {**self.settings.context_options, "unifiedCache": True}
        whole = max(cells, _BATCH_SIZE)  # for a text that is read in one pass
        if self.pools:
            return options | {
                "contextSize": whole,
                "batchSize": whole,
                "sequences": TEXTS_PER_BATCH,
                "embeddings": True,
            }
        if kind.shares_cells:
            total = min(cells + min(self.size, BLOCK), max(self._ceiling, cells))
            options |= {"contextSize": max(total, self.batch), "sequences": self.slots + 1}
        elif kind.has_cells and not kind.has_encoder:
            options |= {
                "contextSize": max(cells, 256) * sequences,
                "sequences": sequences,
                "unifiedCache": False,
            }
        else:
            total = min(cells * sequences, _LARGEST_CONTEXT)
            options |= {"contextSize": max(total, self.batch), "sequences": sequences}
        return options | {
            "batchSize": whole if kind.has_encoder else self.batch,
            "maxOutputs": sequences + SCORED_ROWS,
        }

    def modest_options(self) -> ContextOptions:
        sequences, size = self.settings.sequences, min(self.size, _MODEST_SIZE)
        if not self.kind.shares_cells or self.pools:
            return self.options(self.least)
        cells = max(size * sequences, self.least, self.batch)
        return self.options(self.least) | {"contextSize": cells, "sequences": sequences}


def short_rope(metadata: Mapping[str, str]) -> int:
    """Phi's kind of RoPE has other factors when a sequence has room for more tokens than this. 0 if not."""
    facts = _facts(metadata)
    is_fixed = facts.get("rope.scaling.type") in ("yarn", "linear")
    return 0 if is_fixed else int(facts.get("rope.scaling.original_context_length", 0))


def _facts(metadata: Mapping[str, str]) -> dict[str, str]:
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _size(facts: Mapping[str, str], kind: MemoryKind, settings: Settings) -> int:
    """The tokens that one request may take, if memory allows."""
    trained = min(int(facts.get("context_length", 0)), _LARGEST_CONTEXT)
    original = int(facts.get("rope.scaling.original_context_length", 0))
    is_scaled = facts.get("rope.scaling.type") in ("yarn", "linear")
    if settings.context_size is None:
        # Past its original length, Phi's RoPE changes what even a short prompt gets.
        return min(trained or _MODEST_SIZE, original if original and not is_scaled else _LARGEST_CONTEXT)
    longest = trained if trained and kind.has_cells else _LARGEST_CONTEXT
    if is_scaled:
        longest = max(longest, int((original or trained) * float(facts.get("rope.scaling.factor", 1))))
    if settings.context_size > longest and not settings.caps_context_size:
        raise ValueError(
            f"context_size is {settings.context_size}, but {settings.model} takes at most {longest} tokens"
        )
    return min(settings.context_size, longest)
