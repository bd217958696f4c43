"""Brings the shapes of message that clients send to one: text content, `tool_calls`, `reasoning_content`."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, TypeAlias

from llamaaddon._chat.values import Record, changed

Message: TypeAlias = dict[str, Any]

REASONING = "reasoning_content"


def normalized(messages: list[Message]) -> list[Message]:
    done: list[Message] = []
    latest = None  # the id that was made for a `function_call`
    for number, given in enumerate(messages):
        message = _record(given)
        message["role"], message["content"] = str(message["role"]), message.get("content", "")
        if refusal := message.pop("refusal", None):
            message["content"] = joined(message["content"], str(refusal))
        for name in ("reasoning", "thinking"):
            if isinstance(message.get(name), str) and message["role"] == "assistant":
                thought = message.pop(name)
                if thought != message.get(REASONING):
                    message[REASONING] = joined(message.get(REASONING, ""), thought)
        for name in ("name", REASONING):
            if not isinstance(message.get(name, ""), str):
                raise ValueError(f"the {name} of message {number} must be text")
        calls = message.pop("tool_calls", [])
        if not isinstance(calls, (list, tuple)):
            raise ValueError(f"the tool_calls of message {number} must be a list")
        if call := message.pop("function_call", None):
            calls = [*calls, {"id": (latest := f"call{number:05}"), "function": call}]
        if calls:
            message["tool_calls"] = [_call(call, number) for call in calls]
        if message["role"] == "function":
            message = ({"tool_call_id": latest} if latest else {}) | message | {"role": "tool"}
        done.append(message)
    return done


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def reported(name: str | None, result: str) -> str:
    """A tool's result, as a user would tell it."""
    return f"The tool {name or 'that you called'} returned: {result}"


def with_function(call: Message, **changes: object) -> Message:
    return call | {"function": call["function"] | changes}


def with_image_parts(messages: list[Message], tag: re.Pattern[str]) -> tuple[list[Message], list[str]]:
    """With typed parts in place of the tags in users' messages; and those tags, in order."""
    done, tags = [], []
    for message in messages:
        if message["role"] == "user":
            content = message["content"]
            texts = tag.split(content if isinstance(content, str) else content[0]["text"])
            parts = [
                {"type": "image"} if n % 2 else {"type": "text", "text": text}
                for n, text in enumerate(texts)
                if text
            ]
            message = message | {"content": parts} if texts[1:] else message
            tags += texts[1::2]
        done.append(message)
    return done, tags


def refuse_surrogates(value: object, name: str) -> None:
    def check(text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{name} has a lone surrogate, {text[error.start]!a}, which is not text"
            ) from None
        return text

    changed(value, check)


def _record(value: object) -> Message:
    """Without the fields that are None, which templates would take to be set."""
    fields = vars(value) if isinstance(value, Record) else value
    return {key: item for key, item in fields.items() if item is not None} if isinstance(fields, dict) else {}


def _call(given: object, number: int) -> Message:
    call = _record(given)
    if custom := _record(call.pop("custom", None)):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
    elif "function" in call:
        function = _record(call["function"])
    else:  # some templates read the name and the arguments from the call itself, so they stay there too
        function = {key: call[key] for key in ("name", "arguments") if key in call}
    if not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call in message {number} has no function name")
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # a call that was cut short stays as it is
            parsed = json.loads(arguments.strip() or "{}")
            arguments = parsed if isinstance(parsed, dict) else arguments
    function["arguments"] = vars(arguments) if isinstance(arguments, Record) else arguments
    function.pop("parsed_arguments", None)
    return call | {"type": "function", "function": function}
