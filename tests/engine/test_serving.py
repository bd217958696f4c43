"""What a service relies on: a bounded queue, counts, limits on input, and a loop that stays free."""

import asyncio
import contextlib
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from engines import GREEDY, Gate, until
from models.tiny_llama import START

import llamaaddon
from llamaaddon import ContextFullError, DisposedError, Engine, OverloadedError, SyncEngine
from llamaaddon.engine import Stats, Usage


async def test_a_full_queue_refuses_at_once_and_has_room_again_after_a_cancel(tiny_path):
    async with Engine(tiny_path, sequences=1, max_waiting=2) as engine:
        options = {"max_tokens": 2, "ignore_eos": True}
        first = asyncio.create_task(engine.complete([1], logits_processor=(gate := Gate()), **options))
        await asyncio.to_thread(gate.reached.wait)
        waiting = [asyncio.create_task(engine.complete([2, 3], **options)) for _ in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError, match="max_waiting is 2"):
            await engine.complete("a")
        with pytest.raises(OverloadedError):
            await anext(engine.complete("a"))
        assert engine.stats() == Stats(
            running=1, waiting=2, refused=2, prompt_tokens=1, cells_used=1, cells_total=engine.context_size
        )
        waiting.pop().cancel()
        await asyncio.sleep(0)
        waiting.append(asyncio.create_task(engine.complete([2, 3], **options)))
        await asyncio.sleep(0)
        gate.opened.set()
        await asyncio.gather(first, *waiting)
        with pytest.raises(ContextFullError):
            await engine.complete([1] * 9000)
    assert engine.stats() == Stats(
        0, 0, 3, 1, 1, 2, cache_hits=1, prompt_tokens=5, cached_tokens=2, completion_tokens=6
    )


def test_the_blocking_engine_refuses_and_counts_alike(tiny_path):
    with SyncEngine(tiny_path, sequences=2, max_waiting=0) as engine:
        stream = engine.complete([1, 2], stream=True, n=2, logits_processor=(gate := Gate()))
        with pytest.raises(OverloadedError):
            engine.complete("a", stream=True)
        gate.reached.wait()
        stream.close()
        gate.opened.set()
        assert stream.usage == Usage(2, 0, 0)
        assert engine.complete("a", max_tokens=0).tokens == []


async def test_accepted_raises_what_is_wrong_without_waiting_for_a_turn(tiny_path):
    async with Engine(tiny_path, sequences=1) as engine:
        await (first := engine.complete("a", logits_processor=(gate := Gate()), max_tokens=1)).accepted()
        await (second := engine.complete("b", max_tokens=1)).accepted()
        await engine.complete("c").accepted()
        with pytest.raises(llamaaddon.GrammarError):
            await engine.complete("d", regex="(").accepted()
        assert engine.stats().cancelled == 1
        gate.opened.set()
        await asyncio.gather(first, second)

        async def started():
            await (answer := engine.complete("e", max_tokens=50, logit_bias={65: 100})).accepted()
            return answer

        assert (await (await started())).text == "".join([text async for text in await started()]) == "A" * 50


async def test_a_refused_generation_is_not_kept(tiny):
    async def refused():
        with contextlib.suppress(ValueError):
            await (generation := tiny.complete("a", top_p=2)).accepted()
        return weakref.ref(generation)

    reference = await refused()
    await tiny.complete("a", max_tokens=1)  # by when the thread that prepared it has let go
    gc.collect()
    assert reference() is None


async def test_usage_is_known_after_a_cancel(tiny):
    gate = Gate(after=20)  # or else it could fill the context before the reader has its turn
    stream = tiny.complete([1, 2, 3], logit_bias={65: 100}, logits_processor=gate)
    assert stream.usage == Usage(0, 0, 0)
    seen = 0
    async for text in stream:
        if (seen := seen + len(text)) >= 5:
            break
    usage = stream.usage
    gate.opened.set()
    assert usage.prompt_tokens == 3 and 5 <= usage.completion_tokens < 2000
    await tiny.complete("a", max_tokens=0)
    assert stream.usage == usage and tiny.stats().completion_tokens == usage.completion_tokens


async def test_a_full_context_says_what_was_needed(tiny, context):
    for request in tiny.complete([1] * 2048), tiny.score([1] * 2000, [1] * 49):
        with pytest.raises(ContextFullError) as caught:
            await request
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (copy.needed, copy.available) == (2049, 2048)
    context.initBatch(300)
    context.addToBatch(1, 0, [1] * 300, [])
    with pytest.raises(ContextFullError) as caught:
        await context.decodeBatch()
    assert (caught.value.needed, caught.value.available) == (300, 256)


async def test_a_huge_prompt_is_refused_with_little_of_it_read(tiny, monkeypatch):
    read, tokenize = [], tiny.model.tokenize
    monkeypatch.setattr(
        tiny.model, "tokenize", lambda text, *rest: read.append(len(text)) or tokenize(text, *rest)
    )
    for size, reason in (
        (10**8, "100,000,000 characters, and this context_size allows 524,288"),
        (500_000, "at least"),
    ):
        for ask in tiny.complete, lambda text: tiny.score("a", text), tiny.chat:
            with pytest.raises(ContextFullError, match=None if ask == tiny.chat else reason) as caught:
                await ask("x" * size)
            assert caught.value.needed > caught.value.available == 2048
    assert max(read) <= 2**16
    with pytest.raises(ContextFullError, match="1000000000 tokens"):
        await tiny.complete(range(10**9))


async def test_tokenizing_stops_with_a_cancel(long_path, monkeypatch):
    async with Engine(long_path, context_size=2**19, sequences=1) as engine:
        gate, calls, tokenize = Gate(), [], engine.model.tokenize
        monkeypatch.setattr(engine.model, "tokenize", lambda *given: calls.append(gate()) or tokenize(*given))
        task = asyncio.create_task(engine.complete("x" * 500_000))
        await asyncio.to_thread(gate.reached.wait)
        task.cancel()
        await asyncio.wait([task])
        gate.opened.set()
        await asyncio.to_thread(engine._threads.shutdown)
        assert len(calls) == 1


async def test_none_of_the_work_is_on_the_loop_or_its_executor(tiny_path, monkeypatch):
    asyncio.get_running_loop().set_default_executor(unusable := ThreadPoolExecutor())
    unusable.shutdown()
    async with Engine(tiny_path, chat_template="{{ messages[0].content }}") as engine:
        threads, tokenize = set(), engine.model.tokenize
        monkeypatch.setattr(
            engine.model, "tokenize", lambda *given: threads.add(threading.get_ident()) or tokenize(*given)
        )
        await engine.complete("a", max_tokens=1)
        await engine.chat("a", choices=["b", "c"])
        await engine.score("a", "b")
    assert threads and threading.get_ident() not in threads


async def test_arguments_are_read_when_the_call_is_made(tiny):
    tokens, biases, stops, texts, calls = [], {}, [], [], []
    for letter in "xyz":
        tokens[:], stops[:], texts[:] = [ord(letter)] * 300, [letter * 2], [letter]
        biases.clear()
        biases[ord(letter)] = 100
        calls += [
            tiny.complete("a", logit_bias=biases, stop=stops, max_tokens=9),
            tiny.score(tokens, tokens),
            tiny.classify("a", texts),
            tiny.complete("a", choices=texts),
        ]
    results = await asyncio.gather(*calls)
    assert [result.tokens for result in results[::4]] == [[120] * 2, [121] * 2, [122] * 2]
    assert [score.tokens[0] for score in results[1::4]] == [120, 121, 122]
    assert results[2::4] == [{"x": 1}, {"y": 1}, {"z": 1}]
    assert [result.text for result in results[3::4]] == ["x", "y", "z"]


async def test_texts_to_embed_are_read_when_the_call_is_made_and_counted():
    async with Engine("hf:sentence-transformers/all-MiniLM-L6-v2") as embedder:
        request = embedder.embed(texts := ["a cat", "a big dog"])
        texts.clear()
        assert (await request).shape == (2, 384) and request.usage == Usage(4 + 5, 0, 0)


@pytest.mark.parametrize(
    ("stop", "tokens", "text", "reason"),
    [
        ("<start>", [65, START, 66], "A", "stop"),
        ("A<start>B", [67, 65, START, 66, 67], "C", "stop"),
        ("A<start>B", [65, START, 67], "AC", "length"),
        ("<start>", [65, *b"<start>", 66], "A", "stop"),
        ("start", [65, START, 66], "AB", "length"),
    ],
)
async def test_a_stop_string_may_spell_a_control_token(tiny, stop, tokens, text, reason):
    def dictate(seen, logits):
        logits[tokens[len(seen) - 1]] += 1000

    result = await tiny.complete([1], stop=stop, logits_processor=dictate, max_tokens=len(tokens))
    assert (result.text, result.finish_reason) == (text, reason)
    repeated = await tiny.complete([1], stop="<start>" * 3, logit_bias={START: 100})
    assert (repeated.tokens, repeated.finish_reason) == ([START] * 3, "stop")


async def test_text_that_is_not_unicode_is_named(tiny):
    for options, name in (
        ({"dry_breakers": ["a", "\ud800"]}, r"dry_breakers\[1\]"),
        ({"stop": "\udfff"}, r"stop\[0\]"),
    ):
        with pytest.raises(ValueError, match=f"{name} .*lone surrogate"):
            tiny.complete("a", dry_strength=1, **options)
    with pytest.raises(ValueError, match="the prompt has a lone surrogate"):
        await tiny.complete("a\ud800")


def is_closing(engine):
    with pytest.raises((RuntimeError, DisposedError)) as caught:
        engine.complete("a")
    return caught.type is DisposedError


@pytest.mark.parametrize("blocking", [False, True])
async def test_closing_during_open_aborts_the_load_and_waits_for_it(tiny_path, blocking, monkeypatch):
    gate, resolve = Gate(), llamaaddon.engine._loading.resolve_model
    monkeypatch.setattr(llamaaddon.engine._loading, "resolve_model", lambda name: gate() or resolve(name))
    engine = (SyncEngine if blocking else Engine)(tiny_path)
    run = asyncio.to_thread if blocking else lambda method: method()
    opening = asyncio.create_task(run(engine.open))
    await asyncio.to_thread(gate.reached.wait)
    closing = asyncio.create_task(run(engine.close))
    await until(lambda: is_closing(engine))
    await asyncio.sleep(0.1)
    assert not closing.done()
    gate.opened.set()
    await closing
    with pytest.raises(DisposedError):
        await opening


def test_a_panic_in_a_step_fails_its_requests_and_the_engine_goes_on(tiny_path, monkeypatch):
    class Panic(BaseException):
        pass

    def panic(chunks):
        raise Panic

    with SyncEngine(tiny_path) as engine:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Panic"):
            patch.setattr(engine._loaded.runner, "_step", panic)
            engine.complete("a")
        assert len(engine.complete("a", max_tokens=2, ignore_eos=True, **GREEDY).tokens) == 2
