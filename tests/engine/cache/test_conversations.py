"""How little is read twice, who may share what, and what a cancel or a failure leaves."""

import asyncio
import queue
import random
import threading

import pytest
from engines import GREEDY, opened, spy_on_steps, wait_until_idle
from lora_files import write_lora

from llamaaddon import DecodeError, Engine, SyncEngine
from llamaaddon.engine._requests import common_length

CHATML = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
THINKING = CHATML.replace("<start>assistant\n", "<start>assistant\n(thinking)\n")
OPTIONS = {"threads": 1, "gpu_layers": 0, "chat_template": CHATML}
SHORT = {"max_tokens": 3, "ignore_eos": True, **GREEDY}


@pytest.fixture(params=["tiny_path", "hybrid_path", "swa_path", "recurrent_path"])
def path(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def say(role, size):
    return {"role": role, "content": "".join(random.choices("abcdefghijklmnop ", k=size))}


def users(count):
    system = say("system", 600)
    chats = [[system, say("user", random.randint(100, 400))] for _ in range(count)]
    for chat in chats + random.choices(chats, k=3 * count):
        yield chat
        chat += [say("assistant", 40), say("user", random.randint(20, 80))]


def agent(asides):
    chat = [say("system", 1500), say("user", 100)]
    for _ in range(8):
        yield chat
        chat += [say("assistant", 30), say("user", 150)]
        yield from ([say("system", 60), say("user", 60)] for _ in range(random.randint(0, asides)))


def edits(count):
    chat = [say("system", 900), say("user", 80)]
    for _ in range(10):
        yield chat
        chat += [say("assistant", 30), say("user", 170)]
    for index in random.sample(range(3, len(chat), 2), count):
        chat[index] = say("user", 5)
        yield chat
    yield [chat[0], say("user", 80)]


@pytest.mark.parametrize(("work", "size", "most"), [(users, 40, 1.05), (agent, 12, 1.05), (edits, 4, 1.15)])
def test_few_tokens_are_read_twice(path, work, size, most):
    random.seed(size)
    seen, evaluated, fewest = [], 0, 0
    with SyncEngine(path, **OPTIONS) as engine:
        for chat in work(size):
            tokens, usage = engine.render(chat).tokens, engine.chat(chat, seed=0, **SHORT).usage
            fewest += len(tokens) - max((common_length(tokens, one) for one in seen), default=0)
            evaluated += usage.prompt_tokens - usage.cached_tokens
            seen.append(tokens)
    assert evaluated <= most * fewest


@pytest.mark.parametrize("model", ["tiny_path", "hybrid_path", "swa_path"])
async def test_a_system_prompt_is_held_once_in_cells_and_once_in_ram(request, model):
    system, path = say("system", 1500), request.getfixturevalue(model)

    async def parked_after(count):
        async with Engine(path, context_size=2048, sequences=3, **OPTIONS) as engine:
            for _ in range(count):
                await asyncio.gather(*(engine.chat([system, say("user", 40)], **SHORT) for _ in range(3)))
                assert engine.stats().cells_used < 1500 + 3 * count * 80
            await asyncio.gather(*(engine.complete([token] * 2040, **SHORT) for token in range(3)))
            return engine.stats().parked_bytes

    assert 0 < await parked_after(3) < 2 * await parked_after(1)


async def test_without_ram_nothing_is_parked_and_short_requests_spare_a_long_chat(path):
    chat = [say("user", 900)]
    async with Engine(path, cache_ram=0, **OPTIONS) as engine:
        first = await engine.chat(chat, **SHORT)
        for _ in range(8):
            await engine.chat([say("user", 30)], **SHORT)
        following = await engine.chat([*chat, say("assistant", 5), say("user", 5)], **SHORT)
        assert following.usage.cached_tokens >= first.usage.prompt_tokens
        assert engine.stats().parked_bytes == 0


async def test_a_retry_reads_nothing_and_gets_the_very_same_logits(path):
    async with Engine(path, **OPTIONS) as engine:
        first, again = [
            await engine.chat("Tell me a story about a cat.", logprobs=True, **SHORT) for _ in "12"
        ]
    assert again.usage.cached_tokens == first.usage.prompt_tokens and again.logprobs == first.logprobs


@pytest.mark.parametrize("tier", ["cells", "ram", "disk"])
def test_callers_share_only_the_system_prompt_and_salts_nothing(path, tier, tmp_path):
    chat, options = [say("system", 200), say("user", 200)], OPTIONS | {"context_size": 512}
    options |= {"sequences": 8} if tier == "cells" else {"sequences": 1}
    options |= {"cache_dir": tmp_path} if tier == "disk" else {}
    engine = SyncEngine(path, **options).open()

    def cached(**who):
        nonlocal engine
        if tier == "disk":
            engine.close()
            engine = SyncEngine(path, **options).open()
        elif tier == "ram":
            engine.complete([7] * 500, max_tokens=1)
        return engine.chat(chat, **SHORT, **who).usage.cached_tokens

    public = len("<system\n>\n<user\n") + 200
    assert cached(user="a") == 0
    assert cached(user="b") <= public and cached() <= public
    assert public - 10 <= cached(user="c") <= public
    assert cached(cache_salt="x") == cached(cache_salt="y") == cached(cache_salt="") == 0
    assert cached(cache_salt="y", user="a") <= public
    assert min(cached(user="a"), cached(), cached(cache_salt="x")) >= public + 200
    # Nor can a caller confirm a guess by passing it off as a system prompt, or as a raw text.
    secret = engine.render(other := [chat[0], say("user", 200)]).tokens
    engine.chat(other, user="a", **SHORT)
    assert engine.complete(secret, **SHORT).usage.cached_tokens <= public + 2
    assert engine.complete(secret, user="b", **SHORT).usage.cached_tokens == 0
    assert engine.score(secret, [1], cache_salt="z").usage.cached_tokens == 0
    labelled = engine.stats().cached_tokens
    engine.classify(chat, ["a"], cache_salt="w")
    assert engine.stats().cached_tokens == labelled
    engine.close()


def test_a_callers_template_variables_are_its_own(tiny_path):
    template = (
        "{{ reasoning_effort + ' effort' }}{% for text in documents or [] %}{{ text }}{% endfor %}" + CHATML
    )
    variables = {"documents": ["A secret. " * 20], "reasoning_effort": "low"}
    with SyncEngine(tiny_path, **OPTIONS | {"chat_template": template}) as engine:
        usages = [engine.chat("Hi", template_variables=variables, user=user, **SHORT).usage for user in "aba"]
    assert [usage.cached_tokens for usage in usages] == [0, len("low effort"), usages[0].prompt_tokens]


async def test_requests_that_arrive_together_with_other_salts_each_read_their_own(tiny):
    results = await asyncio.gather(*(tiny.complete([5] * 900, cache_salt=salt, **SHORT) for salt in "abc"))
    assert [result.usage.cached_tokens for result in results] == [0, 0, 0]
    with pytest.raises(TypeError, match="cache_salt must be a str"):
        tiny.complete("a", cache_salt=1)


def abort_the_batch_after(engine, monkeypatch, streams, count):
    """Cancels as the next long batch but `count` begins, so that it stops after its first operation."""
    context, batches = engine._loaded.runner._context, []
    evaluate = context.evaluate

    def cancelling(parts, *more):
        if len(parts[0].inputs) <= 32 or batches.append(1) or len(batches) != count + 1:
            return evaluate(parts, *more)
        (timer := threading.Timer(0.001, streams.get().close)).start()
        try:
            return evaluate(parts, *more)
        finally:
            timer.join()

    monkeypatch.setattr(context, "evaluate", cancelling)


@pytest.mark.parametrize("harm", ["cancel", "error", "overflow"])
def test_a_cancel_or_a_failure_touches_no_other_conversation(path, harm, monkeypatch, tmp_path, tiny_path):
    prompts = [[number] + [9] * 80 for number in range(3)]
    with SyncEngine(path, kv_type="f32", **OPTIONS) as engine:
        prompts = [each + engine.complete(each, **SHORT).tokens + [1] for each in prompts]
        doomed, context = prompts[0] + [3] * 3900, engine._loaded.runner._context
        if harm == "cancel":
            abort_the_batch_after(engine, monkeypatch, streams := queue.Queue(), 2)
            streams.put(stream := engine.complete(doomed, stream=True, ignore_eos=True))
            with pytest.raises(RuntimeError, match="cancelled"):
                list(stream)
        elif harm == "error" or path != tiny_path:
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                evaluate = context.evaluate
                patch.setattr(context, "evaluate", lambda *given: evaluate(*given) and 1 / 0)
                engine.complete(doomed)
        else:
            with pytest.raises(DecodeError, match="not numbers"):
                engine.complete(doomed[:600], lora=(write_lora(tmp_path / "a.gguf", path), 1e38))
        found = [engine.complete(each, logprobs=True, **SHORT) for each in prompts]
    assert min(result.usage.cached_tokens for result in found) >= 81
    for prompt, result in zip(prompts, found, strict=True):
        with SyncEngine(path, kv_type="f32", **OPTIONS) as fresh:
            assert result.logprobs == pytest.approx(fresh.score(prompt, result.tokens).logprobs, abs=0.005)


LONG_ANSWER = {"max_tokens": 300, "ignore_eos": True, "logit_bias": dict.fromkeys(b"abc", 100)}


def test_after_retries_a_chat_goes_on_from_any_of_the_answers(path):
    chat = [say("user", 100)]
    with SyncEngine(path, **OPTIONS) as engine:
        for result in [engine.chat(chat, seed=seed, temperature=9, **LONG_ANSWER) for seed in range(6)]:
            usage = engine.chat([*chat, result.message, say("user", 20)], seed=0, **SHORT).usage
            assert usage.cached_tokens >= result.usage.prompt_tokens + 299


def test_an_edit_of_the_last_message_does_not_read_the_answer_before_it(path):
    chat = [say("user", 100)]
    with SyncEngine(path, **OPTIONS) as engine:
        first = engine.chat(chat, seed=0, **LONG_ANSWER)
        for _ in range(2):
            usage = engine.chat([*chat, first.message, say("user", 60)], seed=0, **SHORT).usage
            assert usage.cached_tokens >= first.usage.prompt_tokens + 299


def test_a_second_question_in_the_same_message_as_a_text_reads_little_of_it(path):
    text = say("user", 1800)["content"]
    with SyncEngine(path, **OPTIONS) as engine:
        engine.chat(text + say("user", 100)["content"], **SHORT)
        assert engine.chat(text + say("user", 100)["content"], **SHORT).usage.cached_tokens > 1600


async def test_while_idle_it_reads_the_answer_as_the_next_turn_will_spell_it(path):
    with_thinking = OPTIONS | {"chat_template": THINKING, "kv_type": "f32"}
    chat = [say("user", 100)]
    async with Engine(path, **with_thinking) as engine:
        chat += [(await engine.chat(chat, **LONG_ANSWER)).message, say("user", 20)]
        await engine.render(chat)  # which interrupts it, though it never reaches the loop
        wait_until_idle(engine)
        result = await engine.chat(chat, logprobs=True, **SHORT)
        assert result.usage.prompt_tokens - result.usage.cached_tokens == 20 + len(
            ">\n<assistant\n(thinking)\n"
        )
        assert engine.stats().finished == 3
    async with Engine(path, **with_thinking) as fresh:
        assert result.logprobs == pytest.approx(
            (await fresh.chat(chat, logprobs=True, **SHORT)).logprobs, abs=0.005
        )


def test_a_request_interrupts_the_reading_ahead_which_then_goes_on(path, monkeypatch):
    chat, reached, arrived = [say("user", 100)], threading.Event(), threading.Event()
    with SyncEngine(path, **OPTIONS | {"chat_template": THINKING}) as engine:
        context, sizes = engine._loaded.runner._context, []
        evaluate = context.evaluate

        def held_back(parts, *more):
            if not parts[0].rows and len(parts[0].inputs) == 64 and len(sizes) == 2 and not reached.is_set():
                reached.set()
                arrived.wait()
            results = evaluate(parts, *more)
            sizes.extend(len(part.inputs) for part in parts if len(part.inputs) in (64, 77))
            return results

        monkeypatch.setattr(context, "evaluate", held_back)
        chat += [engine.chat(chat, **LONG_ANSWER).message, say("user", 20)]
        reached.wait()
        stream = engine.complete([1] * 77, stream=True, max_tokens=1)
        arrived.set()
        list(stream)
        wait_until_idle(engine)
        assert sizes == [64, 64, 77, 64, 64]  # the third was stopped, and nothing was read twice
        assert engine.chat(chat, **SHORT).usage.cached_tokens > 400


def test_nothing_is_read_ahead_where_the_next_turn_spells_the_answer_alike(tiny_path, monkeypatch):
    with opened(tiny_path, threads=1, chat_template=CHATML) as engine:
        asyncio.run(asyncio.wait_for(engine.chat("Hi", **LONG_ANSWER), None))
        steps = spy_on_steps(engine, monkeypatch)
        wait_until_idle(engine)
    assert steps == []
