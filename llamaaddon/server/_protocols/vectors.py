"""Embedding a request's texts."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from llamaaddon.engine import Usage
from llamaaddon.server._fields import Fields, mismatch
from llamaaddon.server._service import Call

_MOST_TEXTS = 2048


async def embed(call: Call, name: str, keep_alive: float | None = None) -> tuple[NDArray[np.float32], Usage]:
    """Unit vectors for the field `name`. Fewer `dimensions` are the first ones, as Matryoshka models want."""
    body, given = call.body, call.body.given.get(name)
    if isinstance(given, list) and given and isinstance(given[0], (int, list)):
        raise body.refusal(
            name,
            "must be text: token ids may be another tokenizer's, and would give wrong vectors. "
            "In LangChain, pass check_embedding_ctx_length=False",
        )
    texts = [given] if isinstance(given, str) else texts_in(body, name)
    body.blame(name)
    prompt_name, prompt = body.get("prompt_name", str), None if name == "prompt" else body.get("prompt", str)
    body.blame("prompt" if prompt_name is None else "prompt_name", "prompt_name")
    truncates = bool(body.get("truncate", bool))
    engine = await call.lease("embedding", keep_alive)
    width = body.integer("dimensions", 1, engine.model.getEmbeddingVectorSize())
    vectors = await (
        request := engine.embed(texts, truncate=truncates, prompt_name=prompt_name, prompt=prompt)
    )
    if width and width < vectors.shape[1]:
        vectors = vectors[:, :width] / np.linalg.norm(vectors[:, :width], axis=1, keepdims=True).clip(1e-12)
    return vectors, request.usage


def texts_in(body: Fields, name: str) -> list[str]:
    """Each is a text, or an object with one."""
    items = body.items(name, _MOST_TEXTS)
    if not items:
        raise body.refusal(name, "is required, with at least one text")
    texts = []
    for index, item in enumerate(items):
        if not isinstance(text := item.get("text") if isinstance(item, dict) else item, str):
            raise mismatch(f"{name}[{index}]", "text", item)
        texts.append(text)
    return texts
