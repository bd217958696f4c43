"""Rows for guessing ahead: ours as it does by default, and each peer with its own lookup in the prompt."""

from __future__ import annotations

from benchmarks.environments import BARE, OURS, PEERS
from benchmarks.measuring import FASTEST_PEER, Contender, Row, Target
from benchmarks.workload import DEFAULT_SAMPLING, Workload, generate, rate

_WITHOUT = "`speculate=False`"


def copying(w: Workload, name: str, message: str, gain: float) -> Row:
    """Our answer runs to its end, or to 160 tokens, and the others write as many."""
    job = generate([w.chat(message)], w.count(160), may_end=True, seed=None)
    contenders = w.each([OURS, BARE, *PEERS], job, speculate=True) | {_WITHOUT: Contender(w.setup(), job)}
    contenders["default sampling"] = Contender(contenders[OURS].setup, job | {"sampling": DEFAULT_SAMPLING})
    targets = [Target(gain, BARE), Target(1, FASTEST_PEER)]
    return Row(name, "tokens/s", rate("tokens"), contenders, targets, follow=True)


def prose(w: Workload, message: str) -> Row:
    job = generate([w.chat(message)], w.count(64), seed=None)
    contenders = w.each([OURS], job, speculate=True) | {_WITHOUT: Contender(w.setup(), job)}
    return Row("Free prose", "tokens/s", rate("tokens"), contenders, [Target(0.98, _WITHOUT)])
