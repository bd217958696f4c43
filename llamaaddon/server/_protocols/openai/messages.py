"""Conversations, rebuilt from their known fields. Content is text, or an image that the request holds."""

from __future__ import annotations

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields

_TEXTS = ("name", "tool_call_id", "refusal", "reasoning_content", "reasoning", "thinking")
_UNSUPPORTED = {"images": "send an image as a part of content", "audio": "the model takes no audio"}
_ITEMS = ("message", "function_call", "function_call_output", "reasoning")


def from_messages(body: Fields) -> list[Json]:
    """Those of Chat Completions."""
    body.need("messages", list)
    return [_message(message) for message in body.children("messages")]


def _message(given: Fields) -> Json:
    given.refuse(_UNSUPPORTED)
    message: Json = {name: given.get(name, str) for name in _TEXTS if name in given.given}
    if calls := given.children("tool_calls"):
        message["tool_calls"] = [_call(call.child("function"), call.get("id", str)) for call in calls]
    if "function_call" in given.given:
        message["function_call"] = _call(given.child("function_call"), None)["function"]
    role = given.need("role", str)
    is_reply = role in ("assistant", "tool", "function")
    content = None if is_reply and "content" not in given.given else _content(given, "content")
    return {"role": role, "content": content, **message}


def from_items(body: Fields) -> list[Json]:
    """The `instructions` and `input` of Responses, where one turn of the model is several items."""
    instructions = body.get("instructions", str)
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(text := body.given.get("input"), str):
        return [*messages, {"role": "user", "content": text}]
    body.need("input", list)
    turn: Json = {}  # the model's, while its items last

    def begin(message: Json) -> Json:
        messages.append(message)
        return message if message["role"] == "assistant" else {}

    for item in body.children("input"):
        kind = item.one_of("type", *_ITEMS)
        if kind == "function_call_output":
            call_id = item.need("call_id", str)
            turn = begin({"role": "tool", "tool_call_id": call_id, "content": _content(item, "output")})
        elif kind == "function_call":
            turn = turn or begin({"role": "assistant", "content": None})
            turn.setdefault("tool_calls", []).append(_call(item, item.need("call_id", str)))
        elif kind == "reasoning":
            parts = item.children("content") or item.children("summary")
            if thought := "\n\n".join(part.need("text", str) for part in parts):
                turn = begin({"role": "assistant", "content": None, "reasoning_content": thought})
        elif (role := item.need("role", str)) == "assistant" and turn and turn["content"] is None:
            turn["content"] = _content(item, "content")
        else:
            turn = begin({"role": role, "content": _content(item, "content")})
    return messages


def _call(function: Fields, call_id: str | None) -> Json:
    arguments = function.given.get("arguments")
    arguments = arguments if isinstance(arguments, dict) else function.get("arguments", str)
    named = {"name": function.need("name", str), "arguments": arguments or "{}"}
    return {"id": call_id, "type": "function", "function": named}


def _content(holder: Fields, name: str) -> str | list[Json]:
    if isinstance(holder.given.get(name), list):
        return [_part(part) for part in holder.children(name)]
    return holder.need(name, str)


def _part(part: Fields) -> Json:
    kind = part.one_of("type", "text", "image_url", "refusal", "input_text", "output_text", "input_image")
    if kind not in ("image_url", "input_image"):
        return {"type": "text", "text": part.need("refusal" if kind == "refusal" else "text", str)}
    is_nested = isinstance(part.given.get("image_url"), dict)
    holder, name = (part.child("image_url"), "url") if is_nested else (part, "image_url")
    if not (url := holder.need(name, str)).startswith("data:"):
        raise holder.refusal(name, "must be a data: URL, since this server reads no file and fetches nothing")
    return {"type": "image_url", "image_url": {"url": url}}
