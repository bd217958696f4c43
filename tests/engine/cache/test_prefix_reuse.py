"""What is reused from earlier requests, and that reuse never changes an answer."""

import asyncio
import random

import pytest
from engines import GREEDY, spy_on_steps

from llamaaddon import Engine

SYSTEM = {"role": "system", "content": "Be brief and kind. " * 10}
SHORT = {"max_tokens": 4, "ignore_eos": True, "logprobs": True, **GREEDY}


def user(text):
    return {"role": "user", "content": text}


async def test_interleaved_conversations_each_evaluate_only_their_new_turn(tiny):
    chats = [[SYSTEM, user(opening)] for opening in ("first of two", "quite another")]
    firsts = [await tiny.chat(chat, **SHORT) for chat in chats]
    assert firsts[0].usage.cached_tokens == 0
    assert firsts[1].usage.cached_tokens > len(SYSTEM["content"])
    for chat, first in zip(chats, firsts, strict=True):
        second = await tiny.chat([*chat, {"role": "ai", "content": "ok"}, user("more")], **SHORT)
        assert second.usage.cached_tokens >= first.usage.prompt_tokens


async def test_a_system_prompt_that_arrives_four_times_at_once_is_evaluated_once(tiny, monkeypatch):
    steps = spy_on_steps(tiny, monkeypatch)
    results = await asyncio.gather(*(tiny.chat([SYSTEM, user(text)], **SHORT) for text in "wxyz"))
    assert sum(sum(step.values()) for step in steps) < results[0].usage.prompt_tokens + 60


def test_edited_and_extended_histories_give_the_answers_of_a_cold_start(each_path):
    path, choose = each_path, random.Random(0)

    def some(count):
        return [choose.randrange(40, 120) for _ in range(count)]

    async def check():
        prompts, reused = [some(1300)], 0
        for keep in (1300, 1298, 100, 1300, 600, 1302, 3, 1290):
            prompts.append(choose.choice(prompts[:2])[:keep] + some(choose.randrange(1, 9)))
        options = {"context_size": 1400, "threads": 1, "kv_type": "f32"}
        async with Engine(path, sequences=2, **options) as warm:
            answers = [await warm.complete(prompt, **SHORT) for prompt in prompts[:3]]
            answers += await asyncio.gather(*(warm.complete(prompt, **SHORT) for prompt in prompts[3:]))
        for prompt, answer in zip(prompts, answers, strict=True):
            async with Engine(path, sequences=1, **options) as cold:
                assert answer.logprobs == pytest.approx(
                    (await cold.complete(prompt, **SHORT)).logprobs, abs=5e-3
                )
            reused += answer.usage.cached_tokens
        assert reused > 2500

    asyncio.run(check())


async def test_a_recurrent_model_resumes_a_retry_a_next_turn_and_an_edit_from_checkpoints(rwkv_path):
    opening = [user("Tell me about the long history of the sea. " * 5)]
    reply = {"role": "assistant", "content": "It is old."}
    async with Engine(rwkv_path, sequences=1, threads=1) as engine:
        first = await engine.chat(opening, **SHORT)
        retry = await engine.chat(opening, **SHORT)
        assert retry.usage.cached_tokens == first.usage.prompt_tokens
        assert retry.logprobs == first.logprobs
        for question in ("How old?", "An edited question?"):
            turn = await engine.chat([*opening, reply, user(question)], **SHORT)
            assert turn.usage.cached_tokens >= first.usage.prompt_tokens - 1


async def test_streams_are_untouched_by_their_neighbours_and_by_cancels(each_path):
    options = {**SHORT, "max_tokens": 15}
    async with Engine(each_path, threads=1, context_size=4096) as engine:
        alone = [(await engine.complete(prompt, **options)).tokens for prompt in ("one", "two words")]
        for delay in (0, 0.002, 0.01):
            doomed = asyncio.create_task(engine.complete("many words " * 300, ignore_eos=True))
            await asyncio.sleep(delay)
            asyncio.get_running_loop().call_later(delay, doomed.cancel)
            together = await asyncio.gather(*(engine.complete(p, **options) for p in ("one", "two words")))
            assert [result.tokens for result in together] == alone
