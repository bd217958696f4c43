"""Rows for an NVIDIA GPU: `llamaaddon serve` beside llama-server, on whole random models."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.environments import LLAMA_ON_GPU, LLAMA_SERVER, OUR_SERVER
from benchmarks.measuring import Contender, Row, Target
from benchmarks.workload import TOP_K, Workload, generate, rate

_TUNED = f"{LLAMA_SERVER}, tuned"


class Service(NamedTuple):
    model: str
    sequences: int
    free_gib: int | None  # that each server finds on the card as it starts
    flags: str  # the quickest that we found for llama-server


class Load(NamedTuple):
    service: Service
    clients: int
    prompt: int
    answer: int
    gain: float = 1


_DENSE = Service("llama-8b-whole", 32, None, "--backend-sampling -ub 2048")
_CROWD = _DENSE._replace(sequences=128)
_MIXTURE = Service("qwen3.6-35b-a3b-whole", 4, 12, "--load-mode none -b 4096 -ub 4096")

LOADS = {
    "gpu:stream": Load(_DENSE, 1, 64, 128),
    "gpu:prompt": Load(_DENSE, 1, 3584, 1),
    "gpu:32": Load(_DENSE, 32, 64, 128, gain=2),
    "gpu:32-long": Load(_DENSE, 32, 512, 64),
    "gpu:128": Load(_CROWD, 128, 32, 64),
    "experts:stream": Load(_MIXTURE, 1, 16, 64, gain=1.5),
    "experts:prompt": Load(_MIXTURE, 1, 3584, 1, gain=1.5),
    "experts:4": Load(_MIXTURE, 4, 16, 32, gain=1.5),
}


def row(w: Workload, load: Load) -> Row:
    service, length = load.service, w.count(load.prompt)
    w, answer = w.on(service.model), load.answer if load.answer == 1 else w.count(load.answer)
    job = generate([w.scattered(length, seed) for seed in range(load.clients)], answer, TOP_K)
    size = min(4096, 131072 // service.sequences)

    def contender(subject: str, flags: str = "") -> Contender:
        tuning = (("on_gpu", True), ("free_gib", service.free_gib), ("flags", flags))
        return Contender(w.setup(subject, sequences=service.sequences, context_size=size, tuning=tuning), job)

    title = f"{load.clients} × {length:,} prompt tokens" + f", then {answer} streamed" * (answer > 1)
    return Row(
        f"{title}, {w.label}" + f", {service.free_gib} GiB free" * bool(service.free_gib),
        "tokens/s",
        rate("tokens") if answer > 1 else lambda result: length / result["seconds"],
        {
            OUR_SERVER: contender(OUR_SERVER),
            LLAMA_SERVER: contender(LLAMA_ON_GPU),
            _TUNED: contender(LLAMA_ON_GPU, service.flags),
        },
        [Target(load.gain, LLAMA_SERVER), Target(1, _TUNED)],
        rounds_per_process=99,
    )
