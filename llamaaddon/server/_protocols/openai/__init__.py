"""OpenAI's protocol, and the routes that local servers have added to it."""

from llamaaddon.server._exchange import Protocol
from llamaaddon.server._protocols.openai import chat, completions, listing, pooled, responses, tokens
from llamaaddon.server._protocols.openai.chunks import error

OPENAI = Protocol(
    {
        "/v1/chat/completions": chat.answer,
        "/v1/chat/completions/input_tokens": chat.count,
        "/v1/completions": completions.answer,
        "/v1/responses": responses.answer,
        "/v1/responses/input_tokens": responses.count,
        "/v1/embeddings": pooled.embed,
        **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), pooled.rerank),
        "/tokenize": tokens.tokenize,
        "/detokenize": tokens.detokenize,
    },
    {
        "/v1/models": listing.models,
        "/v1/models/": listing.models,  # which the next would take for an empty name
        "/v1/models/{name:path}": listing.model,
    },
    error,
)
