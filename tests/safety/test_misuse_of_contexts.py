"""Careless calls on contexts and state files. After each, the kit's objects must still work."""

import asyncio

import pytest
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    PROMPT,
    assert_close,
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

from llamaaddon import (
    AddonContext,
    AddonSampler,
    ContextBusyError,
    ContextFullError,
    DecodeError,
    DisposedError,
    StateFileError,
)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("contextSize", -1),
        ("contextSize", -1000),
        ("contextSize", 10**9),
        ("batchSize", 0),
        ("sequences", 1000),
        ("threads", -3),
        ("threads", 100_000),
    ],
)
@isolated
async def test_an_option_out_of_range(kit, option, value):
    with raises(ValueError, match=rf"{option} must be between \d+ and \d+, not {value}"):
        await open_context(kit.model, **{option: value})


@isolated
async def test_using_a_context_before_init(kit):
    context = AddonContext(kit.model, contextSize=256, threads=1)
    with raises(RuntimeError, match="AddonContext is not initialised"):
        context.getContextSize()
    with raises(RuntimeError, match="AddonContext is not initialised"):
        await context.decodeBatch()
    await context.init()
    assert_close(await logits_after(context, PROMPT), expected_logits(PROMPT))


@isolated
async def test_adding_or_decoding_without_a_batch(kit):
    context = await open_context(kit.model)
    with raises(RuntimeError, match="initBatch"):
        await context.decodeBatch()
    with raises(RuntimeError, match="initBatch"):
        context.addToBatch(0, 0, PROMPT, [])
    assert_close(await logits_after(context, PROMPT), expected_logits(PROMPT))


@pytest.mark.parametrize("size", [-1, 0, 33])
@isolated
async def test_a_batch_size_out_of_range(kit, size):
    context = await open_context(kit.model, batchSize=32)
    with raises(ValueError, match=f"between 1 and 32, not {size}"):
        context.initBatch(size)


@isolated
async def test_a_batch_within_batch_size_but_larger_than_the_context(kit):
    context = await open_context(kit.model, batchSize=512, contextSize=256, sequences=1)
    with raises(ValueError, match="between 1 and 256, not 300"):
        await feed(context, text(300))


@isolated
async def test_decoding_an_empty_batch(kit):
    kit.context.initBatch(4)
    with raises(ValueError, match="batch is empty"):
        await kit.context.decodeBatch()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 2, text(7), []), ValueError, "holds 2 tokens and has room for 8, so 7 more"),
        ((0, 2, [1, 999999], []), ValueError, "between 0 and 271, not 999999"),
        ((5, 0, [1], []), ValueError, "sequenceId must be between 0 and 1, not 5"),
        ((-1, 0, [1], []), ValueError, "sequenceId must be between 0 and 1, not -1"),
        ((0, 2, [1, 2], [0, 2]), IndexError, "logitIndexes must be between 0 and 1, not 2"),
        ((0, 2, text(5), [4, 2]), ValueError, "ascending, but 2 follows 4"),
        ((0, 2, text(5), [2, 2]), ValueError, "ascending, but 2 follows 2"),
        ((0, -5, [1], []), ValueError, "firstTokenSequenceIndex must be between 0 and .*, not -5"),
        ((0, 2**30, [1], []), ValueError, "from position 1073741824 pass the model's last"),
    ],
)
@isolated
async def test_a_bad_addition_leaves_the_batch_unchanged(kit, arguments, error, message):
    kit.context.initBatch(8)
    kit.context.addToBatch(0, 0, PROMPT[:2], [])
    with raises(error, match=message):
        kit.context.addToBatch(*arguments)
    assert kit.context.addToBatch(0, 2, PROMPT[2:], [2]).tolist() == [4]
    await kit.context.decodeBatch()
    assert_close(kit.context.getLogits(4), expected_logits(PROMPT))


@isolated
async def test_a_gap_in_positions(kit):
    await feed(kit.context, PROMPT)
    queue(kit.context, [1], position=9)
    with raises(DecodeError, match="sequence 0 must continue at position 5, not 9") as caught:
        await kit.context.decodeBatch()
    assert caught.value.code == -1
    assert span(kit.context) == (0, 4)


@isolated
async def test_decoding_the_same_batch_again(kit):
    await feed(kit.context, PROMPT)
    with raises(DecodeError, match="position 5, not 0"):
        await kit.context.decodeBatch()
    assert span(kit.context) == (0, 4)


@isolated
async def test_a_full_context(kit):
    await feed(kit.context, text(250))
    with raises(ContextFullError, match=r"no room for 7 more tokens.*256") as caught:
        await feed(kit.context, text(7))
    assert caught.value.code == 1
    assert_close(await logits_after(kit.context, text(6)), expected_logits(text(250) + text(6)))


@pytest.mark.parametrize("sequence", [-1, 2, 5, 999])
@isolated
async def test_a_sequence_that_does_not_exist(kit, sequence):
    context, path = kit.context, await saved(kit)
    for call in (
        lambda: context.removeTokenCellsFromSequence(sequence, 0, 1),
        lambda: context.getSequenceKvCacheMinPosition(sequence),
        lambda: context.getSequenceKvCacheMaxPosition(sequence),
        lambda: context.disposeSequence(sequence),
        lambda: context.shiftSequenceTokenCells(sequence, 0, 1, 1),
        lambda: context.getSequenceEmbedding(sequence),
        lambda: context.getSequenceState(sequence),
        lambda: context.setSequenceState(sequence, path.read_bytes()),
        lambda: context.saveSequenceStateToFile(path, sequence, []),
        lambda: context.loadSequenceStateFromFile(path, sequence, 256),
    ):
        with raises(ValueError, match=f"sequenceId must be between 0 and 1, not {sequence}"):
            await call()


@isolated
async def test_shifting_onto_occupied_positions(kit):
    await feed(kit.context, PROMPT)
    with raises(ValueError, match="by -2 would move a cell onto position 1"):
        kit.context.shiftSequenceTokenCells(0, 3, 5, -2)
    assert_close(await logits_after(kit.context, [1]), expected_logits([*PROMPT, 1]))


@pytest.mark.parametrize("disposed", ["context", "model"])
@isolated
async def test_using_a_context_after_disposal(files, disposed):
    model = await load(files.llama)
    context, sampler = await open_context(model), AddonSampler(model)
    await feed(context, PROMPT)
    queue(context, [1])
    await {"context": context, "model": model}[disposed].dispose()
    for call in (context.decodeBatch, lambda: context.sampleToken(-1, sampler), context.printTimings):
        with raises(DisposedError, match="AddonContext has been disposed of"):
            await call()


async def long_decode(files):
    context = await open_context(files.endless, contextSize=4096)
    queue(context, text(2048))
    return context, await started(context.decodeBatch(), 0.005)


@isolated
async def test_disposing_of_a_context_during_a_decode(kit):
    context, decoding = await long_decode(kit.files)
    queued = await started(context.getSequenceState(0))
    await context.dispose()
    for task in (decoding, queued):
        with raises(DisposedError, match="AddonContext"):
            await task


@isolated
async def test_two_concurrent_decodes_of_one_batch(kit):
    queue(kit.context, PROMPT)
    both = kit.context.decodeBatch(), kit.context.decodeBatch()
    first, second = await asyncio.gather(*both, return_exceptions=True)
    assert first is None
    assert isinstance(second, DecodeError)
    assert_close(kit.context.getLogits(), expected_logits(PROMPT))


@isolated
async def test_making_another_batch_while_one_is_decoded(files):
    context, decoding = await long_decode(files)
    with raises(ContextBusyError, match="AddonContext is busy"):
        context.initBatch(5)
    with raises(ContextBusyError, match="AddonContext is busy"):
        context.addToBatch(1, 0, PROMPT, [])
    await decoding
    await feed(context, PROMPT, 1)
    assert (span(context, 0), span(context, 1)) == ((0, 2047), (0, 4))


@isolated
async def test_replacing_the_batch_just_after_starting_a_decode(files):
    context = await open_context(files.deep["attention"], contextSize=4096)
    queue(context, text(1024))
    with held(context):
        decoding = await started(context.decodeBatch())
        with raises(ContextBusyError, match="await the call"):
            context.initBatch(5)
    await decoding
    assert span(context) == (0, 1023)


@isolated
async def test_sampling_before_any_decode(kit):
    with raises(RuntimeError, match=r"no logits.*decodeBatch"):
        await (await open_context(kit.model)).sampleToken(0, kit.sampler)


@pytest.mark.parametrize("index", [99, 2, -2])
@isolated
async def test_sampling_an_index_without_logits(kit, index):
    await feed(kit.context, PROMPT)
    with raises(IndexError, match=rf"index {index} has no logits; those that do are \[4\]"):
        await kit.context.sampleToken(index, kit.sampler)
    assert await kit.context.sampleToken(4, kit.sampler) == expected_logits(PROMPT).argmax()


@isolated
async def test_asking_for_an_embedding_without_the_option(kit):
    with raises(RuntimeError, match="embeddings=True"):
        kit.context.getEmbedding(1)


@isolated
async def test_ranking_with_a_model_that_does_not_rank_gives_one_value(kit):
    context = await open_context(kit.model, embeddings=True, ranking=True)
    await feed(context, PROMPT)
    assert context.getEmbedding(5).shape == (1,)


async def saved(kit, context=None):
    context = context or await open_context(kit.model)
    await feed(context, PROMPT)
    await context.saveSequenceStateToFile(kit.folder / "saved.state", 0, PROMPT)
    return kit.folder / "saved.state"


# These load over the kit's sequence 1, which must come through unchanged.


@isolated
async def test_a_missing_state_file(kit):
    with raises(FileNotFoundError, match=r"absent\.state"):
        await kit.context.loadSequenceStateFromFile(kit.folder / "absent.state", 1, 256)


@isolated
async def test_a_truncated_state_file(kit):
    path = await saved(kit)
    path.write_bytes(path.read_bytes()[:1000])
    with raises(StateFileError, match=r"saved\.state.*truncated"):
        await kit.context.loadSequenceStateFromFile(path, 1, 256)


@isolated
async def test_a_state_file_with_trailing_bytes(kit):
    path = await saved(kit)
    path.write_bytes(path.read_bytes() + b"more")
    with raises(StateFileError, match="unexpected bytes follow"):
        await kit.context.loadSequenceStateFromFile(path, 1, 256)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flashAttention": False}, "another flashAttention"),
        ({"kvCacheValueType": "q8_0"}, "another kvCacheType"),
        ({"kvCacheValueType": "bf16"}, "another kvCacheType"),
        ({"kvCacheType": "f32"}, "another kvCacheType"),
        ({"kvCacheType": "q8_0"}, "another kvCacheType"),
    ],
)
@isolated
async def test_a_state_from_a_context_with_other_options(kit, options, message):
    path = await saved(kit, await open_context(kit.model, **options))
    with raises(StateFileError, match=message) as caught:
        await kit.context.loadSequenceStateFromFile(path, 1, 256)
    assert caught.value.tokens == PROMPT


@isolated
async def test_a_state_from_other_rope_settings(kit):
    other = await load(kit.files.llama, overridesList=[("llama.rope.freq_base", 50.0)])
    path = await saved(kit, await open_context(other))
    with raises(StateFileError, match="other metadata overrides"):
        await kit.context.loadSequenceStateFromFile(path, 1, 256)


@isolated
async def test_a_state_longer_than_max_context_size(kit):
    with raises(StateFileError, match=r"5 tokens, more than maxContextSize \(4\)"):
        await kit.context.loadSequenceStateFromFile(await saved(kit), 1, 4)


@isolated
async def test_a_negative_max_context_size(kit):
    with raises(ValueError, match=r"maxContextSize must be between 0 and \d+, not -1"):
        await kit.context.loadSequenceStateFromFile(await saved(kit), 1, -1)


@isolated
async def test_saving_into_a_missing_folder(kit):
    with raises(FileNotFoundError, match=r"absent/saved\.state"):
        await kit.context.saveSequenceStateToFile(kit.folder / "absent/saved.state", 0, [])


@pytest.mark.parametrize("count", [1, 6])
@isolated
async def test_saving_another_number_of_tokens_than_are_cached(kit, count):
    await feed(kit.context, PROMPT)
    with raises(ValueError, match=f"holds 5 tokens, but {count} were given"):
        await kit.context.saveSequenceStateToFile(kit.folder / "saved.state", 0, text(count))
    assert not list(kit.folder.iterdir())
