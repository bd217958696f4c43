"""A cancelled call stops, leaves each sequence unchanged or empty, and never affects the next call."""

import asyncio
import signal
import sys
import time

import pytest
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    BYSTANDER,
    KINDS,
    PROMPT,
    Log,
    assert_close,
    cancel,
    expected_logits,
    finished_unseen,
    held,
    load,
    logits_after,
    open_context,
    queue,
    span,
    started,
    text,
)
from support import feed, run_python
from tiny_swa import WINDOW, write_swa_model

from llamaaddon import AddonGrammar, AddonGrammarEvaluationState, AddonModel, AddonSampler, DisposedError


async def assert_unchanged_or_empty(context, sequence, before, tokens, expected):
    """`expected` is what `PROMPT` gives after `tokens`. Returns whether the sequence was kept."""
    kept = span(context, sequence) == before
    if not kept:
        assert span(context, sequence) == (-1, -1)
        await logits_after(context, tokens, sequence)
    assert_close(await logits_after(context, PROMPT, sequence), expected)
    return kept


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@isolated
async def test_a_decode_cancelled_at_any_point_leaves_sequences_unchanged_or_empty(files, kind, unified):
    context = await open_context(files.deep[kind], contextSize=6144, sequences=3, unifiedCache=unified)
    texts = [text(30, seed) for seed in range(3)]
    expected = [await logits_after(context, tokens + PROMPT, i) for i, tokens in enumerate(texts)]

    async def prepare():
        for sequence, tokens in enumerate(texts):
            context.disposeSequence(sequence)
            await feed(context, tokens, sequence)
        context.initBatch(1400)  # three passes; sequence 1 takes no part
        context.addToBatch(0, 30, text(1100), [1099])
        context.addToBatch(2, 30, text(300), [299])
        return [span(context, sequence) for sequence in range(3)]

    await prepare()
    start = time.process_time()
    await context.decodeBatch()
    whole, log = time.process_time() - start, Log()
    for attempt, share in enumerate([0.1, 0.65, *[0.1] * 20]):
        if attempt >= 2 and log.shows_an_aborted_graph():  # or else each decode outran its cancel
            break
        before = await prepare()
        decoding = await started(context.decodeBatch(), share * whole)
        if decoding.done():
            continue
        await cancel(decoding)
        if kind == "window" and unified:  # any batch may take the cells that have left another's window
            assert span(context, 1)[0] <= 30 - WINDOW + 1
            before[1] = span(context, 1)[0], 29
        for i in range(3):
            kept = await assert_unchanged_or_empty(context, i, before[i], texts[i], expected[i])
            assert kept or kind == "recurrent" or (kind == "window" and i != 1)
    assert log.shows_an_aborted_graph()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [10, 600])
@isolated
async def test_a_cancel_that_comes_after_the_decode_has_finished_takes_it_back(files, kind, length):
    context = await open_context(files.of[kind], contextSize=2048, batchSize=240)
    expected = await logits_after(context, text(length) + PROMPT, 1)
    await logits_after(context, text(length))
    before = span(context)
    queue(context, text(240, 1))
    decoding = await finished_unseen(context.decodeBatch(), context)
    assert span(context)[1] == length + 239
    context.disposeSequence(1)  # a change to another sequence is no reason to keep the batch
    await cancel(decoding)
    with raises(RuntimeError, match="no logits"):
        context.getLogits()
    kept = await assert_unchanged_or_empty(context, 0, before, text(length), expected)
    assert kept == (kind == "attention" or (kind, length) == ("window", 10))


@isolated
async def test_a_late_cancel_leaves_alone_what_has_been_put_in_the_sequence_since(kit):
    state = await kit.context.getSequenceState(1)
    queue(kit.context, PROMPT)
    decoding = await started(kit.context.decodeBatch())
    restoring = await finished_unseen(kit.context.setSequenceState(0, state), kit.context)
    if not decoding.done():
        await cancel(decoding)
    await restoring
    assert_close(await logits_after(kit.context, PROMPT), expected_logits(BYSTANDER + PROMPT))


@isolated
async def test_a_cancel_during_the_rotation_of_shifted_keys_does_not_corrupt_them(tmp_path):
    model = await load(write_swa_model(tmp_path / "deep.gguf", layers=6, window=0))
    context = await open_context(model, contextSize=32768, sequences=1)  # every cell is rotated, used or not
    expected = await logits_after(context, text(40) + PROMPT)
    for step, cpu_seconds in enumerate([0.001, 0.004, 0.012], 1):
        assert context.removeTokenCellsFromSequence(0, 40 + 100 * (step - 1), -1)
        context.shiftSequenceTokenCells(0, 0, -1, 100)  # only distances between positions matter
        queue(context, text(500))
        decoding, until = await started(context.decodeBatch()), time.process_time() + cpu_seconds
        while time.process_time() < until:  # without yielding, so that even a late cancel takes it back
            time.sleep(0.001)
        await cancel(decoding)
        assert span(context) == (100 * step, 100 * step + 39)
        assert_close(await logits_after(context, PROMPT), expected)


async def with_a_long_batch(files):
    context = await open_context(files.endless, contextSize=4096)
    expected = await logits_after(context, BYSTANDER + PROMPT, 1)
    await feed(context, BYSTANDER)
    queue(context, text(2000))
    return context, expected


@isolated
async def test_a_timeout_stops_a_decode(files):
    context, expected = await with_a_long_batch(files)
    with raises(asyncio.TimeoutError):
        await asyncio.wait_for(context.decodeBatch(), 0.02)
    if sys.version_info >= (3, 11):
        with raises(TimeoutError):
            async with asyncio.timeout(0.02):
                await context.decodeBatch()
    assert_close(await logits_after(context, PROMPT), expected)


@isolated
async def test_repeated_cancels_still_wait_for_the_decode_to_stop(files):
    context, expected = await with_a_long_batch(files)
    decoding = await started(context.decodeBatch(), 0.01)
    while decoding.cancel():
        await asyncio.sleep(0)
    assert decoding.cancelled()
    assert_close(await logits_after(context, PROMPT), expected)


@isolated
async def test_a_cancel_hits_only_its_own_call(files):
    context, _ = await with_a_long_batch(files)
    assert context.removeTokenCellsFromSequence(0, 1, -1)
    queue(context, text(800))
    with held(context) as entered:
        running, skipped, following = [await started(context.decodeBatch()) for _ in range(3)]
        entered.wait()
        await cancel(skipped)
        cancelling = await started(cancel(running))
        await asyncio.sleep(0)  # in which the cancel reaches the worker
    await cancelling
    await following
    assert span(context) == (0, 800)


@isolated
async def test_closing_the_coroutine_stops_the_decode(files):
    context, expected = await with_a_long_batch(files)
    coroutine = context.decodeBatch()
    coroutine.send(None)
    coroutine.close()
    await context.getSequenceState(0)  # queues behind it
    assert_close(await logits_after(context, PROMPT), expected)


@isolated
async def test_a_late_cancel_of_sampling_takes_the_token_back(kit):
    def configured():
        sampler, grammar = AddonSampler(kit.model), AddonGrammar("root ::= [a-m] [n-z] [0-9]+")
        state = AddonGrammarEvaluationState(kit.model, grammar)
        penalties = {"repeatPenaltyTokens": [], "repeatPenalty": 5, "dryRepeatPenaltyStrength": 1}
        sampler.applyConfig(penalties, temperature=1, seed=1, grammarEvaluationState=state)
        return sampler

    steady, interrupted = configured(), configured()
    for _ in range(6):
        await cancel(await finished_unseen(kit.context.sampleToken(-1, interrupted, True), kit.context))
        expected = await kit.context.sampleToken(-1, steady, True)
        assert await kit.context.sampleToken(-1, interrupted, True) == expected


@isolated
async def test_a_late_cancel_of_a_restore_puts_the_old_sequence_back(kit):
    await feed(kit.context, PROMPT)
    state, path = await kit.context.getSequenceState(0), kit.folder / "saved.state"
    await kit.context.saveSequenceStateToFile(path, 0, PROMPT)
    await cancel(await finished_unseen(kit.context.setSequenceState(1, state), kit.context))
    await cancel(await finished_unseen(kit.context.loadSequenceStateFromFile(path, 1, 256), kit.context))


@isolated
async def test_a_cancelled_dispose_still_frees(files):
    context, _ = await with_a_long_batch(files)
    decoding = await started(context.decodeBatch(), 0.01)
    await cancel(await started(context.dispose()))
    with raises(DisposedError):
        await decoding
    assert not context._worker._thread.is_alive()


@isolated
async def test_a_cancelled_load_stops_and_can_be_tried_again(q8_path):
    fractions = []
    model = AddonModel(
        q8_path, gpuLayers=0, useMmap=False, checkTensors=True, onLoadProgress=fractions.append
    )
    log = Log()
    await cancel(await started(model.init(), 0.01))
    assert any("cancelled model load" in line for line in log)
    with raises(RuntimeError, match="not initialised"):
        model.tokenBos()
    fractions.clear()
    assert await model.init()
    assert (fractions[-1], model.tokenBos()) == (1, 1)


CTRL_C = """
    import asyncio, os, signal, sys, threading, time
    import llamaaddon

    def interrupt_when_working():
        until = time.process_time() + 0.02
        while time.process_time() < until:
            time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGINT)

    def interrupted(coroutine):
        async def main():
            threading.Thread(target=interrupt_when_working).start()
            await coroutine

        log = []
        llamaaddon.setLogger(lambda level, text: log.append(text))
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            return "".join(log)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    model = llamaaddon.AddonModel(sys.argv[1], gpuLayers=0)
    asyncio.run(model.init())
    context = llamaaddon.AddonContext(model, threads=1)
    asyncio.run(context.init())
    context.initBatch(2048)
    context.addToBatch(0, 0, [1] * 2048, [])
    assert "compute status: 1" in interrupted(context.decodeBatch())
    assert context.getSequenceKvCacheMaxPosition(0) == -1
    assert "cancelled model load" in interrupted(llamaaddon.AddonModel(sys.argv[2], useMmap=False).init())
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="sends POSIX signals")
def test_ctrl_c_stops_a_decode_and_a_load(files, q8_path):
    result = run_python(CTRL_C, files.endless, q8_path)
    assert (result.returncode, result.stderr) == (0, "")
