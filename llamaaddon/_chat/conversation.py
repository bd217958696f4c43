"""The arguments of a `chat` call, checked and copied when it is made."""

from __future__ import annotations

import itertools
import operator
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from llamaaddon._chat import images
from llamaaddon._chat.values import MOST_BYTES, Snapshot, too_large

MOST_MESSAGES = 100_000

_TEXT = operator.itemgetter("text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_STAND_FOR_CONTENT = ("function_call", "refusal", "audio", *_REASONING)
_HINTS = ("add_generation_prompt", "enable_thinking", "thinking", "reasoning_effort")  # sent to any model


class _Dumpable(Protocol):
    def model_dump(self) -> dict[str, Any]: ...


Messages: TypeAlias = str | Sequence[Mapping[str, Any] | _Dumpable]


class Conversation:
    """Quick enough for the event loop."""

    def __init__(
        self,
        messages: Messages,
        variables: Mapping[str, Any] | None,
        continue_final_message: bool = False,
    ) -> None:
        checked, variables = checked_messages(messages), dict(variables or {})
        if continue_final_message and variables.get("add_generation_prompt"):
            raise ValueError("continue_final_message and add_generation_prompt exclude each other")
        if any(isinstance(value, str) and len(value) > MOST_BYTES for value in variables.values()):
            raise too_large()
        self.images: list[images.Image] = []
        self.image_tag = ""  # with four digits for its index, it stands for an image in a message's text
        self.shown: dict[int, range] = {}  # the indexes of each message's images
        for number, message in enumerate(checked):
            if isinstance(message.get("content"), list):
                checked[number] = message | {"content": self._with_tags(message["content"], number)}
        self.roles = [message["role"] for message in checked]
        self.outline = [(message.get("content") or "", _count_calls(message)) for message in checked]
        self.has_calls = any(calls for _, calls in self.outline)
        self.has_tools = variables.get("tools") is not None and variables["tools"] != []
        self.continues = _continued(checked) if continue_final_message else None
        # Those that would be a loss if the template never read them.
        self.meant = [name for name, value in variables.items() if name not in _HINTS and not _is_void(value)]
        self.tokenized: dict[str, list[int]] = {}  # its texts, for further renders
        self.messages = Snapshot(checked, "messages")
        self.variables: dict[str, Snapshot] = {}
        self.size = len(self.messages.data)
        for name, value in variables.items():
            self.variables[name] = Snapshot(value, "template_variables", keeps_objects=True)
            self.size += len(self.variables[name].data)
            if self.size > MOST_BYTES:
                raise too_large()

    def _with_tags(self, parts: list[dict[str, Any]], number: int) -> str:
        self.image_tag = self.image_tag or f"{secrets.randbelow(10**20):020}"
        first, texts = len(self.images), []
        for part in parts:
            if "text" in part:
                texts.append(part["text"])
                continue
            if (index := len(self.images)) == images.MOST_IMAGES:
                raise ValueError(f"the conversation has more than the limit of {index:,} images")
            texts.append(f"{self.image_tag}{index:04}")
            self.images.append(images.kept(part["image"], f"image {index - first} of message {number}"))
        self.shown[number] = range(first, len(self.images))
        return "".join(texts)


def checked_messages(messages: Messages) -> list[dict[str, Any]]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise TypeError(f"messages must be a str or a list of messages, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty")
    if len(messages) > MOST_MESSAGES:
        raise ValueError(f"there are {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}")
    return [_message(message, number) for number, message in enumerate(messages)]


def _message(given: Any, number: int) -> dict[str, Any]:
    message = given if type(given) is dict else _as_dict(given)
    if message is None:
        raise TypeError(f"message {number} must be a dict with a role and content, not {given!r:.60}")
    if not isinstance(message.get("role"), str):
        raise ValueError(f"message {number} has no role")
    content = message.get("content")
    if isinstance(content, str):
        if len(content) > MOST_BYTES:
            raise too_large()
    elif isinstance(content, (list, tuple)):
        return {**message, "content": _joined([_part(part, number) for part in content])}
    elif content is not None:
        kind = type(content).__name__
        raise TypeError(f"the content of message {number} must be text or a list of parts, not {kind}")
    elif not _may_be_silent(message):
        raise ValueError(f"message {number} has no content")
    return message


def _joined(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """With a line break between texts that follow each other. Without an image, that is all there is."""
    if sum(len(part.get("text", "")) for part in parts) > MOST_BYTES:
        raise too_large()
    done: list[dict[str, Any]] = []
    for is_text, group in itertools.groupby(parts, lambda part: "text" in part):
        run = [*group]
        done += [{"type": "text", "text": "\n".join(filter(None, map(_TEXT, run)))}] if is_text else run
    return "".join(map(_TEXT, done)) if all("text" in part for part in done) else done


def _continued(messages: list[dict[str, Any]]) -> Literal["reasoning", "content"]:
    """The part that the last message ends in. Reasoning that its content opens and never closes is moved."""
    last = messages[-1]
    content = last.get("content") or ""
    if isinstance(content, str) and content.lstrip().startswith("<think>") and "</think>" not in content:
        messages[-1] = last | {"content": "", "reasoning_content": content.partition("<think>")[2].lstrip()}
        return "reasoning"
    return "reasoning" if not content and any(map(last.get, _REASONING)) else "content"


def _is_void(value: object) -> bool:
    return value is None or (isinstance(value, (str, list, tuple, dict)) and not value)


def _count_calls(message: dict[str, Any]) -> int:
    calls = message.get("tool_calls")
    return len(calls) if isinstance(calls, (list, tuple)) else int(bool(message.get("function_call")))


def _may_be_silent(message: dict[str, Any]) -> bool:
    is_reply = "content" in message and message["role"] in ("assistant", "tool", "function")
    return is_reply or "tool_calls" in message or any(map(message.get, _STAND_FOR_CONTENT))


def _as_dict(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    return value.model_dump() if hasattr(value, "model_dump") else None


def _part(given: object, number: int) -> dict[str, Any]:
    part = {"text": given} if isinstance(given, str) else _as_dict(given) or {}
    if (image := images.image_in(part or given, f"an image in message {number}")) is not None:
        return {"type": "image", "image": image}
    kind = part.get("type", "text")
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise ValueError(
            f"message {number} has a part ({kind!s:.40}) with no text, and only text and images are supported"
        )
    return {"type": "text", "text": text}
