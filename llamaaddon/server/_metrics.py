"""Prometheus's text format. What llama-server counts too has its name, so that dashboards carry over."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping

from llamaaddon.engine import Stats

_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_FROM_STATS = {
    "llamacpp:prompt_tokens_total": "Prompt tokens that were evaluated",
    "llamacpp:tokens_predicted_total": "Tokens that were generated",
    "llamacpp:requests_processing": "Requests that are running",
    "llamacpp:requests_deferred": "Requests that are waiting",
    "llamaaddon:cached_tokens_total": "Prompt tokens that came from the cache",
    "llamaaddon:requests_finished_total": "Requests that ran to their end",
    "llamaaddon:requests_failed_total": "Requests that ended in an error",
    "llamaaddon:requests_cancelled_total": "Requests whose client left",
    "llamaaddon:requests_refused_total": "Requests that found the queue full",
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
    columns = {_label(model): _values(stats) for model, (stats, _) in models.items()}
    lines = []
    for row, (name, meaning) in enumerate(_FROM_STATS.items()):
        lines += _head(name, meaning, "counter" if name.endswith("_total") else "gauge")
        lines += [f"{name}{{{label}}} {values[row]}" for label, values in columns.items()]
    name = "llamaaddon:time_to_first_token_seconds"
    lines += _head(name, "From reading a request to its first token", "histogram")
    for model, (_, first_tokens) in models.items():
        lines += first_tokens.lines(name, _label(model))
    name = "llamaaddon:responses_total"
    lines += _head(name, "Answers to POST requests", "counter")
    lines += [f'{name}{{status="{status}"}} {count}' for status, count in sorted(statuses.items())]
    return "\n".join([*lines, ""])


def _values(stats: Stats) -> tuple[int, ...]:
    """In the order of `_FROM_STATS`."""
    tokens = stats.prompt_tokens - stats.cached_tokens, stats.completion_tokens
    ends = stats.finished, stats.failed, stats.cancelled, stats.refused
    return *tokens, stats.running, stats.waiting, stats.cached_tokens, *ends


def _head(name: str, meaning: str, kind: str) -> list[str]:
    return [f"# HELP {name} {meaning}.", f"# TYPE {name} {kind}"]


def _label(model: str) -> str:
    return 'model="{}"'.format(model.replace("\\", "\\\\").replace('"', '\\"'))
