"""Refuses a prompt that leaves out part of its conversation. An ordinary one costs no further render."""

from __future__ import annotations

import contextlib
import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from llamaaddon._chat.dialect import Dialect
from llamaaddon._chat.messages import REASONING, Message, with_function
from llamaaddon._chat.polyfills import INSTRUCTING

Render: TypeAlias = Callable[[list[Message]], str]

_MOST_SUSPECTS = 8  # each costs a render
_NEAR = 1000  # characters from one message to the next, as a rule
_TRACER = f"{secrets.randbelow(10**16):016}"
_UNESCAPED = re.compile(r"""[^\x00-\x1f"'\\<>&]+""")
_KNOWN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", REASONING}
_NOTES = {"annotations", "parsed", "cache_control", "id", "tool_name"}  # never meant for the model
_MEDIA = re.compile("image|audio|video|file|attachment|document")


class _Suspect(NamedTuple):
    number: int
    key: str
    call: int = 0


def refuse_lost_text(dialect: Dialect, messages: list[Message], text: str, render: Render) -> None:
    """Raises if a content, a name or a call has no effect on `text`, which `render` gave."""
    suspects = [*itertools.islice(_suspects(dialect, messages, text), _MOST_SUSPECTS + 1)]
    if len(suspects) > _MOST_SUSPECTS:  # the template reworks what it shows, which would hide a later loss
        suspects = _untraced(dialect, messages, render)
    for number, key, call in suspects[:_MOST_SUSPECTS]:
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
        return _gives(render, [*without], text)

    media = [key for key in places if _MEDIA.match(str(key).lower())]
    for key in filter(is_ignored, media[:_MOST_SUSPECTS]):
        raise ValueError(f"the chat template would drop the key {key!r:.60} of message {places[key]}")
    others = [key for key in places if key not in media][:_MOST_SUSPECTS]
    return [f"{key!r:.60}" for key in others if not dialect.may_read(key) or is_ignored(key)]


def _suspects(dialect: Dialect, messages: list[Message], text: str) -> Iterator[_Suspect]:
    """What is not plainly in its place in the text. A template may also have reworked it."""
    proven, at, awaited = {"user", "assistant", *INSTRUCTING}, 0, 0
    for number, message in enumerate(messages):
        role, calls = message["role"], message.get("tool_calls", ())
        # Templates move instructions about, and a short text in another role could be there by chance.
        start, is_proven = 0 if role in INSTRUCTING else at, role in proven
        if role == "tool":  # the probe has seen only results that follow their calls
            is_proven, awaited = awaited > 0 and dialect.renders_results, awaited - 1
        else:
            awaited = len(calls)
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
            is_shown = role == "assistant" and dialect.renders_calls
            end = _end_of(call["function"]["name"], text, start) if is_shown else -1
            if end < 0:
                yield _Suspect(number, "tool_calls", index)
            start, at = max(start, end), max(at, end)


def _end_of(said: str, text: str, start: int) -> int:
    """-1 unless it is there, or else its longest and last parts that survive escaping and lost reasoning."""
    if (found := text.find(said, start, start + len(said) + _NEAR)) >= 0:
        return found + len(said)
    parts = [*filter(None, map(str.strip, _UNESCAPED.findall(said.rpartition("</think>")[2])))]
    if not parts or (start := text.find(max(parts, key=len), start)) < 0:
        return -1
    found = text.find(parts[-1], start)
    return found if found < 0 else found + len(parts[-1])


def _untraced(dialect: Dialect, messages: list[Message], render: Render) -> list[_Suspect]:
    """One render, with a number in place of each text, clears all those whose number shows."""
    everything, traced = [*_suspects(dialect, messages, "")], [*messages]
    for index, (number, key, call) in enumerate(everything):
        traced[number] = _replaced(traced[number], key, call, f"{_TRACER}{index:07}")
    seen: set[int] = set()
    with contextlib.suppress(ValueError):
        seen = set(map(int, re.findall(_TRACER + r"(\d{7})", render(traced))))
    return [suspect for index, suspect in enumerate(everything) if index not in seen]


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
