"""Chat Completions and Completions through OpenAI's client, against the Engine called directly."""

import asyncio
import json
import threading

import httpx
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field

from llamaaddon._grammars import json_schema
from llamaaddon.server import create_app
from server.serving import HI, City, in_a_thread

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls Completions

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 12}


async def test_a_chat_is_the_engines_answer_whole_or_streamed(client, async_client, engines):
    greedy = {"temperature": 0, "stop": "."}
    direct = await engines["chat"].chat(FRANCE, **greedy)
    assert "Paris" in direct.text
    for reply in (
        client.chat.completions.create(model="chat", messages=FRANCE, **greedy),
        await async_client.chat.completions.create(model="chat", messages=FRANCE, **greedy),
    ):
        [choice], usage = reply.choices, reply.usage
        assert (choice.message.content, choice.finish_reason) == (direct.text, direct.finish_reason)
        assert (usage.prompt_tokens, usage.completion_tokens) == (
            direct.usage.prompt_tokens,
            len(direct.tokens),
        )
        assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens

    options = {"model": "chat", "messages": FRANCE, "stream_options": {"include_usage": True}, **greedy}
    with client.chat.completions.stream(**options) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == direct.text
        assert stream.get_final_completion().usage.total_tokens == usage.total_tokens
    async with async_client.chat.completions.stream(**options) as stream:
        assert (await stream.get_final_completion()).choices[0].message.content == direct.text


def test_answers_have_openais_shapes(server):
    body = {"messages": HI, "max_tokens": 3, "ignore_eos": True, "top_logprobs": 2, "logprobs": True}
    ChatCompletion.model_validate(server.post("/v1/chat/completions", **body).json(), strict=True)
    Completion.model_validate(server.post("/v1/completions", prompt="Hi", logprobs=1).json(), strict=True)
    *chunks, done = server.events("/v1/chat/completions", **body, stream_options={"include_usage": True})
    first, *middle, ending, usage = (ChatCompletionChunk.model_validate(each, strict=True) for each in chunks)
    assert (done, first.choices[0].delta.role, ending.choices[0].finish_reason) == (
        "[DONE]",
        "assistant",
        "length",
    )
    assert (usage.choices, usage.usage.completion_tokens) == ([], 3)
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in middle) == 3
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert all(chunk["choices"] for chunk in server.events("/v1/chat/completions", **body)[:-1])


async def test_structured_output_parses(client, async_client):
    options = {"model": "chat", "messages": FRANCE, "response_format": City, "seed": 1}
    assert isinstance(client.chat.completions.parse(**options).choices[0].message.parsed, City)
    assert isinstance((await async_client.chat.completions.parse(**options)).choices[0].message.parsed, City)
    with client.chat.completions.stream(**options) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, City)
    messages = [{"role": "user", "content": 'Repeat this JSON: {"name": "Paris"}'}]
    reply = client.chat.completions.create(
        messages=messages, response_format={"type": "json_object"}, **GREEDY
    )
    assert json.loads(reply.choices[0].message.content) == {"name": "Paris"}


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(server):
    schema = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "maxItems": 2}

    def ask(strict):
        wish = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}
        return server.post("/v1/chat/completions", messages=HI, seed=1, response_format=wish).json()

    assert ask(True)["error"]["param"] == "response_format"
    schema |= {"minItems": 1, "maxItems": 1}
    assert isinstance(json.loads(ask(None)["choices"][0]["message"]["content"]), list)


def test_output_that_breaks_a_rule_which_was_not_enforced_is_an_error(server):
    schema = {"type": "array", "items": {"const": 1}, "uniqueItems": True, "minItems": 3, "maxItems": 3}
    wish = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = server.post("/v1/chat/completions", messages=HI, response_format=wish)
    assert reply.status_code == 400 and "uniqueItems" in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"] == "response_format"
    events = server.events("/v1/chat/completions", messages=HI, response_format=wish)
    assert "uniqueItems" in events[-1]["error"]["message"]


async def test_logprobs_are_the_engines(client, engines):
    await engines["chat"].chat(FRANCE, max_tokens=1)  # so that all three find the same in the cache
    direct = await engines["chat"].chat(FRANCE, temperature=0, max_tokens=12, top_logprobs=3)
    options = {"messages": FRANCE, "logprobs": True, "top_logprobs": 3, **GREEDY}
    with client.chat.completions.stream(**options) as stream:
        streamed = [
            entry for event in stream if event.type == "logprobs.content.delta" for entry in event.content
        ]
    for entries in (streamed, client.chat.completions.create(**options).choices[0].logprobs.content):
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == direct.text
        assert [entry.logprob for entry in entries] == pytest.approx(direct.logprobs, abs=0.1)
        assert all([top.token for top in entry.top_logprobs][:1] == [entry.token] for entry in entries)
        assert {len(entry.top_logprobs) for entry in entries} == {3}


def test_stops_and_biases_act(client, server):
    def ask(**options):
        return client.completions.create(prompt="The capital of France is", **GREEDY, **options).choices[0]

    [paris] = server.post("/tokenize", content=" Paris").json()["tokens"]
    assert ask().text.startswith(" Paris.")
    assert (ask(stop=".").text, ask(stop=["", "is"]).finish_reason) == (" Paris", "stop")
    assert " Paris" not in ask(logit_bias={str(paris): -100}).text
    assert " Paris" not in ask(extra_body={"logit_bias": [[paris, False]]}).text
    assert ask(logit_bias={str(paris): 100}).text == " Paris" * 12


@pytest.mark.parametrize("seed", [7, 2**32 - 1, 2**40, -5])
def test_a_seed_repeats_and_each_of_n_is_its_own_sample(small, seed):
    body = {"messages": HI, "n": 3, "seed": seed, "max_tokens": 20, "ignore_eos": True}
    reply = small.post("/v1/chat/completions", **body).json()
    texts, streamed = [choice["message"]["content"] for choice in reply["choices"]], ["", "", ""]
    for chunk in small.events("/v1/chat/completions", **body)[:-1]:
        [choice] = chunk["choices"]
        streamed[choice["index"]] += choice["delta"].get("content", "")
    assert streamed == texts and len(set(texts)) == 3 and reply["usage"]["completion_tokens"] == 60


async def test_completions_take_several_prompts_as_text_or_ids(small, small_engine):
    prompts, options = ["One", "Two"], {"temperature": 0, "ignore_eos": True}
    direct = await asyncio.gather(
        *(small_engine.complete(each, max_tokens=16, **options) for each in prompts)
    )
    texts = [result.text for result in direct]
    for given in (prompts, [list(prompt.encode()) for prompt in prompts]):
        reply = small.post("/v1/completions", prompt=given, **options).json()
        assert [choice["text"] for choice in reply["choices"]] == texts
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (6, 32)
    streamed = [""] * 4
    for chunk in small.events("/v1/completions", prompt=prompts, n=2, echo=True, **options)[:-1]:
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == ["One" + texts[0]] * 2 + ["Two" + texts[1]] * 2


def test_logprobs_of_a_completion_say_where_each_token_is(client):
    prompt = "Café, the capital of France is"
    [choice] = client.completions.create(prompt=prompt, logprobs=2, **GREEDY).choices
    rated, whole = choice.logprobs, prompt + choice.text
    assert "".join(rated.tokens) == choice.text
    assert all(map(whole.startswith, rated.tokens, rated.text_offset))
    assert [max(top.values()) for top in rated.top_logprobs] == rated.token_logprobs


def test_what_clients_really_send_is_taken(server):
    nulls = """model n stop seed stream stream_options temperature top_p logit_bias logprobs top_logprobs
        tools tool_choice parallel_tool_calls response_format max_completion_tokens reasoning_effort
        functions audio"""
    habits = {
        "seed": -1,
        "top_k": -1,
        "stop": [],
        "tools": [],
        "tool_choice": "auto",
        "n": 1.0,
        "mirostat": 0,
    }
    habits |= {"logit_bias": {}, "user": "a", "store": False, "new_field": {}, "grammar": "", "model": ""}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief.", "cache_control": {}}]},
        {"role": "user", "content": "Hi", "name": None, "timestamp": 1, "images": []},
        {"role": "assistant", "content": "Hello", "tool_calls": None, "refusal": None, "annotations": []},
        *HI,
    ]
    for extra in (dict.fromkeys(nulls.split()), habits):
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=0, **extra)
        assert reply.status_code == 200, reply.text
    text = json.dumps({"content": "é"}, ensure_ascii=False)
    headers = {"Content-Type": "Application/JSON; charset=utf-8"}
    replies = [
        server.http.post("/tokenize", content=text.encode(encoding), headers=headers).json()["tokens"]
        for encoding in ("utf-8", "utf-8-sig", "utf-16")
    ]
    assert replies == [replies[0]] * 3


def test_template_variables_and_an_allowed_grammar_reach_the_engine(small):
    body = {"messages": HI, "chat_template_kwargs": {"ending": "!!!"}, "grammar": 'root ::= "yes"'}
    reply = small.post("/v1/chat/completions", **body).json()
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]) == (5, "yes")


@pytest.mark.parametrize("field", ["user", "safety_identifier", "cache_salt"])
def test_callers_are_kept_apart(small, field):
    def cached(name):
        body = {"prompt": f"{field} has a secret", "max_tokens": 1, field: name}
        return small.post("/v1/completions", **body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, len(f"{field} has a secret")]


def test_another_machine_that_names_no_user_is_kept_apart(small):
    """All of these addresses are loopback."""

    def cached(source):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=source), trust_env=False) as http:
            body = {"prompt": "An address has a secret", "max_tokens": 1}
            usage = http.post(f"{small.url}/v1/completions", json=body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 10

    assert [*map(cached, ["127.0.0.2", "127.0.0.3", "127.0.0.1", "127.0.0.2"])] == [False, False, False, True]
    assert small.post("/v1/completions", prompt="An", user="\x00127.0.0.2").json()["error"]["param"] == "user"


async def test_an_echo_has_the_prompts_logprobs_as_score_has(client, engines):
    prompt, engine = "Café, the capital of France is Paris", engines["chat"]
    ids = engine.model.tokenize(prompt).tolist()
    score = await engine.score(ids[:1], ids[1:])
    options = GREEDY | {"echo": True, "logprobs": 2, "max_tokens": 1}
    for given in (prompt, ids):
        [choice] = client.completions.create(prompt=given, **options).choices
        rated = choice.logprobs
        assert "".join(rated.tokens) == choice.text and choice.text.startswith(prompt)
        assert all(map(choice.text.startswith, rated.tokens, rated.text_offset))
        assert (rated.token_logprobs[0], rated.top_logprobs[0]) == (None, None)
        assert rated.token_logprobs[1:-1] == pytest.approx(score.logprobs, abs=0.15)
        for token, logprob, top in [
            *zip(rated.tokens, rated.token_logprobs, rated.top_logprobs, strict=True)
        ][1:]:
            assert top[token] == logprob and len(top) in (2, 3)
        chunks = [each.choices[0] for each in client.completions.create(prompt=given, stream=True, **options)]
        assert [token for each in chunks if each.logprobs for token in each.logprobs.tokens] == rated.tokens
    alone = client.completions.create(prompt=[ids, ids[:1]], **options | {"max_tokens": 0})
    assert [len(choice.logprobs.tokens) for choice in alone.choices] == [len(ids), 1]


def test_an_echo_has_an_entry_for_an_answer_that_ends_at_once(client):
    """An evaluation drops the last entry, which would otherwise be the prompt's."""
    options = GREEDY | {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {"2": 100}}
    [choice] = client.completions.create(prompt="The end", **options).choices
    assert (choice.text, choice.logprobs.tokens) == ("The end", ["The", " end", "<|im_end|>"])


def test_an_answer_has_a_fingerprint_and_timings(server, small):
    body = {"messages": HI, "max_tokens": 3, "ignore_eos": True}
    whole, (*_, last, _) = (
        server.post("/v1/chat/completions", **body).json(),
        server.events("/v1/chat/completions", **body),
    )
    other = small.post("/v1/chat/completions", **body).json()
    assert whole["system_fingerprint"] == last["system_fingerprint"] != other["system_fingerprint"]
    for timings in (whole["timings"], last["timings"]):
        assert timings["cache_n"] + timings["prompt_n"] == whole["usage"]["prompt_tokens"]
        assert timings["predicted_n"] == 3 and timings["prompt_ms"] > 0
    counted = server.post("/v1/chat/completions/input_tokens", **body).json()
    assert counted["input_tokens"] == whole["usage"]["prompt_tokens"]


def test_a_schemas_descriptions_reach_the_model(thinker, dictated):
    class Described(BaseModel):
        age: int = Field(description="In months", le=9, ge=0)

    for messages in (HI, [{"role": "system", "content": "Rules"}, *HI]):
        thinker.chat.completions.parse(model="chat", messages=messages, response_format=Described)
        assert "In months" in dictated.prompt() and messages[0]["content"] in dictated.prompt()
    thinker.chat.completions.parse(model="chat", messages=HI, response_format=City)
    assert "is_coastal" not in dictated.prompt()


def test_many_prompts_share_one_copy_of_a_large_schema(small, small_engine, monkeypatch):
    """No thread walks or compiles it for each prompt, least of all the event loop's."""
    rewritten, rewrite = [], json_schema.rewrite
    monkeypatch.setattr(
        json_schema, "rewrite", lambda *given: rewritten.append(threading.current_thread()) or rewrite(*given)
    )
    given, complete = [], small_engine.complete
    monkeypatch.setattr(
        small_engine, "complete", lambda *a, **o: given.append(o["schema"]) or complete(*a, **o)
    )
    monkeypatch.setattr(small_engine._tally, "_max_waiting", None)
    schema = {"enum": [f"word{number:020}" for number in range(44_000)]}
    assert len(json.dumps(schema)) > 1_200_000
    with in_a_thread(create_app({"tiny": small_engine})) as address:
        reply = address.post("/v1/completions", prompt=["a"] * 64, json_schema=schema, max_tokens=2).json()
    assert [choice["text"] for choice in reply["choices"]] == ['"w'] * 64
    assert [thread.name for thread in rewritten] == ["llamaaddon-compiler"]
    assert len({*map(id, given)}) == 1 and isinstance(given[0], str)
