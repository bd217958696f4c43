"""Embedders, rerankers and encoder-decoders, against transformers' recorded answers."""

import asyncio
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
from engines import GREEDY, opened, spy_on_pooling

from llamaaddon import ContextFullError, Engine, resolve_model
from llamaaddon._host import system


@pytest.fixture(scope="module")
def embedder(transformers_results):
    with opened("hf:" + transformers_results["embed"]["model"]) as engine:
        yield engine


@pytest.fixture(scope="module")
def reranker(transformers_results):
    with opened("hf:" + transformers_results["rank"]["model"]) as engine:
        yield engine


@pytest.fixture(scope="module")
def t5(transformers_results):
    with opened("hf:" + transformers_results["encoder_decoder"]["model"], sequences=2) as engine:
        yield engine


async def test_embeddings_match_transformers(embedder, transformers_results):
    reference = transformers_results["embed"]
    vectors = await embedder.embed(reference["sentences"])
    assert (vectors.shape, vectors.dtype) == ((2, 384), np.float32)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert (vectors * reference["unit_vectors"]).sum(axis=1).min() >= 0.999


async def test_packed_and_concurrent_texts_equal_single_calls(embedder):
    texts = ["", *(f"item {number} " + "word " * (number % 9) for number in range(90))]
    packed, reversed_ = await asyncio.gather(embedder.embed(texts), embedder.embed(reversed(texts)))
    assert (packed * reversed_[::-1]).sum(axis=1).min() > 0.9999
    for index in (0, 1, 63, 64, 90):
        assert packed[index] @ await embedder.embed(texts[index]) > 0.9999
    assert (await embedder.embed([])).shape == (0, 384)


async def test_the_default_type_stays_close_to_f16_on_words_and_passages(embedder, transformers_results):
    words = " ".join(topics[name] for name in ("execmodel", "objects")).split()
    texts = [" ".join(words[7 * n :][:length]) for n, length in enumerate([1, 2, 3, 5, 12, 40] * 30)]
    async with Engine(f"hf:{transformers_results['embed']['model']}:F16") as exact:
        assert (await embedder.embed(texts) * await exact.embed(texts)).sum(axis=1).min() > 0.999


async def test_a_late_refusal_does_not_wait_for_the_texts_before_it(embedder, monkeypatch):
    batches = spy_on_pooling(embedder, monkeypatch)
    with pytest.raises(ContextFullError, match="text 1000 has"):
        await embedder.embed(["word " * 400] * 1000 + ["word " * 600])
    assert 0 < len(batches) < 500


async def test_calls_of_one_text_share_batches_and_fail_alone(embedder, monkeypatch):
    texts = [f"item {number} " + "word " * (number % 9) for number in range(200)]
    expected, batches = await embedder.embed(texts), spy_on_pooling(embedder, monkeypatch)
    calls = [asyncio.ensure_future(embedder.embed(text)) for text in [*texts, "word " * 600, "cancelled"]]
    await asyncio.sleep(0)
    calls[-1].cancel()
    *vectors, too_long, cancelled = await asyncio.gather(*calls, return_exceptions=True)
    assert (expected * vectors).sum(axis=1).min() > 0.9999
    assert (type(too_long), type(cancelled)) == (ContextFullError, asyncio.CancelledError)
    assert len(batches) < 100


async def test_a_short_call_overtakes_a_long_one_whose_cancel_stops_its_work(embedder, monkeypatch):
    batches = spy_on_pooling(embedder, monkeypatch)
    long = asyncio.ensure_future(embedder.embed(["word " * 400] * 2000))
    while not batches:
        await asyncio.sleep(0.001)
    await embedder.embed("short")
    assert long.cancel()
    await asyncio.wait([long])
    seen = len(batches)
    for _ in range(5):
        await embedder.embed("short")
    assert sum(size > 100 for batch in batches[seen:] for size in batch) <= 1


async def test_concurrent_queries_are_ranked_apart(reranker):
    queries, documents = ["How big is Berlin?", "What is yellow?"], ["Berlin is large.", "Bananas are."]
    alone = [await reranker.rank(query, documents) for query in queries]
    together = await asyncio.gather(*(reranker.rank(query, documents) for query in queries * 8))
    assert np.array(together) == pytest.approx(np.array(alone * 8), abs=0.05)


async def test_a_text_that_is_too_long_raises_unless_it_may_be_cut(embedder):
    limit = embedder.context_size
    with pytest.raises(ContextFullError, match=f"text 1 has 602 tokens, and the limit is {limit}"):
        await embedder.embed(["short", "word " * 600])
    assert (await embedder.embed(["word " * 600], truncate=True)).shape == (1, 384)


async def test_an_embedder_reserves_no_more_than_its_positions(transformers_results):
    model = "hf:" + transformers_results["embed"]["model"]
    async with Engine(model, context_size=65536, cap_context_size=True) as engine:
        assert engine.context_size == engine._loaded.runner._context.getBatchSize() == 512


async def test_a_text_is_cut_where_sentence_transformers_cuts_it(embedder, transformers_results):
    text = "cat " * 254 + "bank " * 202
    whole, beginning = await embedder.embed([text, "cat " * 254])
    assert whole @ beginning < 0.99
    assert await embedder.embed(text, truncate=True) @ beginning > 0.9999
    async with Engine("hf:" + transformers_results["embed"]["model"], context_size=458) as sized:
        assert await sized.embed(text + "more " * 99, truncate=True) @ whole > 0.9999


async def test_rank_matches_transformers(reranker, transformers_results):
    reference = transformers_results["rank"]
    scores = await reranker.rank(reference["query"], reference["documents"] * 12)
    assert scores.dtype == np.float32
    assert scores == pytest.approx(reference["logits"] * 12, abs=0.1)
    assert (await reranker.rank("query", [])).shape == (0,)
    with pytest.raises(ContextFullError, match="document 0"):
        await reranker.rank("query", ["word " * 600])


async def test_a_reranker_file_with_no_pooling_type_or_labels_still_ranks(transformers_results, tmp_path):
    """That is how llama.cpp's converter writes them."""
    reference = transformers_results["rank"]
    data = resolve_model("hf:" + reference["model"]).read_bytes()
    for key in (gguf.Keys.LLM.POOLING_TYPE, gguf.Keys.Classifier.OUTPUT_LABELS):
        spelled = key.format(arch="bert").encode()
        data = data.replace(spelled, b"x" + spelled[1:], 1)
    (tmp_path / "plain.gguf").write_bytes(data)
    async with Engine(tmp_path / "plain.gguf") as engine:
        assert "bert.pooling_type" not in engine.model.getMetadata()
        scores = await engine.rank(reference["query"], reference["documents"])
    assert scores == pytest.approx(reference["logits"], abs=0.1)


async def test_an_encoder_decoder_matches_transformers_also_with_requests_waiting(t5, transformers_results):
    reference = transformers_results["encoder_decoder"]
    prompts = [reference["prompt"], "Answer: what colour is the sky?", "translate English to French: Hello"]
    alone = [(await t5.complete(prompt, max_tokens=12, **GREEDY)).text for prompt in prompts]
    assert alone[0] == reference["greedy_text"]
    doomed = asyncio.create_task(t5.complete("Write a story", ignore_eos=True))
    asyncio.get_running_loop().call_later(0.05, doomed.cancel)
    results = await asyncio.gather(*(t5.complete(prompt, max_tokens=12, **GREEDY) for prompt in prompts * 2))
    assert [result.text for result in results] == alone * 2
    assert (await t5.score(reference["prompt"], reference["greedy_text"])).is_greedy
    with pytest.raises(ContextFullError):
        await t5.complete("word " * 600)


async def test_asking_a_model_for_what_it_cannot_do_is_a_clear_error(smol, embedder, reranker):
    with pytest.raises(ValueError, match=r"chat needs a generative model.* is an embedding model"):
        embedder.chat("Hi")
    with pytest.raises(ValueError, match=r"rank needs a reranker.* is a generative model"):
        await smol.rank("query", ["a"])
    with pytest.raises(ValueError, match=r"embed needs an embedding model.* is a reranker"):
        await reranker.embed(["a"])
    with pytest.raises(TypeError, match="each text must be text, not int"):
        await embedder.embed(["a", 1])


@pytest.mark.parametrize(
    "constraint", [{"choices": ["yes", "no"]}, {"regex": "yes|no"}, {"grammar": 'root ::= "yes" | "no"'}]
)
async def test_a_constraint_keeps_the_answer_of_a_model_whose_words_begin_with_a_space(t5, constraint):
    questions = [f"{question} yes or no" for question in ("Can pigs fly?", "Is fire cold?", "Is water wet?")]
    free = [(await t5.complete(question, **GREEDY)).text for question in questions]
    assert "no" in free
    assert [(await t5.complete(question, **GREEDY, **constraint)).value for question in questions] == free


async def test_such_a_models_constrained_text_has_no_space_before_it(t5):
    assert (await t5.complete("What is 2 + 2?", schema={"enum": [4, 5]}, **GREEDY)).text in ("4", "5")
    assert (await t5.complete("Say nothing.", regex="", **GREEDY)).value == ""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
async def test_weights_are_copied_only_where_that_pays_or_is_asked_for(tiny_path, tmp_path, monkeypatch):
    path = shutil.copy(tiny_path, tmp_path / "own.gguf")

    async def is_mapped(free, huge_pages=True, **options):
        monkeypatch.setattr(
            system, "memory", lambda: {"free": int(free * path.stat().st_size), "total": 1 << 30}
        )
        monkeypatch.setattr(system, "has_huge_pages", lambda: huge_pages)
        async with Engine(path, devices=[], **options):
            return str(path) in Path("/proc/self/maps").read_text()

    assert not await is_mapped(4) and not await is_mapped(1, mmap=False)
    assert await is_mapped(3.9) and await is_mapped(4, huge_pages=False) and await is_mapped(4, mmap=True)


async def test_long_calls_take_turns_on_the_threads_that_tokenize(embedder):
    long = [
        asyncio.ensure_future(embedder.embed(["word " * 400] * 5000 + ["word " * 600])) for _ in range(40)
    ]
    await embedder.embed("short")
    assert all(call.cancel() for call in long)  # none has reached the text that it refuses
    await asyncio.wait(long)
