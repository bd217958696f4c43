"""Batches, logits, embeddings and the context's settings, against the tiny Llama's forward pass in NumPy."""

import asyncio
import itertools
import os
import re
import threading

import numpy as np
import pytest
from models import tiny_llama
from pytest import raises
from safety.isolation import isolated
from safety.kit import (
    PROMPT,
    VOCABULARY,
    Log,
    assert_close,
    cancel,
    expected_logits,
    load,
    logits_after,
    open_context,
    queue,
    span,
    started,
    text,
    weights,
)
from support import feed

import llamaaddon
from llamaaddon import ContextFullError, DecodeError, ModelLoadError


@pytest.mark.parametrize(
    "options", [{}, {"unifiedCache": True}, {"flashAttention": False}, {"threads": 2}, {"kvCacheType": "f32"}]
)
@isolated
async def test_a_batch_that_interleaves_sequences_gives_each_its_own_logits(files, options):
    context = await open_context(files.llama, sequences=3, **options)
    texts = {2: text(9, 2), 0: text(4, 0), 1: text(7, 1)}
    context.initBatch(20)
    rows = {}
    for start, end in (0, 3), (3, 9):
        for sequence, tokens in texts.items():
            part = tokens[start:end]
            wanted = sorted({0, len(part) - 1})
            indexes = context.addToBatch(sequence, start, part, wanted)
            assert indexes.dtype == np.uint32
            rows |= {int(i): tokens[: start + offset + 1] for i, offset in zip(indexes, wanted, strict=True)}
    await context.decodeBatch()
    assert list(rows) == [0, 2, 3, 5, 6, 8, 9, 14, 15, 16, 19]
    for index, tokens in rows.items():
        assert_close(context.getLogits(index), expected_logits(tokens))
    assert [span(context, sequence) for sequence in range(3)] == [(0, 3), (0, 6), (0, 8)]


@isolated
async def test_logits_are_a_copy_and_default_to_the_last_requested(kit):
    queue(kit.context, PROMPT, outputs=[0, 2])
    await kit.context.decodeBatch()
    logits = kit.context.getLogits()
    assert (logits.dtype, logits.shape) == (np.float32, (VOCABULARY,))
    kit.context.getLogits(2).fill(0)
    assert_close(kit.context.getLogits(2), expected_logits(PROMPT[:3]))
    await feed(kit.context, [1])
    assert_close(logits, expected_logits(PROMPT[:3]))


@isolated
async def test_a_batch_may_ask_for_no_logits(kit):
    queue(kit.context, PROMPT, outputs=[])
    await kit.context.decodeBatch()
    with raises(IndexError, match=r"those that do are \[\]"):
        kit.context.getLogits()
    assert_close(await logits_after(kit.context, [1]), expected_logits([*PROMPT, 1]))


@isolated
async def test_rows_of_the_embedding_table_act_as_their_tokens(kit):
    table = weights()["model.embed_tokens.weight"]
    kit.context.initBatch(6)
    for rows in table[PROMPT, :5], table[0], np.full((1, 64), np.nan):
        with raises(ValueError, match=r"finite, with shape \(n, 64\)"):
            kit.context.addEmbeddingsToBatch(0, 0, rows, [])
    kit.context.addEmbeddingsToBatch(0, 0, table[PROMPT], [4])
    with raises(ValueError, match="not both"):
        kit.context.addToBatch(0, 5, [1], [])
    await kit.context.decodeBatch()
    assert_close(kit.context.getLogits(4), expected_logits(PROMPT))


def expected_embeddings(tokens):
    """With the identity in place of the output matrix, the logits are the last hidden states."""
    return tiny_llama.forward(weights() | {"lm_head.weight": np.eye(64)}, tokens)


@isolated
async def test_embeddings_without_pooling_are_those_of_single_tokens(files):
    context = await open_context(files.llama, embeddings=True)
    await feed(context, PROMPT)
    expected = expected_embeddings(PROMPT)
    assert context.getEmbedding(5).dtype == np.float64
    assert_close(context.getEmbedding(5), expected[4])
    assert_close(context.getEmbedding(2, 10), expected[1, :10])
    assert_close(context.getSequenceEmbedding(0), expected[4])
    assert_close(context.getLogits(), expected_logits(PROMPT))
    with raises(IndexError, match="between 1 and 5, not 6"):
        context.getEmbedding(6)
    with raises(ValueError, match="inputTokensLength must be between 1"):
        context.getEmbedding(0)
    with raises(IndexError, match="sequence 1 was not in the last batch"):
        context.getSequenceEmbedding(1)


@pytest.mark.parametrize("pooling", [1, 2, 3], ids=["mean", "first", "last"])
@isolated
async def test_pooled_embeddings_are_kept_apart_by_sequence(files, pooling):
    model = await load(files.llama, overridesList=[("llama.pooling_type", pooling)])
    context = await open_context(model, embeddings=True)
    texts = text(6), text(3, 1)
    context.initBatch(9)
    context.addToBatch(1, 0, texts[1], [])
    context.addToBatch(0, 0, texts[0], [])
    await context.decodeBatch()
    for sequence, tokens in enumerate(texts):
        rows = expected_embeddings(tokens)
        assert_close(context.getSequenceEmbedding(sequence), [rows.mean(0), rows[0], rows[-1]][pooling - 1])
    assert_close(context.getEmbedding(6), context.getSequenceEmbedding(0))


@isolated
async def test_a_mean_over_more_than_one_pass_is_refused(files):
    model = await load(files.llama, overridesList=[("llama.pooling_type", 1)])
    context = await open_context(model, embeddings=True, contextSize=2048)
    with raises(ValueError, match=r"at most 512 tokens, not 513: raise batchSize"):
        await feed(context, text(513))


@isolated
async def test_embeddings_can_be_switched_on_and_off(kit):
    kit.context.setEmbeddings(True)
    with raises(RuntimeError, match="decodeBatch first"):
        kit.context.getEmbedding(1)
    await feed(kit.context, PROMPT)
    assert_close(kit.context.getEmbedding(5), expected_embeddings(PROMPT)[4])
    kit.context.setEmbeddings(False)
    with raises(RuntimeError, match="embeddings are off"):
        kit.context.getEmbedding(5)


@isolated
async def test_more_outputs_than_max_outputs_are_refused(files):
    context = await open_context(files.llama, maxOutputs=2)
    queue(context, PROMPT, outputs=[0, 1, 4])
    with raises(ValueError, match=r"maxOutputs\) must be between 0 and 2, not 3"):
        await context.decodeBatch()
    assert_close(await logits_after(context, PROMPT), expected_logits(PROMPT))


@isolated
async def test_a_model_without_an_encoder_refuses_to_encode(kit):
    queue(kit.context, PROMPT)
    with raises(RuntimeError, match="no encoder: use decodeBatch"):
        await kit.context.encodeBatch()


@isolated
async def test_an_encoder_decoder_decodes_only_what_it_has_encoded():
    model = await load(llamaaddon.resolve_model("hf:google/flan-t5-small"))
    context = await open_context(model, contextSize=2048)
    start = [model.decoderStartToken()]
    with raises(RuntimeError, match="encodeBatch must cover sequence 0"):
        await feed(context, start)
    queue(context, text(513))
    with raises(ValueError, match="at most 512 tokens, not 513"):
        await context.encodeBatch()

    source = [
        *model.tokenize("translate English to German: The house is wonderful.", False),
        model.tokenEos(),
    ]
    for _ in range(2):
        queue(context, source, position=0)
        await context.encodeBatch()
        with raises(RuntimeError, match="an encoder gives only embeddings"):
            context.getLogits()
        assert model.detokenize([(await logits_after(context, start)).argmax()]).strip() == "Das"
        queue(context, source, position=0)
        with raises(RuntimeError, match="sequence 0 still holds decoded tokens"):
            await context.encodeBatch()
        state = await context.getSequenceState(0)
        context.disposeSequence(0)
    with raises(RuntimeError, match="encodeBatch must cover sequence 1"):
        await feed(context, start, 1)

    await context.setSequenceState(0, state)
    context.disposeSequence(0)
    queue(context, source[3:], position=0)
    await context.encodeBatch()
    with raises(llamaaddon.StateFileError, match="it answers another input"):
        await context.setSequenceState(0, state)
    with raises(ValueError, match="ranking needs a reranker"):
        await open_context(model, ranking=True)

    # A context that has never encoded can be given another program's cells, and must not decode by itself.
    other = await open_context(model, contextSize=2048)
    await other.setSequenceState(0, state[: state.rindex(b'{"model"')])
    other.shiftSequenceTokenCells(0, 0, -1, 3)
    await other.setSequenceState(1, await other.getSequenceState(0))
    assert span(other, 1) == (3, 3)


@isolated
async def test_an_encoder_refuses_positions_past_its_table_and_has_no_logits():
    model = await load(llamaaddon.resolve_model("hf:sentence-transformers/all-MiniLM-L6-v2"))
    context = await open_context(model, contextSize=1024, batchSize=1024)
    with raises(ValueError, match="pass the model's last position, 511"):
        queue(context, text(513))
    await feed(context, PROMPT)
    with raises(RuntimeError, match="an encoder gives only embeddings"):
        await context.sampleToken(4, llamaaddon.AddonSampler(model))
    await context.setSequenceState(1, await context.getSequenceState(0))
    assert context.removeTokenCellsFromSequence(0, 0, 2)
    assert (span(context), context.canShift()) == ((-1, -1), False)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"contextSize": 100, "sequences": 1}, (256, 256, 100)),
        ({"contextSize": 256, "sequences": 2}, (512, 256, 256)),
        ({"contextSize": 1000, "sequences": 3, "batchSize": 7}, (1536, 512, 7)),
        ({"contextSize": 1000, "sequences": 3, "unifiedCache": True}, (1024, 1024, 1000)),
        ({"contextSize": 0, "sequences": 1}, (256, 256, 256)),
        ({"contextSize": None, "sequences": None}, (4096, 4096, 2048)),
    ],
)
@isolated
async def test_sizes_are_rounded_as_documented(files, options, sizes):
    context = await open_context(files.llama, **options)
    assert (context.getContextSize(), context.getSequenceContextSize(), context.getBatchSize()) == sizes


@isolated
async def test_a_context_that_llama_cpp_refuses_gives_the_reason(kit):
    with raises(ModelLoadError, match="quantized V cache requires flash_attn"):
        await open_context(kit.model, kvCacheType="q8_0", flashAttention=False)
    with raises(ValueError, match=r"batchSize \(2\).*sequences \(3\)"):
        await open_context(kit.model, batchSize=2, sequences=3)


@isolated
async def test_thread_counts(files):
    context = await open_context(files.llama, threads=None)
    assert context.getThreads() == context.getBatchThreads() == llamaaddon.getMathCores()
    context.setThreads(3, 2)
    assert (context.getThreads(), context.getBatchThreads()) == (3, 2)
    assert_close(await logits_after(context, PROMPT), expected_logits(PROMPT))
    with raises(ValueError, match=r"batchThreads must be between 0 and \d+, not -1"):
        context.setThreads(1, -1)
    assert context.getThreads() == 3
    context.setThreads(0)
    assert llamaaddon.getMathCores() <= context.getThreads() == context.getBatchThreads() <= os.cpu_count()


@pytest.mark.parametrize("tracking", [True, False])
@isolated
async def test_timings_are_logged_and_reset(files, tracking):
    context = await open_context(files.llama, performanceTracking=tracking)
    await feed(context, PROMPT)
    log = Log()
    context.printTimings()
    context.printTimings()
    first, second = re.findall(r"prompt eval time = *([\d.]+) ms / *(\d+) tokens", "".join(log))
    assert (float(first[0]) > 0, first[1], float(second[0])) == (tracking, "5", 0)


@isolated
async def test_the_draft_check_names_the_first_difference(kit):
    from llamaaddon.models import convert_model

    check = kit.context.ensureDraftContextIsCompatibleForSpeculative
    check(await open_context(kit.files.llama))
    with raises(ValueError, match=r"tokenBos\(\) is 256 there and 260 here"):
        check(await open_context(kit.files.of["window"]))
    tokenizer = tiny_llama.tokenizer()
    tokenizer["added_tokens"][-1]["content"] = "<other>"
    folder = tiny_llama.write_folder(kit.folder / "renamed", tokenizer_changes=tokenizer)
    with raises(ValueError, match="token 263 is '<other>' there and '<tool>' here"):
        check(await open_context(convert_model(folder, kit.folder / "renamed.gguf", "f32")))
    with raises(TypeError, match="must be an AddonContext"):
        check(kit.model)


@isolated
async def test_a_batch_that_overfills_one_sequence_changes_none(kit):
    await feed(kit.context, text(256))
    kit.context.initBatch(2)
    kit.context.addToBatch(1, span(kit.context, 1)[1] + 1, [1], [0])
    kit.context.addToBatch(0, 256, [1], [0])
    with raises(ContextFullError) as caught:
        await kit.context.decodeBatch()
    assert (caught.value.code, span(kit.context)) == (1, (0, 255))


@isolated
async def test_an_aborted_batch_has_code_2(files):
    context = await open_context(files.endless, contextSize=4096)
    queue(context, text(2048))
    decoding = await started(context._run(context._decode), 0.005)
    context._set_abort(True)
    with raises(DecodeError, match="aborted") as caught:
        await decoding
    assert (caught.value.code, span(context)) == (2, (-1, -1))


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="limits the address space as Linux does")
@isolated
async def test_running_out_of_memory_has_code_minus_2():
    import resource

    context = await open_context(
        llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct"), contextSize=4096
    )
    expected = await logits_after(context, PROMPT)
    queue(context, text(2048), 1, outputs=range(2048))  # 400 MB of logits
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (llamaaddon.getMemoryInfo()["total"] + 100 * 2**20, limits[1]))
    try:
        with raises(DecodeError, match="out of memory") as caught:
            await context.decodeBatch()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert (caught.value.code, span(context, 0), span(context, 1)) == (-2, (0, 4), (-1, -1))
    assert_close(await logits_after(context, PROMPT, 1), expected)


@isolated
async def test_another_coroutine_and_another_thread_run_during_a_decode(files):
    context = await open_context(files.endless, contextSize=2048, sequences=1)
    log = Log()
    queue(context, text(2048))
    decoding = await started(context.decodeBatch(), 0.01)
    for _ in range(100):
        await asyncio.sleep(0)
    sums = []
    thread = threading.Thread(target=lambda: sums.append(sum(range(1000))))
    thread.start()
    thread.join()
    await cancel(decoding)
    assert sums == [499500]
    assert log.shows_an_aborted_graph()  # so all of that happened while it was computing


@isolated
async def test_pooling_works_with_any_number_of_sequences_and_size_of_batch():
    model = await load(llamaaddon.resolve_model("hf:sentence-transformers/all-MiniLM-L6-v2"))
    vectors = []
    for sequences, size, batch in itertools.product((1, 3, 10), (0, 100, 512), (64, None, 700)):
        options = {"sequences": sequences, "contextSize": size, "batchSize": batch, "embeddings": True}
        async with await open_context(model, **options) as context:
            queue(context, text(9), sequences - 1)
            await context.decodeBatch()
            vectors.append(context.getSequenceEmbedding(sequences - 1))
    np.testing.assert_allclose(vectors, [vectors[0]] * len(vectors), atol=1e-3)


@isolated
async def test_keys_and_values_each_have_their_own_type(files):
    model, plain = [await load(files.of["attention"], kernels=name) for name in ("auto", "llama.cpp")]
    sizes = {}
    for keys, values in itertools.product(["f32", "f16", "bf16", "q8_0", "q5_1", "q4_0", "iq4_nl"], repeat=2):
        options, logits = {"kvCacheType": keys, "kvCacheValueType": llamaaddon.getGgmlType(values)}, []
        for each in plain, model:
            context = await open_context(each, flashAttention="auto", **options)
            await feed(context, text(39))
            logits.append(await logits_after(context, [7]))
        # Rounding to 4 or 5 bits turns a tiny difference into a whole step.
        is_coarse = {keys, values} & {"q5_1", "q4_0", "iq4_nl"}
        assert logits[1] == pytest.approx(logits[0], abs=0.15 if is_coarse else 0.03), (keys, values)
        sizes[keys, values] = context.getStateSize()
    assert sizes["f16", "f16"] > sizes["f16", "q8_0"] == sizes["q8_0", "f16"] > sizes["q8_0", "q4_0"]
    for value, error in (12, ValueError), (4, ValueError), ("i8", ValueError), (1.0, TypeError):
        with raises(error, match="kvCacheKeyType must be"):
            await open_context(model, kvCacheKeyType=value)


@isolated
async def test_sampling_reports_the_logits_after_the_chain(kit):
    context, sampler = kit.context, kit.sampler
    row = await logits_after(context, PROMPT)
    order = np.argsort(-row).tolist()
    token, probabilities, confidence, logits, weight = await context.sampleToken(-1, sampler, logits=True)
    assert (token, probabilities, confidence, weight) == (order[0], None, None, None)
    assert (logits[0::2], logits[1::2]) == (order, row[order].tolist())

    sampler.applyConfig(temperature=2, topK=9, seed=3)
    wanted = [order[5], order[20], order[5]]
    token, _, _, logits, weight = await context.sampleToken(
        -1, sampler, False, False, (wanted, True, True, True, 2), True
    )
    listed = [each for each in order if each in (*order[:2], order[5], order[8], token)]
    assert (logits[0::2], logits[1::2]) == (listed, pytest.approx(row[listed] / 2))
    assert weight == pytest.approx(np.exp((row[order[:9]] - row.max()) / 2).sum(), rel=1e-4)

    sampler.applyConfig(temperature=1, topK=9, tokenBiasKeys=order, tokenBiasValues=[-np.inf] * len(order))
    assert await context.sampleToken(-1, sampler, True, True, (wanted, True, True, True, 2), True) == (
        -1,
        [],
        None,
        [],
        0,
    )
    for asked in {"logits": 1}, {"logits": [1]}, {"logits": ([], 1, 1, 1, 1)}, {"totalLogitWeight": "yes"}:
        with raises(TypeError, match="must be True"):
            await context.sampleToken(-1, sampler, **asked)
