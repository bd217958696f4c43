"""Where some families of models need the Engine to do something of their own."""

import numpy as np
import pytest
from engines import GREEDY, spy_on_steps, wait_until_idle
from models.vocabularies import write_llama_2
from tiny_phi import write_phi
from tiny_swa import END, WINDOW

from llamaaddon import AddonContext, AddonModel, Engine, SyncEngine
from llamaaddon.models import convert_model

SHARED = [index * 7 % 256 for index in range(10 * WINDOW)]
OPTIONS = {"max_tokens": 4, "logprobs": True, "ignore_eos": True, **GREEDY}
GAP = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


async def alone(path, prompt):
    async with Engine(path, sequences=1, context_size=2048) as engine:
        return pytest.approx((await engine.complete(prompt, **OPTIONS)).logprobs, abs=0.01)


async def test_a_sliding_window_resumes_where_prompts_have_parted_and_keeps_the_source(swa_path):
    async with Engine(swa_path, sequences=2, context_size=2048) as engine:
        first = await engine.complete(one := SHARED + [1] * 3 * WINDOW, **OPTIONS)
        await engine.complete(SHARED + [3] * 3 * WINDOW, **OPTIONS)
        third = await engine.complete(other := SHARED + [2] * 3 * WINDOW, **OPTIONS)
        assert (third.usage.cached_tokens, third.logprobs) == (len(SHARED), await alone(swa_path, other))
        later = await engine.complete(longer := [*one, *first.tokens, 5], **OPTIONS)
        assert later.usage.cached_tokens >= len(one) and later.logprobs == await alone(swa_path, longer)


async def test_a_window_whose_cells_are_overwritten_gets_a_checkpoint(swa_path):
    async with Engine(swa_path, sequences=2, context_size=2048) as engine:
        prompts = [SHARED + [ending] * 1500 for ending in (1, 2, 3)]
        results = [await engine.complete(prompt, **OPTIONS) for prompt in prompts]
    assert [result.usage.cached_tokens for result in results] == [0, 0, len(SHARED)]
    assert results[2].logprobs == await alone(swa_path, prompts[2])


async def test_short_requests_get_short_rope_factors_at_any_number_of_sequences(tmp_path):
    path, expected = write_phi(tmp_path / "phi.gguf"), {}
    async with AddonModel(path) as model:
        for size in 256, 512:
            async with AddonContext(model, contextSize=size) as context:
                context.initBatch(len(SHARED))
                context.addToBatch(0, 0, SHARED, [len(SHARED) - 1])
                await context.decodeBatch()
                expected[size] = context.getLogits() - np.logaddexp.reduce(context.getLogits())
    assert abs(expected[256] - expected[512]).max() > 0.1
    for size, sequences in (256, 1), (256, 4), (512, 4):
        async with Engine(path, context_size=size, sequences=sequences) as engine:
            result = await engine.complete(SHARED, max_tokens=1, n=2, top_logprobs=258, ignore_eos=True)
        for [found] in (each.top_logprobs for each in result.candidates):
            assert [found[token] for token in range(258)] == pytest.approx(expected[size], abs=0.01)


async def test_tokens_that_the_model_suppresses_are_never_chosen(tmp_path):
    async with Engine(write_phi(tmp_path / "phi.gguf", suppressed=[65, 66])) as engine:
        biases = {65: 100, 66: 100, 67: 50}
        for options in {}, {"beams": 2}:
            assert (await engine.complete("a", logit_bias=biases, max_tokens=3, **options)).text == "CCC"


async def test_a_suffix_makes_a_prompt_of_the_models_own_tokens(tmp_path, tiny):
    prompts = []
    async with Engine(write_phi(tmp_path / "phi.gguf", GAP)) as engine:
        for suffix in f"b{GAP[2]}", "":
            await engine.complete(
                "a<end>",
                suffix=suffix,
                max_tokens=1,
                logits_processor=lambda tokens, _: prompts.append(tokens),
            )
    before, after, gap = range(END + 1, END + 4)
    assert prompts == [
        [before, *b"a<end>", after, *b"b<|fim_middle|>", gap],
        [before, *b"a<end>", after, gap],
    ]
    with pytest.raises(ValueError, match="fill-in-the-middle tokens"):
        tiny.complete("a", suffix="b")


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """With Llama 2's vocabulary, whose merges can arrive at `<s>`, and Code Llama's tokens for a gap."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    path = convert_model(write_llama_2(folder / "m"), folder / "m.gguf", "f32")
    data, length = path.read_bytes(), (5).to_bytes(8, "little")
    for piece, marker in (b"ffect", b"<PRE>"), (b"ublic", b"<SUF>"), (b"ystem", b"<MID>"):
        data = data.replace(length + piece, length + marker)
    path.write_bytes(data)
    with SyncEngine(path, threads=1, gpu_layers=0) as engine:
        yield engine


def test_a_continuation_is_scored_with_no_space_added(sentencepiece):
    model = sentencepiece.model
    for context in "Hel", [1, *model.tokenize("Hel")]:
        assert b"".join(map(model.getTokenBytes, sentencepiece.score(context, "lo").tokens)) == b"lo"
    for context, rest in ("Hello", " world"), ("Hello ", "world"), ("Hel", "lo\n  you"):
        assert b"".join(map(model.getTokenBytes, sentencepiece.score(context, rest).tokens)) == rest.encode()


def test_without_parse_special_a_prompt_stays_text(sentencepiece):
    text, prompts, model = "a<s>b</s>\r\n", [], sentencepiece.model
    for special in True, False:
        options = {"max_tokens": 1, "logits_processor": lambda tokens, _: prompts.append(tokens)}
        sentencepiece.complete(text, parse_special=special, **options)
    assert (prompts[0].count(1), prompts[0].count(2)) == (2, 1)
    assert model.detokenize(prompts[1][1:]) == text
    score = sentencepiece.score(text, text, parse_special=False)
    assert score.usage.prompt_tokens == len(prompts[1])
    assert b"".join(map(model.getTokenBytes, score.tokens)) == text.encode()


def test_both_sides_of_a_gap_stay_text(sentencepiece):
    text, prompts, model = "a<s>b</s>\r\n", [], sentencepiece.model
    sentencepiece.complete(
        text, suffix=text, max_tokens=1, logits_processor=lambda ids, _: prompts.append(ids)
    )
    assert {1, 2}.isdisjoint(prompts[0][1:])
    assert model.detokenize(prompts[0][1:], True).count(text) == 2


async def test_a_recurrent_model_resumes_before_a_generation_prompt_that_the_history_lacks(
    rwkv_path, monkeypatch
):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant](thinking){% endif %}"
    )
    messages = [{"role": "user", "content": "Hello there. " * 10}]
    async with Engine(rwkv_path, chat_template=template, context_size=512) as engine:
        history = len(
            (await engine.render(messages, template_variables={"add_generation_prompt": False})).tokens
        )
        await engine.chat(messages, max_tokens=3)
        wait_until_idle(engine)
        messages += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Again"}]
        steps = spy_on_steps(engine, monkeypatch)
        usage = (await engine.chat(messages, max_tokens=1)).usage
    assert usage.cached_tokens >= history
    assert sum(size for step in steps for size in step.values()) == usage.prompt_tokens - usage.cached_tokens
