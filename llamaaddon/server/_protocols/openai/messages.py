"""Conversations, rebuilt from their known fields. Content is text, or an image that the request holds."""

from __future__ import annotations

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields
from llamaaddon.server._protocols.conversations import arguments_of, image, text, tool_call
from llamaaddon.server._protocols.openai.tools import Tools, full_name

_TEXTS = ("name", "tool_call_id", "refusal", "reasoning_content", "reasoning", "thinking")
_UNSUPPORTED = {"images": "send an image as a part of content", "audio": "the model takes no audio"}
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")


def from_messages(body: Fields) -> list[Json]:
    """Those of Chat Completions."""
    body.need("messages", list)
    body.blame("messages")
    return [_message(message) for message in body.children("messages")]


def _message(given: Fields) -> Json:
    given.refuse(_UNSUPPORTED)
    message: Json = {name: given.get(name, str) for name in _TEXTS if name in given.given}
    for call in given.children("tool_calls"):
        kind = "custom" if "custom" in call.given else "function"
        message.setdefault("tool_calls", []).append(_call(call.child(kind), call.get("id", str), kind))
    if "function_call" in given.given:
        message["function_call"] = _call(given.child("function_call"), None, "function")["function"]
    role = given.need("role", str)
    is_reply = role in ("assistant", "tool", "function")
    content = None if is_reply and "content" not in given.given else _content(given, "content")
    return {"role": role, "content": content, **message}


class Items:
    """The `instructions` and `input` of Responses, where one turn of the model is several items."""

    def __init__(self, body: Fields, tools: Tools) -> None:
        self.messages: list[Json] = []
        self.origins: list[list[int]] = []  # the indexes of each message's items
        body.blame("input")
        if instructions := body.get("instructions", str):
            self._begin({"role": "system", "content": instructions})
        if isinstance(words := body.given.get("input"), str):
            self._begin({"role": "user", "content": words})
            return
        body.need("input", list)
        self._turn: Json = {}  # the model's, while its items last
        for index, item in enumerate(body.children("input")):
            kind = item.one_of("type", "message", "reasoning", "additional_tools", *_CALLS, *_RESULTS)
            if kind in ("additional_tools", "tool_search_output"):
                tools.add(item)
            if kind != "additional_tools" and self._take(item, kind):
                self.origins[-1].append(index)

    def _begin(self, message: Json) -> None:
        self.messages.append(message)
        self.origins.append([])
        self._turn = message if message["role"] == "assistant" else {}

    def _take(self, item: Fields, kind: str) -> bool:
        """False if it holds nothing for the model."""
        if kind in _RESULTS:
            content = _found(item) if kind == "tool_search_output" else _content(item, "output")
            self._begin({"role": "tool", "tool_call_id": item.need("call_id", str), "content": content})
        elif kind in _CALLS:
            if not self._turn:
                self._begin({"role": "assistant", "content": None})
            self._turn.setdefault("tool_calls", []).append(_call(item, item.need("call_id", str), kind))
        elif kind == "reasoning":
            parts = item.children("content") or item.children("summary")
            if not (thought := "\n\n".join(part.need("text", str) for part in parts)):
                return False
            self._begin({"role": "assistant", "content": None, "reasoning_content": thought})
        elif (role := item.need("role", str)) == "assistant" and self._turn and self._turn["content"] is None:
            self._turn["content"] = _content(item, "content")
        else:
            self._begin({"role": role, "content": _content(item, "content")})
        return True


def _call(given: Fields, call_id: str | None, kind: str) -> Json:
    name = "tool_search" if kind == "tool_search_call" else full_name(given)
    arguments = {"input": given.need("input", str)} if kind.startswith("custom") else arguments_of(given)
    return tool_call(call_id, name, arguments)


def _found(search: Fields) -> str:
    """The tools themselves join those that are offered."""
    names = ", ".join(filter(None, (tool.get("name", str) for tool in search.children("tools"))))
    return f"These are now among your tools: {names}" if names else "No tool was found."


def _content(holder: Fields, name: str) -> str | list[Json]:
    if isinstance(holder.given.get(name), list):
        return [_part(part) for part in holder.children(name)]
    return holder.need(name, str)


def _part(part: Fields) -> Json:
    kind = part.one_of("type", "text", "image_url", "refusal", "input_text", "output_text", "input_image")
    if kind not in ("image_url", "input_image"):
        return text(part.need("refusal" if kind == "refusal" else "text", str))
    is_nested = isinstance(part.given.get("image_url"), dict)
    holder, name = (part.child("image_url"), "url") if is_nested else (part, "image_url")
    return image(holder, name, holder.need(name, str))
