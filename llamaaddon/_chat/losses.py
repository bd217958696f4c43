"""Refuses a prompt that leaves out part of its conversation. An ordinary one costs no further render."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from llamaaddon._chat.dialect import Dialect
from llamaaddon._chat.messages import REASONING, Message, with_function
from llamaaddon._chat.polyfills import INSTRUCTING

Render: TypeAlias = Callable[[list[Message]], str]

_MOST_SUSPECTS = 8  # each costs a render
_UNESCAPED = re.compile(r"""[^\x00-\x1f"'\\<>&]+""")
_KNOWN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", REASONING}
_NOTES = {
    "annotations",
    "parsed",
    "cache_control",
    "id",
    "tool_name",
}  # never meant for the model
_MEDIA = re.compile("image|audio|video|file|attachment|document")


class _Suspect(NamedTuple):
    number: int
    key: str
    call: int = 0


def refuse_lost_text(dialect: Dialect, messages: list[Message], text: str, render: Render) -> None:
    """Raises if a content, a name or a call has no effect on `text`, which `render` gave."""
    for number, key, call in itertools.islice(_suspects(dialect, messages, text), _MOST_SUSPECTS):
        message, before, after = messages[number], messages[:number], messages[number + 1 :]
        others = (_replaced(message, key, call, other) for other in ("0123456789", "Some words."))
        if all(_gives(render, [*before, other, *after], text) for other in others):
            what = {"content": "", "name": "the name in ", "tool_calls": "a call in the tool_calls of "}[key]
            raise ValueError(
                f"the chat template would drop {what}message {number} (role {message['role']!r:.40})"
            )


def ignored_keys(dialect: Dialect, messages: list[Message], text: str, render: Render) -> list[str]:
    """The caller's own keys that have no effect on `text`. Raises for one that was meant for the model."""
    places: dict[str, int] = {}
    for number, message in enumerate(messages):
        for key, value in message.items():
            if key not in _KNOWN_KEYS and key not in _NOTES and value:
                places.setdefault(key, number)

    def is_ignored(key: str) -> bool:
        without = ({name: item for name, item in one.items() if name != key} for one in messages)
        return not dialect.may_read(key) or _gives(render, [*without], text)

    media = [key for key in places if _MEDIA.match(str(key).lower())]
    for key in filter(is_ignored, media[:_MOST_SUSPECTS]):
        raise ValueError(f"the chat template would drop the key {key!r:.60} of message {places[key]}")
    others = [key for key in places if key not in media]
    return [f"{key!r:.60}" for key in filter(is_ignored, others[:_MOST_SUSPECTS])]


def _suspects(dialect: Dialect, messages: list[Message], text: str) -> Iterator[_Suspect]:
    """What is not plainly in its place in the text. A template may also have reworked it."""
    proven, at = {"user", "assistant", *INSTRUCTING}, 0
    for number, message in enumerate(messages):
        role, calls = message["role"], message.get("tool_calls", ())
        # Templates move instructions about, and a short text in another role could be there by chance.
        start, is_proven = 0 if role in INSTRUCTING else at, role in proven
        is_proven = is_proven or (role == "tool" and dialect.renders_results)
        proven.add(role)
        content = "" if calls and dialect.remarks_are_reasoning else message["content"]
        for key, said in ("content", content), ("name", "" if role == "tool" else message.get("name", "")):
            if not (said := said.strip()):
                continue
            end = _end_of(said, text, start)
            if end < 0 or not is_proven:
                yield _Suspect(number, key)
            elif role not in INSTRUCTING:
                at = max(at, end)
        for index, call in enumerate(calls):
            end = _end_of(call["function"]["name"], text, start) if dialect.renders_calls else -1
            if end < 0:
                yield _Suspect(number, "tool_calls", index)
            start, at = max(start, end), max(at, end)


def _end_of(said: str, text: str, start: int) -> int:
    """It looks for a part that survives escaping, and the removal of reasoning. -1 if that is not there."""
    part = max(_UNESCAPED.findall(said[-200:].rpartition("\n")[2]), key=len, default="").strip()
    found = text.find(part, start)
    return found if found < 0 else found + len(part)


def _replaced(message: Message, key: str, index: int, text: str) -> Message:
    if key != "tool_calls":
        return message | {key: text}
    calls = [*message[key]]
    given = calls[index]["function"]["arguments"]
    change = {"arguments": {"a": text} if isinstance(given, dict) else text} if given else {"name": text}
    calls[index] = with_function(calls[index] | change if "name" in calls[index] else calls[index], **change)
    return message | {key: calls}


def _gives(render: Render, messages: list[Message], text: str) -> bool:
    try:
        return render(messages) == text
    except ValueError:
        return False
