"""Embeddings, reranking, tokens, models and metrics."""

import numpy as np
import pytest
from models import families, tiny_bert
from prometheus_client.parser import text_string_to_metric_families

import llamaaddon
from llamaaddon.models import convert_model
from server.serving import in_a_thread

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
    def read():
        families = text_string_to_metric_families(small.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        assert {sample.labels.get("model") for sample in samples} - {None} == {'tiny "one"'}
        return {
            (each.name, each.labels.get("le") or each.labels.get("status")): each.value for each in samples
        }

    before = read()
    for _ in range(2):
        small.post("/v1/completions", prompt="#0abcdefgh", max_tokens=5, ignore_eos=True)
    small.post("/v1/completions")
    after = read()
    expected = {
        ("llamacpp:prompt_tokens_total", None): 10,
        ("llamaaddon:cached_tokens_total", None): 10,
        ("llamacpp:tokens_predicted_total", None): 10,
        ("llamaaddon:requests_finished_total", None): 2,
        ("llamaaddon:time_to_first_token_seconds_count", None): 2,
        ("llamaaddon:time_to_first_token_seconds_bucket", "+Inf"): 2,
        ("llamaaddon:responses_total", "200"): 2,
        ("llamaaddon:responses_total", "400"): 1,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
