"""classify, n, beams, top_logprobs and logits_processor, each against `score` or a plain loop."""

import asyncio
import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
from chains import speaking, write_chain_model
from engines import GREEDY, opened, spy_on_steps
from format_support import TOOLS
from models.tiny_llama import END

from llamaaddon import AddonContext, GrammarError, SyncEngine
from llamaaddon.engine import TextDelta

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
PROMPT = list(b"It was the best of times, it was the worst of times")
NEVER = -math.inf


@pytest.fixture(params=["transformer", "one sequence", "window", "recurrent"])
def any_tiny(request, tiny_path, swa_path, rwkv_path):
    path = {"window": swa_path, "recurrent": rwkv_path}.get(request.param, tiny_path)
    sequences = 1 if request.param == "one sequence" else 3
    options = {"context_size": 256, "threads": 1, "kv_type": "f32", "chat_template": TEMPLATE}
    with opened(path, sequences=sequences, **options) as engine:
        yield engine


async def logprobs_after(engine, tokens):
    """From a context of its own, which shares nothing with the Engine's."""
    async with AddonContext(engine.model, contextSize=256, kvCacheType="f32", threads=1) as context:
        context.initBatch(len(tokens))
        context.addToBatch(0, 0, tokens, [len(tokens) - 1])
        await context.decodeBatch()
        logits = context.getLogits().astype(float)
    return logits - np.logaddexp.reduce(logits)


def ends_of(engine):
    return [token for token in range(engine.model.getVocabularySize()) if engine.model.isEogToken(token)]


async def test_classify_scores_whole_labels_with_their_end(any_tiny):
    labels, text = ["x", "xy", "xyz", "q", "zz", "1", "y1"], bytes(PROMPT).decode()
    prompt = (await any_tiny.render(text)).tokens
    expected = {}
    for label in labels:
        tokens = any_tiny.model.tokenize(label).tolist()
        rows = [await logprobs_after(any_tiny, prompt + tokens[:at]) for at in range(len(tokens) + 1)]
        ending = np.logaddexp.reduce(rows[-1][ends_of(any_tiny)])
        expected[label] = sum(row[token] for row, token in zip(rows, tokens, strict=False)) + ending
    total = np.logaddexp.reduce(list(expected.values()))
    found = await any_tiny.classify(text, labels)
    assert list(found) == sorted(labels, key=expected.get, reverse=True)
    assert {label: math.log(p) for label, p in found.items()} == pytest.approx(
        {label: logprob - total for label, logprob in expected.items()}, abs=0.02
    )
    assert sum(found.values()) == pytest.approx(1)


async def test_classify_and_n_read_the_prompt_once(any_tiny, monkeypatch):
    steps = spy_on_steps(any_tiny, monkeypatch)
    await any_tiny.classify("k" * 150, list("0123456789"))
    assert sum(size for step in steps for size in step.values()) <= 152 + 10 * 2
    steps.clear()
    await any_tiny.complete(PROMPT, n=7, max_tokens=1)
    assert sum(size for step in steps for size in step.values()) == len(PROMPT)


async def test_greedy_choices_are_compared_whole(tiny):
    row = await logprobs_after(tiny, PROMPT)
    first, second = sorted("xyzq", key=lambda letter: -row[ord(letter)])[:2]
    choices = [first + "#%&", second]
    assert sum((await tiny.score(PROMPT, choices[0])).logprobs) < row[ord(second)]
    stream = tiny.complete(PROMPT, choices=choices, **GREEDY)
    assert [text async for text in stream] == [second] and stream.result.value == second


async def test_a_long_choice_does_not_win_by_its_first_token(smol):
    choices = ["The Moon is made of purple cheese", "Paris"]
    result = await smol.chat("What is the capital of France?", choices=choices, n=10)
    assert [each.value for each in result.candidates] == ["Paris"] * 10
    assert result.usage.completion_tokens == 10 * len(result.tokens)


async def test_choices_come_as_often_as_classify_finds_them_likely(any_tiny):
    choices, size = ["xa", "xb", "xc", "yz", "qq"], 256
    chances = await any_tiny.classify("Pick", choices)
    result = await any_tiny.chat("Pick", choices=choices, n=size, seed=1)
    for choice, chance in chances.items():
        share = sum(each.value == choice for each in result.candidates) / size
        assert abs(share - chance) <= 4 * math.sqrt(chance * (1 - chance) / size) + 1 / size
    stream = any_tiny.chat("Pick", choices=choices, logprobs=True, **GREEDY)
    assert "".join([text async for text in stream]) == next(iter(chances))
    expected = await any_tiny.score((await any_tiny.render("Pick")).tokens, stream.result.tokens)
    assert stream.result.logprobs == pytest.approx(expected.logprobs, abs=0.02)


@pytest.mark.parametrize("options", [{}, {"logprobs": True}, {"reasoning": False}, {"tools": TOOLS}], ids=str)
@pytest.mark.parametrize("chain", ["\n<think>abc</think>\n\n7", "\n7"], ids=["thinks", "answers"])
def test_choices_are_weighed_whole_where_the_model_may_reason(tmp_path, chain, options):
    """It would begin with a 7, and then never go on as that choice does."""
    with speaking(write_chain_model(tmp_path / "m.gguf", chain), "Qwen-Qwen3-0.6B") as engine:
        stream = engine.chat("Hi", choices=["7 wonders of old", "1"], stream=True, max_tokens=40, **options)
        assert ("".join(stream), stream.result.value) == ("1", "1")
        assert ("abc" in stream.result.reasoning) == ("abc" in chain and "reasoning" not in options)
        assert len(stream.result.logprobs or stream.result.tokens) == len(stream.result.tokens)


async def test_openais_penalties_count_the_whole_answer_and_not_the_prompt(tiny):
    async def tokens(prompt, bias, size, **options):
        return (await tiny.complete(prompt, logit_bias=bias, max_tokens=size, **options, **GREEDY)).tokens

    for penalty in {"presence_penalty": 50}, {"frequency_penalty": 50, "repeat_penalty": 1.01}:
        assert sorted(await tokens([1], dict.fromkeys(range(100), 100), 100, **penalty)) == [*range(100)]
        assert await tokens([7] * 3, {7: 30}, 1, **penalty) == [7]
        assert await tokens([7] * 3, {7: 30}, 1, penalty_window=2, **penalty) != [7]
    assert (await tokens([1], {7: 100}, 4, frequency_penalty=60, n=2)).count(7) == 2


async def test_a_search_is_fair_to_a_choice_that_begins_another_and_finds_distinct_texts(smol):
    for options in GREEDY, {"beams": 3}:
        found = await smol.chat(
            "What is the capital of France?", choices=["Paris", "Paris, Texas", "Rome"], **options
        )
        assert found.value == "Paris"
    found = await smol.complete("The capital of France is", beams=4, stop=[".", ","], max_tokens=6)
    assert len({each.text for each in found.candidates}) == 4


async def test_a_trained_model_classifies(smol):
    found = await smol.classify("What is the capital of France? Answer in one word.", ["Rome", "Paris", "P"])
    assert next(iter(found)) == "Paris" and found["Paris"] > 0.9


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        ([], "at least one"),
        ("ab", "a list"),
        (["a", ""], "none empty"),
        (["a", "b", "a"], "'a' is there twice"),
    ],
)
async def test_labels_that_make_no_sense(tiny, labels, reason):
    with pytest.raises(ValueError, match=reason):
        await tiny.classify("Hi", labels)


async def test_samples_repeat_with_a_seed_and_the_first_is_the_lone_one(any_tiny):
    options = {"max_tokens": 6, "temperature": 1.5, "ignore_eos": True, "repeat_penalty": 1.3}
    first, again, other = [await any_tiny.complete(PROMPT, n=5, seed=seed, **options) for seed in (1, 1, 2)]
    texts = [each.tokens for each in first.candidates]
    assert texts == [each.tokens for each in again.candidates]
    assert len({tuple(each.tokens) for each in first.candidates + other.candidates}) == 10
    assert first.tokens == texts[0] == (await any_tiny.complete(PROMPT, seed=1, **options)).tokens
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(PROMPT), 30)


async def test_samples_follow_the_distribution(tiny):
    result = await tiny.complete(
        PROMPT, n=256, seed=0, max_tokens=1, temperature=1, top_k=3, top_p=1, min_p=0
    )
    row = await logprobs_after(tiny, PROMPT)
    best = np.argsort(-row)[:3]
    counts = [sum(each.tokens == [token] for each in result.candidates) for token in best]
    expected = 256 * np.exp(row[best] - np.logaddexp.reduce(row[best]))
    assert sum(counts) == 256 and ((counts - expected) ** 2 / expected).sum() < 13.8  # chi-squared at 0.001


async def test_each_sample_has_its_own_constraint_and_events(tiny):
    stream = tiny.complete(
        "a", n=6, seed=3, schema={"type": "array", "items": {"enum": [1, 2]}, "maxItems": 4}
    )
    pieces = [event async for event in stream.events() if isinstance(event, TextDelta)]
    for index, each in enumerate(stream.result.candidates):
        assert "".join(piece.text for piece in pieces if piece.candidate == index) == each.text
        assert set(each.value) <= {1, 2}
    assert "".join([text async for text in stream]) == stream.result.text
    assert len((await tiny.complete("a", n=3, max_tokens=0)).candidates) == 3


async def test_wide_beams_find_what_exhaustive_search_does(any_tiny):
    letters = [int(any_tiny.model.tokenize(letter)[0]) for letter in "xyz"]
    others = set(range(any_tiny.model.getVocabularySize())) - set(letters)
    scores = {}
    for tokens in itertools.product(letters, repeat=3):
        scores[tokens] = sum((await any_tiny.score(PROMPT, tokens)).logprobs)
    expected = sorted(scores, key=scores.get, reverse=True)[:9]
    bans = dict.fromkeys(others, NEVER)
    for options in {"max_tokens": 3}, {"regex": "[xyz]{3}"}, {"grammar": "root ::= [xyz]{3}"}:
        result = await any_tiny.complete(PROMPT, beams=9, logit_bias=bans, logprobs=True, **options)
        assert [tuple(each.tokens) for each in result.candidates] == expected
        assert sum(result.logprobs) == pytest.approx(scores[expected[0]], abs=0.02)


async def test_narrow_beams_agree_with_a_plain_beam_search(any_tiny):
    ends, beams = ends_of(any_tiny), [(0.0, [])]
    for _ in range(5):
        steps = []
        for score, tokens in beams:
            row = await logprobs_after(any_tiny, PROMPT + tokens)
            row[ends] = NEVER
            steps += [(score + row[token], [*tokens, int(token)]) for token in np.argsort(-row)[:3]]
        beams = sorted(steps, reverse=True)[:3]
    result = await any_tiny.complete(PROMPT, beams=3, max_tokens=5, ignore_eos=True)
    assert [each.tokens for each in result.candidates] == [tokens for _, tokens in beams]


async def test_the_end_counts_where_the_model_may_choose_it(tiny):
    x = ord("x")
    scores = {
        size: sum((await tiny.score(PROMPT, [x] * size + [END] * (size < 3))).logprobs) for size in (1, 2, 3)
    }
    bans = dict.fromkeys(set(range(tiny.model.getVocabularySize())) - {x, END}, NEVER)
    result = await tiny.complete(PROMPT, beams=3, regex="x{1,3}", logit_bias=bans)
    assert [len(each.text) for each in result.candidates] == sorted(scores, key=scores.get, reverse=True)


async def test_one_beam_is_greedy_and_four_are_no_less_likely(smol):
    options = {"max_tokens": 12, "logprobs": True, "stop": "."}
    greedy = await smol.complete("The sea is", **options, **GREEDY)
    assert (await smol.complete("The sea is", beams=1, **options)).tokens == greedy.tokens
    found = await smol.complete("The sea is", beams=4, n=2, **options)
    assert len(found.candidates) == 2 and sum(found.logprobs) >= sum(greedy.logprobs) - 0.01


async def test_a_round_of_beams_is_one_batch_of_single_tokens(tiny, monkeypatch):
    steps = spy_on_steps(tiny, monkeypatch)
    await tiny.complete(PROMPT, beams=4, max_tokens=20, ignore_eos=True)
    assert [list(step.values()) for step in steps] == [[len(PROMPT)]] + [[1] * 4] * 19


async def test_beams_in_an_encoder_decoder_and_under_a_schema(smol, transformers_results):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}
    result = await smol.chat("Give the number two as JSON.", schema=schema, beams=3)
    assert result.value in [{"n": 1}, {"n": 2}, {"n": 3}] and result.finish_reason == "stop"
    with SyncEngine("hf:" + transformers_results["encoder_decoder"]["model"]) as t5:
        prompt = "translate English to German: Good morning"
        found, greedy = t5.complete(prompt, beams=3, logprobs=True), t5.complete(prompt, **GREEDY)
        assert found.logprobs == pytest.approx(t5.score(prompt, found.tokens).logprobs, abs=0.02)
        assert greedy.text in [each.text for each in found.candidates]


async def test_combinations_that_make_no_sense(tiny, tiny_path):
    with pytest.raises(ValueError, match="beams cannot stream"):
        aiter(tiny.complete("a", beams=2))
    with SyncEngine(tiny_path) as blocking, pytest.raises(ValueError, match="beams cannot stream"):
        blocking.complete("a", beams=2, stream=True)
    for options, reason in [
        ({"beams": 2, "temperature": 1}, "takes no temperature"),
        ({"beams": 2, "n": 3}, "at most 2 candidates"),
        ({"n": 0}, "n must be between 1"),
        ({"beams": 10**6}, "beams must be between 1"),
    ]:
        with pytest.raises(ValueError, match=reason):
            tiny.complete("a", **options)
    with pytest.raises(GrammarError, match="no token can come next"):
        await tiny.complete("a", beams=2, regex="xx", logit_bias={ord("x"): NEVER})


async def test_a_cancel_frees_every_branch(tiny):
    for options in {"n": 9}, {"beams": 9}:
        stream = tiny.complete(PROMPT, ignore_eos=True, **options)
        async for event in stream.events():
            if event.done == event.total:
                break
        await tiny.complete("a", n=4, max_tokens=1)
        assert not tiny._loaded.runner._calls()


async def test_top_logprobs_agree_with_score(any_tiny):
    result = await any_tiny.complete(PROMPT, top_logprobs=4, max_tokens=20, seed=1, ignore_eos=True)
    assert result.logprobs == pytest.approx((await any_tiny.score(PROMPT, result.tokens)).logprobs, abs=0.01)
    for at in 0, 19:
        row = await logprobs_after(any_tiny, PROMPT + result.tokens[:at])
        assert list(result.top_logprobs[at]) == np.argsort(-row)[:4].tolist()
        assert list(result.top_logprobs[at].values()) == pytest.approx(np.sort(row)[:-5:-1], abs=0.01)
    assert len(result.top_logprobs) == 20
    assert (await any_tiny.complete(PROMPT, logprobs=True, max_tokens=2)).top_logprobs is None


async def test_a_processor_sees_the_tokens_and_changes_the_row(tiny):
    seen = []

    def count_up(tokens, logits):
        seen.append((tokens, logits.dtype))
        logits[tokens[-1] + 1] += 1000

    result = await tiny.complete([65], logits_processor=count_up, max_tokens=3, logprobs=True)
    assert result.text == "BCD"
    assert seen == [([65], np.float32), ([65, 66], np.float32), ([65, 66, 67], np.float32)]
    assert result.logprobs == pytest.approx((await tiny.score([65], result.tokens)).logprobs, abs=0.01)
    assert (await tiny.complete([65], logits_processor=count_up, max_tokens=3, beams=2)).text == "BCD"
    returning = await tiny.complete([65], logits_processor=lambda _, row: list(-row), max_tokens=1, **GREEDY)
    assert returning.tokens == [np.argmin(await logprobs_after(tiny, [65]))]


@pytest.mark.parametrize("error", [KeyError, SystemExit, StopIteration, asyncio.CancelledError])
async def test_a_processor_that_raises_ends_its_request_alone(tiny, error):
    def fail(tokens, logits):
        if len(tokens) > 3:
            raise error

    options = {"max_tokens": 30, "ignore_eos": True, **GREEDY}
    alone = await tiny.complete(PROMPT, **options)
    failed, beside = await asyncio.gather(
        tiny.complete([65], logits_processor=fail, n=2, **options),
        tiny.complete(PROMPT, **options),
        return_exceptions=True,
    )
    assert isinstance(failed, error) or isinstance(failed.__cause__, error)
    assert beside.tokens == alone.tokens


def test_a_processor_cannot_deadlock_its_engine(tiny_path):
    with SyncEngine(tiny_path) as engine, pytest.raises(RuntimeError, match="its own Engine"):
        engine.complete("a", logits_processor=lambda *_: engine.complete("b"))


async def test_a_result_keeps_its_value_and_candidates_when_it_is_replaced_or_pickled(tiny):
    result = await tiny.complete("a", schema={"enum": [[1], [2]]}, n=2)
    for other in dataclasses.replace(result), pickle.loads(pickle.dumps(result)):
        assert other.value == result.value and other.value in ([1], [2]) and len(other.candidates) == 2
    assert not any(name.startswith("_") for name in dataclasses.asdict(result))
    with pytest.raises(GrammarError, match="cut the output short"):
        _ = dataclasses.replace(await tiny.complete("a", schema={"const": [1, 2]}, max_tokens=2)).value


async def test_a_score_lists_the_likeliest_tokens_as_a_generation_does(any_tiny):
    reply = await any_tiny.complete(PROMPT, max_tokens=40, ignore_eos=True, seed=1, top_logprobs=3)
    score = await any_tiny.score(PROMPT, reply.tokens, top_logprobs=3)
    for found, expected in zip(score.top_logprobs, reply.top_logprobs, strict=True):
        assert list(found.values()) == pytest.approx(list(expected.values()), abs=0.02)
    for token, logprob, top in zip(score.tokens, score.logprobs, score.top_logprobs, strict=True):
        assert top[token] == logprob if token in top else logprob <= min(top.values())
    assert (await any_tiny.score(PROMPT, reply.tokens)).top_logprobs is None
