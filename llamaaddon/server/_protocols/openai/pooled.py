"""Embeddings, and reranking as Jina, Cohere and Hugging Face's TEI ask for it."""

from __future__ import annotations

import base64

from llamaaddon.engine import Usage
from llamaaddon.server._errors import Json
from llamaaddon.server._protocols import vectors
from llamaaddon.server._service import Call


async def embed(call: Call) -> Json:
    is_packed = call.body.one_of("encoding_format", "float", "base64") == "base64"
    found, usage = await vectors.embed(call, "input")
    rows = (
        [base64.b64encode(row.tobytes()).decode() for row in found.astype("<f4")]
        if is_packed
        else found.tolist()
    )
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    return {"object": "list", "model": call.model.name, "data": data, "usage": _counted(usage)}


async def rerank(call: Call) -> Json | list[Json]:
    """TEI's clients send `texts`, and get a bare list."""
    body = call.body
    name = "texts" if "texts" in body.given else "documents"
    query, documents, most = body.need("query", str), vectors.texts_in(body, name), body.integer("top_n", 1)
    returns_them = body.get("return_text" if name == "texts" else "return_documents", bool)
    truncates = bool(body.get("truncate", bool))
    body.blame(name)
    body.blame("query", "query")
    request = (await call.lease("reranker")).rank(query, documents, truncate=truncates)
    scores = (await request).tolist()
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:most]
    if name == "texts":
        return [
            {"index": at, "score": scores[at]} | ({"text": documents[at]} if returns_them else {})
            for at in best
        ]
    results = [
        {"index": at, "relevance_score": scores[at]}
        | ({"document": {"text": documents[at]}} if returns_them else {})
        for at in best
    ]
    return {"object": "list", "model": call.model.name, "results": results, "usage": _counted(request.usage)}


def _counted(usage: Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
