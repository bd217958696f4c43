"""Rows for `llamaaddon serve`, on loopback: against the Engine called directly, and against llama-server."""

from __future__ import annotations

from benchmarks import random_models
from benchmarks.environments import LLAMA_STREAMING, OUR_SERVER, OURS
from benchmarks.measuring import Contender, Row, Target
from benchmarks.processes import Setup
from benchmarks.workload import Workload, field, generate, rate


def _eight(w: Workload, *subjects: str) -> dict[str, Contender]:
    """The workload of the row of 8 streams."""
    job = generate([w.short(number) for number in range(8)], w.count(32))
    return w.each(subjects, job, sequences=8, context_size=512)


def clients(w: Workload) -> Row:
    title = f"8 streaming clients of {w.count(32)} tokens, in total"
    targets = [Target(0.9, OURS), Target(3, LLAMA_STREAMING)]
    return Row(title, "tokens/s", rate("tokens"), _eight(w, OUR_SERVER, OURS, LLAMA_STREAMING), targets)


def first_token(w: Workload) -> Row:
    title, targets = (
        "First token, median of 8 streaming clients",
        [Target(0.5, LLAMA_STREAMING, at_most=True)],
    )
    return Row(title, "ms", field("first_token", 1000), _eight(w, OUR_SERVER, LLAMA_STREAMING), targets)


def _crowd(w: Workload, name: str) -> tuple[str, dict[str, Contender]]:
    """The subject fails unless each client that stays gets its answer or 429."""
    job = {"do": "churn", "requests": 5 * w.count(1000), "at_once": w.count(200)}
    setup = Setup(OUR_SERVER, random_models.llama("random-tiny"), 1, sequences=8, context_size=256)
    title = f"{job['requests']:,} HTTP requests, {job['at_once']} at once, a third disconnecting: {name}"
    return title, {OUR_SERVER: Contender(setup, job)}


def crowd_memory(w: Workload) -> Row:
    title, contenders = _crowd(w, "growth of memory")
    return Row(title, "MB", field("MB"), contenders, [Target(5, at_most=True)])


def crowd_health(w: Workload) -> Row:
    title, contenders = _crowd(w, "slowest `/health`")
    return Row(title, "ms", field("health", 1000), contenders, [Target(1000, at_most=True)])
