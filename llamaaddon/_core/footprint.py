"""The memory that a model or a context takes, read from the log of its creation as the estimates are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from llamaaddon import _addon
from llamaaddon._host import llama_log
from llamaaddon.types import MemoryBreakdown


def of_model(model: _addon.AddonModel) -> MemoryBreakdown:
    model._require_ready()
    return _divided(model._weights, model._log_names)


def of_context(context: _addon.AddonContext) -> MemoryBreakdown:
    context._require_ready()
    uses = [*llama_log.caches(context._log), *llama_log.compute_buffers(context._log)]
    return _divided(uses, context._model._log_names)


def _divided(uses: Iterable[tuple[str, int]], devices: Mapping[str, str]) -> MemoryBreakdown:
    breakdown: MemoryBreakdown = {"cpuRam": 0, "gpuVram": 0}
    for where, size in uses:
        breakdown["gpuVram" if where in devices else "cpuRam"] += size
    return breakdown
