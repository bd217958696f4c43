"""Drafts save steps, never change the output, and are made only where they pay."""

import asyncio
import random
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import shapes
from chains import dictating, speaking
from engines import GREEDY, opened, spy_on_steps
from format_support import TOOLS
from models import tiny_llama

from llamaaddon import Engine, setLogger
from llamaaddon._core.context import Context, Sampler
from llamaaddon.engine._cache.index import Query
from llamaaddon.engine._drafts.costs import Rounds
from llamaaddon.engine._drafts.drafter import Stream
from llamaaddon.engine._drafts.lookup import Lookup
from llamaaddon.engine._drafts.model import DraftModel
from llamaaddon.engine._drafts.rollback import Rollback
from llamaaddon.engine._drafts.speculator import FULL_STEP, Speculation, Speculator
from llamaaddon.engine._requests import Span
from llamaaddon.models import convert_model

PASSAGE = "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote down every ship. "
TINY = {"threads": 1, "kv_type": "f32", "context_size": 512}
MOSTLY_A_AND_B = {"temperature": 0.3, "logit_bias": {65: 9, 66: 9}}


@pytest.fixture(autouse=True)
def _each_step_counted(monkeypatch):
    monkeypatch.setattr("llamaaddon.engine._loop.decoding._MOST_STEPS_AT_ONCE", 1)


async def test_by_default_quoting_takes_few_steps_and_our_kernels_give_the_same_logits(q8_path, monkeypatch):
    """The answer crosses the 256th cell, where attention begins a second part."""
    prompt, options = (
        PASSAGE * 11 + "The lighthouse",
        {"max_tokens": 50, "logprobs": True, "seed": 1, **GREEDY},
    )
    async with Engine(q8_path, speculate=False, sequences=1, context_size=512, gpu_layers=0) as engine:
        plain_steps = spy_on_steps(engine, monkeypatch)
        expected = await engine.complete(prompt, **options)
    assert expected.usage.prompt_tokens < 256 < expected.usage.prompt_tokens + 50 and len(plain_steps) == 50
    async with Engine(q8_path, sequences=1, context_size=512, gpu_layers=0) as engine:
        steps = spy_on_steps(engine, monkeypatch)
        result = await engine.complete(prompt, **options)
        assert len(steps) <= 12 and result.tokens == expected.tokens
        tolerance = 0.1 if engine.model.getKernels() == "llama.cpp" else 0
        assert result.logprobs == pytest.approx(expected.logprobs, rel=0, abs=tolerance)
        assert (await engine.complete(prompt, stop="wick", **GREEDY)).text == expected.text.split("wick")[0]
        following = await engine.complete(prompt + expected.text, max_tokens=3, **GREEDY)
        assert (PASSAGE * 20).startswith(prompt + expected.text + following.text)


def _favour_a(tokens, logits):
    logits[65] += 2 * (tokens[-1] == 66)


@pytest.mark.parametrize(
    "more",
    [
        {"ignore_eos": True},
        {"grammar": 'root ::= [AB]{90} "xyz"{3}'},
        {"regex": "([AB]{7}xyz){10}"},
        {"schema": {"type": "array", "items": {"enum": ["ABAB", "BABA", "AB"]}, "minItems": 15}},
        {"ignore_eos": True, "logits_processor": _favour_a},
        {"ignore_eos": True, "stop": ["AABBAABBAA", "BAC"], "repeat_penalty": 1.1, "top_logprobs": 2},
        {"ignore_eos": True, "n": 3},
    ],
    ids=lambda more: [*more][-1],
)
@pytest.mark.parametrize("model", ["tiny_path", "swa_path", "hybrid_path", "recurrent_path"])
def test_seeded_samples_are_the_same_with_and_without_drafts(request, model, more, monkeypatch):
    if "n" in more and model in (
        "hybrid_path",
        "recurrent_path",
    ):
        more = more | {"logit_bias": {65: 11.5, 66: 9}}  # they draft together, and only if all are sure
    _compare(request.getfixturevalue(model), MOSTLY_A_AND_B | more, {}, monkeypatch)


@pytest.mark.parametrize("temperature", [0, 0.1])
@pytest.mark.parametrize("model", ["tiny_path", "swa_path", "hybrid_path", "recurrent_path"])
def test_and_with_a_draft_model(request, model, temperature, monkeypatch):
    path = request.getfixturevalue(model)
    monkeypatch.setattr("llamaaddon.engine._drafts.predictor.Rounds", lambda _: Rounds(0.02))  # as if small
    _compare(path, {"temperature": temperature, "ignore_eos": True}, {"draft": path}, monkeypatch)


def _compare(path, options, drafting, monkeypatch):
    options = options | {"max_tokens": 100}

    async def samples(**speculation):
        async with Engine(path, **TINY, **speculation) as engine:
            steps = spy_on_steps(engine, monkeypatch)
            found = [await engine.complete("AB" * 50, seed=seed, **options) for seed in range(3)]
            return [one for result in found for one in result.candidates], len(steps)

    plain, plain_steps = asyncio.run(samples(speculate=False))
    drafted, steps = asyncio.run(samples(**drafting))
    assert [(one.tokens, one.text) for one in drafted] == [(one.tokens, one.text) for one in plain]
    for one, other in zip(drafted, plain, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=0.02)
    assert steps < plain_steps


@pytest.mark.parametrize("options", [{"seed": 1, "temperature": 0.1}, GREEDY], ids=["seeded", "greedy"])
def test_a_repeatable_request_takes_the_same_steps_whatever_came_before(tiny_path, monkeypatch, options):
    def batches(*earlier):
        with opened(tiny_path, sequences=1, **TINY) as engine:
            for prompt in earlier:
                asyncio.run(_complete(engine, prompt, temperature=0, logit_bias={67: 99}))
            sizes, evaluate = [], (runner := engine._loaded.runner)._evaluate

            def recording(branches, parts, **options):
                sizes.append(len(parts[0].inputs))
                return evaluate(branches, parts, **options)

            monkeypatch.setattr(runner, "_evaluate", recording)
            monkeypatch.setattr(runner._speculator.costs, "measured", lambda *_: 100)  # it would draft none
            asyncio.run(engine.complete("A" * 30, max_tokens=24, logit_bias={65: 99}, **options))
            return sizes

    assert batches("C" * 30) == (alone := batches()) and max(alone[1:]) > 1


def test_nor_does_a_slow_machine_split_the_tokens_that_a_miss_sends_again(hybrid_path, monkeypatch):
    def batches(chunk):
        with opened(hybrid_path, **TINY) as engine:
            scheduler, steps = engine._loaded.runner._scheduler, spy_on_steps(engine, monkeypatch)
            monkeypatch.setattr(scheduler, "observe", lambda *_: setattr(scheduler, "_chunk", chunk))
            prompt, regex = "abcdefghijklmnopqrstuvwxyz" * 3, "(abcdefghijklmnopqrstuvwxyz){2}abcdefghijk!abc"
            asyncio.run(engine.complete([*prompt.encode()], regex=regex, logprobs=True, seed=1))
            return [size for step in steps[1:] for size in step.values()]

    assert batches(8) == (whole := batches(512)) and max(whole) > 8


async def test_a_greedy_request_drafts_by_measured_costs_where_that_changes_no_logit(q8_path, monkeypatch):
    prompt, options = PASSAGE * 11 + "The lighthouse", {"max_tokens": 50, "logprobs": True, **GREEDY}
    found = []
    for cost in 0.05, 100:
        async with Engine(q8_path, context_size=512, gpu_layers=0) as engine:
            monkeypatch.setattr(engine._loaded.runner._speculator.costs, "measured", lambda *_, c=cost: c)
            found.append(((await engine.complete(prompt, **options)).logprobs, engine.stats().drafted_tokens))
            has_ours = engine.model.getKernels() != "llama.cpp"
    (cheap, many), (dear, few) = found
    assert cheap == dear and (many > few) == has_ours


async def test_the_same_greedy_request_gives_the_same_text_from_the_cache(q8_path):
    async with Engine(q8_path, context_size=512) as engine:
        options = {"max_tokens": 60, "logprobs": True, **GREEDY}
        first, second = [await engine.chat("Tell me a story about a cat.", **options) for _ in range(2)]
    assert (second.text, second.logprobs) == (first.text, first.logprobs)
    assert second.usage.cached_tokens == second.usage.prompt_tokens


async def _complete(engine, prompt, **options):
    return await engine.complete([*prompt.encode()], seed=1, max_tokens=24, **options)


@pytest.mark.parametrize("model", ["tiny_path", "swa_path", "hybrid_path", "recurrent_path"])
async def test_drafts_stop_at_a_full_context_and_survive_a_neighbours_cancel(request, model):
    path, options = request.getfixturevalue(model), {"seed": 2, "ignore_eos": True, **MOSTLY_A_AND_B}

    async def leave(engine):
        async for _ in engine.complete("A" * 20, **options):
            break

    async def answer(**speculation):
        async with Engine(path, **TINY | {"context_size": 128}, **speculation) as engine:
            return (await asyncio.gather(engine.complete("AB" * 20, **options), leave(engine)))[0]

    plain, drafted = await answer(speculate=False), await answer()
    assert (drafted.tokens, drafted.finish_reason) == (plain.tokens, plain.finish_reason)
    assert plain.usage.prompt_tokens + len(plain.tokens) >= 128


@pytest.mark.parametrize("source", ["prompt", "model"])
async def test_unseeded_streams_that_draft_together_follow_the_models_distribution(
    tiny_path, tmp_path, source, monkeypatch
):
    """The expected counts come from `score`, on an Engine that does not draft."""
    prompt, count, length = "AB" * 20 + "A", 600, 5
    options = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "regex": f"[AB]{{{length}}}"}
    chances = {"": 1.0}
    async with Engine(tiny_path, speculate=False, **TINY) as engine:
        for _ in range(length):
            longer = {}
            for text, chance in chances.items():
                scores = [
                    (await engine.score([*(prompt + text).encode()], [token])).logprobs[0] for token in b"AB"
                ]
                odds = np.exp(scores - np.logaddexp.reduce(scores))
                longer |= {text + "A": chance * odds[0], text + "B": chance * odds[1]}
            chances = longer
    draft = None
    if source == "model":  # another model, whose drafts are drawn at random, mostly among the two
        folder = tiny_llama.write_folder(tmp_path / "other", {"rope_theta": 3.0, "rms_norm_eps": 0.5})
        draft = convert_model(folder, tmp_path / "other.gguf", "f32")
        options["logit_bias"] = {65: 9, 66: 9}
        monkeypatch.setattr(Rounds, "measured", lambda *_: 0.02)
    async with Engine(tiny_path, sequences=3, draft=draft, **TINY) as engine:
        speculator, drafted = engine._loaded.runner._speculator, Counter()
        drafts = speculator.drafts

        def counting(*arguments, **settings):
            drafted[sum(map(bool, made := drafts(*arguments, **settings)))] += 1
            return made

        monkeypatch.setattr(speculator, "drafts", counting)
        monkeypatch.setattr("llamaaddon.engine._drafts.lookup._EXPECTED", (0.9,) * 4)  # so that it drafts
        monkeypatch.setattr(speculator.costs, "lacks_a_plain_step", lambda _: False)
        monkeypatch.setattr(speculator.costs, "measured", lambda *_: 0.05)
        results = await asyncio.gather(
            *(engine.complete([*prompt.encode()], **options) for _ in range(count))
        )
    assert drafted[2] + drafted[3] > count / 10
    seen = Counter(result.text for result in results)
    cells = [(seen[text], count * chance) for text, chance in chances.items() if count * chance >= 5]
    cells += [(count - sum(one for one, _ in cells), max(count - sum(one for _, one in cells), 1))]
    freedom = len(cells) - 1
    assert freedom >= 3
    assert sum((found - due) ** 2 / due for found, due in cells) < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("family", ["Qwen-Qwen3-0.6B", "microsoft-Phi-3.5-mini-instruct"])
def test_a_call_that_quotes_the_question_takes_fewer_steps_than_tokens(chain_path, family, monkeypatch):
    city = "Llanfairpwllgwyngyll on the island of Anglesey, beside the Menai Strait"
    call = f'{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}'
    written = f"<tool_call>\n{call}\n</tool_call>" if "Qwen" in family else f"[{call}]"
    with speaking(chain_path, family) as engine:
        steps = spy_on_steps(engine, monkeypatch)
        result = engine.chat(f"Rain in {city}?", tools=TOOLS, seed=0, **dictating(written))
    assert [call.arguments for call in result.tool_calls] == [{"city": city}]
    assert len(steps) < len(result.tokens) - len(city) / 2


def _stream(tokens):
    return Stream(Query(tokens, None, None), None, False, room=99)


def _speculator():
    return Speculator(Speculation(), Lookup(), Rollback(SimpleNamespace(snapshots=0), False))


def test_a_lookup_follows_the_longest_occurrence_and_stops_at_a_picture():
    def proposed(*tokens):
        (lookup := Lookup()).chances(stream := _stream(tokens), 4)
        return lookup.propose({stream: 4}, None)[stream]

    assert proposed(1, 2, 3, 7, 8, 9, 9, 5, 3, 6, 1, 2, 3) == [7, 8, 9, 9]
    assert proposed(1, 2, 1, 3, 4, 5, 6, 1) == [3, 4, 5, 6]
    assert proposed(1, 2, 1) == [2, 1, 2, 1]
    assert proposed(1, 2, Span("picture", 4, 4), 1) == [2]
    assert proposed(1, 2, 3) == proposed(1) == []


def _simulate(following, price, streams=1, steps=150, speculator=None):
    """Drafted tokens for each step, and the speed, where each costs `price` of a lone step."""
    speculator, running = speculator or _speculator(), [_stream([*range(50), 0]) for _ in range(streams)]
    texts, seconds, sizes = [stream.query.tokens for stream in running], 0, []
    for _ in range(steps):
        drafts = speculator.drafts(running, False, lambda _: True)
        sizes.append(extra := sum(map(len, drafts)))
        speculator.costs.observe(streams, extra, duration := 1 + price * (streams - 1 + extra))
        seconds += duration
        for text, draft in zip(texts, drafts, strict=True):
            for proposed in [*draft, None]:
                text.append(following(text))
                if text[-1] != proposed:
                    break
    plain = streams / (1 + price * (streams - 1))
    return sizes, sum(len(text) - 51 for text in texts) / seconds / plain


def test_drafts_follow_the_hit_rate_the_cost_and_the_room():
    def going_on(chance):
        draw = random.Random(0)
        return lambda text: (text[-1] + 1) % 50 if draw.random() < chance else draw.randrange(50)

    sizes, speed = _simulate(going_on(1), 0.1)
    assert sizes[-1] == 15 and speed > 5
    assert _simulate(going_on(0), 0.3)[1] > 0.98
    cheap, dear = (_simulate(going_on(0.7), price) for price in (0.05, 0.8))
    assert sum(cheap[0]) > 4 * sum(dear[0]) and cheap[1] > 1.5 and dear[1] > 0.95
    assert max(_simulate(going_on(1), 0.02, streams=8)[0]) == FULL_STEP - 8

    speculator = _speculator()
    sizes, speed = _simulate(going_on(1), 1.5, speculator=speculator)
    assert sum(sizes[50:]) == 0 and speed > 0.85  # sure drafts, which cost more than they save
    assert _simulate(going_on(1), 0.1, steps=300, speculator=speculator)[0].count(15) > 100


async def test_a_draft_model_with_other_tokens_is_refused(f16_path, tiny_path):
    with pytest.raises(ValueError, match="draft model does not match"):
        await Engine(f16_path, draft=tiny_path, context_size=256).open()


def test_rejection_sampling_keeps_the_distribution_and_accepts_all_that_it_can(tiny):
    ours, theirs = np.array([0.5, 0.3, 0.15, 0.05, 0]), np.array([0.1, 0.3, 0.4, 0, 0.2])
    rows = np.full((2, tiny.model.getVocabularySize()), -np.inf, np.float32)
    rows[:, :5] = np.log([ours + 1e-30, theirs + 1e-30]) * 0.7
    (sampler := Sampler(tiny.model)).applyConfig(temperature=0.7, topK=0, topP=1, minP=0, seed=1)
    pairs = np.array([(sampler.propose(rows[1], True)[0], sampler.sample(rows[0])) for _ in range(20000)])
    for drawn, chances in zip(pairs.T, (theirs, ours), strict=True):
        assert np.bincount(drawn, minlength=5) / len(drawn) == pytest.approx(chances, abs=0.012)
    assert np.mean(pairs[:, 0] == pairs[:, 1]) == pytest.approx(np.minimum(ours, theirs).sum(), abs=0.012)


async def test_a_draft_model_serves_several_streams_at_once(tiny_path, monkeypatch):
    async with Engine(tiny_path, draft=tiny_path, **TINY) as engine:
        speculator = engine._loaded.runner._speculator
        monkeypatch.setattr(speculator.costs, "measured", lambda *_: 0.02)
        monkeypatch.setattr(speculator._predictor.rounds, "measured", lambda *_: 0.02)
        steps = spy_on_steps(engine, monkeypatch)
        await asyncio.gather(*(engine.complete(text, max_tokens=90, ignore_eos=True) for text in "abc"))
        stats = engine.stats()
    # At a temperature, only rejection sampling accepts all that the model itself would draft.
    assert len(steps) < 45 and stats.accepted_tokens > 0.9 * stats.drafted_tokens


@pytest.mark.parametrize("trouble", ["its positions run out", "it fails"])
async def test_a_draft_models_trouble_costs_drafts_and_not_the_answer(tmp_path, trouble, monkeypatch, caplog):
    sizes = {"attn_qkv": (96, 32)} | dict.fromkeys(["attn_output", "ffn_up", "ffn_down"], (32, 32))
    sizes |= {"attn_norm": (32,), "ffn_norm": (32,)}
    facts = {"context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
    gpt2 = shapes.Shape(
        "gpt2",
        512,
        facts | {"attention.head_count": 1, "attention.layer_norm_epsilon": 1e-5},
        [sizes | {f"{name}.bias": size[:1] for name, size in sizes.items()}],
        others={"position_embd": (64, 32), "output_norm.bias": (32,)},
    )
    draft = shapes.write(gpt2, tmp_path / "draft.gguf", shapes.Type.F32)
    path = shapes.write(shapes.qwen35(512, 4, 64, 64, (2, 1), (2, 1)), tmp_path / "m.gguf", shapes.Type.F32)
    monkeypatch.setattr("llamaaddon.engine._drafts.predictor.Rounds", lambda _: Rounds(0.02))
    options = {"max_tokens": 60, "ignore_eos": True, "seed": 1, "temperature": 5, "top_k": 0}
    prompt = [*range(300, 340 if trouble == "it fails" else 362)]
    async with Engine(path, speculate=False, **TINY) as engine:
        expected = await engine.complete(prompt, **options)
    async with Engine(path, draft=draft, **TINY) as engine:
        engine._loaded.runner._speculator._predictor._context.set_aborted(trouble == "it fails")
        result = await engine.complete(prompt, **options)
    assert result.tokens == expected.tokens
    assert caplog.text.count("the draft model failed") == (trouble == "it fails")


def test_a_draft_model_makes_no_offer_for_a_text_that_it_has_no_room_for(tiny):
    (context := Context(tiny.model, contextSize=512, sequences=2, unifiedCache=True)).create()
    drafter = DraftModel(context, 2, tiny.model)
    streams = [Stream(Query([token] * 400, None, None), Sampler(tiny.model), False) for token in (65, 66)]
    for _ in range(10):
        drafts = drafter.propose({stream: 2 for stream in streams if drafter.chances(stream, 2)}, None)
    assert [*map(len, drafts.values())] == [2]


@pytest.mark.parametrize(
    ("second", "is_shared"),
    [({"user": "a"}, True), ({"user": "b"}, False), ({}, False), ({"user": "a", "cache_salt": "s"}, False)],
)
async def test_drafts_come_from_the_callers_other_conversations_alone(
    q8_path, second, is_shared, monkeypatch
):
    async with Engine(q8_path, context_size=512) as engine:
        monkeypatch.setattr(engine._loaded.runner._speculator.costs, "measured", lambda *_: 0.05)
        await engine.chat(PASSAGE, max_tokens=1, user="a")
        result = await engine.chat("Say it.", regex=re.escape(PASSAGE), logprobs=True, **second)
        assert result.text == PASSAGE and (engine.stats().accepted_tokens > 8) == is_shared


async def test_a_draft_model_is_left_in_its_mapping_too(q8_path):
    log = []
    setLogger(lambda _, text: log.append(text))
    try:
        async with Engine(q8_path, draft=q8_path, mmap=True, gpu_layers=0, context_size=64):
            buffers = re.findall(r"(\S+) model buffer size", "".join(log))
    finally:
        setLogger(None)
    assert buffers == ["CPU_Mapped"] * 2
