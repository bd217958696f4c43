"""What coding agents ask of Responses: namespaces, custom tools, searches for tools, and long turns."""

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from server.serving import HI, calling, data_in

READ = {"type": "function", "name": "read", "parameters": {"properties": {"path": {"type": "string"}}}}
FILES = {"type": "namespace", "name": "mcp__files", "description": "On this disk.", "tools": [READ]}
GRAMMAR = 'start: "*** Begin\\n" line+ "*** End"\nline: "+" /[^\\n]*/ "\\n"'
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
}
GOOD = '*** Begin\n+say "é"\n*** End'
QUIET = {"model": "chat", "reasoning": {"effort": "none"}, "max_output_tokens": 400}


def both_ways(client, **options):
    with client.responses.stream(**options, **QUIET) as stream:
        return [stream.get_final_response(), client.responses.create(**options, **QUIET)]


def test_a_namespaces_tool_is_offered_and_called_by_both_names(thinker, dictated):
    call = calling("mcp__files__read", path="a")
    dictated.script += [call] * 2
    for reply in both_ways(thinker, input="Hi", tools=[READ, FILES]):
        [item] = reply.output
        assert (item.name, item.namespace, item.arguments) == ("read", "mcp__files", '{"path": "a"}')
    assert "On this disk." in dictated.prompt()
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Text"}
    thinker.responses.create(input=[*HI, item, result], tools=[FILES], **QUIET)
    assert call in dictated.prompt()


def test_a_custom_tool_takes_free_text_and_goes_back(chained, thinker, dictated):
    dictated.script += [calling("patch", input=GOOD)] * 3
    for reply in both_ways(thinker, input="Hi", tools=[PATCH]):
        [item] = reply.output
        assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", GOOD)
    assert "*** Begin" in dictated.prompt()
    text = chained.post("/v1/responses", input="Hi", tools=[PATCH], stream=True, **QUIET).text
    events = [*map(TypeAdapter(ResponseStreamEvent).validate_python, data_in(text)[2:-1])]
    assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == [
        GOOD
    ]
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Applied"}
    thinker.responses.create(input=[*HI, item, result], tools=[READ], **QUIET)
    assert '"input": "*** Begin' in dictated.prompt() and "Applied" in dictated.prompt()


def test_an_input_that_breaks_the_grammar_is_written_again_under_it(thinker, dictated):
    dictated.script += [calling("patch", input='say "é"'), GOOD] * 2
    for reply in both_ways(thinker, input="Hi", tools=[PATCH]):
        assert ([item.input for item in reply.output], reply.status) == ([GOOD], "completed")
    assert 'say "é"' in dictated.prompt()


def test_an_input_that_never_meets_the_grammar_is_no_call(thinker, dictated):
    dictated.script += [calling("patch", input="no"), "*** Begin\n+" + "a" * 300]
    reply = thinker.responses.create(input="Hi", tools=[PATCH], **QUIET)
    assert (reply.status, [item.type for item in reply.output]) == ("incomplete", ["message"])
    assert "no" in reply.unfinished_call


@pytest.mark.parametrize("stream", [False, True])
def test_a_trained_model_is_held_to_a_custom_tools_regex_in_a_chat(server, stream):
    syntax = {"type": "grammar", "grammar": {"syntax": "regex", "definition": r"ID-\d{3}"}}
    named = {"type": "custom", "custom": {"name": "lookup"}}
    body = {
        "messages": HI,
        "tools": [named | {"custom": {"name": "lookup", "format": syntax}}],
        "tool_choice": named,
    }
    reply = server.post("/v1/chat/completions", stream=stream, temperature=0, max_tokens=200, **body)
    parts = [each["choices"][0]["delta"] for each in data_in(reply.text)[:-1]] or [
        reply.json()["choices"][0]["message"]
    ]
    [call] = [call for part in parts for call in part.get("tool_calls", ())]
    assert (
        call["type"] == "custom"
        and call["custom"]["input"][:3] == "ID-"
        and call["custom"]["input"][3:].isdecimal()
    )


def test_tools_that_a_search_or_an_item_brings_are_offered(thinker, dictated):
    search = {"type": "tool_search", "execution": "client", "parameters": READ["parameters"]}
    dictated.script += [calling("tool_search", path="files")] * 2
    for reply in both_ways(thinker, input="Hi", tools=[search]):
        [item] = reply.output
        assert (item.type, item.execution, item.arguments) == (
            "tool_search_call",
            "client",
            {"path": "files"},
        )
    found = {"type": "tool_search_output", "call_id": item.call_id, "tools": [FILES]}
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
    dictated.script += [calling("mcp__files__read", path="a")]
    [item] = thinker.responses.create(input=[added, *HI, item, found], tools=[search], **QUIET).output
    assert item.namespace == "mcp__files" and '"name": "patch"' in dictated.prompt()


def test_a_providers_tool_is_skipped_and_that_is_logged_once(thinker, dictated, caplog):
    both_ways(thinker, input="Hi", tools=[{"type": "image_generation"}, FILES], tool_choice="none")
    assert caplog.text.count("image_generation") == 1


def test_a_stream_that_is_too_long_fails_as_codex_expects(client, server):
    *_, last = client.responses.create(model="chat", input="word " * 1100, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    reply = server.post("/v1/responses", input="word " * 1100)
    assert reply.status_code == 400 and reply.json()["error"]["message"].startswith("prompt is too long")


def test_one_long_turn_loses_its_oldest_calls_and_the_reply_says_which(server, client):
    items, messages = [*HI], [*HI]
    for number in map(str, range(30)):
        function, output = {"name": "read", "arguments": "{}"}, "word " * 40
        items += [
            {"type": "function_call", "call_id": number, **function},
            {"type": "function_call_output", "call_id": number, "output": output},
        ]
        messages += [
            {"role": "assistant", "tool_calls": [{"id": number, "function": function}]},
            {"role": "tool", "tool_call_id": number, "content": output},
        ]
    options = {"model": "chat", "instructions": "Rules", "tools": [READ]}
    assert client.responses.input_tokens.count(input=items, **options).input_tokens > 1024
    reply = client.responses.create(input=items, truncation="auto", max_output_tokens=0, **options)
    dropped = reply.dropped_items
    assert dropped == [*range(1, len(dropped) + 1)] and len(dropped) % 2 == 0 < len(dropped) < 58
    kept = [item for index, item in enumerate(items) if index not in dropped]
    assert client.responses.input_tokens.count(input=kept, **options).input_tokens == reply.usage.input_tokens
    body = {
        "messages": [{"role": "system", "content": "Rules"}, *messages],
        "tools": [{"function": READ}],
        "max_tokens": 0,
    }
    assert server.post("/v1/chat/completions", **body).status_code == 400
    whole = server.post("/v1/chat/completions", truncation="auto", **body).json()
    *_, last, _ = server.events("/v1/chat/completions", truncation="auto", **body)
    assert whole["dropped_messages"] == last["dropped_messages"] == [index + 1 for index in dropped]
