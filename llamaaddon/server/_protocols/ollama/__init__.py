"""Ollama's protocol, without the routes that download, make or delete a model."""

from llamaaddon.server._exchange import Protocol
from llamaaddon.server._protocols.ollama import library, reading, writing

OLLAMA = Protocol(
    {
        "/api/chat": reading.chat,
        "/api/generate": reading.generate,
        "/api/embed": reading.embed,
        "/api/embeddings": reading.embed_one,
        "/api/show": library.show,
    },
    {"/api/tags": library.tags, "/api/ps": library.running, "/api/version": library.version},
    writing.error,
    stream_type=b"application/x-ndjson",
    needs_content_type=False,  # its users' `curl -d` sends none
)
