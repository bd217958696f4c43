"""Between text and token ids, in llama-server's form."""

from __future__ import annotations

import asyncio
from collections import Counter

from llamaaddon import AddonModel
from llamaaddon.server._errors import Json
from llamaaddon.server._fields import mismatch
from llamaaddon.server._service import Call

_MOST_CHARACTERS = 1 << 20  # since tokenizing cannot be interrupted
_MOST_TOKENS = 1 << 18
_MOST_SLOW_TOKENS = 30_000
_SLOW = 1 | 8 | 16 | 32  # the attributes unknown, control, user-defined and byte
_PART = 4096  # characters
_WORDPIECE = 3


async def tokenize(call: Call) -> Json:
    body, text = call.body, call.body.need("content", str)
    body.blame("content")
    if len(text) > _MOST_CHARACTERS:
        raise body.refusal("content", f"has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}")
    is_special, has_pieces = body.get("parse_special", bool) is not False, body.get("with_pieces", bool)
    model = (await call.lease(None)).model
    before, after = frame(model) if body.get("add_special", bool) else ([], [])

    def work() -> Json:
        if len(text) > _PART and _is_slow(model, text, is_special):
            raise body.refusal("content", f"has more than {_MOST_SLOW_TOKENS:,} special and byte tokens")
        tokens = [*before, *model.tokenize(text, is_special).tolist(), *after]
        if not has_pieces:
            return {"tokens": tokens}
        if len(tokens) > _MOST_TOKENS:
            raise body.refusal("with_pieces", f"takes {_MOST_TOKENS:,} tokens at most, not {len(tokens):,}")
        entries = {token: {"id": token, "piece": _piece(model, token)} for token in set(tokens)}
        return {"tokens": [entries[token] for token in tokens]}

    return await asyncio.to_thread(work)


async def detokenize(call: Call) -> Json:
    call.body.need("tokens", list)
    tokens, model = call.body.items("tokens", _MOST_TOKENS), (await call.lease(None)).model
    size = model.getVocabularySize()
    for index, token in enumerate(tokens):
        if type(token) is not int or not 0 <= token < size:
            raise mismatch(f"tokens[{index}]", f"a token id from 0 to {size - 1}", token)
    return {"content": await asyncio.to_thread(model.detokenize, tokens, True)}


def _is_slow(model: AddonModel, text: str, is_special: bool) -> bool:
    """llama.cpp's time grows with the square of the number of some tokens, so they are counted in parts."""
    total = 0
    for start in range(0, len(text), _PART):
        counts = Counter(model.tokenize(text[start : start + _PART], is_special).tolist())
        total += sum(count for token, count in counts.items() if model.getTokenAttributes(token) & _SLOW)
        if total > _MOST_SLOW_TOKENS:
            return True
    return False


def frame(model: AddonModel) -> tuple[list[int], list[int]]:
    """The tokens that the model wants before a text, and after it."""
    if model.getVocabularyType() == _WORDPIECE:
        return [model.tokenBos()], [model.sepToken()]
    before = [model.tokenBos()] if model.shouldPrependBosToken() else []
    return before, [model.tokenEos()] if model.shouldAppendEosToken() else []


def _piece(model: AddonModel, token: int) -> str | list[int]:
    data = model.getTokenBytes(token, True)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
