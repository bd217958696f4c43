"""Bad input gets a 4xx that names its field, and callers are checked."""

import copy
import select
import socket

import pytest

from server.serving import HI, KEY

CHAT, COMPLETE, RESPOND, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"
TOOL = {"name": "f", "description": "d", "parameters": {"properties": {"a": {"type": "integer"}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
CUSTOM = {"type": "custom", "name": "c", "format": LARK}
GOOD = {
    CHAT: {"messages": HI},
    COMPLETE: {"prompt": "Hi"},
    RESPOND: {"input": "Hi"},
    EMBED: {"input": "Hi"},
    "/rerank": {"query": "Hi", "documents": ["Hi"]},
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [1]},
}
IMAGE_URL = "[0].content[0].image_url.url"
LONG = "word " * 1100


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": value, "strict": True}}


@pytest.mark.parametrize(
    ("route", "field", "value", "param"),
    [
        (CHAT, "messages", None, ""),
        (CHAT, "messages", [], ""),
        (CHAT, "messages", HI * 10_001, ""),
        (CHAT, "messages", [{"content": "Hi"}], "[0].role"),
        (CHAT, "messages", [{"role": "user"}], "[0].content"),
        (CHAT, "messages", [{"role": "user", "content": "", "images": ["a.png"]}], "[0].images"),
        (CHAT, "messages", said({"type": "image", "image": "a.png"}), "[0].content[0].type"),
        (CHAT, "messages", said({"type": "image_url", "image_url": "a.png"}), "[0].content[0].image_url"),
        (CHAT, "messages", said({"type": "image_url", "image_url": {"url": "data:,"}}), IMAGE_URL),
        (CHAT, "model", "reranker", ""),
        (CHAT, "temperature", "hot", ""),
        (CHAT, "temperature", -1, ""),
        (CHAT, "top_p", 2, ""),
        (CHAT, "top_k", 2**70, ""),
        (CHAT, "repetition_penalty", -1, ""),
        (CHAT, "n", 65, ""),
        (CHAT, "n", True, ""),
        (CHAT, "max_completion_tokens", -2, ""),
        (CHAT, "top_logprobs", 21, ""),
        (CHAT, "stop", [1], ""),
        (CHAT, "stop", ["a"] * 65, ""),
        (CHAT, "stop", "a" * 257, ""),
        (CHAT, "logit_bias", {"Paris": 1}, ""),
        (CHAT, "logit_bias", {"999999": 1}, ""),
        (CHAT, "stream_options", {"include_usage": 1}, ".include_usage"),
        (CHAT, "response_format", {"type": "xml"}, ".type"),
        (CHAT, "response_format", schema(None), ".json_schema.schema"),
        (CHAT, "response_format", schema({"type": "messages"}), ""),
        (CHAT, "tools", [{"type": "shell"}], "[0].type"),
        (CHAT, "tools", [{"function": {"name": "a b"}}], ""),
        (CHAT, "tool_choice", "required", ""),
        (CHAT, "tools", [{"function": TOOL}] * 2, ""),
        (CHAT, "user", "u" * 5000, ""),
        (CHAT, "guided_regex", "a+", ""),
        (CHAT, "typical_p", 0.5, ""),
        (CHAT, "truncation", "middle", ""),
        (CHAT, "functions", [TOOL], ""),
        (CHAT, "modalities", ["audio"], ""),
        (CHAT, "grammar", 'root ::= "a"', ""),
        (CHAT, "lora", "adapter.gguf", ""),
        (CHAT, "chat_template", "template.jinja", ""),
        (CHAT, "chat_template_kwargs", {"messages": HI}, ".messages"),
        (COMPLETE, "prompt", [1, "a"], ""),
        (COMPLETE, "prompt", [999999], ""),
        (COMPLETE, "prompt", ["a"] * 65, ""),
        (COMPLETE, "suffix", "which this model has no tokens for", ""),
        (COMPLETE, "best_of", 3, ""),
        (RESPOND, "previous_response_id", "resp_1", ""),
        (RESPOND, "input", [{"type": "item_reference", "id": "1"}], "[0].type"),
        (RESPOND, "input", said({"type": "input_image", "file_id": "1"}), "[0].content[0].image_url"),
        (RESPOND, "text", {"format": {"type": "json_schema", "schema": {"type": 1}}}, ""),
        (RESPOND, "tools", [{"type": "local_shell"}], "[0].type"),
        (RESPOND, "tools", [{"type": "namespace", "name": "a", "tools": [{}]}], "[0].tools[0].name"),
        (RESPOND, "tools", [CUSTOM | {"format": LARK | {"definition": "start: a"}}], "[0].format.definition"),
        (EMBED, "input", [], ""),
        (EMBED, "input", ["a", 1], "[1]"),
        (EMBED, "input", ["a"] * 2049, ""),
        (EMBED, "dimensions", 385, ""),
        (EMBED, "prompt_name", "qery", ""),
        (EMBED, "encoding_format", "hex", ""),
        ("/rerank", "query", LONG * 4, ""),
        ("/rerank", "documents", [LONG], ""),
        ("/rerank", "top_n", 0, ""),
        ("/tokenize", "content", "a" * (2**20 + 1), ""),
        ("/tokenize", "content", "<|im_end|> a" * 31_000, ""),
        ("/detokenize", "tokens", [1, -1], "[1]"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named_before_a_stream_begins(server, route, field, value, param):
    reply = server.post(route, **GOOD[route] | {"stream": True, "max_tokens": 1, field: value})
    assert reply.status_code == 400, reply.text
    error = reply.json()["error"]
    assert (error["param"], error["type"]) == (field + param, "invalid_request_error"), error


def test_a_word_in_a_complaint_is_not_taken_for_a_field(small):
    variables = {"complaint": "Roles must alternate user/assistant, n times"}
    error = small.post(CHAT, messages=HI, user="a", n=1, chat_template_kwargs=variables).json()["error"]
    assert error["param"] == "messages" and variables["complaint"] in error["message"]


def test_common_mistakes_have_their_code_and_remedy(server):
    def error(route, status, **body):
        reply = server.post(route, **body)
        assert reply.status_code == status
        return reply.json()["error"]

    for route, field, value in ((CHAT, "messages", said({"text": LONG})), (EMBED, "input", LONG)):
        found = error(route, 400, stream=True, **{field: value})
        assert (found["code"], found["param"]) == ("context_length_exceeded", field)
    assert '"truncate": true' in found["message"]
    assert "check_embedding_ctx_length=False" in error(EMBED, 400, input=[[1, 2]])["message"]
    assert error(CHAT, 400, messages=HI, n=9, top_logprobs=20)["param"] == "top_logprobs"
    assert error("/tokenize", 400, content="1" * (2**18 + 1), with_pieces=True)["param"] == "with_pieces"
    assert "50,000" in error(CHAT, 400, messages=said(*[{"text": ""}] * 10_000) * 5)["message"]
    found = error(CHAT, 404, model="other", messages=HI)
    assert found["code"] == "model_not_found" and "chat, org/embedder" in found["message"]
    assert "ends in /v1" in error("/chat/completions", 404)["message"]
    assert "POST /health" in error("/health", 405)["message"]


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b'{"prompt": "\\ud800"}', b'{"n": NaN}', b"[" * 100_000], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    reply = server.http.post(COMPLETE, content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 400 and "the body" in reply.json()["error"]["message"]


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


def oddities(good):
    for *path, last in places(good):
        for odd in (None, True, -1.5, 10**400, "\0", [[]], {"type": {}}):
            holder = body = copy.deepcopy(good)
            for key in path:
                holder = holder[key]
            holder[last] = odd
            yield body


EVERY_FIELD = {
    CHAT: {
        "messages": [*said({"type": "text", "text": "Hi"}), {"role": "assistant", "tool_calls": [CALL]}],
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"ending": ""},
        "reasoning_effort": "low",
    },
    COMPLETE: {
        "prompt": [[1], "a"],
        "stop": ["a"],
        "logit_bias": {"1": 1},
        "response_format": schema({"type": "null"}),
        **dict.fromkeys(("model", "suffix", "echo", "grammar", "json_schema", "stream", "stream_options")),
        **dict.fromkeys(
            ("n", "seed", "logprobs", "temperature", "top_k", "presence_penalty", "dry_window"), 1
        ),
    },
    RESPOND: {
        "input": [
            {"role": "user", "content": "Hi"},
            {"type": "reasoning", "summary": [{"text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "namespace": "n", "input": "a"},
            {"type": "tool_search_output", "call_id": "2", "tools": [TOOL]},
        ],
        "tools": [TOOL, {"type": "namespace", "name": "n", "description": "d", "tools": [CUSTOM]}],
        **dict.fromkeys(("instructions", "text", "reasoning", "include", "truncation", "metadata")),
    },
    EMBED: {"input": ["Hi"], **dict.fromkeys(("dimensions", "encoding_format", "truncate", "prompt"))},
    "/rerank": {"query": "Hi", "documents": [{"text": "Hi"}], "top_n": 1, "return_documents": True},
    "/tokenize": {"content": "Hi", **dict.fromkeys(("model", "add_special", "with_pieces"))},
    "/detokenize": {"tokens": [1]},
}


@pytest.mark.parametrize("route", EVERY_FIELD)
def test_no_odd_value_in_any_place_is_a_server_error(server, small, route):
    post = (server if route in (EMBED, "/rerank") else small).post
    good = EVERY_FIELD[route] | {"max_tokens": 1}
    assert post(route, **good).status_code == 200
    for body in oddities(EVERY_FIELD[route]):
        reply = post(route, **body, max_tokens=1)
        assert reply.status_code == 200 or reply.json()["error"]["param"], (body, reply.text)
        assert reply.status_code in (200, 400, 404)


def test_no_request_fetches_a_url_or_reads_a_file(server, small, tmp_path):
    (file := tmp_path / "a.gbnf").write_text('root ::= "from the file"')
    reply = small.post(COMPLETE, prompt="Hi", grammar=str(file))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "grammar")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", file.as_uri()):
            for route, body in (
                (CHAT, {"messages": said({"type": "image_url", "image_url": {"url": url}})}),
                (RESPOND, {"input": said({"type": "input_image", "image_url": url})}),
                (CHAT, {"response_format": schema({"$ref": url})}),
                (CHAT, {"tools": [{"function": {"name": "f", "parameters": {"$ref": url}}}]}),
            ):
                assert server.post(route, **GOOD[route] | body).status_code == 400
            server.post(COMPLETE, prompt="Hi", max_tokens=1, json_schema={"$ref": url})
            assert server.post(CHAT, messages=HI, model=url).status_code == 404
        assert select.select([listener], [], [], 0)[0] == []


def test_bodies_are_bounded_and_must_be_json(server, small):
    headers = {"Content-Type": "application/json"}
    for content in (b" " * 100_001, iter([b" " * 60_000] * 2)):
        reply = small.http.post(COMPLETE, content=content, headers=headers)
        assert reply.status_code == 413 and "100,000 bytes" in reply.json()["error"]["message"]
    assert server.post(COMPLETE, prompt="Hi", other=[0] * 1_000_001).status_code == 413
    reply = small.http.post(COMPLETE, content=b'{"prompt": "Hi"}', headers={"Content-Type": "text/plain"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (415, "Content-Type")


def test_all_but_health_needs_the_key(server):
    for method, route in (
        *(("POST", route) for route in GOOD),
        ("GET", "/metrics"),
        ("GET", "/v1/models/chat"),
    ):
        for offer in (b"", b"Bearer wrong", b"Bearer \xe9", f"Basic {KEY}", f"Bearer {KEY[:-1]}"):
            reply = server.http.request(method, route, json=GOOD.get(route), headers={"Authorization": offer})
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert server.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
    assert server.http.get("/v1/models", headers={"Authorization": "", "X-Api-Key": KEY}).status_code == 200
    assert server.http.get("/health", headers={"Authorization": ""}).json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", host, 200) for host in ("LOCALHOST:1", "[::1]:1", "127.0.0.2", "models.example.:1")),
        *(("Host", host, 403) for host in ("other.example", "localhost.example", "192.0.2.1", "a@localhost")),
        *(("Origin", origin, 403) for origin in ("null", "http://localhost:1", "http://page.example")),
        ("Origin", "https://page.example", 200),
    ],
)
def test_a_foreign_host_or_origin_is_refused(server, header, value, status):
    reply = server.http.post("/tokenize", json={"content": ""}, headers={header: value})
    assert reply.status_code == status
    assert reply.json().get("error", {}).get("param") == (header if status == 403 else None)


def test_only_an_allowed_page_gets_cors_headers(server, small):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    headers = {"Origin": "https://page.example", "Authorization": "", **asking}
    reply = server.http.options(CHAT, headers=headers)
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, "https://page.example")
    assert small.http.options(CHAT, headers=headers).status_code == 403
    reply = small.http.get("/health", headers={"Origin": small.url})
    assert reply.status_code == 200 and "Access-Control-Allow-Origin" not in reply.headers
