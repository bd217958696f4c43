"""Responses, without state: each request brings its whole conversation."""

from __future__ import annotations

import itertools
import json
import time

from pydantic_core import to_json

from llamaaddon import ContextFullError
from llamaaddon.engine import ReasoningDelta, TextDelta, ToolCallDelta, Usage
from llamaaddon.server._errors import TOO_LONG, Json, Refusal
from llamaaddon.server._job import Delta, Job, Outcome, Writer, new_id
from llamaaddon.server._protocols import options
from llamaaddon.server._protocols.conversations import Chat
from llamaaddon.server._protocols.logprobs import logprobs_of
from llamaaddon.server._protocols.openai import fields
from llamaaddon.server._protocols.openai.messages import Items
from llamaaddon.server._protocols.openai.tools import Tool, Tools
from llamaaddon.server._protocols.openai.whole_calls import with_whole_calls
from llamaaddon.server._service import Call

_STATELESS = "this server keeps nothing, so send the whole conversation as input"
_UNSUPPORTED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": _STATELESS,
    "background": "use stream",
}
_WRITTEN = {"function_call": "arguments", "custom_tool_call": "input"}  # the field of a call that streams


async def answer(call: Call) -> Job:
    chat, tools, items = await _read(call)
    return Job(call, [with_whole_calls(call, chat, tools)], _Writer(call, chat, tools, items))


async def count(call: Call) -> Json:
    chat, *_ = await _read(call)
    return {"object": "response.input_tokens", "input_tokens": await chat.count()}


async def _read(call: Call) -> tuple[Chat, Tools, Items]:
    body, tools = call.body, Tools(call)
    body.refuse(_UNSUPPORTED)
    items = Items(body, tools)
    chosen = {
        **fields.generating(call),
        **fields.output_format(body, "text", body.child("text").child("format")),
        **fields.conversing(body, body.child("reasoning").get("effort", str)),
        **tools.options(),
        "logprobs": "message.output_text.logprobs" in body.items("include"),
        "top_logprobs": options.top_logprobs(body, "top_logprobs") or None,
    }
    await call.lease("generative")
    return Chat(call, items.messages, chosen), tools, items


class _Writer(Writer):
    """The answer is a list of items. One is open at a time, until a delta of another comes."""

    late_errors = (ContextFullError,)  # Codex compacts its history only on such a `response.failed`

    def __init__(self, call: Call, chat: Chat, tools: Tools, given: Items) -> None:
        body = call.body
        self._engine, self.streams = call.engine, bool(body.get("stream", bool))
        self._chat, self._tools, self._origins = chat, tools.by_name, given.origins
        self._items: list[Json] = []
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text")
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": call.model.name,
            "status": "in_progress",
            "output": self._items,
            "tools": body.items("tools"),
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

    def whole(self, deltas: list[Delta], outcome: Outcome) -> Json:
        for delta in deltas:
            self.piece(delta)
        self.closing(outcome)
        return self._response

    def opening(self, usage: Usage) -> bytes:
        return self._event("created", response=self._response) + self.sign_of_life()

    def sign_of_life(self) -> bytes:
        """Codex times out unless an event comes, and a comment is none."""
        return self._event("in_progress", response=self._response)

    def piece(self, delta: Delta) -> bytes:
        if isinstance(delta, ToolCallDelta):
            events = b"" if self._open == delta.index else self._begin(delta)
            kind = self._items[-1]["type"]
            text = json.loads(delta.arguments)["input"] if kind == "custom_tool_call" else delta.arguments
            self._texts.append(text)
            if kind == "tool_search_call":
                return events
            return events + self._about_item(f"{kind}_{_WRITTEN[kind]}.delta", delta=text)
        if isinstance(delta, ReasoningDelta):
            self._reasoning_tokens += len(delta.tokens)
        if self._open is not type(delta) and not delta.text:
            return b""
        events = b"" if self._open is type(delta) else self._begin(delta)
        self._texts.append(delta.text)
        if isinstance(delta, ReasoningDelta):
            return events + self._about_part("reasoning_text.delta", delta=delta.text)
        self._logprobs += (entries := logprobs_of(self._engine, delta))
        return events + self._about_part("output_text.delta", delta=delta.text, logprobs=entries)

    def closing(self, outcome: Outcome) -> bytes:
        [result], usage = outcome.results, outcome.usage
        is_cut = result.finish_reason == "length"
        events = b"" if self._items else self._begin(TextDelta("", []))
        is_broken = result.unfinished_call is not None and isinstance(self._open, int)
        if dropped := self._chat.dropped(result):
            self._response["dropped_items"] = [index for each in dropped for index in self._origins[each]]
        if result.unfinished_call is not None:
            self._response["unfinished_call"] = result.unfinished_call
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
        error = {"code": TOO_LONG if refusal.code == TOO_LONG else code, "message": refusal.with_its_field()}
        self._response |= {"status": "failed", "error": error}
        return events + self._event("failed", response=self._response)

    def _begin(self, delta: Delta) -> bytes:
        events = self._end("completed")
        self._open = delta.index if isinstance(delta, ToolCallDelta) else type(delta)
        item: Json
        if isinstance(delta, ToolCallDelta):
            item = self._call(delta)
        elif isinstance(delta, ReasoningDelta):
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        else:
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
        self._items.append(item := item | {"status": "in_progress"})
        events += self._event("output_item.added", output_index=len(self._items) - 1, item=item)
        if "content" in item:
            events += self._about_part("content_part.added", part=self._part())
        return events

    def _call(self, delta: ToolCallDelta) -> Json:
        tool = self._tools.get(delta.name) or Tool("function", delta.name, None, {})
        if tool.kind == "tool_search":
            return {
                "id": new_id("tsc_"),
                "type": "tool_search_call",
                "call_id": delta.id,
                "execution": "client",
                "arguments": {},
            }
        prefix, kind = ("ctc_", "custom_tool_call") if tool.kind == "custom" else ("fc_", "function_call")
        item = {
            "id": new_id(prefix),
            "type": kind,
            "call_id": delta.id,
            "name": tool.name,
            _WRITTEN[kind]: "",
        }
        return item | {"namespace": tool.namespace} if tool.namespace else item

    def _end(self, status: str) -> bytes:
        if self._open is None:
            return b""
        item, part = self._items[-1], self._part()
        if "content" in item:
            item["content"] = [part]
            entries = {"logprobs": self._logprobs} if self._open is TextDelta else {}
            events = self._about_part(f"{part['type']}.done", text=part["text"], **entries)
            events += self._about_part("content_part.done", part=part)
        elif written := _WRITTEN.get(item["type"]):
            item[written] = part["text"]
            events = self._about_item(
                f"{item['type']}_{written}.done", name=item["name"], **{written: part["text"]}
            )
        else:
            item["arguments"], events = json.loads(part["text"]), b""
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
