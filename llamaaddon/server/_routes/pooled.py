"""Embeddings, and reranking as Jina and Cohere ask for it."""

from __future__ import annotations

import base64

from llamaaddon.engine import Usage
from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields, mismatch
from llamaaddon.server._service import Service

_MOST_TEXTS = 2048


async def embed(service: Service, body: Fields) -> Json:
    model, given = service.chosen(body, "embedding"), body.given.get("input")
    if isinstance(given, list) and given and isinstance(given[0], (int, list)):
        raise body.refusal(
            "input",
            "must be text: token ids may be another tokenizer's, and would give wrong vectors. "
            "In LangChain, pass check_embedding_ctx_length=False",
        )
    texts = [given] if isinstance(given, str) else _texts(body, "input")
    width = model.engine.model.getEmbeddingVectorSize()
    if body.get("dimensions", int) not in (None, width):
        raise body.refusal("dimensions", f"must be {width}, the length of this model's vectors")
    is_packed = body.one_of("encoding_format", "float", "base64") == "base64"
    name = body.one_of("prompt_name", "query", "document") if "prompt_name" in body.given else None
    request = model.engine.embed(
        texts, truncate=bool(body.get("truncate", bool)), prompt_name=name, prompt=body.get("prompt", str)
    )
    vectors = (await request).astype("<f4", copy=False)
    rows = [base64.b64encode(row.tobytes()).decode() for row in vectors] if is_packed else vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    return {"object": "list", "model": model.name, "data": data, "usage": _counted(request.usage)}


async def rerank(service: Service, body: Fields) -> Json:
    model, query = service.chosen(body, "reranker"), body.need("query", str)
    documents, most = _texts(body, "documents"), body.integer("top_n", 1)
    returns_documents = body.get("return_documents", bool)
    request = model.engine.rank(query, documents, truncate=bool(body.get("truncate", bool)))
    scores = (await request).tolist()
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if returns_documents else {})
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:most]
    ]
    return {"object": "list", "model": model.name, "results": results, "usage": _counted(request.usage)}


def _texts(body: Fields, name: str) -> list[str]:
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


def _counted(usage: Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
