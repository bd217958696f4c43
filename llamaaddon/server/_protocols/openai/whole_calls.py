"""Calls that clients get in one piece: a custom tool's, whose input is held to its grammar, and a search's.

A model writes a call in its own format, where the input may be escaped. So the input is checked afterwards,
and one that fails is written again, alone and under the grammar.
"""

from __future__ import annotations

import asyncio
import dataclasses
import json
from collections.abc import AsyncIterator, Generator
from typing import Any

from llamaaddon import AddonGrammar, GrammarError
from llamaaddon.engine import Event, Generation, Result, ToolCall, ToolCallDelta, Usage
from llamaaddon.server._errors import Json, Refusal
from llamaaddon.server._job import Answer
from llamaaddon.server._protocols.conversations import Chat
from llamaaddon.server._protocols.openai.tools import Tool, Tools
from llamaaddon.server._service import Call

_REWRITE = (
    "{about}\n\nThis input for the tool breaks the grammar:\n{attempt}\n\n"
    "Write it again with the same meaning, so that it follows the grammar. Write nothing else."
)
_KEPT_OPTIONS = ("user", "cache_salt")
_SPARE_TOKENS = 256  # beyond one for each character of the attempt


def with_whole_calls(call: Call, chat: Chat, tools: Tools) -> Answer:
    whole = {name: tool for name, tool in tools.by_name.items() if tool.kind != "function"}
    if whole and chat.options.get("n", 1) > 1:
        raise Refusal("n must be 1 with a custom tool", "n")
    return _WholeCalls(call, chat.answer(), whole, chat.options) if whole else chat.answer()


class _WholeCalls:
    result: Result  # once the events have been read

    def __init__(self, call: Call, generation: Generation, tools: dict[str, Tool], options: Json) -> None:
        self._call, self._generation, self._tools, self._options = call, generation, tools, options
        self._grammars: dict[str, AddonGrammar] = {}
        self._rewritten = 0  # tokens

    @property
    def usage(self) -> Usage:
        usage = self._generation.usage
        return dataclasses.replace(usage, completion_tokens=usage.completion_tokens + self._rewritten)

    def __await__(self) -> Generator[Any, None, object]:
        return self._generation.__await__()

    async def aclose(self) -> None:
        await self._generation.aclose()

    async def accepted(self) -> None:
        await self._generation.accepted()
        for name, tool in self._tools.items():
            if syntax := tool.syntax:
                compiler = AddonGrammar.fromLark if syntax.kind == "lark" else AddonGrammar.fromRegex
                try:
                    self._grammars[name] = await asyncio.to_thread(compiler, syntax.text)
                except GrammarError as error:
                    raise Refusal(str(error), syntax.path) from None

    async def events(self) -> AsyncIterator[Event]:
        held: list[Event] = []
        async for event in self._generation.events():
            if held or self._is_ours(event):
                held.append(event)
            else:
                yield event
        result = self._generation.result
        mended = {call.id: await self._mended(call) for call in result.tool_calls}
        calls = {call.id: call for call in mended.values() if call}
        self.result = dataclasses.replace(
            result, tool_calls=[*calls.values()], usage=self.usage, _candidates=None
        )
        if cut := [json.dumps(call.arguments) for call in result.tool_calls if call.id not in calls]:
            self.result = dataclasses.replace(
                self.result, finish_reason="length", unfinished_call="\n".join(cut)
            )
        for event in held:
            if not (isinstance(event, ToolCallDelta) and self._is_ours(event)):
                yield event
            elif call := calls.pop(event.id, None):
                yield dataclasses.replace(event, arguments=json.dumps(call.arguments))

    def _is_ours(self, event: Event) -> bool:
        return isinstance(event, ToolCallDelta) and event.name in self._tools

    async def _mended(self, call: ToolCall) -> ToolCall | None:
        """None if the model does not bring the input to an end."""
        if not (tool := self._tools.get(call.name)) or tool.kind != "custom":
            return call
        text = call.arguments.get("input", "")
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        grammar = self._grammars.get(call.name)
        if grammar and not await asyncio.to_thread(grammar.isTextCompatible, text):
            options: Json = {name: self._options.get(name) for name in _KEPT_OPTIONS}
            most = len(text) + _SPARE_TOKENS
            reply = await self._call.engine.chat(
                _REWRITE.format(about=tool.function["description"], attempt=text),
                grammar=grammar,
                reasoning=False,
                temperature=0,
                max_tokens=min(self._options.get("max_tokens") or most, most),
                lora=self._call.model.served.lora,
                **options,
            )
            self._rewritten += reply.usage.completion_tokens
            if reply.finish_reason == "length":
                return None
            text = reply.text
        return dataclasses.replace(call, arguments={"input": text})
