"""Responses, through OpenAI's client."""

import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from server.serving import City, Weather, data_in

FRANCE = "What is the capital of France?"
GREEDY = {"model": "chat", "temperature": 0}
TOOL = {"type": "function", "name": "Weather", "parameters": Weather.model_json_schema(), "strict": False}
CALLING = {"tools": [TOOL, {"type": "web_search"}], "parallel_tool_calls": False, "max_output_tokens": 400}


async def test_a_response_is_the_engines_answer_whole_or_streamed(client, async_client, engines):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": FRANCE}]
    direct = await engines["chat"].chat(messages, temperature=0, stop=".")
    options = {"instructions": "Be brief.", "extra_body": {"stop": "."}, **GREEDY}
    parts = [{"role": "user", "content": [{"type": "input_text", "text": FRANCE}]}]
    replies = [client.responses.create(input=FRANCE, **options)]
    with client.responses.stream(input=parts, **options) as stream:
        assert (
            "".join(each.delta for each in stream if each.type == "response.output_text.delta") == direct.text
        )
        replies.append(stream.get_final_response())
    async with async_client.responses.stream(input=FRANCE, **options) as stream:
        replies.append(await stream.get_final_response())
    for reply in replies:
        assert (reply.output_text, reply.status) == (direct.text, "completed")
        assert reply.usage.total_tokens == direct.usage.prompt_tokens + len(direct.tokens)


async def test_structured_output_parses(client, async_client):
    options = {"input": "Name a city.", "text_format": City, **GREEDY}
    assert isinstance(client.responses.parse(**options).output_parsed, City)
    async with async_client.responses.stream(**options) as stream:
        assert isinstance((await stream.get_final_response()).output_parsed, City)


def test_a_limit_makes_it_incomplete_and_logprobs_come_if_included(client):
    options = {"input": FRANCE, "include": ["message.output_text.logprobs"], "top_logprobs": 2, **GREEDY}
    *_, last = client.responses.create(max_output_tokens=3, stream=True, **options)
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    [item] = last.response.output
    assert [len(entry.top_logprobs) for entry in item.content[0].logprobs] == [2, 2, 2]
    assert item.status == "incomplete"
    assert client.responses.create(max_output_tokens=0, **options).output[0].content[0].text == ""


def test_truncation_drops_the_oldest_turns(server):
    turns = [{"role": role, "content": "word " * 50} for role in ("user", "assistant") * 20 + ("user",)]
    assert server.post("/v1/responses", input=turns).json()["error"]["code"] == "context_length_exceeded"
    reply = server.post("/v1/responses", input=turns, truncation="auto", max_output_tokens=0).json()
    assert 0 < reply["usage"]["input_tokens"] < 1024


def test_events_have_openais_shapes_and_build_the_items_in_order(thinker):
    create = thinker.responses.with_streaming_response.create
    with create(input="Hi", stream=True, **CALLING, **GREEDY) as reply:
        text = reply.text()
    events = list(map(TypeAdapter(ResponseStreamEvent).validate_python, data_in(text)))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [line[7:] for line in text.split("\n") if line.startswith("event: ")] == [e.type for e in events]
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    thought, message, call = output
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(event.delta for event in deltas if event.item_id == item.id) for item in output]
    assert (
        joined
        == ["abc", "XYZ", call.arguments]
        == [thought.content[0].text, message.content[0].text, joined[2]]
    )
    with create(input="Hi", **CALLING, **GREEDY) as reply:
        whole = Response.model_validate(reply.json())
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    assert Weather.model_validate_json(whole.output[2].arguments) == Weather.model_validate_json(
        call.arguments
    )


def test_its_items_go_back_as_one_turn_of_the_model(thinker):
    tools = [openai.pydantic_function_tool(Weather)]
    options = CALLING | GREEDY | {"tools": tools}
    with thinker.responses.stream(input="Hi", **options) as stream:
        *_, call = output = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Weather)
    asking = {"role": "user", "content": "Hi"}
    items = [asking, *output, {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}]
    following = thinker.responses.parse(input=items, **options)

    made = {
        "id": call.call_id,
        "type": "function",
        "function": {"name": "Weather", "arguments": call.arguments},
    }
    turn = {"role": "assistant", "content": "XYZ", "reasoning_content": "abc", "tool_calls": [made]}
    messages = [asking, turn, {"role": "tool", "tool_call_id": call.call_id, "content": "Rain"}]
    usage = thinker.chat.completions.create(messages=messages, tools=tools, max_tokens=1, **GREEDY).usage
    assert usage.prompt_tokens == following.usage.input_tokens == usage.prompt_tokens_details.cached_tokens
