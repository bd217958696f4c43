"""Many requests at once: sharing batches, waiting, cancelling, failing alone, and closing."""

import asyncio
import gc
import threading
import weakref

import pytest
from engines import GREEDY, Gate, held, spy_on_steps, until
from lora_files import write_lora

from llamaaddon import AddonModelLora, DisposedError, Engine, GrammarError

ENDLESS = {"ignore_eos": True, **GREEDY}


async def tokens_of(engine, prompt, count=12, **options):
    return (await engine.complete(prompt, max_tokens=count, **ENDLESS, **options)).tokens


async def test_concurrent_streams_share_batches_and_give_the_text_that_they_give_alone(smol, monkeypatch):
    prompts = [
        "1, 2, 3, 4,",
        "a b c d e f",
        "Monday, Tuesday, Wednesday,",
        "January, February, March,",
        "2 4 6",
    ]

    async def start(prompt):
        await (stream := smol.complete(prompt, max_tokens=6, **GREEDY)).accepted()
        return stream

    async def read(stream):
        return "".join([piece async for piece in stream])

    alone = [await read(await start(prompt)) for prompt in prompts]
    async with held(smol):
        steps, streams = spy_on_steps(smol, monkeypatch), [await start(prompt) for prompt in prompts]
    assert await asyncio.gather(*map(read, streams)) == alone
    assert max(map(len, steps)) == 4
    assert len(steps) <= 14


async def test_waiting_requests_hold_no_thread_and_finish_in_order(tiny):
    await tokens_of(tiny, "warm")
    threads, order = threading.active_count(), []

    async def note(number, generation):
        await generation
        order.append(number)
        assert threading.active_count() <= threads

    generations = [tiny.complete([number], max_tokens=3, **ENDLESS) for number in range(200)]
    async with held(tiny):
        noting = asyncio.gather(*map(note, range(200), generations))
        await asyncio.gather(*(generation.accepted() for generation in generations))
    await noting
    assert [number // 4 for number in order] == [number // 4 for number in range(200)]


async def test_a_stream_advances_at_every_step_of_a_long_prompt(tiny, monkeypatch):
    steps = spy_on_steps(tiny, monkeypatch)
    stream = tiny.complete("a", logit_bias={65: 100}, logits_processor=(gate := Gate()), **ENDLESS)
    await stream.accepted()
    await until(gate.reached.is_set)
    await (long := tiny.complete("x" * 1000, max_tokens=1, **ENDLESS)).accepted()
    gate.opened.set()
    await long
    await stream.aclose()
    reading = [step for step in steps if any(request.prompt_length == 1000 for request in step)]
    assert len(reading) > 3
    assert all(len(step) == 2 for step in reading[:4])


async def by_break(stream):
    async for _ in stream:
        break


async def by_aclose(stream):
    await anext(stream)
    await stream.aclose()


async def by_task_cancel(stream):
    task = asyncio.create_task(stream)
    await until(lambda: stream.usage.completion_tokens)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_timeout(stream):
    await stream.accepted()
    await until(lambda: stream.usage.completion_tokens)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(stream, 0.05)


async def by_error_in_the_body(stream):
    with pytest.raises(ZeroDivisionError):
        async for _ in stream:
            raise ZeroDivisionError


async def by_leaving_its_events(stream):
    async for _ in stream.events():
        await until(lambda: stream.usage.completion_tokens)
        break


@pytest.mark.parametrize(
    "leave", [by_break, by_leaving_its_events, by_aclose, by_task_cancel, by_timeout, by_error_in_the_body]
)
async def test_leaving_frees_the_sequence_by_the_next_step_and_spares_the_others(smol, leave, monkeypatch):
    expected = await tokens_of(smol, "1, 2, 3, 4,", 6)
    other = asyncio.create_task(tokens_of(smol, "1, 2, 3, 4,", 6))
    stream = smol.complete("Once upon", cache_salt=leave.__name__, **ENDLESS)
    steps = spy_on_steps(smol, monkeypatch)
    await leave(stream)
    [request] = {call for step in steps for call in step if call.arrival == stream._pending.ticket.arrival}
    generated = len(request.tokens)
    assert await other == expected
    await tokens_of(smol, "x", 1)
    assert len(request.tokens) <= generated + 1
    assert not any(slot.query for slot in smol._loaded.runner._cache.slots)
    with pytest.raises(RuntimeError, match="cancelled"):
        await stream


async def test_cancelling_the_only_request_aborts_its_decode(smol, monkeypatch):
    steps = spy_on_steps(smol, monkeypatch)
    prompt = list(range(1000, 1500))
    task = asyncio.create_task(smol.complete(prompt))
    while not steps:
        await asyncio.sleep(0.001)
    task.cancel()
    assert (await smol.complete("The capital of France is", max_tokens=1, **GREEDY)).text == " Paris"
    # Had the one batch of 500 tokens finished, they would be in the cache.
    assert (await smol.complete(prompt[:20], max_tokens=1)).usage.cached_tokens == 0


async def test_a_reader_that_pauses_stalls_nobody_and_loses_nothing(tiny_path):
    async with Engine(tiny_path, sequences=1, threads=1) as engine:
        slow = engine.complete("a", max_tokens=30, logit_bias={65: 100})
        first = await anext(slow)
        assert len(await tokens_of(engine, "b")) == 12
        assert first + "".join([piece async for piece in slow]) == "A" * 30


async def test_an_abandoned_stream_is_cancelled_and_freed(tiny):
    stream = tiny.complete("a", logit_bias={65: 100}, logits_processor=(gate := Gate(after=20)))
    await anext(stream)
    request = weakref.ref(stream._pending.ticket._call)
    del stream
    gate.opened.set()
    await tokens_of(tiny, "b", 2)
    await tokens_of(tiny, "c", 2)
    gc.collect()
    assert request() is None


async def test_a_cancel_that_overlaps_the_end_of_preparing_stops_the_request(tiny, monkeypatch):
    """The cancel finds no call yet, and ends the request only after the call could have been submitted."""
    generation = tiny.complete("a", logit_bias={65: 100})
    ticket, steps = generation._pending.ticket, spy_on_steps(tiny, monkeypatch)
    build, receive, overtaken = ticket._build, ticket._receive, Gate()
    cancelling = threading.Thread(target=ticket.cancel)

    def slowly(events, outcome):
        if threading.current_thread() is cancelling:
            overtaken()
        return receive(events, outcome)

    def building():
        cancelling.start()
        overtaken.reached.wait()
        return build()

    ticket._receive, ticket._build = slowly, building
    assert ticket.arrive() and not ticket.submit()
    overtaken.opened.set()
    cancelling.join()
    await tokens_of(tiny, "b", 1)
    assert len({request for step in steps for request in step}) == 1 == tiny.stats().cancelled


async def test_one_failure_ends_one_request(tiny):
    expected = await tokens_of(tiny, "a")
    impossible = tiny.complete("b", grammar='root ::= "xxxy"', logit_bias={ord("y"): float("-inf")})
    good, bad = await asyncio.gather(tokens_of(tiny, "a"), impossible, return_exceptions=True)
    assert good == expected
    assert isinstance(bad, GrammarError)


async def test_one_sequence_is_reused_and_closing_ends_what_is_unfinished(f16_path):
    engine = Engine(f16_path, sequences=1, context_size=512)
    with pytest.raises(RuntimeError, match="not open"):
        engine.chat("Hi")
    async with engine:
        assert await tokens_of(engine, "a", 2) == await tokens_of(engine, "a", 2)
        tasks = [asyncio.create_task(engine.complete("a", **ENDLESS)) for _ in range(3)]
        unstarted = engine.complete("a")
        await asyncio.sleep(0.05)
    for outcome in await asyncio.gather(*tasks, unstarted, return_exceptions=True):
        assert isinstance(outcome, DisposedError)
    with pytest.raises(DisposedError):
        engine.complete("a")
    await engine.close()


async def test_adapters_apply_per_request_and_never_share_a_prefix(tiny, tiny_path, tmp_path):
    paths = [tmp_path / "a.gguf", tmp_path / "b.gguf"]
    for seed, path in enumerate(paths):
        write_lora(path, tiny_path, seed)
    prompt, choices = "the same prompt for all", [None, *paths, (paths[0], 0.3)]

    def ask(lora):
        return tiny.complete(prompt, lora=lora, max_tokens=20, logprobs=True, **ENDLESS)

    alone = [await ask(lora) for lora in choices]
    assert [result.usage.cached_tokens for result in alone] == [0] * 4
    assert len({round(result.logprobs[0], 3) for result in alone}) == 4
    for mixed, expected in zip(await asyncio.gather(*map(ask, choices)), alone, strict=True):
        assert mixed.logprobs == pytest.approx(expected.logprobs, abs=0.01)
        assert mixed.usage.cached_tokens == len(prompt)

    own = AddonModelLora(tiny.model, paths[0])
    assert (await ask(own)).tokens == alone[1].tokens
    await own.dispose()
    with pytest.raises(DisposedError):
        await ask(own)
    assert (await ask(None)).tokens == alone[0].tokens


async def test_each_of_two_closers_waits_until_the_model_is_freed(tiny):
    model, first = tiny.model, asyncio.ensure_future(tiny.close())
    await asyncio.sleep(0)
    await tiny.close()
    assert first.done() and model._disposed


async def test_a_closed_engine_keeps_nothing_alive(tiny):
    await tiny.complete("a", regex="b")
    model = weakref.ref(tiny.model)
    await tiny.close()
    gc.collect()
    assert model() is None


def test_a_wake_up_that_ctrl_c_swallows_stalls_no_later_request(tiny):
    async def main():
        loop = asyncio.get_running_loop()
        loop.call_soon_threadsafe = lambda *_: vars(loop).pop("call_soon_threadsafe")
        interrupted = asyncio.ensure_future(tokens_of(tiny, "a", 500))
        while "call_soon_threadsafe" in vars(loop):
            await asyncio.sleep(0.01)
        interrupted.cancel()
        return await asyncio.wait_for(tokens_of(tiny, "b"), 60)

    assert len(asyncio.run(main())) == 12
