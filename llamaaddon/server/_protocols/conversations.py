"""The Engine's messages, whichever protocol they came in: their parts, answering them and counting them."""

from __future__ import annotations

import re

from llamaaddon.engine import Generation, Result
from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields
from llamaaddon.server._service import Call

_DESCRIBES = re.compile(r'[{,]"description":"[^"]')
_LONGEST_SHOWN = 1 << 16  # characters of a schema


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def image(holder: Fields, name: str, url: str) -> Json:
    if not url.startswith("data:"):
        raise holder.refusal(name, "must be a data: URL, since this server reads no file and fetches nothing")
    holder.notes.images[holder.path(name)] = url
    return {"type": "image_url", "image_url": {"url": url}}


def encoded_image(holder: Fields, name: str, data: str) -> Json:
    return image(holder, name, f"data:;base64,{data}")


def tool_call(call_id: str | None, name: str, arguments: str | Json | None) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or "{}"}}


def arguments_of(function: Fields) -> str | Json | None:
    given = function.given.get("arguments")
    return given if isinstance(given, dict) else function.get("arguments", str)


def continuing(messages: list[Json]) -> Json:
    """The option that goes on from a last message of the model's own."""
    last = messages[-1] if messages else {}
    return {"continue_final_message": last.get("role") == "assistant" and not last.get("tool_calls")}


class Chat:
    def __init__(self, call: Call, messages: list[Json], options: Json) -> None:
        self._call, self.options = call, options
        self._messages = _with_schema(messages, options.get("schema", ""))
        self._added = len(self._messages) - len(messages)

    def answer(self) -> Generation:
        """Once the call has its lease, like `count`."""
        return self._call.engine.chat(self._messages, lora=self._call.model.served.lora, **self.options)

    async def count(self) -> int:
        return len((await self._call.engine.render(self._messages, **self.options)).tokens)

    def dropped(self, result: Result) -> list[int]:
        """The indexes of those that the model did not see, among the messages that were given."""
        return [index - self._added for index in result.dropped]


def _with_schema(messages: list[Json], schema: str) -> list[Json]:
    """A grammar enforces a schema's rules, but its descriptions reach the model only through the prompt."""
    if len(schema) > _LONGEST_SHOWN or not (messages and _DESCRIBES.search(schema)):
        return messages
    note, (first, *rest) = f"Give your answer as JSON that follows this schema:\n{schema}", messages
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": note}, *messages]
    content = first["content"]
    content = f"{content}\n\n{note}" if isinstance(content, str) else [*content, text(f"\n{note}")]
    return [first | {"content": content}, *rest]
