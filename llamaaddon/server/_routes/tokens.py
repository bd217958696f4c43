"""Between text and token ids, in llama-server's form."""

from __future__ import annotations

import asyncio

from llamaaddon import AddonModel
from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields, mismatch
from llamaaddon.server._service import Service

_MOST_CHARACTERS = 1 << 20  # since tokenizing cannot be interrupted
_MOST_TOKENS = 1 << 18
_WORDPIECE = 3


async def tokenize(service: Service, body: Fields) -> Json:
    model, text = _vocabulary(service, body), body.need("content", str)
    if len(text) > _MOST_CHARACTERS:
        raise body.refusal("content", f"has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}")
    is_special, has_pieces = body.get("parse_special", bool) is not False, body.get("with_pieces", bool)
    before, after = _frame(model) if body.get("add_special", bool) else ([], [])

    def work() -> Json:
        tokens = [*before, *model.tokenize(text, is_special).tolist(), *after]
        if not has_pieces:
            return {"tokens": tokens}
        if len(tokens) > _MOST_TOKENS:
            raise body.refusal("with_pieces", f"takes {_MOST_TOKENS:,} tokens at most, not {len(tokens):,}")
        entries = {token: {"id": token, "piece": _piece(model, token)} for token in set(tokens)}
        return {"tokens": [entries[token] for token in tokens]}

    return await asyncio.to_thread(work)


async def detokenize(service: Service, body: Fields) -> Json:
    model = _vocabulary(service, body)
    body.need("tokens", list)
    tokens, size = body.items("tokens", _MOST_TOKENS), model.getVocabularySize()
    for index, token in enumerate(tokens):
        if type(token) is not int or not 0 <= token < size:
            raise mismatch(f"tokens[{index}]", f"a token id from 0 to {size - 1}", token)
    return {"content": await asyncio.to_thread(model.detokenize, tokens, True)}


def _vocabulary(service: Service, body: Fields) -> AddonModel:
    """Without a name, it is that of the only model, or of the only generative one."""
    name = body.get("model", str)
    models = [service.named(name)] if name else list(service.models.values())
    kinds = [model.kind for model in models]
    if len(models) > 1 and "generative" not in kinds:
        raise body.refusal("model", f"is required, to choose between {', '.join(service.models)}")
    return (models[0] if len(models) == 1 else service.chosen(body, "generative")).engine.model


def _frame(model: AddonModel) -> tuple[list[int], list[int]]:
    if model.getVocabularyType() == _WORDPIECE:
        return [model.tokenBos()], [model.sepToken()]
    return [model.tokenBos()] * model.shouldPrependBosToken(), [
        model.tokenEos()
    ] * model.shouldAppendEosToken()


def _piece(model: AddonModel, token: int) -> str | list[int]:
    data = model.getTokenBytes(token, True)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
