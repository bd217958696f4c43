"""Rows for the RWKV versions, each at 8 bits against the `rwkv` package."""

from __future__ import annotations

from benchmarks import random_models
from benchmarks.environments import OUR_RWKV, OURS, RWKV
from benchmarks.measuring import Contender, Row, Target
from benchmarks.processes import Setup
from benchmarks.workload import Workload, generate, rate

_PACKAGE = "rwkv at fp32"


def generating(w: Workload, version: str) -> Row:
    job, path = generate([list(range(1000, 1008))], w.count(32)), random_models.rwkv(version)
    subjects = {OURS: OUR_RWKV, _PACKAGE: RWKV}
    contenders = {
        label: Contender(Setup(subject, path, w.threads), job) for label, subject in subjects.items()
    }
    title = f"Random RWKV-{version} 0.1B at Q8_0, through `forward`"
    return Row(title, "tokens/s", rate("tokens"), contenders, [Target(2, _PACKAGE)])
