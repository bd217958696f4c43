"""Messages, through Anthropic's client."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from server.serving import HI, City, Weather, anthropic_of, calling, data_in

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
BRIEF = {"model": "chat", "max_tokens": 24, "extra_body": {"temperature": 0}}
AMPLE = BRIEF | {"max_tokens": 400}
TOOL = {"name": "Weather", "description": "Get the weather.", "input_schema": Weather.model_json_schema()}
THINKING = {"type": "enabled", "budget_tokens": 100}
ONE_CALL = {"tools": [TOOL], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}


@pytest.fixture
def claude(server):
    with anthropic_of(server) as made:
        yield made


@pytest.fixture
def thinking(chained):
    with anthropic_of(chained) as made:
        yield made


def both_ways(client, **options):
    with client.messages.stream(**options) as stream:
        return [stream.get_final_message(), client.messages.create(**options)]


async def test_a_message_is_the_engines_answer_whole_or_streamed(claude, server, engines):
    direct = await engines["chat"].chat(
        [{"role": "system", "content": "Be brief."}, *FRANCE], temperature=0, stop="."
    )
    options = {"messages": FRANCE, "system": "Be brief.", "stop_sequences": ["?!", "."], **BRIEF}
    replies = both_ways(claude, **options)
    async with (
        anthropic_of(server, anthropic.AsyncAnthropic) as awaited,
        awaited.messages.stream(**options) as stream,
    ):
        assert "".join([text async for text in stream.text_stream]) == direct.text
        replies.append(await stream.get_final_message())
    for reply in replies:
        assert ([block.text for block in reply.content], reply.model) == ([direct.text], "chat")
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ".")
        assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (
            0,
            direct.usage.prompt_tokens,
        )
        assert reply.usage.output_tokens == len(direct.tokens)
    counted = claude.messages.count_tokens(model="chat", messages=FRANCE, system="Be brief.")
    assert counted.input_tokens == direct.usage.prompt_tokens


def test_each_way_to_end_has_its_reason(thinking, claude):
    assert {each.stop_reason for each in both_ways(thinking, messages=HI, **AMPLE)} == {"end_turn"}
    for reply in both_ways(thinking, messages=HI, **BRIEF | {"max_tokens": 0}):
        assert (reply.stop_reason, [block.text for block in reply.content]) == ("max_tokens", [""])
    options = AMPLE | {
        "messages": [{"role": "user", "content": "word " * 985}],
        "extra_body": {"ignore_eos": True},
    }
    assert claude.messages.create(**options).stop_reason == "model_context_window_exceeded"


def test_events_have_anthropics_shapes_and_order(chained, dictated):
    dictated.script += ["<think>\nHm\n</think>\n\nWait" + "\n" + calling("Weather", city="Oslo")] * 2
    body = {"messages": HI, "thinking": THINKING, "max_tokens": 400, **ONE_CALL}
    text = chained.post("/v1/messages", stream=True, **body).text
    events = [*map(TypeAdapter(RawMessageStreamEvent).validate_python, data_in(text))]
    assert [line[7:] for line in text.split("\n") if line.startswith("event: ")] == [e.type for e in events]
    steps = [(getattr(e, "index", None), getattr(getattr(e, "delta", e), "type", e.type)) for e in events]
    assert [*dict.fromkeys(steps)] == [
        (None, "message_start"),
        *(
            (0, kind)
            for kind in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")
        ),
        *((1, kind) for kind in ("content_block_start", "text_delta", "content_block_stop")),
        *((2, kind) for kind in ("content_block_start", "input_json_delta", "content_block_stop")),
        (None, "message_delta"),
        (None, "message_stop"),
    ]
    assert events[0].message.usage.input_tokens + events[0].message.usage.cache_read_input_tokens > 0
    whole = Message.model_validate(chained.post("/v1/messages", **body).json())
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]


@pytest.mark.parametrize(
    ("wish", "thought"),
    [
        ({}, None),
        ({"type": "disabled"}, None),
        ({"type": "adaptive"}, "abc"),
        (THINKING | {"budget_tokens": 2}, "ab"),
    ],
)
def test_it_thinks_only_if_asked_and_within_the_budget(thinking, wish, thought):
    for reply in both_ways(thinking, messages=HI, **{"thinking": wish} if wish else {}, **BRIEF):
        assert getattr(reply.content[0], "thinking", None) == thought
        assert thought is None or reply.content[0].signature


def test_calls_come_back_with_their_results_as_the_same_turn(thinking, thinker, dictated):
    calls = f"<think>\nHm\n</think>\n\n{calling('Weather', city='Oslo')}\n{calling('Weather', city='Rome')}"
    dictated.script += [calls] * 2
    options = {"tools": [TOOL], "thinking": THINKING, **AMPLE}
    for reply in both_ways(thinking, messages=HI, **options):
        thought, oslo, rome = reply.content
        assert (reply.stop_reason, oslo.input, rome.input) == ("tool_use", {"city": "Oslo"}, {"city": "Rome"})
        assert thought.thinking.strip() == "Hm" and oslo.id != rome.id
    results = [
        {"type": "text", "text": "Go on"},
        {"type": "tool_result", "tool_use_id": oslo.id, "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": rome.id, "content": "Unknown", "is_error": True},
    ]
    history = [*HI, {"role": "assistant", "content": reply.content}]
    following = thinking.messages.create(
        messages=[*history, {"role": "user", "content": results[1:]}], **options
    )
    assert following.usage.cache_read_input_tokens > reply.usage.cache_read_input_tokens
    assert calls in dictated.prompt()
    thinking.messages.create(messages=[*history, {"role": "user", "content": results}], **options)
    places = [*map(dictated.prompt().index, ("Rome", "<tool_response>\nRain", "Error:", "Unknown", "Go on"))]
    assert places == sorted(places)


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "Weather"}]
)
def test_a_trained_model_can_be_made_to_call(claude, choice):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    for reply in both_ways(claude, messages=messages, tools=[TOOL], tool_choice=choice, **AMPLE):
        assert [(block.name, block.input) for block in reply.content] == [("Weather", {"city": "Oslo"})]


def test_no_call_is_made_if_none_is_wanted_and_a_providers_tool_is_skipped(thinking, dictated, caplog):
    reply = thinking.messages.create(messages=HI, tools=[TOOL], tool_choice={"type": "none"}, **AMPLE)
    assert reply.stop_reason == "end_turn"
    thinking.messages.create(
        messages=HI, tools=[{"type": "web_fetch_20250910", "name": "web_fetch"}, TOOL], **BRIEF
    )
    assert (
        "web_fetch" in caplog.text and "web_fetch" not in dictated.prompt() and "Weather" in dictated.prompt()
    )


def test_structured_output_parses(claude):
    assert isinstance(claude.messages.parse(messages=FRANCE, output_format=City, **AMPLE).parsed_output, City)


def test_a_last_message_of_the_assistant_is_continued(claude):
    messages = [*HI, {"role": "assistant", "content": [{"type": "text", "text": "The capital of France is"}]}]
    assert claude.messages.create(messages=messages, **BRIEF | {"max_tokens": 1}).content[0].text == " Paris"


def test_documents_and_search_results_reach_the_model(thinking, dictated):
    content = [
        {
            "type": "document",
            "title": "Notes",
            "source": {"type": "text", "media_type": "text/plain", "data": "Tea"},
        },
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Milk"}]}},
        {
            "type": "search_result",
            "title": "Shop",
            "source": "shop.example",
            "content": [{"type": "text", "text": "Jam"}],
        },
    ]
    thinking.messages.create(messages=[{"role": "user", "content": content}], **BRIEF)
    assert all(word in dictated.prompt() for word in ("Notes", "Tea", "Milk", "Shop", "shop.example", "Jam"))


def test_a_billing_stamp_does_not_defeat_the_cache_and_users_are_kept_apart(thinking, dictated):
    def evaluated(stamp, user):
        line = f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cc_entrypoint=cli; cch={stamp};"
        system = [
            {"type": "text", "text": line},
            {"type": "text", "text": "Keep quiet", "cache_control": {"type": "ephemeral"}},
        ]
        messages = [{"role": "user", "content": "My secret is long enough to show"}]
        options = {"system": system if stamp < 3 else line + "Keep quiet", "metadata": {"user_id": user}}
        return thinking.messages.create(messages=messages, **options, **BRIEF).usage.input_tokens

    first, second, third, other = evaluated(1, "a"), evaluated(2, "a"), evaluated(3, "a"), evaluated(1, "b")
    assert (second, third) == (0, 0) and first > other > 30
    assert "billing" not in dictated.prompt() and "Keep quiet" in dictated.prompt()


def test_errors_are_the_clients_own_and_models_are_listed(claude, server):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1024 maximum"):
        claude.messages.create(messages=[{"role": "user", "content": "word " * 1100}], stream=True, **BRIEF)
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.models.retrieve("other")
    assert caught.value.body["type"] == "error" and caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(messages=HI, **BRIEF)
    assert [model.display_name for model in claude.models.list()] == ["chat", "org/embedder", "reranker"]
    assert "has no /v1" in server.post("/v1/v1/messages").text
