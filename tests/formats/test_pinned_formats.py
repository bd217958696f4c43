"""Each template of the pinned llama.cpp: what it writes itself passes the grammar, and is read back."""

import functools
import json
import os
import re
import subprocess
import sys

import jinja2
import pytest
from format_support import TOOLS, calls_of, described, format_of, pieces, read, specials, steer, templates

from llamaaddon._core import formats
from llamaaddon._formats import description, library
from llamaaddon._formats.steering import Steering

NO_DESCRIPTION = {
    "MiniMaxAI-MiniMax-Music3-tts": "for speech",
    "Zyphra-ZONOS3-Mini-tts": "for speech",
    "hexgrad-Kokoro-82M-tts": "for speech",
    "n4ze3m-tiny-voca-tts": "for speech",
}
NO_CALLS = {
    "HuggingFaceTB-SmolLM3-3B",
    "Qwen3-ASR",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "google-gemma-2-2b-it",
    "google-translategemma-4b-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}
NO_ROUND_TRIP = {
    "LFM2-8B-A1B": "it leaves calls out of the history",
    "LFM2.5-Instruct": "it leaves calls out of the history",
    "llama-cpp-deepseek-r1": "it renders only in llama.cpp's Jinja",
    "meetkai-functionary-medium-v3.2": "llama.cpp's trigger and parser miss what separates calls",
    "upstage-Solar-Open-100B": "llama.cpp takes the id of its sample call for a marker",
}
ONE_CALL = {"MiniMax-M1", "MiniMax-M2"}  # llama.cpp wants a comma between calls, which they do not write
NO_ESCAPES = {"LFM2.5-VL"}  # it does not escape a quote

END_OF_TURN = re.compile(
    r"<\|(?:ifm\|)?(?:im_end|eot_id|eom_id|eot|call|tool_response|end_of_text|END_OF_TURN_TOKEN|role_end"
    r"|content_model_end_sampling)\|?>|</s>|<seed:eos>|<｜end▁of▁sentence｜>|<｜hy_eos|</assistant>|\[e~\["
    r"|<end_of_sentence>|<SPECIAL_12>|<\|message_sep\|>\n\n\Z|\n\n<sep>|\n<\|end\|>\n|(?<=```)\n<\|START_OF"
)
ASKED = [{"role": "user", "content": "Hi"}]
THOUGHT = "Let me see."
USABLE = sorted(templates().keys() - NO_DESCRIPTION.keys())

usual = functools.cache(format_of)


@functools.cache
def compiled(name):
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals["strftime_now"] = lambda layout: "today"
    return environment.from_string(re.sub(r"\{%-? *(end)?generation *-?%\}", "", templates()[name]))


def render(name, messages, goes_on):
    variables = {"tools": TOOLS, "functions": "", "datetime": "", "bos_token": "", "eos_token": "</s>"}
    return compiled(name).render(
        messages=messages, add_generation_prompt=goes_on, enable_thinking=True, **variables
    )


def turn(format, calls):
    encode = (lambda value: value) if format.capabilities["supports_object_arguments"] else json.dumps
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {
        "role": "assistant",
        "content": "",
        "reasoning_content": THOUGHT,
        "thinking": THOUGHT,
        "tool_calls": made,
    }


def answer_with_calls(name):
    """The text of a turn as the model would write it, and the calls in it."""
    format = usual(name)
    city = "Zürich" if name in NO_ESCAPES else 'Zürich "HB"'
    calls = [("get_weather", {"city": city}), ("add", {"a": 1, "b": [2, 3]})]
    calls = calls[: 2 if format.capabilities["supports_parallel_tool_calls"] and name not in ONE_CALL else 1]
    prompt, whole = render(name, ASKED, True), render(name, [*ASKED, turn(format, calls)], False)
    if whole.startswith(prompt):
        text = whole[len(prompt) :]
    else:  # it writes a past turn without the reasoning that the prompt opens
        shared = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        text = whole[whole.index(format.trigger_words[0], whole.rindex("Hi", 0, shared)) :]
        text = format.prefill(THOUGHT, " ")[:-1] + text if format.thinking else text
    return END_OF_TURN.split(text)[0], calls


@pytest.mark.parametrize("name", NO_DESCRIPTION)
def test_a_template_that_llama_cpp_cannot_run_raises(name):
    with pytest.raises(ValueError, match="Error"):
        format_of(name)


def test_the_templates_without_calls_are_known():
    assert {name for name in USABLE if not usual(name).has_calls} == NO_CALLS


@pytest.mark.parametrize("name", sorted({*USABLE} - NO_CALLS - NO_ROUND_TRIP.keys()))
def test_a_templates_own_calls_pass_the_grammar_and_are_read_back(vocabulary, name):
    format, (text, calls) = usual(name), answer_with_calls(name)
    assert steer(vocabulary, format, Steering(format), text) > 20
    message = read(format, pieces(text))
    assert (calls_of(message), message.content, message.broken) == (calls, "", [])
    assert message.reasoning == (THOUGHT if THOUGHT in text else "")

    required = format_of(name, tool_choice="required")
    assert steer(vocabulary, required, Steering(required), text) > 20
    assert calls_of(read(required, pieces(text))) == calls

    cut = text.index("ich")
    raw = "".join(call.raw for call in read(format, pieces(text[:cut]), is_cut=True).broken)
    assert raw.endswith(text[text.rindex("get_weather", 0, cut) : cut])


@pytest.mark.parametrize("name", USABLE)
def test_prose_is_read_after_reasoning_and_after_a_prefill(name):
    format, prose = usual(name), "One, two.\n\nThree [4] (5) < 6"
    reasoning = THOUGHT if format.thinking else ""
    assert read(format, pieces(format.prefill(reasoning, prose))) == (reasoning, prose, [], [])
    assert read(format, pieces(format.prefill("", prose))) == ("", prose, [], [])
    assert read(format, pieces(" " + prose), continues="content") == ("", " " + prose, [], [])
    if format.thinking:
        rest = " more" + format.thinking.closing + prose
        assert read(format, pieces(rest), continues="reasoning") == (" more", prose, [], [])


@pytest.mark.parametrize("name", sorted({*USABLE} - NO_CALLS))
def test_a_grammar_names_only_tokens_that_its_parser_does(name):
    format = usual(name)
    named = re.findall(r"\d+", " ".join(re.findall(r"<\[[\d,-]+\]>", format.grammar)))
    assert set(map(int, named)) <= format.spellings.keys()


@pytest.mark.parametrize("name", sorted({*USABLE} - NO_CALLS - {"llama-cpp-deepseek-r1"}))
def test_an_outline_of_the_messages_gives_the_ending_of_jinjas_prompt(name):
    calls = turn(usual(name), [("get_weather", {"city": "Bern"})])
    result = {"role": "tool", "name": "get_weather", "tool_call_id": "call00000", "content": "Sunny"}
    later = [
        *ASKED,
        calls,
        result,
        {"role": "assistant", "content": "Sunny.", "reasoning_content": ""},
        *ASKED,
    ]
    assert render(name, later, True).endswith(usual(name).generation_prompt)
    assert description.request("", specials={}, messages=later) == description.request("", specials={})
    format = format_of(name, messages=later[:3])
    assert render(name, later[:3], True).endswith(format.generation_prompt)
    assert read(format, pieces(format.prefill("", "Sunny."))) == ("", "Sunny.", [], [])


def test_an_empty_template_does_not_become_chatml():
    with pytest.raises(ValueError, match="not a template"):
        described(description.request("", specials=specials()))


def test_a_marker_of_any_length_is_not_taken_into_this_process():
    source = templates()["Qwen-Qwen2.5-7B-Instruct"].replace("tool_call>", "x" * 300 + ">")
    with pytest.raises(ValueError, match="longer than the limit of 256 bytes"):
        described(description.request(source, specials={}, tools=TOOLS))


def test_a_process_with_only_the_standard_library_can_describe():
    name = "Qwen-Qwen3-0.6B"
    request = description.request(templates()[name], specials=specials(), tools=TOOLS)
    code = "import json, runpy, sys; describe = runpy.run_path(sys.argv[1])['describe']\n"
    code += "print(json.dumps(describe(sys.argv[2], json.load(sys.stdin))))"
    command = [sys.executable, "-I", "-S", "-c", code, library.__file__, formats.library_path()]
    printed = subprocess.run(command, input=json.dumps(request), text=True, capture_output=True, check=True)
    assert printed.stderr == ""
    assert (
        description.ChatFormat(command[-1], request, json.loads(printed.stdout)).grammar
        == usual(name).grammar
    )
