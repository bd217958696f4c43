"""Ollama's routes, through its client."""

import json

import numpy as np
import ollama
import pytest

from server.serving import HI, City, calling, ollama_of

FRANCE = "What is the capital of France?"
GREEDY = {"temperature": 0, "num_predict": 100}


@pytest.fixture
def local(server):
    with ollama_of(server) as made:
        yield made


@pytest.fixture
def thinking(chained):
    with ollama_of(chained) as made:
        yield made


def weather(city: str) -> str:
    """Get the weather in a city."""
    return "Rain"


async def test_a_chat_is_the_engines_answer_whole_or_streamed(local, server, engines):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": FRANCE}]
    direct = await engines["chat"].chat(messages, temperature=0, stop=".")
    options = {"options": GREEDY | {"stop": ["."], "num_ctx": 2048, "repeat_last_n": 32, "typical_p": 1}}
    whole, pieces = (
        local.chat("chat:latest", messages, **options),
        [*local.chat("chat", messages, stream=True, **options)],
    )
    assert whole.message.content == "".join(piece.message.content for piece in pieces) == direct.text
    assert whole.model == "chat:latest" and [piece.done for piece in pieces] == [False] * (
        len(pieces) - 1
    ) + [True]
    async with ollama_of(server, ollama.AsyncClient) as awaited:
        lines = [
            line
            async for line in await awaited.generate(
                "chat", FRANCE, system="Be brief.", stream=True, **options
            )
        ]
    assert "".join(line.response for line in lines) == direct.text
    for last in (whole, pieces[-1], lines[-1]):
        assert (last.prompt_eval_count, last.eval_count) == (direct.usage.prompt_tokens, len(direct.tokens))
        assert (
            last.done_reason == "stop"
            and last.total_duration >= last.eval_duration + last.prompt_eval_duration > 0
        )


def test_curls_request_streams_unless_a_web_page_sends_it(small):
    data, form = (
        json.dumps({"prompt": "Hi", "options": GREEDY}),
        {"Content-Type": "application/x-www-form-urlencoded"},
    )
    reply = small.http.post("/api/generate", content=data, headers=form)
    assert (
        reply.headers["Content-Type"] == "application/x-ndjson"
        and json.loads(reply.text.split("\n")[-2])["done"]
    )
    assert (
        small.http.post("/api/generate", content=data, headers=form | {"Origin": small.url}).status_code
        == 415
    )
    assert small.http.post("/v1/messages", content=data, headers=form).status_code == 415


def test_options_reach_the_sampler(small):
    with ollama_of(small) as client:

        def ask(**options):
            options |= {"num_predict": 12, "ignore_eos": True}
            return client.generate('tiny "one"', "Hi", options=options, raw=True)

        assert ask(seed=1).response == ask(seed=1).response != ask(seed=2).response
        assert ask(top_k=1).response == ask(temperature=0).response
        assert (ask().done_reason, ask().eval_count, ask().prompt_eval_count) == ("length", 12, 2)


def test_a_context_carries_the_conversation_on(thinking, dictated):
    first = thinking.generate("chat", "Grüße", system="Rules", options=GREEDY)
    *_, second = thinking.generate("chat", "Two", context=first.context, options=GREEDY, stream=True)
    thinking.generate("chat", "Three", context=second.context, options=GREEDY)
    expected = ["Rules", "Grüße", first.response, "Two", first.response, "Three"]
    assert [message["content"] for message in dictated.asked[-1][0]] == expected


@pytest.mark.parametrize(("think", "thought"), [(None, "abc"), (True, "abc"), ("high", "abc"), (False, "")])
def test_thinking_is_kept_apart_and_can_be_switched_off(thinking, think, thought):
    options = {"think": think, "options": GREEDY}
    pieces = [piece.message.thinking or "" for piece in thinking.chat("chat", HI, stream=True, **options)]
    assert "".join(pieces) == (thinking.chat("chat", HI, **options).message.thinking or "") == thought
    assert (thinking.generate("chat", "Hi", **options).thinking or "") == thought


def test_calls_come_whole_and_go_back_with_their_results(thinking, dictated):
    calls = f"{calling('weather', city='Oslo')}\n{calling('weather', city='Rome')}"
    dictated.script += [calls] * 2
    options = {"tools": [weather], "think": False, "options": GREEDY | {"num_predict": 400}}
    pieces = [
        call
        for piece in thinking.chat("chat", HI, stream=True, **options)
        for call in piece.message.tool_calls or ()
    ]
    reply = thinking.chat("chat", HI, **options)
    assert pieces == reply.message.tool_calls and reply.done_reason == "stop"
    assert [call.function.arguments for call in pieces] == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("Rain", "Sun")]
    thinking.chat("chat", [*HI, reply.message, *results], **options)
    _, turn, *answered = dictated.asked[-1][0]
    assert [call["id"] for call in turn["tool_calls"]] == [each["tool_call_id"] for each in answered]
    assert calls in dictated.prompt() and "Get the weather in a city." in dictated.prompt()


def test_a_format_is_enforced(local):
    reply = local.chat(
        "chat", [{"role": "user", "content": FRANCE}], format=City.model_json_schema(), options=GREEDY
    )
    City.model_validate_json(reply.message.content)
    reply = local.generate("chat", 'Repeat this JSON: {"name": "Paris"}', format="json", options=GREEDY)
    assert json.loads(reply.response) == {"name": "Paris"}


def test_logprobs_and_a_continued_message(local):
    messages = [*HI, {"role": "assistant", "content": "The capital of France is"}]
    options = {"logprobs": True, "top_logprobs": 2, "options": GREEDY | {"num_predict": 1}}
    for reply in (
        local.chat("chat", messages, **options),
        next(local.chat("chat", messages, stream=True, **options)),
    ):
        [entry] = reply.logprobs
        assert reply.message.content == entry.token == entry.top_logprobs[0].token == " Paris"


def test_nothing_is_cut_unless_that_is_asked_for(local, server):
    turns = [{"role": role, "content": "word " * 50} for role in ("user", "assistant") * 20 + ("user",)]
    with pytest.raises(ollama.ResponseError, match="prompt is too long"):
        local.chat("chat", turns)
    assert local.chat("chat", turns, options={"truncate": True, "num_predict": 0}).prompt_eval_count < 1024
    reply = server.post(
        "/api/chat", messages=turns, truncate=True, stream=False, options={"num_predict": 0}
    ).json()
    assert reply["dropped_messages"][:2] == [0, 1]
    with pytest.raises(ollama.ResponseError, match="truncate"):
        local.embed("org/embedder", "word " * 600)
    assert len(local.embed("org/embedder", "word " * 600, truncate=True).embeddings) == 1


async def test_embeddings_are_the_engines(local, engines):
    direct = await (request := engines["org/embedder"].embed(["A cat.", "A dog."]))
    reply = local.embed("org/embedder:latest", ["A cat.", "A dog."])
    np.testing.assert_allclose(reply.embeddings, direct, atol=1e-3)
    assert reply.prompt_eval_count == request.usage.prompt_tokens
    np.testing.assert_allclose(local.embeddings("org/embedder", "A cat.").embedding, direct[0], atol=5e-3)
    assert np.linalg.norm(local.embed("org/embedder", "A cat.", dimensions=8).embeddings) == pytest.approx(1)


def test_models_are_described(local, thinking, server, q8_path):
    chat, embedder, _ = local.list().models
    assert (chat.model, chat.size, len(chat.digest)) == ("chat", q8_path.stat().st_size, 64)
    assert (chat.details.family, chat.details.parameter_size, chat.details.quantization_level) == (
        "llama",
        "134.52M",
        "Q8_0",
    )
    shown = local.show("chat")
    assert shown.modelinfo["llama.context_length"] == 1024 and "im_start" in shown.template
    assert shown.capabilities == ["completion", "tools"] and local.show(embedder.model).capabilities == [
        "embedding"
    ]
    assert "thinking" in thinking.show("chat").capabilities
    assert [(each.model, each.context_length) for each in local.ps().models][:2] == [
        ("chat", 1024),
        ("org/embedder", 512),
    ]
    assert server.http.get("/api/version").json()["version"].count(".") == 2


def test_no_request_downloads_makes_or_deletes_a_model(local):
    for attempt in (local.pull, local.push, local.delete, local.create, lambda name: local.copy(name, "b")):
        with pytest.raises(ollama.ResponseError, match="llamaaddon pull") as caught:
            attempt("chat")
        assert caught.value.status_code == 403
    with pytest.raises(ollama.ResponseError, match="no model") as caught:
        local.chat("hf:HuggingFaceTB/SmolLM2-135M-Instruct", HI)
    assert caught.value.status_code == 404
