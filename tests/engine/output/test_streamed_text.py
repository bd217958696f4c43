"""Whole characters, stop strings, limits and the fields of a result."""

import asyncio
import math

import numpy as np
import pytest
from engines import GREEDY, opened
from hypothesis import given
from hypothesis import strategies as st
from models import tiny_llama

from llamaaddon import AddonModel, ContextFullError, Engine
from llamaaddon.engine._output.text import TextStream
from llamaaddon.models import convert_model

FRANCE = "The capital of France is"


@given(st.text("ab🦜é", max_size=20), st.lists(st.text("ab🦜", min_size=1, max_size=3), max_size=2))
def test_bytes_fed_singly_join_to_the_text_before_the_stop_string_that_ends_first(text, stops):
    stream, pieces = TextStream(stops), []
    for byte in text.encode():
        if not stream.stopped:
            pieces.append(stream.add(bytes([byte])))
    seen = next((text[:end] for end in range(len(text) + 1) if any(s in text[:end] for s in stops)), text)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=len(seen))]
    assert "".join(pieces) + stream.finish() == expected


async def test_greedy_text_tokens_and_usage_match_the_reference(smol, addon_results):
    reference = addon_results["generations"][0]
    result = await smol.complete(FRANCE, max_tokens=6, logprobs=True, **GREEDY)
    assert result.text == result.value == reference["text"]
    assert result.tokens == [step["token"] for step in reference["steps"]]
    assert np.exp(result.logprobs) == pytest.approx(
        [step["top"][0][1] for step in reference["steps"]], abs=0.01
    )
    assert (result.finish_reason, result.usage.prompt_tokens, result.usage.completion_tokens) == (
        "length",
        5,
        6,
    )


async def test_an_emoji_that_spans_tokens_streams_whole(smol):
    stream = smol.complete("Parrot:", grammar='root ::= "a🦜猫b"')
    pieces = [piece async for piece in stream]
    assert "".join(pieces) == stream.result.text == "a🦜猫b"
    assert len(stream.result.tokens) > len(pieces)
    assert await stream is stream.result


async def test_a_character_that_the_limit_cuts_is_left_out(tiny):
    result = await tiny.complete("x", grammar='root ::= "x🦜"', max_tokens=3)
    assert (result.text, len(result.tokens), result.finish_reason) == ("x", 3, "length")


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "is. Par"}, " Par", "stop"),
        ({"stop": ["never", " the l"]}, " Paris. Paris is", "stop"),
        ({"stop": ["Paris is not"], "max_tokens": 4}, " Paris. Paris is", "length"),
    ],
)
async def test_stop_strings_span_tokens_and_held_text_is_flushed(smol, options, text, reason):
    stream = smol.complete(FRANCE, **options, **GREEDY)
    assert "".join([piece async for piece in stream]) == stream.result.text == text
    assert stream.result.finish_reason == reason


async def test_the_end_token_stops_unless_ignored(tiny):
    eager = {"logit_bias": {tiny_llama.END: 100}, "max_tokens": 5}
    stopped, ignored = await tiny.complete("a", **eager), await tiny.complete("a", ignore_eos=True, **eager)
    assert (stopped.tokens, stopped.finish_reason) == ([], "stop")
    assert (len(ignored.tokens), ignored.finish_reason) == (5, "length")


async def test_a_seed_fixes_the_sample_stream(tiny):
    async def sample(seed):
        return (await tiny.complete("a", seed=seed, max_tokens=20, ignore_eos=True)).tokens

    first, again, other, *unseeded = await asyncio.gather(*map(sample, (1, 1, 2, None, None)))
    assert first == again != other
    assert unseeded[0] != unseeded[1]


LOOPING = {"temperature": 0, "logit_bias": {65: 6}}
WARM = {"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0}


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (WARM, {"temperature": 0.2}),
        (WARM, {"top_k": 2}),
        (WARM, {"top_p": 0.1}),
        (WARM, {"min_p": 0.9}),
        (WARM, {"logit_bias": {65: 6}}),
        (WARM, {"xtc_probability": 1, "xtc_threshold": 0.005}),
        (LOOPING, {"repeat_penalty": 5}),
        (LOOPING, {"presence_penalty": 9}),
        (LOOPING, {"frequency_penalty": 1}),
        (LOOPING | {"presence_penalty": 9}, {"penalty_window": 1}),
        (LOOPING | {"presence_penalty": 9, "penalty_window": 1}, {"penalty_window": -1}),
        (LOOPING, {"dry_strength": 1}),
        (LOOPING | {"dry_strength": 1}, {"dry_base": 9}),
        (LOOPING | {"dry_strength": 1}, {"dry_allowed_length": 9}),
        (LOOPING | {"dry_strength": 1}, {"dry_window": 3}),
        (LOOPING | {"dry_strength": 1}, {"dry_breakers": ["A"]}),
    ],
    ids=lambda options: "+".join(options),
)
async def test_each_sampling_option_changes_the_output(tiny, base, change):
    common = {"seed": 3, "max_tokens": 24, "ignore_eos": True}
    before = await tiny.complete("hello", **common, **base)
    assert (await tiny.complete("hello", **common, **base | change)).tokens != before.tokens


async def test_sampling_defaults_come_from_the_model(tmp_path):
    files = {"generation_config.json": {"do_sample": True, "top_k": 1}}

    path = convert_model(tiny_llama.write_folder(tmp_path / "m", files=files), tmp_path / "m.gguf", "f32")
    async with Engine(path, gpu_layers=0, threads=1) as engine:
        default, greedy, wide = [
            (await engine.complete("a", max_tokens=20, ignore_eos=True, seed=1, **options)).tokens
            for options in ({}, GREEDY, {"top_k": 40})
        ]
    assert default == greedy != wide


def test_a_prompt_must_fit_and_an_answer_ends_where_the_context_does(tiny_path):
    async def check(engine):
        with pytest.raises(ContextFullError, match=r"45 tokens.*context_size is 40"):
            await engine.complete("x" * 45)
        result = await engine.complete("x" * 30, ignore_eos=True)
        assert (len(result.tokens), result.finish_reason) == (10, "length")

    with opened(tiny_path, context_size=40, threads=1) as engine:
        asyncio.run(check(engine))


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("a", {"temprature": 1}, TypeError, "did you mean 'temperature'"),
        ("a", {"top_p": 7}, ValueError, "top_p must be .* not 7"),
        ("a", {"temperature": math.nan}, ValueError, "temperature"),
        ("a", {"max_tokens": -1}, ValueError, "max_tokens"),
        ("a", {"max_tokens": 2.5}, TypeError, "max_tokens"),
        ("a", {"stop": [""]}, ValueError, "stop"),
        ("a", {"stop": [3]}, TypeError, "stop"),
        ("a", {"logit_bias": {99999: 1}}, ValueError, "logit_bias .* not 99999"),
        ("a", {"logprobs": 5}, TypeError, "logprobs"),
        ("a", {"regex": "a", "choices": ["a"]}, ValueError, "at most one"),
        ("a", {"lora": "no-such.gguf"}, FileNotFoundError, "no-such"),
        ("", {}, ValueError, "empty"),
        ([1, -1], {}, ValueError, "not -1"),
        ([1.5], {}, TypeError, "integer"),
        (None, {}, TypeError, "NoneType"),
    ],
)
async def test_bad_requests_name_the_cause_and_leave_the_engine_usable(tiny, prompt, options, error, message):
    with pytest.raises(error, match=message):
        await tiny.complete(prompt, **options)
    assert len((await tiny.complete(np.array([1, 2]), max_tokens=2, ignore_eos=True)).tokens) == 2


async def test_score_matches_transformers(smol, transformers_results):
    reference = transformers_results["score"]
    score = await smol.score(reference["context"], reference["continuation"])
    assert score.logprobs == pytest.approx(reference["logprobs"], abs=0.02)
    assert score.is_greedy
    assert not (await smol.score(FRANCE, " Berlin.")).is_greedy


async def test_a_long_text_is_scored_in_pieces_as_one_pass_would(tiny):
    tokens = np.random.default_rng(0).integers(0, 256, 200).tolist()
    logits = tiny_llama.forward(tiny_llama.weights(), tokens)
    expected = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[range(9, 199), tokens[10:]]
    for score in await asyncio.gather(*(tiny.score(tokens[:10], tokens[10:]) for _ in range(3))):
        assert score.logprobs == pytest.approx(expected, abs=0.01)


async def test_the_engine_exposes_its_model_and_default_size(tiny_path):
    async with Engine(tiny_path) as engine:
        assert isinstance(engine.model, AddonModel)
        assert engine.context_size == 4096


async def test_the_result_names_the_stop_string_that_was_met(smol):
    options = {"temperature": 0, "max_tokens": 8}
    assert (await smol.complete("The capital of France is", stop=["?", "ris"], **options)).stop == "ris"
    assert (await smol.complete("The capital of France is", stop="?", **options)).stop is None
