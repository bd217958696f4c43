"""The settings that each rival tries before a row. It is then measured with the quickest of them."""

from __future__ import annotations

from benchmarks.environments import BARE, FORK, LLAMA_SERVER, LLAMA_STREAMING, ONNX, PYTHON, XLLAMACPP
from benchmarks.processes import Message, Setup

_DRAFTING = (LLAMA_SERVER, XLLAMACPP, PYTHON, FORK)


def tunings(setup: Setup) -> list[Message]:
    """Changes to the setup's message. The first must work; a later one may be refused."""
    if setup.speculate and setup.subject in _DRAFTING:
        return [{"draft_tokens": count} for count in ((2, 3, 4) if setup.has_head else (3, 15, 47))]
    if setup.subject == ONNX:
        return [{"batch": texts} for texts in (1, 4, 16, 64)]
    if setup.subject in (LLAMA_SERVER, LLAMA_STREAMING) and setup.sequences not in (1, None):
        return [{"kv_unified": "false"}, {"kv_unified": "true"}]
    if setup.subject != BARE or setup.reserved_for:
        return [{}]
    found: list[Message] = [{}, {"flash_attn": "disabled"}]
    return [*found, {"kv_unified": "false"}] if setup.sequences != 1 else found
