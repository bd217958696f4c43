"""What each interface is asked, in a small and a large size."""

from __future__ import annotations

import io
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import texts
from llamaaddon.models import DEFAULT_MODEL

MODELS = {
    "chat": DEFAULT_MODEL,
    "look": "hf:HuggingFaceTB/SmolVLM-256M-Instruct",
    "embed": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "rank": "hf:cross-encoder/ms-marco-MiniLM-L6-v2",
}
_WORDS = texts.PASSAGE.split()
_fresh = random.Random(0)


class Work(NamedTuple):
    model: str
    texts: list[str]  # a chat's turns, or those to embed or rank
    options: dict[str, Any] = {}  # the Engine's  # noqa: RUF012
    streams: bool = False
    picture: bytes | None = None


def _text(words: int, source: random.Random = _fresh) -> str:
    """By default, one that no cache has seen."""
    return " ".join(source.choices(_WORDS, k=words))


def _chat(words: int, tokens: int, streams: bool = False, **options: Any) -> Work:
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, **options}
    return Work("chat", [_text(words)], options, streams)


def _next_turn(turns: int) -> Work:
    known = random.Random(turns)
    return _chat(8, 1)._replace(texts=[*(_text(24, known) for _ in range(turns)), _text(8)])


def _fields(count: int) -> dict[str, Any]:
    properties = {f"{word}_{at}": {"type": "boolean"} for at, word in enumerate(_WORDS[:count])}
    return {"type": "object", "properties": properties, "required": [*properties]}


def _tools(count: int) -> Work:
    functions = [{"name": f"f{at}", "parameters": _fields(3)} for at in range(count)]
    return _chat(8, 1, tools=[{"type": "function", "function": each} for each in functions])


def _picture(side: int) -> Work:
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (64, 16), _fresh.randbytes(3072)).resize((side, side // 4)).save(file, "JPEG")
    return _chat(8, 1)._replace(model="look", picture=file.getvalue())


WORKS: dict[str, Callable[[], Work]] = {
    "first-token": lambda: _chat(8, 1),
    "long-prompt": lambda: _chat(2000, 1),
    "answer": lambda: _chat(8, 128),
    "stream": lambda: _chat(8, 128, streams=True),
    "turn:2": lambda: _next_turn(2),
    "turn:150": lambda: _next_turn(150),
    "schema:2": lambda: _chat(8, 400, schema=_fields(2), ignore_eos=False),
    "schema:30": lambda: _chat(8, 800, schema=_fields(30), ignore_eos=False),
    "tools:1": lambda: _tools(1),
    "tools:40": lambda: _tools(40),
    "logprobs:1": lambda: _chat(8, 128, top_logprobs=1),
    "logprobs:20": lambda: _chat(8, 128, streams=True, top_logprobs=20),
    "n:4": lambda: _chat(8, 32, n=4, temperature=0.8),
    "picture:512": lambda: _picture(512),
    "picture:6000": lambda: _picture(6000),
    "embed:1": lambda: Work("embed", [_text(8)]),
    "embed:2000": lambda: Work("embed", [_text(8) for _ in range(2000)]),
    "rank:2": lambda: Work("rank", [_text(40) for _ in range(3)]),
    "rank:200": lambda: Work("rank", [_text(40) for _ in range(201)]),
}
