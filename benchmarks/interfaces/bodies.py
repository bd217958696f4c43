"""A piece of work as each protocol spells it: a route and a body, or None if it has no such thing."""

from __future__ import annotations

import base64
from typing import Any

from benchmarks.interfaces.works import Work

Json = dict[str, Any]
Request = tuple[str, Json] | None


def messages(work: Work, image: Json | None = None, text: str = "text") -> list[Json]:
    """With a picture, the last has the part `image`, and then one of the type `text`."""
    turns: list[Json] = [
        {"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(work.texts)
    ]
    if work.picture and image:
        turns[-1]["content"] = [image, {"type": text, "text": work.texts[-1]}]
    return turns


def openai_messages(work: Work) -> list[Json]:
    return messages(work, {"type": "image_url", "image_url": {"url": _url(work)}})


def _encoded(work: Work) -> str:
    return base64.b64encode(work.picture or b"").decode()


def _url(work: Work) -> str:
    return f"data:image/jpeg;base64,{_encoded(work)}"


def _parts(work: Work) -> tuple[Json, Json | None, list[Json]]:
    """What all protocols spell alike, the schema, and the functions."""
    plain = work.options | {"model": work.model, "stream": work.streams}
    return plain, plain.pop("schema", None), [tool["function"] for tool in plain.pop("tools", ())]


def openai(work: Work) -> Request:
    if work.model == "embed":
        return "/v1/embeddings", {"model": work.model, "input": work.texts}
    if work.model == "rank":
        return "/v1/rerank", {"model": work.model, "query": work.texts[0], "documents": work.texts[1:]}
    body, schema, _ = _parts(work)
    body["response_format"] = schema and {"type": "json_schema", "json_schema": {"schema": schema}}
    body |= {"tools": work.options.get("tools"), "logprobs": "top_logprobs" in body}
    return "/v1/chat/completions", body | {"messages": openai_messages(work)}


def responses(work: Work) -> Request:
    body, schema, functions = _parts(work)
    if "max_tokens" not in body or "n" in body:
        return None
    body["text"] = schema and {"format": {"type": "json_schema", "schema": schema}}
    body["tools"] = [{"type": "function", **each} for each in functions]
    body["input"] = messages(work, {"type": "input_image", "image_url": _url(work)}, "input_text")
    return "/v1/responses", body | {"max_output_tokens": body["max_tokens"]}


def anthropic(work: Work) -> Request:
    body, schema, functions = _parts(work)
    if "max_tokens" not in body or "n" in body or "top_logprobs" in body:
        return None
    body["output_config"] = schema and {"format": {"type": "json_schema", "schema": schema}}
    body["tools"] = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    source = {"type": "base64", "media_type": "image/jpeg", "data": _encoded(work)}
    return "/v1/messages", body | {"messages": messages(work, {"type": "image", "source": source})}


def ollama(work: Work) -> Request:
    if work.model == "embed":
        return "/api/embed", {"model": work.model, "input": work.texts}
    body, schema, _ = _parts(work)
    if "max_tokens" not in body or "n" in body:
        return None
    body |= {"options": body | {"num_predict": body["max_tokens"]}, "logprobs": "top_logprobs" in body}
    body |= {"format": schema, "tools": work.options.get("tools"), "messages": messages(work)}
    body["messages"][-1]["images"] = work.picture and [_encoded(work)]
    return "/api/chat", body
