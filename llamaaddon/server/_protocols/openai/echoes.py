"""A prompt as Completions repeats it, with its log-probabilities if they are asked for."""

from __future__ import annotations

import asyncio
from typing import Any, NamedTuple

from llamaaddon.engine import Engine, Score, TextDelta
from llamaaddon.server._errors import Json
from llamaaddon.server._job import Delta
from llamaaddon.server._protocols.logprobs import logprobs_of
from llamaaddon.server._protocols.openai.tokens import frame

_SCORED_WITH = ("lora", "user", "cache_salt", "top_logprobs")


class Echo(NamedTuple):
    text: str
    length: int  # of the prompt, in characters
    columns: Json | None = None
    end: Json | None = None  # the same for an end token straight after the prompt
    cached: int = 0


async def echoes_of(engine: Engine, prompts: list[Any], options: Json) -> list[Echo]:
    """The Engine checks each prompt first, since only then is it safe to tokenize."""
    trial: Json = options | {"max_tokens": 0, "n": 1}
    for prompt in prompts:
        await engine.complete(prompt, **trial)
    tasks = [asyncio.create_task(_echo(engine, prompt, options)) for prompt in prompts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _echo(engine: Engine, prompt: str | list[int], options: Json) -> Echo:
    model = engine.model
    text = prompt if isinstance(prompt, str) else await asyncio.to_thread(model.detokenize, prompt, True)
    if options["top_logprobs"] is None:
        return Echo(text, len(text))
    if model.decoderStartToken() >= 0:
        raise ValueError(
            "echo with logprobs needs a model that continues its prompt, and this one answers it"
        )
    tokens = prompt
    if isinstance(tokens, str):
        tokens, (opening, _) = (await asyncio.to_thread(model.tokenize, tokens, True)).tolist(), frame(model)
        tokens = tokens if tokens[:1] == opening else opening + tokens
    scored: Json = {name: options[name] for name in _SCORED_WITH}
    score = await engine.score(tokens[:1], [*tokens[1:], max(model.tokenEos(), 0)], **scored)
    return await asyncio.to_thread(_spelled, engine, text, tokens[0], score)


def _spelled(engine: Engine, text: str, first: int, score: Score) -> Echo:
    """Nothing comes before the first token, so it has no probability."""
    assert score.top_logprobs is not None
    delta = TextDelta("", [first, *score.tokens], 0, [0, *score.logprobs], [{}, *score.top_logprobs])
    columns, _ = columns_of(engine, delta, 0)
    columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
    # Before the text there may be a BOS, and a space that the tokenizer adds.
    lead = columns["text_offset"][-1] - len(text)
    columns["text_offset"] = [max(offset - lead, 0) for offset in columns["text_offset"]]
    last = {key: [values.pop()] for key, values in columns.items()}
    return Echo(text, len(text), columns, last, score.usage.cached_tokens)


def columns_of(engine: Engine, delta: Delta, offset: int) -> tuple[Json, int]:
    """The delta's log-probabilities as Completions lists them, and the offset after its tokens."""
    entries, offsets = logprobs_of(engine, delta), []
    for entry in entries:
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # the characters that it begins
    tops = [(*entry["top_logprobs"], entry) for entry in entries]
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{each["token"]: each["logprob"] for each in top} for top in tops],
        "text_offset": offsets,
    }, offset
