"""A message as a list of blocks, whole or as events, and Anthropic's errors."""

from __future__ import annotations

from pydantic_core import to_json

from llamaaddon.engine import ReasoningDelta, Result, TextDelta, ToolCallDelta, Usage
from llamaaddon.server._errors import Json, Refusal
from llamaaddon.server._job import Delta, Outcome, Writer, new_id
from llamaaddon.server._service import Call

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_SIGNATURE = "unsigned"  # some clients do not send a thought back if it has none
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":'
)


def error(refusal: Refusal) -> Json:
    kind = "api_error" if refusal.status >= 500 else _TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.with_its_field()}}


class Blocks(Writer):
    """In a stream one block is open at a time, until a delta of another comes."""

    def __init__(self, call: Call, options: Json) -> None:
        self.streams = bool(call.body.get("stream", bool))
        self._max_tokens, self._stops = options.get("max_tokens"), options["stop"]
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": call.model.name}
        self._open: object = None  # the class of the open block's deltas, or the index of its call
        self._index = -1
        self._before = b""  # what each of its deltas begins with

    def whole(self, deltas: list[Delta], outcome: Outcome) -> Json:
        [result] = outcome.results
        blocks = [_thinking(result.reasoning, _SIGNATURE)] if result.reasoning else []
        if result.text or not (blocks or result.tool_calls):
            blocks.append({"type": "text", "text": result.text})
        blocks += [_tool_use(call.id, call.name, call.arguments) for call in result.tool_calls]
        return self._head | {"content": blocks, **self._ending(result), "usage": _counted(outcome.usage)}

    def opening(self, usage: Usage) -> bytes:
        begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        counts = _counted(usage) | {"output_tokens": 0}
        return _event("message_start", message=self._head | begun | {"usage": counts})

    def piece(self, delta: Delta) -> bytes:
        if isinstance(delta, ToolCallDelta):
            events, text = b"" if self._open == delta.index else self._begin(delta), delta.arguments
        else:
            events, text = (
                b"" if self._open is type(delta) or not delta.text else self._begin(delta),
                delta.text,
            )
        return b"%b%b%b}}\n\n" % (events, self._before, to_json(text)) if text else events

    def sign_of_life(self) -> bytes:
        return _event("ping")

    def closing(self, outcome: Outcome) -> bytes:
        events = (b"" if self._index >= 0 else self._begin(TextDelta("", []))) + self._end()
        events += _event(
            "message_delta", delta=self._ending(outcome.results[0]), usage=_counted(outcome.usage)
        )
        return events + _event("message_stop")

    def failure(self, refusal: Refusal) -> bytes:
        return _event("error", error=error(refusal)["error"])

    def _begin(self, delta: Delta) -> bytes:
        events = self._end()
        if isinstance(delta, ToolCallDelta):
            block, names = _tool_use(delta.id, delta.name, {}), (b"input_json", b"partial_json")
        elif isinstance(delta, ReasoningDelta):
            block, names = _thinking("", ""), (b"thinking", b"thinking")
        else:
            block, names = {"type": "text", "text": ""}, (b"text", b"text")
        self._open = delta.index if isinstance(delta, ToolCallDelta) else type(delta)
        self._index += 1
        self._before = _DELTA % (self._index, *names)
        return events + _event("content_block_start", index=self._index, content_block=block)

    def _end(self) -> bytes:
        if self._open is None:
            return b""
        events = _event("content_block_stop", index=self._index)
        if self._open is ReasoningDelta:
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            return _event("content_block_delta", index=self._index, delta=signed) + events
        return events

    def _ending(self, result: Result) -> Json:
        if result.finish_reason == "length":
            is_limit = result.usage.completion_tokens >= (self._max_tokens or 0)
            reason = "max_tokens" if is_limit else "model_context_window_exceeded"
        else:
            is_stopped = result.stop in self._stops  # a format has stop strings of its own
            reason = "tool_use" if result.tool_calls else "stop_sequence" if is_stopped else "end_turn"
        ending = {"stop_reason": reason, "stop_sequence": result.stop if reason == "stop_sequence" else None}
        return (
            ending if result.unfinished_call is None else ending | {"unfinished_call": result.unfinished_call}
        )


def _thinking(thought: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": thought, "signature": signature}


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _counted(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _event(kind: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))
