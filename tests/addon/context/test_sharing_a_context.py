"""What a service needs of a context that many handlers share."""

import asyncio
import contextlib
import itertools
import pickle
import runpy
import struct
from pathlib import Path

import pytest
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    BYSTANDER,
    PROMPT,
    assert_close,
    cancel,
    expected_logits,
    held,
    load,
    logits_after,
    open_context,
    queue,
    span,
    started,
    text,
)
from support import feed

from llamaaddon import ContextFullError, StateFileError
from llamaaddon._core.state_streams import fitted

EXAMPLE = Path(__file__).parents[3] / "examples/continuous_batching.py"


@isolated
async def test_the_error_names_the_sequence_that_is_full(files):
    context = await open_context(files.llama, contextSize=768, sequences=3)
    await feed(context, text(250), 0)
    assert context.removeTokenCellsFromSequence(0, 0, 200)  # it has the highest position, and room
    await feed(context, text(240), 1)
    context.initBatch(100)
    for sequence, position, count in (0, 250, 50), (1, 240, 20), (2, 0, 30):
        context.addToBatch(sequence, position, text(count), [])
    with raises(ContextFullError, match="sequence 1 is full: no room for 20 more") as caught:
        await context.decodeBatch()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.sequence, error.needed, error.available) == (1, 260, 256)


@isolated
async def test_in_a_unified_cache_it_names_the_longest(files):
    context = await open_context(files.llama, unifiedCache=True)
    await feed(context, text(500), 1)
    with raises(ContextFullError, match="the longest is sequence 1") as caught:
        await feed(context, text(20), 0)
    assert (caught.value.sequence, caught.value.needed, caught.value.available) == (1, 520, 512)


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("kind", ["attention", "window", "hybrid", "recurrent"])
@isolated
async def test_a_state_fits_any_number_of_sequences(files, tmp_path, kind, flash):
    model, path = await load(files.of[kind]), tmp_path / "saved.state"
    layouts = [{"sequences": 3}, {"sequences": 4}, {"sequences": 1}, {"sequences": 3, "unifiedCache": True}]
    contexts = [
        (await open_context(model, flashAttention=flash, **each), each["sequences"]) for each in layouts
    ]
    for (source, count), (target, room) in itertools.permutations(contexts, 2):
        for sequence, length in zip(itertools.cycle(range(count)), [1, 40, 0, 2]):
            source.disposeSequence(sequence)
            if length:
                await feed(source, text(length), sequence)
            await source.saveSequenceStateToFile(path, sequence, text(length))
            assert (await target.loadSequenceStateFromFile(path, room - 1, 256)).tolist() == text(length)
            expected = await logits_after(source, PROMPT, sequence)
            assert_close(await logits_after(target, PROMPT, room - 1), expected)


@isolated
async def test_a_state_that_is_too_long_for_the_smaller_share_says_so(kit):
    source = await open_context(kit.model, sequences=1)
    await feed(source, text(300))
    with raises(StateFileError, match="longer than a sequence"):
        await kit.context.setSequenceState(1, await source.getSequenceState(0))


@pytest.mark.parametrize("parts", ["kk", "kkv", "kr", "krk", "vrk"])
@pytest.mark.parametrize("layers", [1, 2])
def test_caches_without_values_and_an_index_are_refitted(parts, layers):
    """As DeepSeek's and Kimi's are, of which there is no tiny model here. `r` is a recurrent state."""

    def state(streams, stream):
        cells = struct.pack("=7I4I", 2, 0, 1, 0, 1, 1, 0, 0, layers, 0, 0)
        rows = (struct.pack("=IQ", 1, 64) + b"\7" * 128) * layers
        opening, tail = struct.pack(f"=I{4 * stream}x", streams), bytes(4 * (streams - 1 - stream))
        spelled = {"k": opening + cells + rows + tail, "v": opening + cells + rows * 2 + tail}
        spelled["r"] = struct.pack("=5IIQ", 1, 1, 0, 0, 1, 0, 64) + b"\7" * 64
        return memoryview(b"".join(map(spelled.get, parts)))

    for streams, stream in (1, 0), (3, 0), (3, 1), (3, 2):
        assert fitted(state(streams, stream), state(4, 0)) == state(4, 3)


@isolated
async def test_an_idle_sequence_is_freed_while_a_batch_decodes(files):
    context = await open_context(files.llama, unifiedCache=True)
    await feed(context, text(400), 1)
    [row] = queue(context, BYSTANDER)
    with held(context):
        decoding = await started(context.decodeBatch())
        context.disposeSequence(1)
        with raises(ValueError, match="sequenceId"):
            context.disposeSequence(2)
    await decoding
    assert_close(context.getLogits(row), expected_logits(BYSTANDER))
    assert span(context, 1) == (-1, -1)
    assert_close(await logits_after(context, text(400)), expected_logits(BYSTANDER + text(400)))


@isolated
async def test_a_disposal_takes_its_turn_among_the_queued_calls(files):
    context = await open_context(files.llama)
    await feed(context, BYSTANDER, 1)
    empty, full = await context.getSequenceState(0), await context.getSequenceState(1)
    queue(context, PROMPT)
    with held(context):
        calls = [await started(context.decodeBatch()), await started(context.getSequenceState(1))]
        context.disposeSequence(1)
        context.disposeSequence(0)  # which is in the batch
        await cancel(await started(context.getSequenceState(1)))
        calls.append(await started(context.getSequenceState(0)))
        calls.append(await started(context.setSequenceState(1, full)))
    assert await asyncio.gather(*calls) == [None, full, empty, None]
    assert (span(context, 0), span(context, 1)) == ((-1, -1), (0, len(BYSTANDER) - 1))


@isolated
async def test_the_example_answers_as_if_each_request_were_alone(files):
    context = await open_context(files.llama, contextSize=768, sequences=3, batchSize=16)
    batcher = runpy.run_path(str(EXAMPLE))["Batcher"](context._model, context)
    server = asyncio.create_task(batcher.serve())

    async def answer(prompt):
        async with contextlib.aclosing(batcher.generate(prompt, 12)) as pieces:
            return [piece async for piece in pieces]

    prompts = ["Hello", "A longer prompt than fits in one batch", "Hi", "x" * 40, "Bye"]
    alone = [await answer(prompt) for prompt in prompts]
    context_decode, shared = context._decode, []
    context._decode = lambda: shared.append(len(batcher.running)) or context_decode()
    leaving = await started(answer("This client leaves"))
    together = asyncio.gather(*map(answer, ["x" * 300, *prompts]), return_exceptions=True)
    await asyncio.sleep(0)
    await cancel(leaving)
    refusal, *answers = await together
    assert isinstance(refusal, ContextFullError)
    assert answers == alone and max(shared) == 3
    assert len(shared) < 12 * len(prompts)
    await cancel(server)
