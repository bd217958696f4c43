"""Removing, shifting, saving and restoring the cells of a sequence, for each kind of memory."""

import numpy as np
import pytest
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    BYSTANDER,
    KINDS,
    PROMPT,
    assert_close,
    expected_logits,
    load,
    logits_after,
    open_context,
    span,
    text,
)
from support import feed
from tiny_swa import WINDOW, write_swa_model

from llamaaddon import StateFileError


@isolated
async def test_a_trimmed_sequence_continues_from_what_is_left(kit):
    await feed(kit.context, text(20))
    assert kit.context.removeTokenCellsFromSequence(0, 12, -1)
    assert span(kit.context) == (0, 11)
    assert_close(await logits_after(kit.context, PROMPT), expected_logits(text(20)[:12] + PROMPT))


@pytest.mark.parametrize(
    ("start", "end", "left"),
    [(-1, 3, (3, 9)), (2, 5, (0, 9)), (4, 4, (0, 9)), (10, 20, (0, 9)), (9, 99, (0, 8)), (-1, -1, (-1, -1))],
)
@isolated
async def test_removal_takes_a_half_open_range(kit, start, end, left):
    await feed(kit.context, text(10))
    assert kit.context.removeTokenCellsFromSequence(0, start, end)
    assert span(kit.context) == left
    with raises(ValueError, match=r"endPos \(2\) must not be below startPos \(5\)"):
        kit.context.removeTokenCellsFromSequence(0, 5, 2)


async def shifted(folder, **options):
    """A context after a gap was closed, and the logits that `PROMPT` should then give.

    With one layer, a cell depends only on its token and position, so a shift is exact.
    """
    window = options.pop("window", 0)
    model = await load(write_swa_model(folder / "shallow.gguf", layers=1, window=window))
    context, tokens = await open_context(model, **options), text(60)
    expected = await logits_after(context, tokens[:50] + tokens[55:] + PROMPT)
    context.disposeSequence(0)
    await feed(context, tokens)
    assert context.canShift()
    assert context.removeTokenCellsFromSequence(0, 50, 55)
    context.shiftSequenceTokenCells(0, 55, -1, -5)
    assert span(context) == (0, 54)
    return context, expected


MEMORIES = [{}, {"unifiedCache": True}, {"flashAttention": False}, {"window": WINDOW, "swaFullCache": True}]


@pytest.mark.parametrize("options", MEMORIES)
@isolated
async def test_closing_a_gap_equals_never_having_had_it(tmp_path, options):
    context, expected = await shifted(tmp_path, **options)
    assert_close(await logits_after(context, PROMPT), expected)


@pytest.mark.parametrize("options", MEMORIES)
@isolated
async def test_a_state_saved_right_after_a_shift_has_the_shift_applied(tmp_path, options):
    context, expected = await shifted(tmp_path, **options)
    await context.setSequenceState(1, await context.getSequenceState(0))
    for sequence in 1, 0:
        assert span(context, sequence)[1] == 54
        assert_close(await logits_after(context, PROMPT, sequence), expected)


@isolated
async def test_a_full_sequence_can_be_saved_right_after_a_shift(kit):
    await feed(kit.context, text(256))
    kit.context.shiftSequenceTokenCells(0, 0, -1, 100)
    await kit.context.setSequenceState(0, await kit.context.getSequenceState(0))
    assert kit.context.removeTokenCellsFromSequence(0, 300, -1)
    assert_close(await logits_after(kit.context, PROMPT), expected_logits(text(256)[:200] + PROMPT))


@isolated
async def test_cells_shifted_below_zero_are_dropped(kit):
    await feed(kit.context, text(10))
    kit.context.shiftSequenceTokenCells(0, -1, -1, -4)
    assert span(kit.context) == (0, 5)
    with raises(ValueError, match=r"shiftDelta must be between .* not 2147483647"):
        kit.context.shiftSequenceTokenCells(0, 0, -1, 2**31 - 1)


@isolated
async def test_a_recurrent_sequence_can_only_be_emptied(files):
    context = await open_context(files.of["recurrent"])
    expected = await logits_after(context, text(10) + PROMPT, 1)
    await feed(context, text(10))
    for start, end in (5, -1), (0, 5), (2, 5), (9, 10):
        assert not context.removeTokenCellsFromSequence(0, start, end)
    assert not context.canShift()
    with raises(RuntimeError, match="cannot be shifted"):
        context.shiftSequenceTokenCells(0, 0, -1, 1)
    assert_close(await logits_after(context, PROMPT), expected)
    assert context.removeTokenCellsFromSequence(0, 0, 15)
    assert_close(await logits_after(context, text(10) + PROMPT), expected)


@pytest.mark.parametrize("kept", [1, 100, 330, 380, 599])
@pytest.mark.parametrize("full", [False, True])
@isolated
async def test_a_trim_past_what_a_sliding_window_remembers_is_refused(files, kept, full):
    context = await open_context(files.of["window"], contextSize=2048, batchSize=64, swaFullCache=full)
    tokens = text(600)
    expected = await logits_after(context, tokens[:kept] + PROMPT, 1)
    await logits_after(context, tokens)
    before = span(context)
    assert (before[0] == 0) == full == context.canShift()
    trimmed = context.removeTokenCellsFromSequence(0, kept, -1)
    assert trimmed == (full or kept - WINDOW + 1 >= before[0])
    if not trimmed:
        assert span(context) == before
        context.disposeSequence(0)
        await logits_after(context, tokens[:kept])
    assert_close(await logits_after(context, PROMPT), expected)


@isolated
async def test_removing_all_that_a_sliding_window_holds_empties_the_other_layers_too(files):
    context = await open_context(files.of["window"], contextSize=2048, batchSize=64)
    empty, expected = context.getStateSize(), await logits_after(context, PROMPT)
    await logits_after(context, text(600))
    assert context.removeTokenCellsFromSequence(0, 100, 600)
    assert context.removeTokenCellsFromSequence(0, 600, 605) == (span(context) == (-1, -1))
    context.disposeSequence(0)
    assert context.getStateSize() == empty
    assert_close(await logits_after(context, PROMPT), expected)


@pytest.mark.parametrize("kind", KINDS)
@isolated
async def test_states_of_different_sizes_restore_in_any_order(files, kind):
    source, target = await open_context(files.of[kind]), await open_context(files.of[kind])
    states = []
    for count in 40, 0, 3, 100:
        source.disposeSequence(0)
        if count:
            await feed(source, text(count))
        states.append((count, await source.getSequenceState(0), await logits_after(source, PROMPT)))
    for count, state, expected in states + states[::-1]:
        await target.setSequenceState(1, state)
        assert span(target, 1)[1] == count - 1
        assert_close(await logits_after(target, PROMPT, 1), expected)


@isolated
async def test_a_state_in_memory_is_any_kind_of_bytes_and_knows_its_model(kit):
    state = await kit.context.getSequenceState(1)
    for given in (
        bytearray(state),
        memoryview(state),
        memoryview(np.repeat(np.frombuffer(state, "u1"), 2)[::2]),
    ):
        await kit.context.setSequenceState(0, given)
        assert_close(await logits_after(kit.context, PROMPT), expected_logits(BYSTANDER + PROMPT))
    with raises(TypeError, match="not str"):
        await kit.context.setSequenceState(1, "state")
    with raises(StateFileError, match="it has 0 bytes"):
        await kit.context.setSequenceState(1, b"")
    other = await open_context(await load(kit.files.llama, overridesList=[("llama.rope.freq_base", 50.0)]))
    with raises(StateFileError, match="another model"):
        await other.setSequenceState(0, state)


@isolated
async def test_the_state_size_follows_the_contents(files):
    context = await open_context(files.llama)
    empty = context.getStateSize()
    await feed(context, text(100))
    layers, keys_and_values, half_precision = 2, 2 * 64, 2
    assert context.getStateSize() - empty == pytest.approx(
        100 * layers * keys_and_values * half_precision, 0.05
    )
