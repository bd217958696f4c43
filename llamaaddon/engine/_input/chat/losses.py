"""Finds what a template leaves out of a conversation."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from llamaaddon.engine._input.chat.messages import REASONING, Message, with_function

Render: TypeAlias = Callable[[list[Message]], str]

_TRACER = f"{secrets.randbelow(10**16):016}"
_MOST_SUSPECTS = 8  # each costs a render

# Traced, left to the template, or a client's notes that were never meant for the model.
_KNOWN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", REASONING}
_NOTES = {"annotations", "parsed", "cache_control", "id", "tool_name"}
_MEDIA = re.compile("image|audio|video|file|attachment|document")


class _Piece(NamedTuple):
    number: int
    key: str
    call: int = 0


def untraced(messages: list[Message], text: str, render: Render, spares_remarks: bool) -> list[_Piece]:
    """The contents, names and calls that the template drops or reworks. `text` is what `render` gave."""
    if _is_plainly_there(messages, text):
        return []
    pieces = list(_pieces(messages, spares_remarks))
    seen: set[int] = set()
    with contextlib.suppress(ValueError):
        traced = render(_with(messages, {piece: f"{_TRACER}{n:07}" for n, piece in enumerate(pieces)}))
        seen = set(map(int, re.findall(_TRACER + r"(\d{7})", traced)))
    return [piece for n, piece in enumerate(pieces) if n not in seen]


def lost_piece(messages: list[Message], text: str, render: Render, suspects: list[_Piece]) -> str | None:
    """Names the first that has no effect on `text`."""
    for piece in suspects[:_MOST_SUSPECTS]:
        if all(_gives(render, _with(messages, {piece: other}), text) for other in (_TRACER, "Some words.")):
            what = {"content": "", "name": "the name in ", "tool_calls": "a call in the tool_calls of "}
            return f"{what[piece.key]}message {piece.number} (role {messages[piece.number]['role']!r:.40})"
    return None


def lost_keys(messages: list[Message], text: str, render: Render) -> list[str]:
    """The caller's own keys that have no effect on `text`. Raises for one that was meant for the model."""
    places: dict[str, int] = {}
    for number, message in enumerate(messages):
        for key, value in message.items():
            if key not in _KNOWN_KEYS and key not in _NOTES and value:
                places.setdefault(key, number)

    def is_lost(key: str) -> bool:
        return _gives(render, [{k: v for k, v in one.items() if k != key} for one in messages], text)

    media = [key for key in places if _MEDIA.match(str(key).lower())]
    for key in media[:_MOST_SUSPECTS]:
        if is_lost(key):
            raise ValueError(f"the chat template would drop the key {key!r:.60} of message {places[key]}")
    others = [key for key in places if key not in media]
    return [f"{key!r:.60}" for key in others[:_MOST_SUSPECTS] if is_lost(key)]


def _is_plainly_there(messages: list[Message], text: str) -> bool:
    """Spares an ordinary talk the second render. A short text in another role could be there by chance."""
    at = 0
    for message in messages:
        content = message["content"].strip()
        if len(message) > 2 or (message["role"] not in ("user", "assistant") and len(content) < 16):
            return False
        if (at := text.find(content, at)) < 0:
            return False
        at += len(content)
    return True


def _gives(render: Render, messages: list[Message], text: str) -> bool:
    try:
        return render(messages) == text
    except ValueError:
        return False


def _pieces(messages: list[Message], spares_remarks: bool) -> Iterator[_Piece]:
    for number, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if message["content"].strip() and not (calls and spares_remarks):
            yield _Piece(number, "content")
        if message.get("name") and message["role"] != "tool":
            yield _Piece(number, "name")
        yield from (_Piece(number, "tool_calls", call) for call in range(len(calls)))


def _with(messages: list[Message], texts: dict[_Piece, str]) -> list[Message]:
    copy = [
        one | {"tool_calls": [*one["tool_calls"]]} if "tool_calls" in one else {**one} for one in messages
    ]
    for (number, key, at), text in texts.items():
        if key != "tool_calls":
            copy[number][key] = text
            continue
        call = copy[number][key][at]
        given = call["function"]["arguments"]
        change = {"arguments": {"a": text} if isinstance(given, dict) else text} if given else {"name": text}
        copy[number][key][at] = with_function(call | change if "name" in call else call, **change)
    return copy
