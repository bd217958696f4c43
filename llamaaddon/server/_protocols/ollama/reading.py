"""Requests to chat, generate and embed."""

from __future__ import annotations

import math
import re
from collections import deque

from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields, mismatch
from llamaaddon.server._job import Job
from llamaaddon.server._protocols import options, vectors
from llamaaddon.server._protocols.conversations import (
    Chat,
    arguments_of,
    continuing,
    encoded_image,
    text,
    tool_call,
)
from llamaaddon.server._protocols.ollama import contexts
from llamaaddon.server._protocols.ollama.writing import ChatLines, GenerateLines, Lines, durations
from llamaaddon.server._service import Call

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d{1,12}(?:\.\d{1,9})?)"
_SPAN = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"-?(?:{_NUMBER}|(?:{_SPAN.pattern}){{1,7}})")


async def chat(call: Call) -> Json | Job:
    body = call.body
    body.blame("messages")
    if not (messages := _messages(body)):
        return await _load(call, ChatLines)
    functions = [options.function(tool.child("function")) for tool in body.children("tools")]
    chosen = _generating(call) | _conversing(body) | options.calling(body, functions) | continuing(messages)
    await call.lease("generative", _keep_alive(body))
    conversation = Chat(call, messages, chosen)
    return Job(call, [conversation.answer()], ChatLines(call, conversation))


async def generate(call: Call) -> Json | Job:
    body, prompt = call.body, call.body.get("prompt", str) or ""
    body.refuse({"template": "the server's template is chosen when it starts; see raw"})
    body.blame("prompt")
    body.blame("suffix", "suffix")
    suffix, asking = body.get("suffix", str) or None, {"role": "user", "content": _content(body, prompt)}
    if not (asking["content"] or suffix):
        return await _load(call, GenerateLines)
    chosen = _generating(call)
    if suffix or body.get("raw", bool):
        body.refuse(dict.fromkeys(("images", "context"), "raw and suffix continue a plain text"))
        engine = await call.lease("generative", _keep_alive(body))
        generation = engine.complete(prompt, suffix=suffix, lora=call.model.served.lora, **chosen)
        return Job(call, [generation], GenerateLines(call))
    earlier, system = contexts.opened(body), body.get("system", str)
    if system:
        earlier = [
            {"role": "system", "content": system},
            *(each for each in earlier if each["role"] != "system"),
        ]
    conversation = Chat(call, [*earlier, asking], chosen | _conversing(body))
    await call.lease("generative", _keep_alive(body))
    history = [*earlier, {"role": "user", "content": prompt}]
    return Job(call, [conversation.answer()], GenerateLines(call, conversation, history))


async def embed(call: Call) -> Json:
    if call.body.given.get("input") in (None, "", []):
        await _load_or_unload(call)
        return {"model": call.body.get("model", str), "embeddings": []}
    found, usage = await vectors.embed(call, "input", _keep_alive(call.body))
    counts = {"prompt_eval_count": usage.prompt_tokens, **durations(call)}
    return {"model": call.body.get("model", str) or call.model.name, "embeddings": found.tolist(), **counts}


async def embed_one(call: Call) -> Json:
    call.body.need("prompt", str)
    found, _ = await vectors.embed(call, "prompt", _keep_alive(call.body))
    return {"embedding": found[0].tolist()}


async def _load(call: Call, lines: type[Lines]) -> Json:
    reason = await _load_or_unload(call)
    return lines(call).without_an_answer(reason)


async def _load_or_unload(call: Call) -> str:
    """What a request for nothing means."""
    if (seconds := _keep_alive(call.body)) != 0:
        await call.lease(None, seconds)
        return "load"
    call.model = call.choose(None)
    await call.service.models.dismiss(call.model.slot)
    return "unload"


def _keep_alive(body: Fields) -> float | None:
    """In seconds. One that is negative never ends."""
    if not isinstance(given := body.given.get("keep_alive"), str):
        seconds = body.get("keep_alive", float)
    elif _DURATION.fullmatch(given):
        seconds = sum(
            float(count) * _UNITS[unit] for count, unit in _SPAN.findall(given) or [(given.lstrip("-"), "s")]
        )
        seconds *= -1 if given[0] == "-" else 1
    else:
        raise mismatch("keep_alive", 'seconds, or a duration such as "10m"', given)
    return math.inf if seconds is not None and seconds < 0 else seconds


def _generating(call: Call) -> Json:
    body = call.body
    chosen = (
        options.sampling(call, body.child("options")) | options.scope(call, body) | options.logprobs(body)
    )
    if (asked := body.given.get("format", "")) == "":
        return chosen
    if not (asked == "json" or isinstance(asked, dict)):
        raise mismatch("format", '"json" or a JSON Schema', asked)
    return chosen | options.schema(body, "format", options.ANY_OBJECT if asked == "json" else asked)


def _conversing(body: Fields) -> Json:
    """Ollama's own client has no `truncate` for a chat, but passes on any of the `options`."""
    effort = think if isinstance(think := body.given.get("think"), str) else None
    drops = body.get("truncate", bool) or body.child("options").get("truncate", bool)
    reasoning = True if effort else body.get("think", bool)
    return options.thinking(body, effort or None, reasoning) | {"overflow": "drop_oldest" if drops else None}


def _messages(body: Fields) -> list[Json]:
    """Most clients give a call no id, so a result belongs to the first open call of its tool."""
    messages: list[Json] = []
    open_calls: dict[str | None, deque[str]] = {}  # their ids, by the tool's name
    count = 0
    for given in body.children("messages"):
        content = _content(given, given.get("content", str) or "")
        message: Json = {"role": given.need("role", str).lower(), "content": content}
        if thought := given.get("thinking", str):
            message["reasoning_content"] = thought
        if message["role"] == "tool":
            name = given.get("tool_name", str) or given.get("name", str)
            ids = open_calls.get(name) or next(filter(None, open_calls.values()), None)
            first = ids.popleft() if ids else None
            message |= {"name": name, "tool_call_id": given.get("tool_call_id", str) or first}
        elif calls := given.children("tool_calls"):
            open_calls, message["tool_calls"] = {}, []
            for each in calls:
                function, count = each.child("function"), count + 1
                call_id, name = each.get("id", str) or f"call{count:05}", function.need("name", str)
                open_calls.setdefault(name, deque()).append(call_id)
                message["tool_calls"].append(tool_call(call_id, name, arguments_of(function)))
        messages.append(message)
    return messages


def _content(holder: Fields, words: str) -> str | list[Json]:
    parts = []
    for index, data in enumerate(holder.items("images")):
        if not isinstance(data, str):
            raise mismatch(holder.path(f"images[{index}]"), "base64 text", data)
        parts.append(encoded_image(holder, f"images[{index}]", data))
    return [*parts, text(words)] if parts else words
