"""Several steps in one native call: the same tokens, and nothing evaluated past an end or an arrival."""

import asyncio
import threading

import pytest
from engines import opened, spy_on_steps, together, wait_until_idle
from lora_files import write_lora

from llamaaddon import AddonModelLora, DisposedError

SEEDED = {"seed": 3, "temperature": 1, "repeat_penalty": 1.2, "max_tokens": 150}


@pytest.fixture
def engine(each_path):
    with opened(each_path, context_size=512, threads=1, sequences=1) as found:
        yield found


@pytest.mark.parametrize(
    "options", [{}, {"stop": ["e", "é"]}, {"grammar": "root ::= [a-z]{40}"}, {"max_tokens": 19}]
)
async def test_a_run_gives_what_single_steps_give_and_stops_where_they_do(engine, options, monkeypatch):
    cache = engine._loaded.runner._cache
    single = await engine.complete([65, 66], logprobs=True, **SEEDED | options)
    held, steps = engine.stats().cells_used, spy_on_steps(engine, monkeypatch)
    found = await engine.complete([65, 66], **SEEDED | options)
    assert (found.tokens, found.text, found.finish_reason) == (
        single.tokens,
        single.text,
        single.finish_reason,
    )
    [slot] = [slot for slot in cache.slots if slot.node]
    wait_until_idle(engine)
    assert slot.length == held == cache._context.getSequenceKvCacheMaxPosition(slot.id) + 1
    assert "stop" in options or len(steps) < len(found.tokens)


@pytest.mark.parametrize("change", ["arrival", "cancel"])
async def test_no_further_step_begins_after(change, tiny, monkeypatch):
    context, reached, changed = tiny._loaded.runner._context, threading.Event(), threading.Event()
    evaluate, lengths = context.evaluate, []

    def held_back(parts, encode, steps):
        if len(parts) == 2 and steps > 1 and not lengths:
            reached.set()
            changed.wait()
            results = evaluate(parts, encode, steps)
            lengths.extend(map(len, results))
            return results
        return evaluate(parts, encode, steps)

    monkeypatch.setattr(context, "evaluate", held_back)
    tasks = await together(tiny, *(tiny.complete(text, max_tokens=40, ignore_eos=True) for text in "ab"))
    assert await asyncio.to_thread(reached.wait, 60)
    if change == "cancel":
        tasks[0].cancel()
    else:
        await (late := tiny.complete("c", max_tokens=1)).accepted()
        tasks.append(asyncio.ensure_future(late))
    await asyncio.sleep(0)
    changed.set()
    await asyncio.wait(tasks)
    assert lengths == [1, 1]


async def test_an_adapter_that_goes_during_the_last_run_fails_the_request(
    tiny, tiny_path, tmp_path, monkeypatch
):
    write_lora(tmp_path / "a.gguf", tiny_path, 0)
    lora, context = AddonModelLora(tiny.model, tmp_path / "a.gguf"), tiny._loaded.runner._context
    evaluate = context.evaluate

    def disposing(parts, encode, steps):
        if steps > 1:
            lora._dispose()
        return evaluate(parts, encode, steps)

    monkeypatch.setattr(context, "evaluate", disposing)
    with pytest.raises(DisposedError, match="adapter"):
        await tiny.complete("a", lora=lora, max_tokens=3, ignore_eos=True)
