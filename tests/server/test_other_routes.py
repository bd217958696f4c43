"""Embeddings, reranking, tokens, models and metrics."""

import numpy as np
import pytest
from models import families, tiny_bert

import llamaaddon
from llamaaddon.models import convert_model
from server.serving import in_a_thread, metrics_of

TEXTS = ["A cat sleeps.", "Berlin has 3.7 million people.", "Bananas."]


async def test_embeddings_are_the_engines_as_floats_or_base64(client, async_client, server, engines):
    request = engines["org/embedder"].embed(TEXTS)
    direct, options = await request, {"model": "org/embedder", "input": TEXTS}
    for reply in (
        client.embeddings.create(**options),
        client.embeddings.create(**options, encoding_format="float", dimensions=384),
        await async_client.embeddings.create(**options),
    ):
        np.testing.assert_allclose([row.embedding for row in reply.data], direct, atol=1e-3)
        assert reply.usage.prompt_tokens == request.usage.prompt_tokens > 0
    [row] = server.post("/v1/embeddings", input="word " * 2000, truncate=True).json()["data"]
    assert len(row["embedding"]) == 384


def test_a_text_to_embed_gets_the_prompt_that_is_asked_for(tmp_path):
    path = convert_model(families.write_folder(tmp_path / "m", "roberta"), tmp_path / "m.gguf", "f32")
    with in_a_thread(llamaaddon.server.create_app({"m": llamaaddon.Engine(path, threads=1)})) as address:

        def embedded(text, **wish):
            return address.post("/v1/embeddings", input=text, **wish).json()["data"][0]["embedding"]

        assert embedded("a", prompt_name="query") == embedded("query, a", prompt="") != embedded("a")


def test_naming_a_prompt_of_a_file_that_has_none_is_refused(tmp_path):
    path = convert_model(tiny_bert.write_folder(tmp_path / "m"), tmp_path / "m.gguf", "f32")
    with in_a_thread(llamaaddon.server.create_app({"m": llamaaddon.Engine(path, threads=1)})) as address:
        reply = address.post("/v1/embeddings", input="a", prompt_name="query")
    assert reply.status_code == 400 and "as prompt=" in reply.json()["error"]["message"]


async def test_documents_come_back_best_first(server, engines):
    query = "How big is Berlin?"
    direct = await engines["reranker"].rank(query, TEXTS)
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    results = server.post("/v1/rerank", query=query, documents=documents).json()["results"]
    assert [result["index"] for result in results] == list(np.argsort(-direct))
    reply = server.post("/rerank", query=query, documents=documents, top_n=1, return_documents=True).json()
    best = {"index": 1, "relevance_score": pytest.approx(direct[1], abs=0.01), "document": {"text": TEXTS[1]}}
    assert reply["results"] == [best]


def test_tokens_go_both_ways(server, small):
    assert small.post("/tokenize", content="é<end>", with_pieces=True).json()["tokens"] == [
        {"id": 195, "piece": [195]},
        {"id": 169, "piece": [169]},
        {"id": 261, "piece": "<end>"},
    ]
    assert small.post("/tokenize", content="<end>", parse_special=False).json()["tokens"] == list(b"<end>")
    tokens = server.post("/tokenize", content="Grüße<|im_end|>").json()["tokens"]
    assert server.post("/detokenize", tokens=tokens).json() == {"content": "Grüße<|im_end|>"}
    framed = server.post("/tokenize", model="org/embedder", content="hello", add_special=True).json()
    assert framed["tokens"] == [101, 7592, 102]


def test_models_are_listed(client, server):
    assert [(model.id, model.kind) for model in client.models.list()] == [
        ("chat", "generative"),
        ("org/embedder", "embedding"),
        ("reranker", "reranker"),
    ]
    assert client.models.retrieve("org/embedder").context_length == 512
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()


def test_prometheus_reads_the_metrics_and_they_count(small):
    before, name = metrics_of(small), 'tiny "one"'
    for _ in range(2):
        small.post("/v1/completions", prompt="#0abcdefgh", max_tokens=5, ignore_eos=True)
    small.post("/v1/completions")
    after = metrics_of(small)
    expected = {
        ("llamacpp:prompt_tokens_total", name): 10,
        ("llamaaddon:cached_tokens_total", name): 10,
        ("llamacpp:tokens_predicted_total", name): 10,
        ("llamaaddon:requests_finished_total", name): 2,
        ("llamaaddon:time_to_first_token_seconds_count", name): 2,
        ("llamaaddon:time_to_first_token_seconds_bucket", "+Inf"): 2,
        ("llamaaddon:responses_total", "200"): 2,
        ("llamaaddon:responses_total", "400"): 1,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected


def test_the_metrics_have_the_caches_use_and_the_drafts(server, engines):
    prompt = "Repeat: " + "one two three four five six seven eight nine ten. " * 6
    server.post("/v1/completions", prompt=prompt, max_tokens=40, temperature=0, seed=1)
    stats, found = engines["chat"].stats(), metrics_of(server)
    assert 0 < found["llamaaddon:accepted_tokens_total", "chat"] == stats.accepted_tokens
    assert found["llamaaddon:drafted_tokens_total", "chat"] == stats.drafted_tokens
    used, cells = found["llamacpp:kv_cache_tokens", "chat"], found["llamaaddon:cache_cells", "chat"]
    assert 0 < found["llamacpp:kv_cache_usage_ratio", "chat"] == used / cells and cells == stats.cells_total
    assert found["llamaaddon:model_loaded", "reranker"] == 1


async def test_fewer_dimensions_are_the_first_ones_at_unit_length(client, engines):
    first = (await engines["org/embedder"].embed(TEXTS))[:, :64]
    reply = client.embeddings.create(model="org/embedder", input=TEXTS, dimensions=64)
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    np.testing.assert_allclose([row.embedding for row in reply.data], expected, atol=3e-3)


def test_coheres_second_version_and_teis_texts_rank_alike(server):
    query = "How big is Berlin?"
    results = server.post("/v2/rerank", query=query, documents=TEXTS).json()["results"]
    listed = server.post("/rerank", query=query, texts=TEXTS, return_text=True).json()
    assert [(each["index"], each["text"]) for each in listed] == [
        (r["index"], TEXTS[r["index"]]) for r in results
    ]
    assert listed[0]["index"] == 1 and listed[0]["score"] == pytest.approx(
        results[0]["relevance_score"], abs=0.01
    )
