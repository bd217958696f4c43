"""The `context` that `/api/generate` returns, and takes back to go on with a conversation.

Clients treat its integers as opaque. They are a version, and then the messages as ASCII JSON, four
characters to each, so that the conversation is rendered as any chat is.
"""

from __future__ import annotations

import json
import struct

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields

_VERSION = 1


def packed(messages: list[Json]) -> list[int]:
    data = json.dumps([[message["role"], message["content"]] for message in messages]).encode()
    count = -(-len(data) // 4)
    return [_VERSION, *struct.unpack(f"<{count}i", data.ljust(4 * count))]


def opened(body: Fields) -> list[Json]:
    version, *numbers = body.get("context", list) or packed([])
    try:
        pairs = json.loads(struct.pack(f"<{len(numbers)}i", *numbers))
        if version == _VERSION and all(type(role) is type(content) is str for role, content in pairs):
            return [{"role": role, "content": content} for role, content in pairs]
    except (struct.error, ValueError, TypeError, RecursionError):
        pass
    raise body.refusal("context", "must be one that this server returned")
