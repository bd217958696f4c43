"""Rows for the kernels: random models in today's shapes and types, beside llama.cpp and ik_llama.cpp."""

from __future__ import annotations

from typing import Any, NamedTuple

from benchmarks.environments import BARE, FORK, OURS
from benchmarks.measuring import Row, Target
from benchmarks.workload import Workload, generate, rate


class Family(NamedTuple):
    model: str
    gains: dict[str, float]  # over the bare loop, by work
    depth: int = 0
    mmap: bool = False


def _gains(*each: float) -> dict[str, float]:
    return dict(zip(("prompt", "stream", "streams"), each, strict=False))


FAMILIES = {
    "qwen3.5-0.8b": Family("qwen3.5-0.8b", _gains(2.4, 1.9, 3.5)),
    "qwen3.6": Family("qwen3.6-35b-a3b", _gains(2.3, 1.6, 2.8)),
    "gpt-oss": Family("gpt-oss-20b:MXFP4", _gains(2, 1.4, 2.8)),
    "iq4_xs": Family("llama-8b:IQ4_XS", _gains(1.6, 1.6, 3.5)),
    "q3_k": Family("llama-8b:Q3_K", _gains(1.9, 1.6, 4)),
    "iq3_s": Family("llama-8b:IQ3_S", _gains(1.4, 2, 3)),
    "gemma4-deep": Family("gemma4-26b-a4b", _gains(3.2, 2), depth=8192),
    "qwen3.6-deep": Family("qwen3.6-35b-a3b", _gains(2.8, 3), depth=16384),
    "mapped": Family("llama-8b", _gains(2, 1.15, 2.5), mmap=True),
}


def row(w: Workload, family: Family, work: str) -> Row:
    w, depth, length = w.on(family.model), family.depth and w.count(family.depth), w.count(512)
    setup: dict[str, Any] = {"mmap": family.mmap, "context_size": depth + 1024}
    if work == "prompt":
        title, job = f"{length} prompt tokens", generate([w.scattered(depth + length)], 1)
    elif work == "stream":
        title, job = "One stream", generate([w.scattered(depth + 1)], w.count(64))
    else:
        title, job = "8 streams, in total", generate([w.scattered(1, seed) for seed in range(8)], w.count(32))
        setup["sequences"] = 8
    if depth:
        title, job = f"{title} at depth {depth:,}", job | {"depth": depth}
    return Row(
        f"{title}, {w.label}{', mapped' * family.mmap}",
        "tokens/s",
        (lambda answer: length / answer["seconds"]) if work == "prompt" else rate("tokens"),
        w.each([OURS, BARE, FORK], job, **setup),
        [Target(family.gains[work], BARE), Target(1, FORK)],
        rounds_per_process=99 if depth else 4,
    )
