"""SyncEngine: the same answers as Engine, from any thread, and every way to leave a request."""

import asyncio
import contextlib
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engines import GREEDY, Gate, opened, spy_on_steps
from lora_files import write_lora
from support import run_python

from llamaaddon import ContextFullError, DisposedError, Engine, SyncEngine
from llamaaddon._core.lifetime import live_models
from llamaaddon.engine import PromptProgress, TextDelta

ENDLESS = {"ignore_eos": True, **GREEDY}


@pytest.fixture(scope="module")
def llm(f16_path):
    with SyncEngine(f16_path, context_size=512, gpu_layers=0) as engine:
        yield engine


def test_it_has_every_method_and_option_of_the_engine():
    assert SyncEngine.__init__ is Engine.__init__
    for name in (name for name in dir(Engine) if name[0] != "_"):
        ours, theirs = getattr(SyncEngine, name), getattr(Engine, name)
        if callable(theirs):
            parameters = inspect.signature(ours).parameters.values()
            assert [one for one in parameters if one.name != "stream"] == [
                *inspect.signature(theirs).parameters.values()
            ]
            assert not inspect.iscoroutinefunction(ours)


async def test_it_answers_as_the_engine_does_inside_a_running_loop(llm, smol):
    options = {"max_tokens": 12, "stop": ".", **GREEDY}
    assert llm.chat("Name a river.", **options).tokens == (await smol.chat("Name a river.", **options)).tokens
    assert llm.complete("The capital of France is", choices=[" Paris", " Rome"], **GREEDY).value == " Paris"
    expected = await smol.score("One, two,", " three, four")
    assert llm.score("One, two,", " three, four").logprobs == pytest.approx(expected.logprobs, abs=0.02)


def test_it_embeds_and_ranks_from_many_threads(transformers_results):
    embed, rank = transformers_results["embed"], transformers_results["rank"]
    with SyncEngine("hf:" + embed["model"]) as embedder, ThreadPoolExecutor(8) as pool:
        vectors = np.array(list(pool.map(embedder.embed, embed["sentences"] * 8)))
        assert (vectors * (embed["unit_vectors"] * 8)).sum(axis=1).min() >= 0.999
        with pytest.raises(ValueError, match="chat needs a generative model"):
            embedder.chat("Hi")
    with SyncEngine("hf:" + rank["model"]) as reranker:
        assert reranker.rank(rank["query"], rank["documents"]) == pytest.approx(rank["logits"], abs=0.1)


def test_an_adapter_is_loaded_once_for_all_threads(tiny_path, tmp_path):
    write_lora(tmp_path / "a.gguf", tiny_path, 0)
    options = {"lora": tmp_path / "a.gguf", "max_tokens": 8, **ENDLESS}
    with opened(tiny_path) as engine:
        expected = asyncio.run(engine.complete("abc", **options)).tokens
    with SyncEngine(tiny_path) as llm, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: llm.complete("abc", **options).tokens, range(4))) == [expected] * 4
        assert len(llm._loaded.inputs._adapters._by_path) == 1


def test_threads_share_batches_and_no_event_loop_is_made(llm, monkeypatch):
    monkeypatch.setattr(asyncio.BaseEventLoop, "__init__", None)
    prompts, gate = ["1, 2, 3, 4,", "a b c d e f", "Monday, Tuesday,", "January, February,"], Gate()
    all_are_queued = threading.Barrier(4, gate.opened.set)

    def ask(prompt):
        stream = llm.complete(prompt, stream=True, max_tokens=12, **ENDLESS)
        all_are_queued.wait(60)
        return "".join(stream)

    alone = [llm.complete(prompt, max_tokens=12, **ENDLESS).text for prompt in prompts]
    holding = llm.complete("x", stream=True, max_tokens=1, logits_processor=gate)
    assert gate.reached.wait(60)
    steps = spy_on_steps(llm, monkeypatch)
    with holding, ThreadPoolExecutor(4) as pool:
        assert [text[:8] for text in pool.map(ask, prompts)] == [text[:8] for text in alone]
    assert max(map(len, steps)) == 4


def test_a_stream_gives_text_events_and_a_result(llm):
    stream = llm.chat("Name a river.", stream=True, max_tokens=8, **ENDLESS)
    first = next(stream)
    assert first + "".join(stream) == stream.result.text
    events = list(stream.events())
    assert isinstance(events[0], PromptProgress)
    assert [
        token for event in events if isinstance(event, TextDelta) for token in event.tokens
    ] == stream.result.tokens
    assert (list(stream), stream.close(), len(stream.result.tokens)) == ([], None, 8)
    assert list(llm.complete("a", stream=True, max_tokens=0)) == []


def test_a_bad_request_raises_from_the_call_even_when_it_streams(llm):
    for stream in False, True:
        with pytest.raises(ContextFullError):
            llm.complete("word " * 600, stream=stream)
    with pytest.raises(TypeError, match="stream must be True or False"):
        llm.complete("a", stream="yes")


def by_break(stream):
    for _ in stream:
        break


def by_leaving_its_events(stream):
    for _ in stream.events():
        break


def by_a_block(stream):
    with stream:
        next(stream)


def by_another_thread(stream):
    threading.Timer(0.05, stream.close).start()
    with pytest.raises(RuntimeError, match="cancelled"):
        list(stream)


def is_idle(engine):
    engine.complete("x", max_tokens=1)
    return not any(slot.query for slot in engine._loaded.runner._cache.slots)


@pytest.mark.parametrize("leave", [by_break, by_leaving_its_events, by_a_block, by_another_thread])
def test_leaving_a_stream_cancels_its_request(llm, leave):
    stream = llm.complete("Once upon", stream=True, **ENDLESS)
    leave(stream)
    assert is_idle(llm)
    with pytest.raises(RuntimeError, match="cancelled"):
        next(stream)
    with pytest.raises(RuntimeError, match="no result"):
        _ = stream.result


def test_dropping_a_stream_cancels_its_request(llm):
    llm.complete("Once upon", stream=True, **ENDLESS)
    next(llm.complete("Twice upon", stream=True, **ENDLESS))
    assert is_idle(llm)


def test_closing_ends_the_calls_of_other_threads(f16_path, monkeypatch):
    llm = SyncEngine(f16_path, sequences=1, context_size=512)
    with pytest.raises(RuntimeError, match="not open"):
        llm.chat("Hi")
    with ThreadPoolExecutor(3) as pool:
        with llm:
            steps = spy_on_steps(llm, monkeypatch)
            calls = [pool.submit(llm.complete, "a", **ENDLESS) for _ in range(3)]
            while not steps:
                time.sleep(0.001)
        assert [type(call.exception()) for call in calls] == [DisposedError] * 3
    llm.close()
    for late in llm.open, lambda: llm.chat("Hi"):
        with pytest.raises(DisposedError):
            late()


def is_loaded(model):
    with contextlib.suppress(RuntimeError):
        return model.getTotalSize() > 0
    return False


@pytest.mark.parametrize("delay", [0, 0.01, 0.05, 0.15])
async def test_a_load_that_is_given_up_leaves_no_model_behind(f16_path, delay):
    before, blocking, engine = set(live_models()), SyncEngine(f16_path), Engine(f16_path)
    openings = [asyncio.ensure_future(asyncio.to_thread(blocking.open)), asyncio.ensure_future(engine.open())]
    await asyncio.sleep(delay)
    was_cancelled = openings[1].cancel()
    blocking.close()
    outcome, _ = await asyncio.gather(*openings, return_exceptions=True)
    assert outcome is blocking or isinstance(outcome, DisposedError)
    assert sum(map(is_loaded, set(live_models()) - before)) == (not was_cancelled)
    async with engine:  # a cancelled one can be opened again
        assert (await engine.complete("The capital of France is", max_tokens=1, **GREEDY)).text == " Paris"


def test_ctrl_c_cancels_the_request_and_the_engine_goes_on(f16_path):
    code = """
        import os, signal, sys, threading, time
        import llamaaddon

        def interrupt():
            while not llm.stats().running:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        llm = llamaaddon.SyncEngine(sys.argv[1], sequences=1).open()
        for call in (
            lambda: llm.complete("a", ignore_eos=True),
            lambda: list(llm.complete("a", ignore_eos=True, stream=True)),
            lambda: llm.score([5], list(range(1000, 5000))),
        ):
            try:
                threading.Thread(target=interrupt, daemon=True).start()
                call()
            except KeyboardInterrupt:
                [running] = llm._loaded.runner._scheduler.running or [None]
                print(running is None or running.call.cancelled)
                print(llm.complete("The capital of France is", max_tokens=1, temperature=0).text)
        left_running = llm.complete("a", ignore_eos=True, stream=True)
    """
    done = run_python(code, f16_path)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", ["True", "Paris"] * 3)
