"""Prometheus's metrics. What llama-server counts too has its name, so that dashboards carry over."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from llamaaddon.engine import Stats
from llamaaddon.server._models import Slot

_Readings = dict[str, tuple[str, Callable[[Stats], float]]]

_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_COUNTERS: _Readings = {
    "llamacpp:prompt_tokens": ("Prompt tokens evaluated", lambda s: s.prompt_tokens - s.cached_tokens),
    "llamacpp:tokens_predicted": ("Tokens generated", lambda s: s.completion_tokens),
    "llamaaddon:cached_tokens": ("Prompt tokens that came from the cache", lambda s: s.cached_tokens),
    "llamaaddon:drafted_tokens": ("Tokens that speculation proposed", lambda s: s.drafted_tokens),
    "llamaaddon:accepted_tokens": ("Drafted tokens that were kept", lambda s: s.accepted_tokens),
    "llamaaddon:preemptions": ("Requests that waited again for want of cells", lambda s: s.preemptions),
    "llamaaddon:requests_finished": ("Requests that ran to their end", lambda s: s.finished),
    "llamaaddon:requests_failed": ("Requests that ended in an error", lambda s: s.failed),
    "llamaaddon:requests_cancelled": ("Requests whose client left", lambda s: s.cancelled),
    "llamaaddon:requests_refused": ("Requests that found the queue full", lambda s: s.refused),
}
_GAUGES: _Readings = {
    "llamacpp:requests_processing": ("Requests that are running", lambda s: s.running),
    "llamacpp:requests_deferred": ("Requests that are waiting", lambda s: s.waiting),
    "llamacpp:kv_cache_tokens": ("Tokens in the cache's cells", lambda s: s.cells_used),
    "llamacpp:kv_cache_usage_ratio": (
        "The share of cells in use",
        lambda s: s.cells_used / (s.cells_total or 1),
    ),
    "llamaaddon:cache_cells": ("Tokens that the cells can hold", lambda s: s.cells_total),
    "llamaaddon:cache_parked_bytes": ("Conversations that are parked in RAM", lambda s: s.parked_bytes),
}


class Metrics:
    """Names that share a load are counted under the first of them."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.registry = registry = CollectorRegistry()
        self.first_tokens = Histogram(
            "llamaaddon:time_to_first_token_seconds",
            "From a request's start on its model to its first token",
            ["model"],
            registry=registry,
            buckets=_BOUNDS,
        )
        self.responses = Counter("llamaaddon:responses", "Answers to POST", ["status"], registry=registry)
        self._slots = slots
        self._earlier = {slot: dict.fromkeys(_COUNTERS, 0.0) for slot in slots}  # of Engines that have gone
        for slot in slots:
            slot.retired = functools.partial(self._keep, slot)
            self.first_tokens.labels(slot.name)
        registry.register(self)

    def _keep(self, slot: Slot, stats: Stats) -> None:
        for name, (_, read) in _COUNTERS.items():
            self._earlier[slot][name] += read(stats)

    def collect(self) -> Iterator[Metric]:
        stats = {slot: slot.engine.stats() if slot.engine else Stats() for slot in self._slots}
        for name, (meaning, read) in (_COUNTERS | _GAUGES).items():
            kind = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
            family = kind(name, meaning, labels=["model"])
            for slot in self._slots:
                family.add_metric([slot.name], self._earlier[slot].get(name, 0) + read(stats[slot]))
            yield family
        loaded = GaugeMetricFamily("llamaaddon:model_loaded", "1 while it is in memory", labels=["model"])
        for slot in self._slots:
            loaded.add_metric([slot.name], slot.engine is not None)
        yield loaded
