"""What the answers of Chat Completions and Completions share: a list of choices, whole or in chunks."""

from __future__ import annotations

import time

from pydantic_core import to_json

from llamaaddon.server._errors import Json, Refusal
from llamaaddon.server._job import Outcome, Writer, new_id
from llamaaddon.server._service import Call

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else _TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


class Chunks(Writer):
    def __init__(self, call: Call, prefix: str, kind: str, chunk_kind: str) -> None:
        self.streams = bool(call.body.get("stream", bool))
        self._reports_usage = call.body.child("stream_options").get("include_usage", bool)
        self._engine = call.engine
        self._head = {
            "id": new_id(prefix),
            "object": chunk_kind if self.streams else kind,
            "created": int(time.time()),
            "model": call.model.name,
            "system_fingerprint": f"fp_{call.model.digest[:10]}",
        }
        self._before = b'data: %b,"choices":[' % to_json(self._head)[:-1]
        self._after = b'],"usage":null}\n\n' if self._reports_usage else b"]}\n\n"
        self._reasoning_tokens = 0

    def sign_of_life(self) -> bytes:
        return b":\n\n"

    def failure(self, refusal: Refusal) -> bytes:
        return _event(error(refusal))

    def _chunk(self, choice: Json) -> bytes:
        return self._before + to_json(choice) + self._after

    def _done(self, endings: list[Json], outcome: Outcome, **more: object) -> bytes:
        """The last chunk has the timings, as llama-server's does."""
        if self._reports_usage:
            last = self._document([], outcome)
        else:
            last = self._head | {"choices": [endings.pop()], "timings": _timings(outcome)}
        return b"".join([*map(self._chunk, endings), _event(last | more), b"data: [DONE]\n\n"])

    def _document(self, choices: list[Json], outcome: Outcome) -> Json:
        usage = outcome.usage
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        return self._head | {"choices": choices, "usage": counts, "timings": _timings(outcome)}


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data)


def _timings(outcome: Outcome) -> Json:
    usage = outcome.usage
    timings: Json = {"cache_n": usage.cached_tokens}
    for name, count, seconds in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, outcome.prompt_seconds),
        ("predicted", usage.completion_tokens, outcome.answer_seconds),
    ):
        timings[f"{name}_n"], timings[f"{name}_ms"] = count, seconds * 1000
        timings[f"{name}_per_token_ms"] = seconds * 1000 / count if count else 0.0
        timings[f"{name}_per_second"] = count / seconds if seconds else 0.0
    return timings
