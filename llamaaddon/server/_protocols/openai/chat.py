"""Chat Completions."""

from __future__ import annotations

import json

from llamaaddon.engine import ReasoningDelta, Result, TextDelta, ToolCallDelta, Usage
from llamaaddon.server._errors import Json
from llamaaddon.server._job import Delta, Job, Outcome
from llamaaddon.server._protocols import options
from llamaaddon.server._protocols.conversations import Chat
from llamaaddon.server._protocols.logprobs import logprobs_of
from llamaaddon.server._protocols.openai import fields, messages
from llamaaddon.server._protocols.openai.chunks import Chunks
from llamaaddon.server._protocols.openai.tools import Tools
from llamaaddon.server._protocols.openai.whole_calls import with_whole_calls
from llamaaddon.server._service import Call

_UNSUPPORTED = {
    "functions": "use tools",
    "function_call": "use tool_choice",
    "audio": "the model writes only text",
    "web_search_options": "this server fetches nothing",
}


async def answer(call: Call) -> Job:
    chat, tools = await _read(call)
    return Job(call, [with_whole_calls(call, chat, tools)], _Writer(call, chat, tools))


async def count(call: Call) -> Json:
    chat, _ = await _read(call)
    return {"object": "response.input_tokens", "input_tokens": await chat.count()}


async def _read(call: Call) -> tuple[Chat, Tools]:
    body, tools = call.body, Tools(call)
    body.refuse(_UNSUPPORTED)
    if body.items("modalities") not in ([], ["text"]):
        raise body.refusal("modalities", 'must be ["text"]')
    n = body.integer("n", 1, options.MOST_CHOICES) or 1
    chosen = {
        **fields.generating(call),
        **fields.output_format(body, "response_format", body.child("response_format")),
        **fields.conversing(body, body.get("reasoning_effort", str)),
        **tools.options(),
        **options.logprobs(body, n),
        "n": n,
    }
    chat = Chat(call, messages.from_messages(body), chosen)
    await call.lease("generative")
    return chat, tools


class _Writer(Chunks):
    def __init__(self, call: Call, chat: Chat, tools: Tools) -> None:
        super().__init__(call, "chatcmpl-", "chat.completion", "chat.completion.chunk")
        self._chat, self._has_logprobs = chat, chat.options["logprobs"]
        self._custom = {name for name, tool in tools.by_name.items() if tool.kind == "custom"}
        self._begun_calls: set[tuple[int, int]] = set()

    def whole(self, deltas: list[Delta], outcome: Outcome) -> Json:
        entries: list[list[Json]] = [[] for _ in outcome.results]
        for delta in deltas:
            if isinstance(delta, TextDelta):
                entries[delta.candidate] += logprobs_of(self._engine, delta)
            elif isinstance(delta, ReasoningDelta):
                self._reasoning_tokens += len(delta.tokens)
        choices = []
        for index, result in enumerate(outcome.results):
            content = result.text or (None if result.tool_calls else "")
            message = result.message | {"content": content, "refusal": None}
            if result.tool_calls:
                message["tool_calls"] = [
                    self._call(each.id, each.name, json.dumps(each.arguments, ensure_ascii=False))
                    for each in result.tool_calls
                ]
            logprobs = {"content": entries[index], "refusal": None} if self._has_logprobs else None
            choices.append({"index": index, "message": message, "logprobs": logprobs, **_ending(result)})
        return self._document(choices, outcome) | self._dropped(outcome)

    def opening(self, usage: Usage) -> bytes:
        begun = {"role": "assistant", "content": ""}
        return b"".join(self._chunk(_change(index, begun)) for index in range(self._chat.options["n"]))

    def piece(self, delta: Delta) -> bytes:
        change: Json
        if isinstance(delta, ToolCallDelta):
            change = {"tool_calls": [self._piece_of_call(delta)]}
        elif isinstance(delta, ReasoningDelta):
            self._reasoning_tokens += len(delta.tokens)
            change = {"reasoning_content": delta.text} if delta.text else {}
        elif self._has_logprobs:
            logprobs = {"content": logprobs_of(self._engine, delta), "refusal": None}
            return self._chunk(_change(delta.candidate, {"content": delta.text}, logprobs=logprobs))
        else:
            change = {"content": delta.text} if delta.text else {}
        return self._chunk(_change(delta.candidate, change)) if change else b""

    def closing(self, outcome: Outcome) -> bytes:
        endings = [_change(index, {}, **_ending(result)) for index, result in enumerate(outcome.results)]
        return self._done(endings, outcome, **self._dropped(outcome))

    def _dropped(self, outcome: Outcome) -> Json:
        dropped = self._chat.dropped(outcome.results[0])
        return {"dropped_messages": dropped} if dropped else {}

    def _piece_of_call(self, delta: ToolCallDelta) -> Json:
        """Clients join the texts of a call's pieces, so only the first has its id and name."""
        if (delta.candidate, delta.index) in self._begun_calls:
            return {"index": delta.index, "function": {"arguments": delta.arguments}}
        self._begun_calls.add((delta.candidate, delta.index))
        return {"index": delta.index, **self._call(delta.id, delta.name, delta.arguments)}

    def _call(self, call_id: str, name: str, arguments: str) -> Json:
        if name in self._custom:
            return {"id": call_id, "type": "custom", "custom": {"name": name, **json.loads(arguments)}}
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _change(index: int, delta: Json, **more: object) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **more}


def _ending(result: Result) -> Json:
    ending: Json = {"finish_reason": result.finish_reason}
    return ending if result.unfinished_call is None else ending | {"unfinished_call": result.unfinished_call}
