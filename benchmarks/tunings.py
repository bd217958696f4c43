"""The settings that each rival tries before a row. It is then measured with the quickest of them."""

from __future__ import annotations

from benchmarks.environments import BARE, FORK, LLAMA_SERVER, LLAMA_STREAMING, NODE, ONNX, PYTHON, XLLAMACPP
from benchmarks.processes import Message, Setup

_GUESSES = {
    NODE: (0, 1),  # it accepts at most one in a step
    **dict.fromkeys((XLLAMACPP, PYTHON, LLAMA_SERVER, FORK), (3, 15, 47)),
}


def tunings(setup: Setup, job: Message) -> list[Message]:
    """Changes to the setup's message. The first must work; a later one may be refused."""
    if setup.speculate and setup.subject in _GUESSES:
        return [{"guesses": count} for count in _GUESSES[setup.subject]]
    if setup.subject == ONNX:
        return [{"batch": texts} for texts in (1, 4, 16, 64)]
    if setup.subject in (LLAMA_SERVER, LLAMA_STREAMING) and setup.sequences > 1:
        return [{"kv_unified": "false"}, {"kv_unified": "true"}]
    if setup.subject != BARE or setup.model is None or setup.reserved_for:
        return [{}]
    found: list[Message] = [{}, {"flash_attn": "disabled"}]
    if job["do"] == "embed":
        return [*found, *(one | {"n_batch": 128, "n_ubatch": 128} for one in found)]
    return [*found, {"kv_unified": "false"}] if setup.sequences > 1 else found
