"""Prompts in which embeddings stand for some tokens."""

import numpy as np
import pytest
from engines import GREEDY, scheduling, spy_on_steps
from models import tiny_llama

from llamaaddon.engine import Generation
from llamaaddon.engine._input.chat import Turn
from llamaaddon.engine._input.options import Options
from llamaaddon.engine._loop.scheduler import Task
from llamaaddon.engine._requests import Prompt, Span
from llamaaddon.engine.options import RequestOptions

OPTIONS = {"max_tokens": 6, "ignore_eos": True, "logprobs": True, **GREEDY}


def span_of(text, made):
    table = tiny_llama.weights()["model.embed_tokens.weight"]
    return Span(text, len(text), len(text), lambda: made.append(text) or table[list(text)])


def complete(engine, items):
    options = Options(OPTIONS, engine.model.getVocabularySize(), RequestOptions)
    preparation = engine._loaded.inputs._generate(lambda: [Turn(Prompt(items, [], False))], options, False)
    return Generation(engine._pending(preparation))


@pytest.mark.parametrize("tail", [b"", b"!", b" and more"])
async def test_a_span_of_token_embeddings_gives_what_the_tokens_give(tiny, tail):
    found = await complete(tiny, [*b"see ", span_of(b"this picture", []), *tail])
    tokens = [*b"see this picture", *tail]
    logits = tiny_llama.forward(tiny_llama.weights(), tokens + found.tokens)[len(tokens) - 1 : -1]
    assert (found.tokens, found.usage.prompt_tokens) == (logits.argmax(axis=1).tolist(), len(tokens))
    assert found.logprobs == pytest.approx(logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1)), abs=0.01)


async def test_the_cache_knows_a_span_by_its_key(tiny):
    made = []

    async def cached(text, question):
        return (await complete(tiny, [*b"see ", span_of(text, made), *question])).usage.cached_tokens

    assert [await cached(b"a cat", b"?"), await cached(b"a cat", b"!!"), await cached(b"a car", b"?")] == [
        0,
        9,
        4,
    ]
    assert made == [b"a cat", b"a car"]


async def test_a_stream_moves_between_spans(tiny, monkeypatch):
    stream = tiny.complete("a", logit_bias={65: 100})
    await anext(stream)
    steps = spy_on_steps(tiny, monkeypatch)
    await complete(tiny, [span_of(bytes([n] * 8), []) for n in range(4)])
    await stream.aclose()
    kinds = "".join("s" if any(call.spans for call in step) else "t" for step in steps)
    assert "stststs" in kinds


def test_cells_and_positions_are_counted_apart(tiny_path):
    prompt = Prompt([1, 2, Span("picture", 64, 8, None), 3, 4], [], False)
    task = Task(prompt)
    assert prompt.size == 68
    assert [task.position(index) for index in range(5)] == [0, 1, 2, 10, 11]
    assert [task.cells(count) for count in range(6)] == [0, 1, 2, 66, 67, 68]
    with scheduling(tiny_path) as scheduler_with:
        (scheduler := scheduler_with(1, 512, 0)).add(task)
        list(scheduler.admit())
        for expected in (0, 2, 0), (2, 3, 0), (3, 5, 1):
            [chunk] = scheduler.plan()
            assert (chunk.start, chunk.end, chunk.rows) == expected
            scheduler.cache.advance(task.slot, chunk.end)
        assert scheduler.cache.cells_used == 68
