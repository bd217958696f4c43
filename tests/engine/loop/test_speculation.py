"""Drafts save steps, never change the output, and back off when they miss."""

import asyncio
import re

import pytest
from engines import GREEDY, spy_on_steps

from llamaaddon import Engine, setLogger
from llamaaddon.engine._loop.speculation import NgramDrafter, Speculator

PASSAGE = "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote down every ship. "
TINY = {"threads": 1, "kv_type": "f32", "context_size": 512}


async def test_quoting_takes_far_fewer_steps_and_gives_the_same_text(smol, f16_path, monkeypatch):
    prompt, options = PASSAGE * 2 + "The lighthouse", {"max_tokens": 18, "logprobs": True, **GREEDY}
    expected = await smol.complete(prompt, **options)
    async with Engine(f16_path, speculate=True, sequences=1, context_size=256) as engine:
        steps = spy_on_steps(engine, monkeypatch)
        result = await engine.complete(prompt, **options)
        assert len(steps) <= 9
        assert result.tokens == expected.tokens
        assert result.logprobs == pytest.approx(expected.logprobs, abs=0.02)
        assert (await engine.complete(prompt, stop="wick", **GREEDY)).text == expected.text.split("wick")[0]
        assert (await engine.complete(prompt + expected.text, max_tokens=3, **GREEDY)).text == (
            await smol.complete(prompt + expected.text, max_tokens=3, **GREEDY)
        ).text


@pytest.mark.parametrize("kind", ["speculate", "draft"])
@pytest.mark.parametrize("model", ["tiny_path", "swa_path"])
def test_seeded_samples_are_the_same_with_and_without_drafts(request, model, kind, monkeypatch):

    path = request.getfixturevalue(model)
    options = {"max_tokens": 100, "temperature": 0.3, "logit_bias": {65: 9, 66: 9}, "ignore_eos": True}

    async def samples(**speculation):
        async with Engine(path, **TINY, **speculation) as engine:
            steps = spy_on_steps(engine, monkeypatch)
            found = [await engine.complete("AB" * 50, seed=seed, **options) for seed in range(3)]
            found.append(await engine.complete("a", max_tokens=100, ignore_eos=True, **GREEDY))
            found.append(await engine.complete("a", grammar='root ::= "xyz"{20}', **GREEDY))
            return [result.tokens for result in found], len(steps)

    monkeypatch.setattr("llamaaddon.engine._loop.decoding._MOST_STEPS_AT_ONCE", 1)  # so that each is counted
    plain, plain_steps = asyncio.run(samples())
    drafted, steps = asyncio.run(samples(**{kind: True if kind == "speculate" else path}))
    assert drafted == plain
    assert steps < plain_steps - 20


def test_drafting_backs_off_on_misses_and_returns_on_hits():
    speculator, tokens = Speculator(NgramDrafter()), [1, 2, 3, 4] * 50

    def wasted_or_used(hit):
        drafted = 0
        for _ in range(200):
            if draft := speculator.draft(tokens, 100):
                speculator.observe(len(draft), len(draft) * hit)
            drafted += len(draft)
        return drafted

    assert wasted_or_used(hit=False) < 25
    assert wasted_or_used(hit=True) > 500


async def test_an_unsuitable_model_or_draft_is_refused(f16_path, tiny_path, rwkv_path):
    with pytest.raises(ValueError, match="draft model does not match"):
        await Engine(f16_path, draft=tiny_path, context_size=256).open()
    with pytest.raises(ValueError, match="recurrent"):
        await Engine(rwkv_path, speculate=True).open()


async def test_a_draft_model_is_left_in_its_mapping_too(q8_path):
    log = []
    setLogger(lambda _, text: log.append(text))
    try:
        async with Engine(q8_path, draft=q8_path, mmap=True, gpu_layers=0, context_size=64):
            buffers = re.findall(r"(\S+) model buffer size", "".join(log))
    finally:
        setLogger(None)
    assert buffers == ["CPU_Mapped"] * 2
