"""Tokens with their log-probabilities, as OpenAI and Ollama spell them."""

from __future__ import annotations

from llamaaddon.engine import Engine
from llamaaddon.server._errors import Json
from llamaaddon.server._job import Delta

_LEAST = -9999.0  # stands for minus infinity, which JSON lacks


def logprobs_of(engine: Engine, delta: Delta) -> list[Json]:
    """An entry for each of the delta's tokens; none if that was not asked for."""
    if delta.logprobs is None:
        return []
    spell = engine.model.getTokenBytes

    def entry(token: int, logprob: float) -> Json:
        data = spell(token, True)
        return {
            "token": data.decode(errors="backslashreplace"),
            "logprob": logprob if logprob > _LEAST else _LEAST,
            "bytes": list(data),
        }

    top_logprobs = delta.top_logprobs or [{}] * len(delta.tokens)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
        for token, logprob, top in zip(delta.tokens, delta.logprobs, top_logprobs, strict=True)
    ]
