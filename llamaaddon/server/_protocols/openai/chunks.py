"""What the answers of Chat Completions and Completions share: a list of choices, whole or in chunks."""

from __future__ import annotations

import secrets
import time

from pydantic_core import to_json

from llamaaddon.engine import Usage
from llamaaddon.server._errors import Json, Refusal
from llamaaddon.server._fields import Fields
from llamaaddon.server._service import Model


class Chunks:
    def __init__(self, model: Model, body: Fields, prefix: str, kind: str, chunk_kind: str) -> None:
        self.streams = bool(body.get("stream", bool))
        self._reports_usage = body.child("stream_options").get("include_usage", bool)
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": chunk_kind if self.streams else kind,
            "created": int(time.time()),
            "model": model.name,
        }
        self._before = b'data: %b,"choices":[' % to_json(self._head)[:-1]
        self._after = b'],"usage":null}\n\n' if self._reports_usage else b"]}\n\n"
        self._reasoning_tokens = 0

    def failure(self, refusal: Refusal) -> bytes:
        return b"data: %b\n\n" % to_json({"error": refusal.described()})

    def _chunk(self, choice: Json) -> bytes:
        return self._before + to_json(choice) + self._after

    def _done(self, usage: Usage) -> bytes:
        last = b"data: %b\n\n" % to_json(self._document([], usage)) if self._reports_usage else b""
        return last + b"data: [DONE]\n\n"

    def _document(self, choices: list[Json], usage: Usage) -> Json:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        return self._head | {"choices": choices, "usage": counts}
