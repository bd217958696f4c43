"""The guards and refusals on Anthropic's and Ollama's routes, each in its protocol's shape."""

import select
import socket

import pytest

from server.serving import HI
from server.test_refusals import LONG, oddities, said

MESSAGES, CHAT, GENERATE = "/v1/messages", "/api/chat", "/api/generate"
TOOL = {"name": "f", "input_schema": {"properties": {"a": {"type": "integer"}}}}
GOOD = {
    MESSAGES: {"messages": HI, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HI},
    CHAT: {"messages": HI, "options": {"num_predict": 1}},
    GENERATE: {"prompt": "Hi", "options": {"num_predict": 1}},
    "/api/embed": {"input": "Hi"},
    "/api/embeddings": {"prompt": "Hi"},
    "/api/show": {"model": "chat"},
}


def complaint(route, reply):
    body = reply.json()
    if route.startswith("/api/"):
        assert list(body) == ["error"] and isinstance(body["error"], str)
        return body["error"]
    assert body.keys() == {"type", "error"} and body["error"].keys() == {"type", "message"}
    return f"{body['error']['type']}: {body['error']['message']}"


@pytest.mark.parametrize(
    ("route", "field", "value", "path"),
    [
        (MESSAGES, "messages", None, ""),
        (MESSAGES, "messages", [], ""),
        (MESSAGES, "messages", [{"role": "tool", "content": ""}], "[0].role"),
        (MESSAGES, "messages", said({"type": "tool_use"}), "[0].content[0].type"),
        (
            MESSAGES,
            "messages",
            said({"type": "image", "source": {"data": "AAAA"}}),
            "[0].content[0].source.data",
        ),
        (
            MESSAGES,
            "messages",
            said({"type": "document", "source": {"type": "base64"}}),
            "[0].content[0].source.type",
        ),
        (MESSAGES, "messages", said({"text": LONG}), ""),
        (MESSAGES, "system", 1, ""),
        (MESSAGES, "top_p", 2, ""),
        (MESSAGES, "stop_sequences", [1], ""),
        (MESSAGES, "thinking", {"type": "enabled", "budget_tokens": -1}, ".budget_tokens"),
        (MESSAGES, "metadata", {"user_id": "u" * 5000}, ".user_id"),
        (MESSAGES, "tools", [{"type": "bash_20250124", "name": "bash"}], "[0].type"),
        (MESSAGES, "tools", [{"name": "a b"}], ""),
        (MESSAGES, "tool_choice", {"type": "any"}, ""),
        (MESSAGES, "output_config", {"format": {"type": "json_schema", "schema": {"type": 1}}}, ".format"),
        (MESSAGES, "mcp_servers", [{"name": "a"}], ""),
        (CHAT, "messages", [{"content": "Hi"}], "[0].role"),
        (CHAT, "messages", [{"role": "user", "images": ["/a.png"]}], "[0].images[0]"),
        (CHAT, "options", {"top_p": 2}, ".top_p"),
        (CHAT, "options", {"repeat_last_n": 2**70, "repeat_penalty": 1.1}, ".repeat_last_n"),
        (CHAT, "options", {"mirostat": 2}, ".mirostat"),
        (CHAT, "format", "yaml", ""),
        (CHAT, "format", {"type": 1}, ""),
        (CHAT, "think", 3, ""),
        (CHAT, "keep_alive", "soon", ""),
        (CHAT, "model", "reranker", ""),
        (GENERATE, "template", "{{ .Prompt }}", ""),
        (GENERATE, "context", [1, 2, 3], ""),
        (GENERATE, "suffix", "which this model has no tokens for", ""),
        (GENERATE, "prompt", LONG, ""),
        ("/api/embed", "input", [1], ""),
        ("/api/embed", "dimensions", 0, ""),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named_before_a_stream_begins(server, route, field, value, path):
    reply = server.post(route, **GOOD[route] | {"stream": True, field: value})
    assert reply.status_code == 400 and field + path in complaint(route, reply), reply.text


@pytest.mark.parametrize("route", [*GOOD, "/api/tags", "/api/ps", "/api/version"])
def test_the_guards_hold(server, small, route):
    def ask(address=server, **headers):
        reply = address.http.request(
            "POST" if route in GOOD else "GET", route, json=GOOD.get(route), headers=headers
        )
        return reply.status_code, reply.is_error and complaint(route, reply)

    assert ask() == (200, False)
    assert ask(Authorization="Bearer wrong")[0] == 401
    for header, value in {"Host": "other.example", "Origin": "http://other.example"}.items():
        status, words = ask(**{header: value})
        assert status == 403 and header in words
    if route in GOOD:
        reply = small.post(route, padding=" " * 100_000)
        assert reply.status_code == 413 and "100,000 bytes" in complaint(route, reply)


def test_no_request_fetches_a_url_or_reads_a_file(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", str(tmp_path / "a.png")):
            for route, body in (
                *(
                    (MESSAGES, {"messages": said({"type": kind, "source": {"type": "url", "url": url}})})
                    for kind in ("image", "document")
                ),
                (MESSAGES, {"tools": [{"name": "f", "input_schema": {"$ref": url}}]}),
                (GENERATE, {"images": [url]}),
                (GENERATE, {"options": {"lora": url}}),
            ):
                assert server.post(route, **GOOD[route] | body).status_code == 400
            assert server.post("/api/show", model=url).status_code == 404
        assert select.select([listener], [], [], 0)[0] == []


EVERY_FIELD = {
    MESSAGES: {
        "system": [{"type": "text", "text": "Rules"}],
        "messages": [
            *said({"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            *said({"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [{"text": "a"}]}),
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"effort": "low", "format": None},
        "metadata": {"user_id": "a"},
        "stop_sequences": ["a"],
    },
    CHAT: {
        "messages": [
            {"role": "user", "content": "Hi", "images": []},
            {
                "role": "assistant",
                "thinking": "Hm",
                "tool_calls": [{"function": {"name": "f", "arguments": {}}}],
            },
            {"role": "tool", "tool_name": "f", "content": "a"},
        ],
        "tools": [{"function": {"name": "f"}}],
        **dict.fromkeys(("think", "format", "keep_alive", "truncate", "stream", "logprobs")),
    },
    GENERATE: {"prompt": "Hi", **dict.fromkeys(("system", "context", "raw", "images", "suffix", "model"))},
}


@pytest.mark.parametrize("route", EVERY_FIELD)
def test_no_odd_value_in_any_place_is_a_server_error(chained, route):
    assert chained.post(route, **GOOD[route] | EVERY_FIELD[route]).status_code == 200
    for body in oddities(EVERY_FIELD[route]):
        reply = chained.post(route, **GOOD[route] | body)
        assert reply.status_code == 200 or (reply.status_code in (400, 404) and complaint(route, reply)), body
