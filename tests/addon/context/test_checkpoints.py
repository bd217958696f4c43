"""Checkpoints and copies of a sequence, against evaluating its tokens from the start."""

import pytest
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    BYSTANDER,
    PROMPT,
    assert_close,
    cancel,
    expected_logits,
    finished_unseen,
    load,
    logits_after,
    open_context,
    queue,
    span,
    text,
)
from support import feed
from tiny_swa import WINDOW, write_swa_model

import llamaaddon
from llamaaddon import AddonContextSequenceCheckpoint, ContextFullError, DisposedError

every_kind = pytest.mark.parametrize("kind", ["attention", "window", "hybrid", "recurrent"])
either_cache = pytest.mark.parametrize("unified", [False, True])
ROOMY = {"contextSize": 2048, "batchSize": 32}  # a window keeps little more than a batch


async def checkpoint_of(context, sequence=0):
    checkpoint = AddonContextSequenceCheckpoint()
    await checkpoint.init(context, sequence)
    return checkpoint


async def assert_holds(context, tokens, sequence=0):
    fresh = await open_context(context._model, **ROOMY)
    assert span(context, sequence)[1] == len(tokens) - 1
    assert_close(await logits_after(context, PROMPT, sequence), await logits_after(fresh, tokens + PROMPT))


@every_kind
@either_cache
@isolated
async def test_a_sequence_goes_back_to_each_of_its_checkpoints(files, kind, unified):
    context, tokens = await open_context(files.of[kind], unifiedCache=unified, **ROOMY), text(900)
    await feed(context, BYSTANDER, 1)
    checkpoints = []
    for start in range(0, 900, 300):
        await logits_after(context, tokens[start : start + 300])
        checkpoints.append(await checkpoint_of(context))
    assert kind == "attention" or not context.removeTokenCellsFromSequence(0, 300, -1)
    for checkpoint in checkpoints[1], checkpoints[1], checkpoints[0]:
        assert await context.restoreCheckpoint(checkpoint, checkpoint.maxPos, 0)
        await assert_holds(context, tokens[: checkpoint.maxPos + 1])
    await assert_holds(context, BYSTANDER, 1)
    assert checkpoints[0].size == checkpoints[2].size < len(await context.getSequenceState(0))


@every_kind
@isolated
async def test_it_goes_further_back_only_if_the_sequence_can_be_continued_there(files, kind):
    context, tokens = await open_context(files.of[kind], **ROOMY), text(700)
    await logits_after(context, tokens[: WINDOW - 1])
    early = await checkpoint_of(context)
    await logits_after(context, tokens[WINDOW - 1 : 100])
    late = await checkpoint_of(context)
    await logits_after(context, tokens[100:])
    for checkpoint, last, kinds in [
        (late, 100, []),
        (late, 90, ["attention"]),
        (early, 5, ["attention", "window"]),
    ]:
        is_restored = await context.restoreCheckpoint(checkpoint, last, 0)
        assert is_restored == (kind in kinds)
        tokens = tokens[: last + 1] if is_restored else tokens
        await assert_holds(context, tokens)
        tokens += PROMPT


@every_kind
@isolated
async def test_a_sequence_with_other_cells_is_not_joined_to_the_checkpoint(files, kind):
    context = await open_context(files.of[kind], **ROOMY)
    await feed(context, text(30))
    checkpoint = await checkpoint_of(context)
    assert await context.restoreCheckpoint(checkpoint, 29, 1) == (kind == "recurrent")
    for sequence in 0, 1:
        context.disposeSequence(sequence)
        await feed(context, text(32, 1), sequence)
        is_whole = kind == "recurrent"  # its checkpoint has all there is
        assert await context.restoreCheckpoint(checkpoint, 29, sequence) == is_whole
        await assert_holds(context, text(30) if is_whole else text(32, 1), sequence)

    context.disposeSequence(1)
    await logits_after(context, text(30) + BYSTANDER, 1)  # the same tokens give the same cells
    assert await context.restoreCheckpoint(checkpoint, 29, 1)
    await assert_holds(context, text(30), 1)


@isolated
async def test_cells_that_no_tokens_describe_are_told_apart_too(kit):
    context = kit.context
    context.setLoras([await kit.lora()], [1])
    await feed(context, text(20))
    checkpoint, expected = await checkpoint_of(context), await logits_after(context, PROMPT)
    assert await context.restoreCheckpoint(checkpoint, 19, 0)
    assert_close(await logits_after(context, PROMPT), expected)

    context.setLoras([], [])
    assert context.removeTokenCellsFromSequence(0, 10, -1)
    await feed(context, text(20)[10:])
    assert not await context.restoreCheckpoint(checkpoint, 19, 0)
    assert await context.restoreCheckpoint(checkpoint, 9, 0)


@isolated
async def test_a_shift_ends_the_earlier_checkpoints_and_not_the_later_ones(tmp_path):
    model = await load(write_swa_model(tmp_path / "shallow.gguf", layers=1))  # so that a shift is exact
    context, tokens = await open_context(model), text(32)
    await feed(context, tokens[:25])
    before = await checkpoint_of(context)
    await feed(context, tokens[25:])
    assert context.removeTokenCellsFromSequence(0, 20, 22)
    context.shiftSequenceTokenCells(0, 22, -1, -2)
    after = await checkpoint_of(context)
    await logits_after(context, text(200))
    assert not await context.restoreCheckpoint(before, 24, 0)
    assert await context.restoreCheckpoint(after, 29, 0)
    await assert_holds(context, tokens[:20] + tokens[22:])


@every_kind
@either_cache
@isolated
async def test_a_copy_replaces_the_target_and_goes_its_own_way(files, kind, unified):
    context = await open_context(files.of[kind], unifiedCache=unified, **ROOMY)
    await logits_after(context, text(60))
    await logits_after(context, text(90, 1), 1)
    assert await context.copySequenceStateFromOtherSequence(1, 0) == 59
    assert await context.copySequenceStateFromOtherSequence(0, 0) == 59
    state = await context.getSequenceState(1)  # before any batch
    if context.canShift():
        context.shiftSequenceTokenCells(0, 0, -1, 7)
    await feed(context, BYSTANDER)
    await assert_holds(context, text(60), 1)
    await context.setSequenceState(0, state)
    await assert_holds(context, text(60))


@isolated
async def test_a_copy_that_finds_no_room_or_is_cancelled_leaves_the_target(files):
    context = await open_context(files.llama, unifiedCache=True)
    await feed(context, BYSTANDER, 1)
    await feed(context, text(200))
    await cancel(await finished_unseen(context.copySequenceStateFromOtherSequence(1, 0), context))
    await feed(context, text(100))
    with raises(ContextFullError) as caught:
        await context.copySequenceStateFromOtherSequence(1, 0)
    assert (caught.value.needed, caught.value.available) == (600, 512)
    assert_close(await logits_after(context, PROMPT, 1), expected_logits(BYSTANDER + PROMPT))


@isolated
async def test_an_answer_is_copied_only_to_a_sequence_with_the_same_input():
    model = await load(llamaaddon.resolve_model("hf:google/flan-t5-small"))
    context, question = await open_context(model), model.tokenize("Translate to German: Good morning")
    queue(context, question)
    await context.encodeBatch()
    await feed(context, [model.decoderStartToken()])
    with raises(ValueError, match="answers another input"):
        await context.copySequenceStateFromOtherSequence(1, 0)

    context.disposeSequence(0)
    context.initBatch(2 * len(question))
    for sequence in 0, 1:
        context.addToBatch(sequence, 0, question, [])
    await context.encodeBatch()
    await feed(context, [model.decoderStartToken()])
    assert await context.copySequenceStateFromOtherSequence(1, 0) == 0
    assert_close(await logits_after(context, [5], 1), await logits_after(context, [5]))


@isolated
async def test_misusing_a_checkpoint(kit):
    context, checkpoint = kit.context, await checkpoint_of(kit.context, 1)
    other, unused = await open_context(kit.model), AddonContextSequenceCheckpoint()
    for call, error, message in [
        (lambda: other.restoreCheckpoint(checkpoint, 0, 0), ValueError, "another context"),
        (lambda: context.restoreCheckpoint(unused, 0, 1), RuntimeError, "not initialised"),
        (lambda: context.restoreCheckpoint(None, 0, 1), TypeError, "checkpoint must be"),
        (lambda: context.restoreCheckpoint(checkpoint, -2, 1), ValueError, "maxPosIndex"),
        (lambda: context.restoreCheckpoint(checkpoint, 0, 2), ValueError, "sequenceId"),
        (lambda: checkpoint.init(kit.model, 0), TypeError, "context must be"),
        (lambda: checkpoint.init(context, 2), ValueError, "sequenceId"),
        (lambda: context.copySequenceStateFromOtherSequence(1, 2), ValueError, "sourceSequenceId"),
        (lambda: context.copySequenceStateFromOtherSequence(-1, 0), ValueError, "targetSequenceId"),
    ]:
        with raises(error, match=message):
            await call()
    await cancel(await finished_unseen(checkpoint.init(context, 0), context))
    await other.dispose()
    with raises(DisposedError):
        await checkpoint.init(other, 0)
    assert checkpoint.maxPos == len(BYSTANDER) - 1

    checkpoint.dispose()
    for call in checkpoint.init(context, 0), context.restoreCheckpoint(checkpoint, 0, 1):
        with raises(DisposedError, match="Checkpoint"):
            await call
