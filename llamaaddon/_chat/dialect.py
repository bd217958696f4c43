"""How one template wants a conversation spelled, and which polyfills it needs. Each fact is probed once."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from llamaaddon._chat import samples
from llamaaddon._chat.jinja import Compiled, to_json
from llamaaddon._chat.messages import REASONING, Message, with_function
from llamaaddon._chat.polyfills import POLYFILLS, Polyfill, alternating, applied, remarks_into_reasoning
from llamaaddon._chat.samples import ANSWER, CALL, NEXT, QUESTION, REMARK, RESULT, SYSTEM, THOUGHT

_MOST_POLYFILLS = 2  # that one sample may need
_PLACES_OF_REASONING = (REASONING, "thinking", "reasoning", "thought", "tool_plan", "a part", "the content")
_THINKING_TAGS = (("<think>", "</think>"), ("<|channel>", "<channel|>"))


class _CallStyle(NamedTuple):
    result_role: str = "tool"
    short_ids: bool = False
    null_content: bool = False
    text_arguments: bool = False


class Dialect:
    def __init__(self, compiled: Compiled, variables: Mapping[str, Any]) -> None:
        """`variables` are there in every render, such as `bos_token`."""
        self.compiled, self._variables = compiled, variables
        self._polyfills: dict[tuple[bool, bool, str | None], Sequence[Polyfill]] = {}
        self._wants_reasoning, self.needs_variables = False, False
        self._no_tools: list[Message] | None  # some templates loop over it unasked
        for self._wants_parts, self._no_tools in itertools.product((False, True), (None, [])):
            if "sample_question" in self._try([QUESTION], tools=self._no_tools):
                break
        else:
            self._wants_parts, self._no_tools = False, None
            self.needs_variables = not self._try([QUESTION])
        if not self._try([QUESTION, ANSWER, QUESTION]):
            self._wants_reasoning = bool(self._try([QUESTION, ANSWER | {REASONING: ""}, QUESTION]))

    def given(self, variables: Mapping[str, Any]) -> Dialect:
        """For a template that renders nothing without the caller's variables."""
        own = {name: value for name, value in variables.items() if name != "tools"}
        return Dialect(self.compiled, {**self._variables, **own})

    def defaults(self) -> dict[str, Any]:
        now = datetime.now()  # once, so that the renders of one conversation agree
        usual = {"documents": None, "add_generation_prompt": True, "tools": self._no_tools}
        return {**usual, "strftime_now": lambda layout: now.strftime(layout), **self._variables}

    def polyfills(self, messages: list[Message], has_tools: bool) -> Iterator[Sequence[Polyfill]]:
        """Those that the samples needed. Then, for a shape that no sample has, a few more or fewer."""
        has_calls = any("tool_calls" in message for message in messages)
        ending = messages[-1]["role"] if messages[-1]["role"] in samples.ENDINGS else None
        if (key := (has_tools, has_calls, ending)) not in self._polyfills:
            self._polyfills[key] = self._needed(*key)
        yield (needed := self._polyfills[key])
        known = self._known(has_calls)
        # Whether the template wants turns is settled: merging them would only hide that it drops some.
        useful = [one for one in known if one is not alternating and one(messages) != messages]
        for switched in itertools.islice(_few_of(useful), 1, None):
            yield [one for one in known if (one in needed) != (one in switched)]

    def spelled(
        self, messages: list[Message], style: _CallStyle | None = None, place: str | None = None
    ) -> list[Message]:
        return [self._spelled(dict(message), style, place) for message in messages]

    def may_read(self, key: str) -> bool:
        """Whether this key of a message could have an effect."""
        return key in self.compiled.words or self._shows_any_key

    @functools.cached_property
    def user_defined(self) -> list[str]:
        """The user-defined markers that the template spells, or is seen to put together."""
        talks = [[SYSTEM, QUESTION], [QUESTION, ANSWER | THOUGHT], [QUESTION, CALL | THOUGHT, RESULT]]
        text = "".join(map(self._try, talks)) if self.compiled.unspelled else ""
        if assembled := [one for one in self.compiled.unspelled if one in text]:
            self.compiled.markers.add(assembled)
        return [*self.compiled.spelled, *assembled]

    @functools.cached_property
    def openers(self) -> list[str]:
        """The markers that it writes between one side's words and the other's, and never inside an answer."""
        markers = self.compiled.markers

        def between(first: str, last: str, *talk: Message, goes_on: bool = True) -> list[str]:
            text = self._try([*talk], tools=self._no_tools, add_generation_prompt=goes_on)
            text = text.rpartition(f"sample_{first}")[2]
            return markers.tagged_in(markers.tag(text.partition(f"sample_{last}")[0]))

        heading = between("question", "answer", QUESTION)
        found = {*between("question", "answer", QUESTION, ANSWER, NEXT)} & {*heading}
        found |= {*between("answer", "sequel", QUESTION, ANSWER, NEXT)}
        for answer in ANSWER | THOUGHT, REMARK | THOUGHT:
            turn = between("question", "nothing", QUESTION, answer, goes_on=False)
            shared = [*itertools.takewhile(bool, map(str.__eq__, heading, turn))]
            found -= {*turn[len(shared) :]}
        return sorted(marker for marker in found if "think" not in marker.lower())

    @functools.cached_property
    def image_sign(self) -> str:
        """The markers that it writes for an image among a message's parts, tagged; or nothing."""
        parts = [{"type": "text", "text": "sample_before"}, {"type": "image"}]
        content = [*parts, {"type": "text", "text": "sample_after"}]
        text = self._try([QUESTION | {"content": content}], tools=self._no_tools)
        between, found, _ = text.partition("sample_before")[2].partition("sample_after")
        return between.strip() if found and self.compiled.markers.untag(between) != between else ""

    @functools.cached_property
    def renders_tools(self) -> bool:
        return "sample_function" in self._try([QUESTION])

    @functools.cached_property
    def renders_calls(self) -> bool:
        return "sample_argument" in self._try([QUESTION, CALL, RESULT])

    @functools.cached_property
    def renders_results(self) -> bool:
        return "sample_result" in self._try([QUESTION, CALL, RESULT])

    @functools.cached_property
    def _shows_any_key(self) -> bool:
        return "sample_note" in self._try([QUESTION | {"sample_key": "sample_note"}])

    @functools.cached_property
    def remarks_are_reasoning(self) -> bool:
        """Whether text beside a call is shown only until the answer has come, as gpt-oss's is."""
        talk = [QUESTION, REMARK, RESULT]
        now, later = self._try(talk), self._try([*talk, ANSWER, QUESTION])
        return "sample_remark" in now and "sample_argument" in later and "sample_remark" not in later

    @functools.cached_property
    def _call_style(self) -> _CallStyle:
        def rank(style: _CallStyle) -> tuple[bool, bool]:
            text = self._try([QUESTION, CALL, RESULT], style)
            return "sample_argument" in text and "{'place'" not in text, "sample_result" in text

        roles = "tool", *sorted(self.compiled.sought & {"function", "ipython", "observation"})
        styles = itertools.product(roles, *[(False, True)] * 3)
        return max(itertools.starmap(_CallStyle, styles), key=rank)

    @functools.cached_property
    def _place_of_reasoning(self) -> str:
        for place in _PLACES_OF_REASONING:
            if place == "the content" and self.compiled.markers.tag("</think>") not in self.compiled.sought:
                continue
            if place == "a part" and "thinking" not in self.compiled.sought:
                continue
            for talk in ([QUESTION, ANSWER | THOUGHT], [QUESTION, CALL | THOUGHT, RESULT]):
                text = self._try(talk, place=place, add_generation_prompt=len(talk) > 2)
                if "sample_thought" in text and "'sample_thought'" not in text:
                    return place
        return REASONING

    def _known(self, has_calls: bool) -> list[Polyfill]:
        return [remarks_into_reasoning] * (has_calls and self.remarks_are_reasoning) + POLYFILLS

    def _needed(self, has_tools: bool, has_calls: bool, ending: str | None) -> list[Polyfill]:
        """For each awkward sample, the fewest and mildest with which the template loses least of it."""
        known = self._known(has_calls)
        tools, needed = samples.TOOLS if has_tools else self._no_tools, list[Polyfill]()
        for talk in samples.awkward(has_calls, ending):
            words = set(re.findall(r"sample_\w+", str(talk))) - {"sample_function", "sample_thought"}
            if has_calls and self.remarks_are_reasoning:
                words.discard("sample_remark")
            useful = [one for one in known if one not in needed and one(talk) != talk]
            base, fewest = needed, len(words) + 1
            for extra in _few_of(useful):
                tried = [one for one in known if one in base or one in extra]
                text = self._try(applied(tried, talk), tools=tools)
                if (lost := sum(word not in text for word in words)) < fewest:
                    needed, fewest = tried, lost
                if not lost:
                    break
        return needed

    def _try(
        self, talk: list[Message], style: _CallStyle | None = None, place: str | None = None, **variables: Any
    ) -> str:
        with contextlib.suppress(ValueError):
            messages = self.spelled(talk, style, place)
            return self.compiled.render(
                {**self.defaults(), "tools": samples.TOOLS, **variables, "messages": messages}
            )
        return ""

    def _spelled(self, message: Message, style: _CallStyle | None, place: str | None) -> Message:
        if message["role"] == "developer" and "developer" not in self.compiled.words:
            message["role"] = "system"
        if message.get(REASONING):
            self._place(message, message.pop(REASONING), place or self._place_of_reasoning)
        elif message["role"] == "assistant":
            message["content"] = self._with_own_thinking_tags(message["content"])
            if self._wants_reasoning:
                message[REASONING] = ""
        if "tool_calls" in message or "tool_call_id" in message or message["role"] == "tool":
            _restyle(message, style or self._call_style)
        if self._wants_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _place(self, message: Message, thought: str, place: str) -> None:
        content, tag = message["content"], self.compiled.markers.tag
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
            if closing in self.compiled.literals:
                tag = self.compiled.markers.tag
                if content.lstrip().startswith(opening):
                    content = content.replace(opening, tag(opening), 1).replace(closing, tag(closing), 1)
                elif closing in content and tag(opening) in self._end_of_prompt:
                    content = content.replace(closing, tag(closing), 1)
        return content

    @functools.cached_property
    def _end_of_prompt(self) -> str:
        """Where a template may open the reasoning for the model, which then writes only the closing tag."""
        tail = self._try([QUESTION], tools=self._no_tools).rpartition("sample_question")[2]
        closings = (self.compiled.markers.tag(closing) for _, closing in _THINKING_TAGS)
        return "" if any(closing in tail for closing in closings) else tail


def _few_of(polyfills: list[Polyfill]) -> Iterator[tuple[Polyfill, ...]]:
    """The fewest first, beginning with none."""
    for size in range(_MOST_POLYFILLS + 1):
        yield from itertools.combinations(polyfills, size)


def _restyle(message: Message, style: _CallStyle) -> None:
    def restyled(call: Message) -> Message:
        if style.text_arguments and not isinstance(arguments := call["function"]["arguments"], str):
            call = with_function(call, arguments=to_json(arguments))
        return call | {"id": _short(call.get("id"))} if style.short_ids else call

    if "tool_calls" in message:
        message["tool_calls"] = [restyled(call) for call in message["tool_calls"]]
        if style.null_content:
            message["content"] = message["content"] or None
    if message["role"] == "tool":
        message["role"] = style.result_role
    if style.short_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short(message["tool_call_id"])


def _short(given: object) -> str:
    """Mistral's ids are nine letters and digits."""
    return text if len(text := str(given)) == 9 else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
