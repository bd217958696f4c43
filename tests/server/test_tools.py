"""Tools and reasoning in Chat Completions, through OpenAI's client and LangChain."""

import httpx
import numpy as np
import openai
import pytest

from server.serving import HI, KEY, City, Weather

ASKING = [{"role": "user", "content": "What is the weather in Oslo?"}]
TOOLS = [openai.pydantic_function_tool(Weather)]
NAMED = {"type": "function", "function": {"name": "Weather"}}
GREEDY = {"model": "chat", "temperature": 0}


async def test_a_call_comes_whole_or_streamed_and_goes_back_with_its_result(client, async_client, engines):
    options = {"messages": ASKING, "tools": TOOLS, "tool_choice": NAMED, **GREEDY}
    replies = [client.chat.completions.parse(**options), await async_client.chat.completions.parse(**options)]
    with client.chat.completions.stream(**options) as stream:
        replies.append(stream.get_final_completion())
    async with async_client.chat.completions.stream(**options) as stream:
        replies.append(await stream.get_final_completion())
    for reply in replies:
        [choice] = reply.choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Oslo"))
        history = [*ASKING, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        following = client.chat.completions.create(messages=history, tools=TOOLS, max_tokens=0, **GREEDY)
        assert following.usage.prompt_tokens == len(
            (await engines["chat"].render(history, tools=TOOLS)).tokens
        )


def test_a_call_that_is_cut_short_is_no_call_and_is_not_lost(client):
    options = {"messages": ASKING, "tools": TOOLS, "tool_choice": "required", "max_tokens": 14, **GREEDY}
    [choice] = client.chat.completions.create(**options).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert "Weather" in choice.unfinished_call


def test_allowed_tools_narrow_the_choice(client):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
    options = {"tools": [openai.pydantic_function_tool(City), *TOOLS], "parallel_tool_calls": False}
    reply = client.chat.completions.create(messages=HI, tool_choice=allowed, **options, **GREEDY)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["Weather"]


def test_beside_tools_a_format_binds_only_an_answer(client, thinker):
    options = {"messages": HI, "tools": TOOLS, "response_format": City, "max_tokens": 400, **GREEDY}
    assert isinstance(client.chat.completions.parse(**options).choices[0].message.parsed, City)
    options |= {"response_format": {"type": "json_object"}, "parallel_tool_calls": False}
    for choice in ("auto", "required"):
        reply = thinker.chat.completions.create(**options, tool_choice=choice)
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["Weather"]


def test_reasoning_text_and_a_call_stay_apart(thinker):
    options = {"messages": HI, "tools": TOOLS, "parallel_tool_calls": False, "max_tokens": 400, **GREEDY}
    with thinker.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, whole := thinker.chat.completions.parse(**options)):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("abc", "XYZ")
        assert isinstance(message.tool_calls[0].function.parsed_arguments, Weather)
        assert 3 <= reply.usage.completion_tokens_details.reasoning_tokens <= 5
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details


@pytest.mark.parametrize(
    ("wish", "thought"),
    [
        ({"reasoning_effort": "high"}, "abc"),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_budget": -1}, "abc"),
        ({"reasoning_budget": 2}, "ab"),
        ({"reasoning_budget": 0}, None),
    ],
)
def test_reasoning_can_be_limited(thinker, wish, thought):
    reply = thinker.chat.completions.create(messages=HI, max_tokens=12, extra_body=wish, **GREEDY)
    assert getattr(reply.choices[0].message, "reasoning_content", None) == thought


def test_the_last_message_can_be_continued(client):
    messages = [*HI, {"role": "assistant", "content": "The capital of France is"}]
    wish = {"continue_final_message": True, "add_generation_prompt": False}
    reply = client.chat.completions.create(messages=messages, max_tokens=1, extra_body=wish, **GREEDY)
    assert reply.choices[0].message.content == " Paris"


@pytest.fixture
async def connection(server, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    with httpx.Client(trust_env=False) as blocking:
        async with httpx.AsyncClient(trust_env=False) as awaited:
            clients = {"http_client": blocking, "http_async_client": awaited}
            yield {"base_url": f"{server.url}/v1", "api_key": KEY, "max_retries": 0, **clients}


@pytest.mark.slow
@pytest.mark.parametrize("use_responses_api", [False, True])
async def test_langchain_chats_streams_calls_and_parses(connection, use_responses_api):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    options = {"use_responses_api": use_responses_api, "stream_usage": True, **GREEDY, **connection}
    brief, llm = ChatOpenAI(max_tokens=8, **options), ChatOpenAI(max_tokens=100, **options)
    # A cached prompt changes the last digits of the logits, and this answer ends in a near tie.
    brief.invoke("What is the capital of France?")
    reply = brief.invoke("What is the capital of France?")
    assert "Paris" in reply.text and reply.usage_metadata["output_tokens"] > 0
    assert (
        "".join([chunk.text async for chunk in brief.astream("What is the capital of France?")]) == reply.text
    )

    caller = llm.bind_tools([Weather], tool_choice="Weather")
    first, *rest = caller.stream(ASKING)
    for reply in (caller.invoke(ASKING), sum(rest, first)):
        [call] = reply.tool_calls
        assert (call["name"], call["args"]) == ("Weather", {"city": "Oslo"})
    assert brief.invoke([*ASKING, reply, ToolMessage("Rain", tool_call_id=call["id"])]).text
    assert isinstance(llm.with_structured_output(City).invoke("Name a city."), City)


@pytest.mark.slow
@pytest.mark.parametrize("use_responses_api", [False, True])
async def test_langchain_knows_a_prompt_that_is_too_long(connection, use_responses_api):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError, match="prompt is too long"):
        ChatOpenAI(use_responses_api=use_responses_api, **GREEDY, **connection).invoke("word " * 1100)


@pytest.mark.slow
async def test_langchain_embeds(connection, engines):
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(model="org/embedder", check_embedding_ctx_length=False, **connection)
    direct = await engines["org/embedder"].embed(["A cat.", "A dog."])
    np.testing.assert_allclose(embeddings.embed_documents(["A cat.", "A dog."]), direct, atol=1e-3)


def test_a_call_that_breaks_a_strict_tools_pattern_is_refused_by_name(server):
    parameters = {"properties": {"code": {"enum": ["ab"], "not": {"pattern": "^a"}}}, "required": ["code"]}
    tools = [{"type": "function", "function": {"name": "go", "strict": True, "parameters": parameters}}]
    reply = server.post("/v1/chat/completions", messages=HI, tools=tools, tool_choice="required", **GREEDY)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")
    assert "strict tool go" in reply.json()["error"]["message"]
