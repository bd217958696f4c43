"""Prometheus's text format. What llama-server counts too has its name, so that dashboards carry over."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping

from llamaaddon.engine import Stats

_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_FROM_STATS: dict[str, tuple[str, Callable[[Stats], int]]] = {
    "llamacpp:prompt_tokens_total": ("Prompt tokens evaluated", lambda s: s.prompt_tokens - s.cached_tokens),
    "llamacpp:tokens_predicted_total": ("Tokens generated", lambda s: s.completion_tokens),
    "llamacpp:requests_processing": ("Requests that are running", lambda s: s.running),
    "llamacpp:requests_deferred": ("Requests that are waiting", lambda s: s.waiting),
    "llamaaddon:cached_tokens_total": ("Prompt tokens that came from the cache", lambda s: s.cached_tokens),
    "llamaaddon:requests_finished_total": ("Requests that ran to their end", lambda s: s.finished),
    "llamaaddon:requests_failed_total": ("Requests that ended in an error", lambda s: s.failed),
    "llamaaddon:requests_cancelled_total": ("Requests whose client left", lambda s: s.cancelled),
    "llamaaddon:requests_refused_total": ("Requests that found the queue full", lambda s: s.refused),
}


class Histogram:
    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(_BOUNDS) + 1), 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self._sum += seconds

    def lines(self, name: str, label: str) -> Iterator[str]:
        for bound, count in zip((*_BOUNDS, "+Inf"), itertools.accumulate(self._counts), strict=True):
            yield f'{name}_bucket{{{label},le="{bound}"}} {count}'
        yield f"{name}_sum{{{label}}} {self._sum}"
        yield f"{name}_count{{{label}}} {sum(self._counts)}"


def exposition(models: Mapping[str, tuple[Stats, Histogram]], statuses: Mapping[int, int]) -> str:
    lines = []
    for name, (meaning, read) in _FROM_STATS.items():
        lines += _head(name, meaning, "counter" if name.endswith("_total") else "gauge")
        lines += [f"{name}{{{_label(model)}}} {read(stats)}" for model, (stats, _) in models.items()]
    name = "llamaaddon:time_to_first_token_seconds"
    lines += _head(name, "From reading a request to its first token", "histogram")
    for model, (_, first_tokens) in models.items():
        lines += first_tokens.lines(name, _label(model))
    name = "llamaaddon:responses_total"
    lines += _head(name, "Answers to POST requests", "counter")
    lines += [f'{name}{{status="{status}"}} {count}' for status, count in sorted(statuses.items())]
    return "\n".join([*lines, ""])


def _head(name: str, meaning: str, kind: str) -> list[str]:
    return [f"# HELP {name} {meaning}.", f"# TYPE {name} {kind}"]


def _label(model: str) -> str:
    return 'model="{}"'.format(model.replace("\\", "\\\\").replace('"', '\\"'))
