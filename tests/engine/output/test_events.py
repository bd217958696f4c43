"""Typed events: progress through a prompt, and pieces of text with their tokens."""

import asyncio
import json

import pytest
from engines import GREEDY
from models.tiny_llama import START

from llamaaddon import Engine, GrammarError
from llamaaddon.engine import PromptProgress, TextDelta


async def events_of(stream):
    """The progress and the pieces, which must come in that order and add up to the result."""
    events = [event async for event in stream.events()]
    progress = [event for event in events if isinstance(event, PromptProgress)]
    pieces = [event for event in events if isinstance(event, TextDelta)]
    assert events == progress + pieces
    assert "".join(piece.text for piece in pieces) == stream.result.text
    assert [token for piece in pieces for token in piece.tokens] == stream.result.tokens
    assert all(piece.text for piece in pieces[:-1])
    return progress, pieces


async def test_progress_rises_through_a_long_prompt_and_starts_from_the_cache(tiny):
    progress, _ = await events_of(tiny.complete("x" * 1200, max_tokens=2))
    assert progress == [PromptProgress(done, 1200, 0) for done in (0, 512, 1024, 1200)]
    progress, _ = await events_of(tiny.complete("x" * 1200 + "y" * 30, max_tokens=2))
    assert (progress[0], progress[-1]) == (PromptProgress(1200, 1230, 1200), PromptProgress(1230, 1230, 1200))


async def test_progress_arrives_while_the_prompt_is_still_being_read(f16_path):
    async with Engine(f16_path, sequences=1) as engine:
        prompt = list(range(1000, 4000))
        async for event in engine.complete(prompt).events():
            if event.done:
                break
        assert 512 <= (await anext(engine.complete(prompt).events())).cached < 2999


async def test_an_encoder_reports_its_input(transformers_results):
    async with Engine("hf:" + transformers_results["encoder_decoder"]["model"]) as t5:
        progress, _ = await events_of(stream := t5.complete("translate English to German: Hello", **GREEDY))
    size = stream.result.usage.prompt_tokens
    assert progress == [PromptProgress(0, size, 0), PromptProgress(size, size, 0)]


async def test_a_character_comes_with_all_its_tokens_and_after_the_progress_even_if_forced(tiny):
    progress, pieces = await events_of(tiny.complete("a", regex="é€[xy]", logit_bias={ord("x"): 100}))
    assert progress[-1].done == 1
    assert pieces == [TextDelta(text, list(text.encode())) for text in "é€x"]
    assert (await events_of(tiny.complete("a", choices=["only"])))[1]


async def test_tokens_without_text_are_kept(tiny):
    controls = tiny.complete("a", max_tokens=3, logit_bias={START: 100})
    assert (await events_of(controls))[1] == [TextDelta("", [START] * 3)]
    assert [text async for text in controls] == []
    stopped = tiny.complete("a", grammar='root ::= "abcd"', stop="bc", logit_bias=dict.fromkeys(b"abc", 100))
    assert (await events_of(stopped))[1] == [TextDelta("a", [97]), TextDelta("", [98, 99])]


async def test_several_readers_and_an_awaiter_see_one_request(smol):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    stream = smol.chat("Give a number.", schema=schema)
    first, second, result = await asyncio.gather(events_of(stream), events_of(stream), stream)
    assert first == second and json.loads(result.text) == result.value


async def test_a_failure_comes_after_the_events_before_it(tiny):
    texts = []
    with pytest.raises(GrammarError):
        async for event in tiny.complete(
            "b", grammar='root ::= "xxy"', logit_bias={121: float("-inf")}
        ).events():
            texts.append(getattr(event, "text", ""))
    assert "".join(texts) == "xx"
