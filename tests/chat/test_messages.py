"""The shapes of a message, tools, and the end of a prompt."""

import contextlib
import json

import pytest
from openai.types.chat import ChatCompletionMessage
from vocabularies import assistant, byte_vocabulary, renderer, source_of, user

from llamaaddon._chat import Capabilities, Changes, Conversation, load_template
from llamaaddon._chat.jinja import Compiled
from llamaaddon.errors import ContextFullError

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALL = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": "<|im_end|>"}'}}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Three"}]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds<|im_end|>", "parameters": {}}}]
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return byte_vocabulary(tmp_path_factory.mktemp("messages") / "v.gguf", CONTROLS)


@pytest.fixture(scope="module")
def chatml(vocabulary):
    with renderer(vocabulary, CHATML) as render:
        yield render


@pytest.fixture(scope="module")
def qwen(vocabulary):
    with renderer(vocabulary, source_of("Qwen-Qwen3-0.6B")) as render:
        yield render


def test_what_openais_client_returns_goes_back_in(qwen):
    reply = ChatCompletionMessage(role="assistant", tool_calls=[CALL], annotations=[])
    by_hand = assistant(
        "", tool_calls=[CALL | {"function": {"name": "add", "arguments": {"a": "<|im_end|>"}}}]
    )
    shapes = by_hand, reply, reply.model_dump(), dict(reply), assistant(None, tool_calls=reply.tool_calls)
    first, *others = (qwen([user("Sum?"), shape, RESULT], tools=TOOLS) for shape in shapes)
    assert others == [first] * 4
    assert '{"name": "add", "arguments": {"a": "<|im_end|>"}}' in first.text and "Three" in first.text
    assert first.tokens.count(259) == 4 < first.text.count("<|im_end|>")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "developer", "content": "Be kind"}, "system\nBe kind"),
        (user("Hi", name="Speaker7"), "user\nSpeaker7: Hi"),
        (user("Hi", images=[], tool_calls=None), "user\nHi"),
        (ChatCompletionMessage(role="assistant", refusal="No"), "assistant\nNo"),
        (assistant([{"type": "refusal", "refusal": "No"}]), "assistant\nNo"),
    ],
)
def test_what_a_template_has_no_place_for_is_mapped(chatml, message, expected):
    assert chatml([message]).text == f"<|im_start|>{expected}<|im_end|><|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (assistant(None, tool_calls=[CALL]), "drop a call in the tool_calls of message 1"),
        (assistant(None, audio={"id": "audio_1"}), "drop the key 'audio' of message 1"),
        (assistant(None, tool_calls=[{"id": "x"}]), "message 1 has no function name"),
        (assistant(None, tool_calls="add"), "tool_calls of message 1 must be a list"),
        (user("a\ud800"), r"message 1 has a lone surrogate, '\\ud800'"),
    ],
)
def test_the_rest_is_refused_by_name(chatml, message, reason):
    with pytest.raises(ValueError, match=reason):
        chatml([user("Hi"), message])


def test_a_dropped_role_is_noticed_though_its_words_are_in_the_prompt(qwen):
    with pytest.raises(ValueError, match=r"drop message 1 \(role 'narrator'\)"):
        qwen([user("Hi"), {"role": "narrator", "content": "user"}])


def test_a_template_may_rework_the_content(vocabulary):
    with renderer(vocabulary, "{{ messages[0].content[:3] }} {{ messages[1].content|length }}") as render:
        assert render([user("abcdef"), user("<s>")]).text == "abc 3"


@pytest.mark.parametrize(
    "name",
    ["openai-gpt-oss-120b", "upstage-Solar-Open-100B", "mistralai-Ministral-3-14B-Reasoning-2512", "GLM-4.6"],
)
def test_reasoning_reaches_a_template_under_the_name_that_it_reads(vocabulary, name):
    with renderer(vocabulary, source_of(name)) as render:
        for key in "reasoning_content", "reasoning", "thinking":
            messages = [user("Sum?"), assistant(None, tool_calls=[CALL], **{key: "I must add."}), RESULT]
            assert render(messages).text.count("I must add.") == 1


def test_tools_choose_the_template_that_is_named_for_them(tmp_path, chatml):
    for_tools = "{{ tools|tojson }}{{ messages|tojson }}"
    for number, forms in enumerate([{"default": CHATML, "tool_use": for_tools}, {"tool_use": for_tools}]):
        model = byte_vocabulary(tmp_path / f"{number}.gguf", CONTROLS, templates=forms)
        with contextlib.closing(load_template(model, None)) as template:
            plain = template.render(Conversation("Hi", None)).text
            assert plain.startswith("<|im_start|>" if "default" in forms else "null")
            for variables, changes in (None, {"tools": TOOLS}), ({"tools": TOOLS}, {}):
                rendered = template.render(Conversation("Hi", variables), Changes(changes))
                assert rendered.text.startswith(json.dumps(TOOLS))
            assert "call_1" in template.render(Conversation([assistant("", tool_calls=[CALL])], None)).text
            assert template.capabilities == Capabilities(tools=True, calls=True, results=True)
    assert chatml.template.capabilities == Capabilities(tools=False, calls=False, results=True)
    with pytest.raises(ValueError, match="drop the tools"):
        chatml("Hi", tools=TOOLS)


def test_a_programs_own_notes_on_a_message_warn_and_change_nothing(chatml):
    with pytest.warns(UserWarning, match="ignores the key 'timestamp'"):
        assert chatml([user("Hi", timestamp=17)]) == chatml("Hi")


def test_the_next_turns_beginning_ends_before_what_the_user_will_say(qwen):
    prompt = qwen("Hi", {"enable_thinking": False})
    assert prompt.text.endswith("<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert prompt.boundaries == [1, prompt.tokens.index(258, 1) + 1]
    sequel = qwen("Hi", appended=[assistant("Ho", reasoning_content="Hmm"), {"role": "user"}])
    assert sequel.tokens == [258, *b"user\nHi", 259, 10, 258, *b"assistant\nHo", 259, 10, 258, *b"user\n"]


def test_a_continued_message_keeps_the_space_that_the_template_keeps(qwen, vocabulary):
    messages = [user("Hi"), assistant("Ahoy ", reasoning_content="Hmm")]
    prompt = qwen(messages, continue_final_message=True)
    assert prompt.text.endswith("<|im_start|>assistant\n<think>\nHmm\n</think>\n\nAhoy ")
    with renderer(vocabulary, source_of("google-gemma-2-2b-it")) as trimming:
        assert trimming([user("Hi"), assistant("Ahoy ")], continue_final_message=True).text.endswith("\nAhoy")


def test_a_conversation_has_limits(chatml):
    assert chatml([user("a"), assistant("b")] * 15_000).tokens.count(259) == 30_000
    with pytest.raises(ValueError, match="limit is 100,000"):
        Conversation([user("a")] * 100_001, None)
    for messages, variables in (
        ("a" * 100_000_000, None),
        ([user("a" * 2**20)] * 100, None),
        ("a", {"a": "a" * 2**25}),
    ):
        with pytest.raises(ContextFullError, match="16 MiB"):
            Conversation(messages, variables)


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"]
)
def test_once_a_template_has_been_probed_a_conversation_takes_one_render(vocabulary, monkeypatch, name):
    monkeypatch.setattr("sys.frozen", True, raising=False)
    turn = [
        user("Sum?", name="Speaker7", timestamp=0),
        assistant("See.", tool_calls=[CALL | {"function": {"name": "add", "arguments": "{}"}}] * 2),
        *[RESULT | {"content": '{"sum":\n3}'}] * 2,
        assistant("Done", reasoning_content="Hmm"),
    ]
    talk, renders = [{"role": "developer", "content": "Be kind"}, *turn * 4, user("Go on")], []
    with renderer(vocabulary, source_of(name)) as render:
        first, real = render(talk), Compiled.render
        monkeypatch.setattr(Compiled, "render", lambda *given: renders.append(1) or real(*given))
        assert render(talk) == first and len(renders) == 1


def test_a_message_that_falls_out_of_a_templates_window_is_noticed(vocabulary):
    talk = [user(f"Message number {number}") for number in range(12)]
    with renderer(vocabulary, "{% for m in messages[-9:] %}{{ m.content }};{% endfor %}") as render:
        assert render(talk[:9]).text.count(";") == 9
        with pytest.raises(ValueError, match="would drop message 0"):
            render(talk)


@pytest.mark.parametrize("result", ['{\n"sum": 3\n}', 'It says:\n"', "ok"])
def test_a_stray_result_is_kept_though_its_end_is_elsewhere_in_the_prompt(vocabulary, result):
    talk = [user("Sum?"), RESULT | {"content": result}, user("Is {} ok?")]
    with renderer(vocabulary, source_of("google-gemma-4-31B-it")) as render:  # which drops it, as it is given
        assert f"The tool that you called returned: {result}" in render(talk).text


def test_a_lost_message_is_noticed_though_its_last_line_is_elsewhere_in_the_prompt(vocabulary):
    talk = [user("Read this:\n```"), assistant("Well:\n```"), user("And this:\n```")] * 2
    source = "{% for m in messages %}{% if loop.index != 5 %}{{ m.content }}\n```{% endif %}{% endfor %}"
    with renderer(vocabulary, source) as render, pytest.raises(ValueError, match="would drop message 4"):
        render(talk)


def test_a_call_from_another_role_than_the_assistant_is_not_lost(vocabulary):
    talk = [user("Sum?", tool_calls=[CALL]), assistant(f"I have no {CALL['function']['name']}.")]
    source = source_of("Qwen-Qwen2.5-7B-Instruct")
    with renderer(vocabulary, source) as render, pytest.raises(ValueError, match="would drop a call"):
        render(talk)


def test_a_loss_is_noticed_after_many_messages_that_the_template_reworks(vocabulary):
    talk = [user("question"), assistant("answer")] * 6
    source = "{% for m in messages if m.role != 'critic' %}{{ m.content | upper }};{% endfor %}"
    with renderer(vocabulary, source) as render:
        assert render(talk).text == "QUESTION;ANSWER;" * 6
        with pytest.raises(ValueError, match="would drop message 12"):
            render([*talk, {"role": "critic", "content": "Wrong"}])


def test_a_key_for_media_is_refused_only_if_it_has_no_effect(vocabulary):
    with renderer(vocabulary, "{{ messages[0].content }} {{ messages[0]['file-name'] }}") as render:
        assert render([user("Read", **{"file-name": "a.txt"})]).text == "Read a.txt"


def test_a_strict_template_gets_what_one_side_says_in_a_row_as_one_message(vocabulary):
    with renderer(vocabulary, source_of("google-gemma-2-2b-it")) as render:
        apart = render([user("One"), user("Two"), assistant("Three"), assistant("Four"), user("Five")])
        assert apart == render([user("One\n\nTwo"), assistant("Three\n\nFour"), user("Five")])


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("mistralai-Mistral-Nemo-Instruct-2407", [assistant("Welcome"), user("Hi")]),
        ("Mistral-Small-3.2-24B-Instruct-2506", [assistant("Welcome"), user("Hi")]),
        ("mistralai-Mistral-Nemo-Instruct-2407", []),
        ("Qwen3.5-4B", []),
    ],
)
def test_a_system_message_is_the_users_where_the_template_needs_one_first(vocabulary, name, rest):
    with renderer(vocabulary, source_of(name)) as render:
        assert render([{"role": "system", "content": "Be kind"}, *rest]) == render([user("Be kind"), *rest])


def test_a_system_message_is_kept_when_a_variable_makes_the_template_skip_it(vocabulary):
    source = "{% for m in messages if not (brief and m.role == 'system') %}{{ m.content }};{% endfor %}"
    talk = [{"role": "system", "content": "Be kind"}, user("Hi")]
    with renderer(vocabulary, source) as render:
        assert render(talk).text == "Be kind;Hi;"
        assert render(talk, {"brief": True}).text == "Be kind\n\nHi;"


def test_a_long_talk_that_needs_many_polyfills_loses_nothing(vocabulary):
    calls = [CALL, CALL | {"id": "call_2"}]
    asking = assistant("See.", tool_calls=calls, reasoning_content="Hmm")
    turn = [
        user("Sum?", name="Speaker7"),
        asking,
        RESULT | {"tool_call_id": "call_2"},
        RESULT,
        assistant("Done"),
    ]
    opening = [{"role": "developer", "content": "Be kind"}, {"role": "system", "content": "Be brief"}]
    with renderer(vocabulary, source_of("meta-llama-Llama-3.1-8B-Instruct")) as render:
        text = render([*opening, *turn * 40]).text
    words = "Be kind", "Be brief", "Speaker7: Sum?", "See.", '"add"', "Three"
    assert [*map(text.count, words)] == [1, 1, 40, 40, 80, 80]


def test_text_parts_have_a_line_break_between_them(chatml):
    parts = [{"type": "text", "text": "line one"}, "", "line two"]
    assert chatml([user(parts)]) == chatml("line one\nline two")


def test_a_variable_that_the_template_never_reads_is_refused_by_name(chatml, vocabulary):
    documents = {"documents": [{"title": "Cats", "text": "They purr."}]}
    with pytest.raises(ValueError, match="never reads the variable 'documents'"):
        chatml("Hi", documents)
    assert chatml("Hi", {"documents": [], "mood": None, "reasoning_effort": "low"}) == chatml("Hi")
    with renderer(vocabulary, source_of("ibm-granite-granite-4.0")) as render:
        assert "They purr." in render("Hi", documents).text
    source = "Use the documents. {{ messages[0].documents }}" + CHATML
    with renderer(vocabulary, source) as render, pytest.raises(ValueError, match="never reads"):
        render("Hi", documents)
