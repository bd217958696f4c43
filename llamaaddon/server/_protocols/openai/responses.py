"""Responses, without state: each request brings its whole conversation."""

from __future__ import annotations

import itertools
import secrets
import time

from pydantic_core import to_json

from llamaaddon.engine import ReasoningDelta, Result, TextDelta, ToolCallDelta, Usage
from llamaaddon.server._errors import Json, Refusal
from llamaaddon.server._fields import Fields
from llamaaddon.server._job import Delta, Job
from llamaaddon.server._routes import messages, options
from llamaaddon.server._routes.logprobs import logprobs_of
from llamaaddon.server._service import Model, Service

_STATELESS = "this server keeps nothing, so send the whole conversation as input"
_UNSUPPORTED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": _STATELESS,
    "background": "use stream",
}


async def answer(service: Service, body: Fields) -> Job:
    model = service.chosen(body, "generative")
    body.refuse(_UNSUPPORTED)
    # Agents offer tools that the provider would run, such as a web search, and work without them.
    tools = [tool for tool in body.children("tools") if tool.get("type", str) in (None, "function")]
    top_logprobs = options.top_logprobs(body, "top_logprobs") or None
    chosen = {
        **options.sampling(service, body),
        **options.output_format(body.child("text").child("format")),
        **options.conversing(body, tools, body.child("reasoning").get("effort", str)),
        "logprobs": "message.output_text.logprobs" in body.items("include"),
        "top_logprobs": top_logprobs,
    }
    if body.one_of("truncation", "disabled", "auto") == "auto":
        chosen["overflow"] = "drop_oldest"
    writer = _Writer(model, body, [tool.given for tool in tools])
    generation = model.engine.chat(messages.from_items(body), **chosen)
    return Job(model, [generation], writer, writer.streams)


class _Writer:
    """The answer is a list of items. One is open at a time, until a delta of another comes."""

    def __init__(self, model: Model, body: Fields, tools: list[Json]) -> None:
        self._model, self.streams = model, bool(body.get("stream", bool))
        self._items: list[Json] = []
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text")
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": self._items,
            "tools": tools,
            "tool_choice": body.given.get("tool_choice", "auto"),
            "parallel_tool_calls": body.given.get("parallel_tool_calls", True),
            "truncation": body.given.get("truncation", "disabled"),
            "metadata": body.get("metadata", dict) or {},
            "store": False,
            **{name: body.given.get(name) for name in echoed},
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        self._open: object = None  # the class of the open item's deltas, or the index of its call
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._reasoning_tokens = 0
        self._numbers = itertools.count()

    def whole(self, deltas: list[Delta], results: list[Result], usage: Usage) -> Json:
        for delta in deltas:
            self.piece(delta)
        self.closing(results, usage)
        return self._response

    def opening(self) -> bytes:
        return b"".join(self._event(name, response=self._response) for name in ("created", "in_progress"))

    def piece(self, delta: Delta) -> bytes:
        if isinstance(delta, ToolCallDelta):
            events = b"" if self._open == delta.index else self._begin(delta)
            self._texts.append(delta.arguments)
            return events + self._about_item("function_call_arguments.delta", delta=delta.arguments)
        if isinstance(delta, ReasoningDelta):
            self._reasoning_tokens += len(delta.tokens)
        if self._open is not type(delta) and not delta.text:
            return b""
        events = b"" if self._open is type(delta) else self._begin(delta)
        self._texts.append(delta.text)
        if isinstance(delta, ReasoningDelta):
            return events + self._about_part("reasoning_text.delta", delta=delta.text)
        self._logprobs += (entries := logprobs_of(self._model, delta))
        return events + self._about_part("output_text.delta", delta=delta.text, logprobs=entries)

    def closing(self, results: list[Result], usage: Usage) -> bytes:
        [result] = results
        is_cut = result.finish_reason == "length"
        events = b"" if self._items else self._begin(TextDelta("", []))
        is_broken = result.unfinished_call is not None and isinstance(self._open, int)
        events += self._end("incomplete" if is_cut or is_broken else "completed")
        self._response |= {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        return events + self._event(self._response["status"], response=self._response)

    def failure(self, refusal: Refusal) -> bytes:
        events = self._end("incomplete")
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        return events + self._event("failed", response=self._response)

    def _begin(self, delta: Delta) -> bytes:
        events = self._end("completed")
        self._open = delta.index if isinstance(delta, ToolCallDelta) else type(delta)
        item: Json
        if isinstance(delta, ToolCallDelta):
            item = {"id": _new_id("fc"), "type": "function_call", "call_id": delta.id, "name": delta.name}
            item["arguments"] = ""
        elif isinstance(delta, ReasoningDelta):
            item = {"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        else:
            item = {"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []}
        self._items.append(item := item | {"status": "in_progress"})
        events += self._event("output_item.added", output_index=len(self._items) - 1, item=item)
        if "content" in item:
            events += self._about_part("content_part.added", part=self._part())
        return events

    def _end(self, status: str) -> bytes:
        if self._open is None:
            return b""
        item, part = self._items[-1], self._part()
        if "content" in item:
            item["content"] = [part]
            entries = {"logprobs": self._logprobs} if self._open is TextDelta else {}
            events = self._about_part(f"{part['type']}.done", text=part["text"], **entries)
            events += self._about_part("content_part.done", part=part)
        else:
            item["arguments"] = part["text"]
            events = self._about_item(
                "function_call_arguments.done", name=item["name"], arguments=part["text"]
            )
        item["status"] = status
        self._open, self._texts, self._logprobs = None, [], []
        return events + self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self) -> Json:
        text = "".join(self._texts)
        if self._open is ReasoningDelta:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _about_part(self, kind: str, /, **fields: object) -> bytes:
        return self._about_item(kind, content_index=0, **fields)

    def _about_item(self, kind: str, /, **fields: object) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        if not self.streams:
            return b""
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return b"event: response.%b\ndata: %b\n\n" % (kind.encode(), to_json(event, inf_nan_mode="null"))


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
