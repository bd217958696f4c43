"""How one template wants content, calls and reasoning spelled, learnt by trying it on samples."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from llamaaddon.engine._input.chat.jinja import Compiled, to_json
from llamaaddon.engine._input.chat.messages import REASONING, Message, with_function

_QUESTION: Message = {"role": "user", "content": "sample_question"}
_ANSWER: Message = {"role": "assistant", "content": "sample_answer"}
_FUNCTION = {"name": "sample_function", "arguments": {"place": "sample_argument"}}
_CALLS = [{"id": "call_sample_id", "type": "function", "function": _FUNCTION}]
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_RESULT: Message = {
    "role": "tool",
    "content": "sample_result",
    "name": "sample_function",
    "tool_call_id": "call_sample_id",
}
_SCHEMA = {"type": "object", "properties": {"place": {"type": "string", "description": "-"}}, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": "sample_function", "description": "-", "parameters": _SCHEMA}}
]

_PLACES_OF_REASONING = (REASONING, "thinking", "reasoning", "thought", "tool_plan", "a part", "the content")
_THINKING_TAGS = (("<think>", "</think>"), ("<|channel>", "<channel|>"))


class _CallStyle(NamedTuple):
    short_ids: bool = False
    null_content: bool = False
    text_arguments: bool = False


class Dialect:
    def __init__(self, compiled: Compiled, defaults: Mapping[str, Any]) -> None:
        self._compiled, self._defaults = compiled, {**defaults, "tools": None}
        self.has_developer = "developer" in compiled.words
        self._wants_reasoning = False
        self.no_tools: list[Message] | None  # some templates loop over it unasked
        tools: list[Message] | None
        for self._wants_parts, tools in itertools.product((False, True), (None, [])):
            if "sample_question" in self._try([_QUESTION], tools=tools):
                self.no_tools = tools
                break
        else:
            self._wants_parts, self.no_tools = False, None
        if not self._try([_QUESTION, _ANSWER, _QUESTION]):
            self._wants_reasoning = bool(self._try([_QUESTION, _ANSWER | {REASONING: ""}, _QUESTION]))

    def spelled(
        self, messages: list[Message], style: _CallStyle | None = None, place: str | None = None
    ) -> list[Message]:
        return [self._spelled(dict(message), style, place) for message in messages]

    @functools.cached_property
    def samples(self) -> str:
        thought = {REASONING: "sample_thought"}
        system = {"role": "system", "content": "-"}
        talks = [[system, _QUESTION], [_QUESTION, _ANSWER | thought], [_QUESTION, _CALL | thought, _RESULT]]
        return "".join(self._try(talk) for talk in talks)

    @functools.cached_property
    def image_sign(self) -> str:
        """The markers that it writes for an image among a message's parts, tagged; or nothing."""
        parts = [{"type": "text", "text": "sample_before"}, {"type": "image"}]
        content = [*parts, {"type": "text", "text": "sample_after"}]
        text = self._try([_QUESTION | {"content": content}], tools=self.no_tools)
        between, found, _ = text.partition("sample_before")[2].partition("sample_after")
        return between.strip() if found and self._compiled.markers.untag(between) != between else ""

    @functools.cached_property
    def renders_tools(self) -> bool:
        return "sample_function" in self._try([_QUESTION])

    @functools.cached_property
    def renders_calls(self) -> bool:
        return "sample_argument" in self._try([_QUESTION, _CALL, _RESULT])

    @functools.cached_property
    def renders_results(self) -> bool:
        return "sample_result" in self._try([_QUESTION, _CALL, _RESULT | {"role": self.result_role}])

    @functools.cached_property
    def result_role(self) -> str:
        for role in ("tool", *sorted(self._compiled.sought & {"function", "ipython", "observation"})):
            if "sample_result" in self._try([_QUESTION, _CALL, _RESULT | {"role": role}]):
                return role
        return "tool"

    @functools.cached_property
    def remarks_are_reasoning(self) -> bool:
        """Whether text beside a call is shown only until the answer has come, as gpt-oss's is."""
        talk = [_QUESTION, _CALL | {"content": "sample_remark"}, _RESULT]
        now, later = self._try(talk), self._try([*talk, _ANSWER, _QUESTION])
        return "sample_remark" in now and "sample_argument" in later and "sample_remark" not in later

    @functools.cached_property
    def _call_style(self) -> _CallStyle:
        for style in itertools.starmap(_CallStyle, itertools.product((False, True), repeat=3)):
            text = self._try([_QUESTION, _CALL, _RESULT], style)
            if "sample_argument" in text and "{'place'" not in text:
                return style
        return _CallStyle()

    @functools.cached_property
    def _place_of_reasoning(self) -> str:
        thought = {REASONING: "sample_thought"}
        for place in _PLACES_OF_REASONING:
            if place == "the content" and self._compiled.markers.tag("</think>") not in self._compiled.sought:
                continue
            if place == "a part" and "thinking" not in self._compiled.sought:
                continue
            for talk in ([_QUESTION, _ANSWER | thought], [_QUESTION, _CALL | thought, _RESULT]):
                text = self._try(talk, place=place, add_generation_prompt=len(talk) > 2)
                if "sample_thought" in text and "'sample_thought'" not in text:
                    return place
        return REASONING

    def _try(
        self, talk: list[Message], style: _CallStyle | None = None, place: str | None = None, **variables: Any
    ) -> str:
        with contextlib.suppress(ValueError):
            messages = self.spelled(talk, style, place)
            return self._compiled.render(
                {**self._defaults, "tools": _TOOLS, **variables, "messages": messages}
            )
        return ""

    def _spelled(self, message: Message, style: _CallStyle | None, place: str | None) -> Message:
        if message["role"] == "developer" and not self.has_developer:
            message["role"] = "system"
        if message.get(REASONING):
            self._place(message, message.pop(REASONING), place or self._place_of_reasoning)
        elif message["role"] == "assistant":
            message["content"] = self._with_own_thinking_tags(message["content"])
            if self._wants_reasoning:
                message[REASONING] = ""
        if "tool_calls" in message or "tool_call_id" in message:
            _restyle(message, style or self._call_style)
        if self._wants_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _place(self, message: Message, thought: str, place: str) -> None:
        content, tag = message["content"], self._compiled.markers.tag
        if place == "a part":
            message["content"] = [
                {"type": "thinking", "thinking": thought},
                {"type": "text", "text": content},
            ]
        elif place == "the content":
            message["content"] = f"{tag('<think>')}{thought}{tag('</think>')}{content}"
        else:
            message[place] = thought

    def _with_own_thinking_tags(self, content: str) -> str:
        """An answer may be sent back as the model wrote it, with its reasoning in front."""
        for opening, closing in _THINKING_TAGS:
            if closing in self._compiled.literals:
                tag = self._compiled.markers.tag
                if content.lstrip().startswith(opening):
                    content = content.replace(opening, tag(opening), 1).replace(closing, tag(closing), 1)
                elif closing in content and tag(opening) in self._end_of_prompt:
                    content = content.replace(closing, tag(closing), 1)
        return content

    @functools.cached_property
    def _end_of_prompt(self) -> str:
        """Where a template may open the reasoning for the model, which then writes only the closing tag."""
        tail = self._try([_QUESTION], tools=self.no_tools).rpartition("sample_question")[2]
        closings = (self._compiled.markers.tag(closing) for _, closing in _THINKING_TAGS)
        return "" if any(closing in tail for closing in closings) else tail


def _restyle(message: Message, style: _CallStyle) -> None:
    def restyled(call: Message) -> Message:
        if style.text_arguments and not isinstance(arguments := call["function"]["arguments"], str):
            call = with_function(call, arguments=to_json(arguments))
        return call | {"id": _short(call.get("id"))} if style.short_ids else call

    if "tool_calls" in message:
        message["tool_calls"] = [restyled(call) for call in message["tool_calls"]]
        if style.null_content:
            message["content"] = message["content"] or None
    if style.short_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short(message["tool_call_id"])


def _short(given: object) -> str:
    """Mistral's ids are nine letters and digits."""
    return text if len(text := str(given)) == 9 else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
