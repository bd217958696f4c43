"""Clients that leave, stall or crowd in."""

import asyncio
import contextlib
import gc
import itertools
import json
import select
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaaddon.server import _job, create_app
from server.serving import HI, KEY, data_in, read_all, until

CHAT, RESPOND = "/v1/chat/completions", "/v1/responses"
FOREVER = {"max_tokens": -1, "ignore_eos": True, "seed": 1}
ENDLESS = FOREVER | {"prompt": "Hi"}
ROUTES = {
    CHAT: FOREVER | {"messages": HI},
    "/v1/completions": ENDLESS,
    RESPOND: FOREVER | {"input": "Hi"},
    "/v1/messages": FOREVER | {"messages": HI},
    "/api/chat": {"messages": HI, "options": FOREVER},
    "/api/generate": {"prompt": "Hi", "options": FOREVER},
}


def load_of(engine):
    stats = engine.stats()
    return stats.running, stats.waiting


def no_job_is_kept():
    gc.collect()
    return not any(type(each) is _job.Job for each in gc.get_objects())


@pytest.fixture(autouse=True)
def _all_is_free_afterwards(small, small_engine):
    yield
    until(lambda: load_of(small_engine) == (0, 0))
    assert small.post("/v1/completions", prompt="Hi", max_tokens=1).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_client_that_leaves_frees_its_place_running_or_queued(small, small_engine, route, stream):
    cancelled, body = small_engine.stats().cancelled, ROUTES[route] | {"stream": stream}
    with small.send(route, body), small.send(route, body):
        until(lambda: load_of(small_engine) == (2, 0))
        with small.send(route, body):
            until(lambda: load_of(small_engine) == (2, 1))
        until(lambda: load_of(small_engine) == (2, 0))
    until(lambda: small_engine.stats().cancelled == cancelled + 3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_its_prompts_are_read_cancels_them(small, small_engine, stream):
    before = small_engine.stats()
    with small.send("/v1/completions", {"prompt": ["x" * 45_000, "y" * 45_000], "stream": stream}):
        until(lambda: small_engine.stats().running and sum(load_of(small_engine)) == 2)
    until(lambda: small_engine.stats().cancelled == before.cancelled + 2)
    assert small_engine.stats().completion_tokens == before.completion_tokens


def test_a_client_that_leaves_while_the_model_chooses_whether_to_call_cancels_that(small, small_engine):
    before, tools = small_engine.stats(), [{"function": {"name": "f"}}]
    with small.send(CHAT, ROUTES[CHAT] | {"tools": tools, "response_format": {"type": "json_object"}}):
        until(lambda: small_engine.stats().completion_tokens > before.completion_tokens)
    until(lambda: small_engine.stats().cancelled == before.cancelled + 1)


def test_a_client_that_leaves_cancels_its_embeddings(server, engines):
    engine = engines["org/embedder"]
    cancelled = engine.stats().cancelled
    with server.send("/v1/embeddings", {"input": ["word " * 200] * 2000}):
        until(lambda: engine.stats().running)
    until(lambda: engine.stats().cancelled == cancelled + 1)


def test_a_full_queue_is_429_and_a_waiting_stream_gets_signs_of_life(small, small_engine, monkeypatch):
    monkeypatch.setattr(_job, "_SILENCE", 0.02)
    with small.send("/v1/completions", ENDLESS | {"n": 2}):
        until(lambda: load_of(small_engine) == (1, 0))
        with small.send("/v1/completions", ENDLESS | {"n": 2, "stream": True}) as waiting:
            with waiting.makefile("rb") as lines:
                assert b":\n" in lines
            reply = small.post("/v1/completions", prompt="Hi", stream=True)
            assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
            assert reply.json()["error"]["type"] == "rate_limit_error"
            assert small.http.get("/health").status_code == 200


def test_signs_of_life_go_on_after_one_of_the_prompts_has_ended(small, monkeypatch):
    """The second prompt is long, so it is still being read."""
    monkeypatch.setattr(_job, "_SILENCE", 0.02)
    body = {"prompt": ["Hi", "z" * 60_000], "max_tokens": 1, "ignore_eos": True, "stream": True}
    with small.http.stream("POST", "/v1/completions", json=body) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if line.startswith("data:"))
        assert [line for _, line in zip(range(5), filter(None, lines), strict=False)] == [":"] * 5


def test_a_client_that_stops_reading_is_dropped(small, impatient, small_engine):
    cancelled = small_engine.stats().cancelled
    with impatient.send("/v1/completions", ENDLESS | {"stream": True, "logprobs": 20}) as stalled:
        assert small.post("/v1/completions", prompt="Hi").status_code == 200
        until(lambda: small_engine.stats().cancelled == cancelled + 1)
        held = read_all(stalled)
    assert held.startswith(b"HTTP/1.1 200") and b"[DONE]" not in held and len(held) < 1_000_000


def test_a_late_reader_gets_everything_in_fewer_chunks(small, small_engine):
    finished, body = small_engine.stats().finished, ENDLESS | {"max_tokens": 1000, "logprobs": 20}
    with small.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        until(lambda: small_engine.stats().finished > finished)
        choices = [chunk["choices"][0] for chunk in data_in(reply.read().decode())[:-2]]
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 1000 > len(choices)
    whole = small.post("/v1/completions", **body).json()["choices"][0]["text"]
    assert "".join(choice["text"] for choice in choices) == whole


@pytest.mark.parametrize(("count", "size", "words"), [(21, 0, b"20 requests"), (17, 99_000, b"large")])
def test_unfinished_bodies_are_bounded_in_number_and_size(small, count, size, words):
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(small.send("/tokenize", " " * size, length=100_000)) for _ in range(count)
        ]
        assert small.http.get("/health").status_code == 200
        reply = read_all(select.select(connections, [], [], 60)[0][0])
    assert reply[9:12] == b"429" and words in reply
    until(lambda: small.post("/tokenize", content="").status_code == 200)


@pytest.mark.parametrize("size", [0, 99_000])
def test_unfinished_bodies_are_bounded_in_time(impatient, size):
    connections = [impatient.send("/tokenize", " " * size, length=100_000) for _ in range(3)]
    assert {read_all(connection)[9:12] for connection in connections} == {b"408"}


def test_a_body_takes_the_room_of_its_parsed_values(small, small_engine):
    """These 90 KB become 2 MB, which is more than 16 of the largest bodies."""
    with small.send("/v1/completions", ENDLESS | {"unknown": [[]] * 22_000}):
        until(lambda: load_of(small_engine) == (1, 0))
        reply = small.post("/tokenize", content="")
        assert reply.status_code == 429 and "large" in reply.json()["error"]["message"]
    until(lambda: small.post("/tokenize", content="").status_code == 200)


async def test_a_client_that_does_not_read_its_refusal_loses_its_place(small_engine):
    app = create_app({"tiny": small_engine}, api_key=KEY, client_timeout=0.01)
    scope = {"type": "http", "method": "POST", "path": "/tokenize", "headers": []}
    statuses = []

    async def never(message=None):
        statuses.extend([message["status"]] if message else [])
        await asyncio.Event().wait()

    await asyncio.wait_for(app(scope, never, never), 60)
    assert statuses == [401]


def test_in_a_crowd_each_gets_its_answer_or_429_and_nothing_is_kept(small, small_engine):
    body = {"prompt": "Hi", "temperature": 0, "max_tokens": 4}
    expected = small.post("/v1/completions", **body).json()["choices"]

    def visit(number):
        with small.send("/v1/completions", body if number % 3 else ENDLESS | {"stream": True}) as connection:
            if number % 3:
                head, _, data = read_all(connection).partition(b"\r\n\r\n")
                return 429 if head[9:12] == b"429" else json.loads(data)["choices"] == expected
            with contextlib.suppress(ConnectionError):
                connection.recv(number % 2)
        return True

    with ThreadPoolExecutor(12) as threads:
        assert set(threads.map(visit, range(300))) <= {True, 429}
    until(no_job_is_kept)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_is_refused_or_fails_is_not_kept(small, stream):
    assert small.post("/v1/completions", prompt="Hi", top_p=2, stream=stream).status_code == 400
    body = {"prompt": ["a", "b"], "grammar": 'root ::= "xyz"', "logit_bias": {ord("z"): -100}}
    assert "no token can come next" in small.post("/v1/completions", stream=stream, **body).text
    until(no_job_is_kept)


def test_a_failure_after_the_headers_ends_the_stream_in_each_protocols_way(small):
    body = {"seed": 1, "grammar": 'root ::= "xyz"', "logit_bias": {ord("z"): -100}}
    *_, last = small.events(CHAT, messages=HI, **body)
    assert last["error"]["param"] == "logit_bias" and "no token can come next" in last["error"]["message"]
    *_, last = small.events(RESPOND, input="Hi", **body)
    assert last["type"] == "response.failed" and "no token" in last["response"]["error"]["message"]
    assert small.post(CHAT, messages=HI, **body).status_code == 400
    text = small.post("/v1/messages", messages=HI, stream=True, **body).text
    assert "\nevent: error\n" in text and "no token" in data_in(text)[-1]["error"]["message"]
    *_, last = small.post("/api/chat", messages=HI, options=body).text.splitlines()
    assert "no token" in json.loads(last)["error"]


@pytest.mark.parametrize(
    ("route", "sign"),
    [
        (RESPOND, "event: response.in_progress"),
        ("/v1/messages", "event: ping"),
        ("/api/chat", '"done":false'),
    ],
)
def test_a_sign_of_life_is_an_event_where_clients_need_one(small, small_engine, monkeypatch, route, sign):
    monkeypatch.setattr(_job, "_SILENCE", 0.02)
    with small.send("/v1/completions", ENDLESS | {"n": 2}):
        until(lambda: load_of(small_engine) == (1, 0) and small_engine.stats().completion_tokens)
        with small.http.stream("POST", route, json=ROUTES[route] | {"stream": True}) as waiting:
            assert len([*itertools.islice((line for line in waiting.iter_lines() if sign in line), 3)]) == 3


def test_a_client_that_leaves_while_its_prompts_are_scored_cancels_that(small, small_engine):
    cancelled = small_engine.stats().cancelled
    with small.send("/v1/completions", {"prompt": ["v" * 45_000, "w" * 45_000], "echo": True, "logprobs": 1}):
        until(lambda: small_engine.stats().running and sum(load_of(small_engine)) == 2)
    until(lambda: small_engine.stats().cancelled == cancelled + 2)
