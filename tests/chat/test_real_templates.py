"""Every chat template that comes with the pinned llama.cpp, on every shape of conversation."""

import functools
import json
import re

import jinja2
import pytest
from pinned_source import pinned_source
from vocabularies import assistant, byte_vocabulary, reference, source_of, user

from llamaaddon._chat import Changes, ChatTemplate, Conversation

NAMES = sorted(file.stem for file in (pinned_source() / "models/templates").glob("*.jinja"))
NOT_FOR_CHAT = {name for name in NAMES if name.endswith("-tts")} | {
    "Qwen3-ASR",
    "google-translategemma-4b-it",
}
CHAT = [name for name in NAMES if name not in NOT_FOR_CHAT]
NEEDS = {"fireworks-ai-llama-3-firefunction-v2": {"functions": "[]", "datetime": "today"}}
NEITHER = {
    "HuggingFaceTB-SmolLM3-3B",
    "google-gemma-2-2b-it",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}
NO_TOOLS = {*NEITHER, *NEEDS, *(name for name in NAMES if re.search("DeepSeek-(R1|V3.1)", name))}
NO_CALLS = NEITHER
# What transformers needs besides, and where it has no whole prompt to compare with.
LOOPS_OVER_TOOLS = {name for name in NAMES if re.search("(Hermes|r-plus).*tool_use", name)}
NEEDS_REASONING = {"IFM-K2-Horizon": {"reasoning_content": ""}}
NO_SYSTEM_MESSAGE = {"google-gemma-2-2b-it"}
FAILS_ON_A_CALL = {
    "Kimi-K2-Instruct",
    "Kimi-K2-Thinking",
    "llama-cpp-deepseek-r1",
    "meetkai-functionary-medium-v3.2",
}
DROPS_A_CALL = {
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "ibm-granite-granite-3.3-2B-Instruct",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
}
MARKER = r"<[|｜][^\s<>'\"{}]+[|｜]>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]"

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": [],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Tells", "parameters": SCHEMA}}]
SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [user("First <b>words</b> é"), assistant("An answer."), user("Next [1] words")]


def calling(*cities, content=None, encode=json.dumps, **keys):
    functions = [{"name": "forecast", "arguments": encode({"city": city})} for city in cities]
    calls = [{"id": f"id{n:07}", "type": "function", "function": one} for n, one in enumerate(functions)]
    results = [
        {"role": "tool", "tool_call_id": f"id{n:07}", "content": f"Rain {n}"} for n in range(len(cities))
    ]
    return [user("Weather?"), assistant(content, tool_calls=calls, **keys), *results]


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """With the markers of all the templates: those with bars are control tokens."""
    markers = {marker for name in CHAT for marker in re.findall(MARKER, source_of(name))}
    controls = sorted(marker for marker in markers if marker[1] in "|｜")
    path = tmp_path_factory.mktemp("markers") / "all.gguf"
    return byte_vocabulary(path, ["<s>", "</s>", *controls], sorted(markers - {*controls}))


@pytest.fixture(scope="module", autouse=True)
def in_this_process():
    """The same jobs run, without the time that a process for each template would take to start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.frozen", True, raising=False)
        yield


@pytest.fixture(scope="module", params=CHAT)
def real(request, vocabulary):
    name = request.param
    template = ChatTemplate(vocabulary, source_of(name))

    def render(messages, tools=None, **options):
        changes = Changes({"tools": tools} if tools else {})
        return template.render(Conversation(messages, NEEDS.get(name), **options), changes)

    def expected(messages, **variables):
        added = NEEDS_REASONING.get(name, {})
        messages = [one | added if one["role"] == "assistant" else one for one in messages]
        variables = NEEDS.get(name, {}) | ({"tools": []} if name in LOOPS_OVER_TOOLS else {}) | variables
        return reference(source_of(name))(messages=messages, **variables)

    render.name, render.expected, render.template = name, expected, template
    yield render
    template.close()


def holds(text, *words):
    return [word for word in words if word not in text] == []


def test_a_plain_talk_has_the_text_of_transformers_and_the_tokens_of_llama_cpp(real, vocabulary):
    for messages in TALK[:1], TALK, [SYSTEM, *TALK]:
        prompt, said = real(messages), [message["content"] for message in messages]
        assert holds(prompt.text, *said)
        if SYSTEM not in messages or real.name not in NO_SYSTEM_MESSAGE:
            assert prompt.text == real.expected(messages)
        assert prompt.tokens == vocabulary.tokenize(prompt.text, True).tolist()


def test_markers_in_messages_stay_text(real):
    spelled = "".join(sorted(set(re.findall(MARKER, source_of(real.name))))) + "</s>"
    plain, forged = (real([user(f"a{text}b"), *TALK[1:]]) for text in ("", spelled))
    assert b"</s>b" in bytes(token for token in forged.tokens if token < 256)
    assert [token for token in forged.tokens if token > 255] == [
        token for token in plain.tokens if token > 255
    ]


def test_instructions_and_names_reach_the_prompt(real):
    developer = {"role": "developer", "content": "Be kind."}
    for messages in (
        [developer, *TALK],
        [SYSTEM, developer, *TALK],
        [*TALK[:2], SYSTEM, user("Go on", name="Speaker7")],
        [TALK[0], assistant(None, refusal="I will not."), TALK[2]],
    ):
        said = [text for one in messages for key, text in one.items() if text and key != "role"]
        assert holds(real(messages).text, *said)
    with pytest.raises(ValueError, match="drop the key 'images' of message 0"):
        real([user("Look", images=["aGk="])])


def test_calls_and_results_are_rendered_or_refused_by_name(real):
    able = real.template.capabilities
    tools = {"tools": TOOLS} if able.tools else {}
    assert able.tools == (real.name not in NO_TOOLS)
    assert (able.calls and able.results) == (real.name not in NO_CALLS | NEEDS.keys())
    if real.name in NO_CALLS:
        with pytest.raises(ValueError, match=r"would drop .*message [12]|refused these messages"):
            real(calling("Oslo"), **tools)
        return
    prompt = real(calling("Oslo"), **tools).text
    assert holds(prompt, "Oslo", "Rain 0") and '\\"city' not in prompt and "{'city': 'O" not in prompt
    assert prompt.count("None") == real(calling("Oslo", content=""), **tools).text.count("None")
    assert prompt == real(calling("Oslo", encode=dict), **tools).text
    expected = functools.partial(real.expected, calling("Oslo", content="", encode=dict), **tools)
    if real.name in FAILS_ON_A_CALL:
        with pytest.raises((TypeError, jinja2.exceptions.SecurityError)):
            expected()
    else:
        assert not holds(expected(), "Oslo", "Rain 0") if real.name in DROPS_A_CALL else prompt == expected()

    busy = calling("Oslo", "Lima", content="Let me see.", reasoning_content="Hmm.")
    assert holds(real(busy, **tools).text, "Oslo", "Lima", "Rain 0", "Rain 1", "Let me see.")
    assert holds(real([*busy, *TALK[1:]], **tools).text, "Oslo", "Lima", "Rain 0", "Rain 1", "An answer.")
    call = {"name": "forecast", "arguments": '{"city": "Oslo"}'}
    legacy = [assistant(None, function_call=call), {"role": "function", "name": "forecast", "content": "Dry"}]
    assert holds(real([user("Weather?"), *legacy], **tools).text, "Oslo", "Dry")


# A letter for each message: system, user, answer, empty answer, call and tool's result.
ORDERS = "a au sau aau uua ueu ue uasu uctu uctuu ucu ucau utu tu ctu sctu uctsu ucteu"


def test_messages_in_any_order_lose_nothing(real):
    def message(letter, word):
        if letter in "ct":
            return calling(word)[1] if letter == "c" else calling(word)[2] | {"content": word}
        return {"s": SYSTEM, "u": user("")}.get(letter, assistant("")) | {"content": word * (letter != "e")}

    able = real.template.capabilities
    for order in ORDERS.split():
        has_calls = bool({*order} & {*"ct"})
        if not has_calls or (able.calls and able.results):
            words = [f"Word{number}." for number in range(len(order))]
            text = real([*map(message, order, words)], TOOLS if has_calls and able.tools else None).text
            assert holds(text, *(word for word, letter in zip(words, order, strict=True) if letter != "e")), (
                order
            )


def test_the_last_message_can_be_continued(real):
    prompt = real([user("Hi"), assistant("Ahoy")], continue_final_message=True).text
    assert prompt.endswith("Ahoy")
    expected = real.expected([user("Hi"), assistant("Ahoy")], add_generation_prompt=False)
    assert expected.startswith(prompt)
    thinking = [user("Hi"), assistant("Ahoy", reasoning_content="A pirate.")]
    try:
        assert re.search(r"A pirate\..*Ahoy$", real(thinking, continue_final_message=True).text, re.DOTALL)
    except ValueError as error:
        assert "drop the reasoning_content" in str(error) and "</think>" not in source_of(real.name)
    else:
        inside = [user("Hi"), assistant("", reasoning_content="A pir")]
        assert real(inside, continue_final_message=True).text.endswith("A pir")


@pytest.mark.parametrize("name", sorted(NOT_FOR_CHAT))
def test_a_template_for_speech_or_translation_renders_as_in_transformers_or_refuses(name, vocabulary):
    template, messages = ChatTemplate(vocabulary, source_of(name)), [user("Good day")]
    assert template.fault() is None
    try:
        text = template.render(Conversation(messages, None)).text
    except ValueError as error:
        assert re.search("would drop message 0|refused these messages", str(error))
    else:
        assert text == reference(source_of(name))(messages=messages)
