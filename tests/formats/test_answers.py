"""The parser of answers, where a model strays from its format or is cut short."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
from format_support import calls_of, format_of, pieces, read

from llamaaddon._formats import library
from llamaaddon._formats.answer import AnswerParser, Text

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Bern"}}\n</tool_call>'
BERN = ("get_weather", {"city": "Bern"})


@functools.cache
def qwen():
    return format_of("Qwen-Qwen3-0.6B")


def test_text_is_shown_at_once_unless_it_may_begin_a_marker():
    parser = AnswerParser(qwen())
    fed = [parser.feed([(piece, 0)]) for piece in (b"a", b" <tool", b"s> \xc3", b"\xa9")]
    assert fed == [[Text("content", "a")], [], [Text("content", " <tools>")], [Text("content", " é")]]


def test_arguments_are_shown_before_the_call_ends():
    deltas = AnswerParser(qwen()).feed(pieces(CALL[: CALL.index("rn")]))
    assert "".join(delta.text for delta in deltas) == '{"city": "Be'


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\nnonsense",
        "So " + CALL.replace("get_weather", "rm"),
        "a <tool_ca",
        "<thi",
        "a \n",
        "a\0b",
    ],
)
def test_what_is_no_call_is_content(text):
    assert read(qwen(), pieces(text)) == ("", text, [], [])


def test_text_after_a_call_is_kept_with_the_call():
    message = read(qwen(), pieces(f"<think>\nHm.\n</think>\n\nFirst\n{CALL} and then"))
    assert (message.reasoning, message.content, calls_of(message)) == ("Hm.", "First\nand then", [BERN])


@pytest.mark.parametrize("value", ["oops", "1e999", '"\\ud800"', "[" * 500])
def test_a_malformed_call_keeps_its_raw_text(value):
    broken = CALL.replace('"Bern"', value)
    message = read(qwen(), pieces(f"{CALL}\n{broken}"))
    assert calls_of(message) == [BERN]
    [call] = message.broken
    assert (call.number, call.name, call.is_cut) == (1, "get_weather", False)
    assert broken.removesuffix("\n</tool_call>") in call.raw


def test_a_cut_anywhere_in_a_call_is_reported_and_loses_nothing():
    for end in range(len("<tool_call>\n"), CALL.index("}}") + 2):
        message = read(qwen(), pieces("So\n" + CALL[:end]), is_cut=True)
        assert (message.content, message.calls) == ("So", [])
        assert [(call.raw, call.is_cut) for call in message.broken] == [(CALL[:end], True)]


def test_a_cut_between_tagged_arguments_gives_no_call():
    text = "</think><tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value>"
    message = read(format_of("GLM-4.7-Flash"), pieces(text), is_cut=True)
    assert (message.calls, [call.is_cut for call in message.broken]) == ([], [True])


def test_a_raw_line_break_and_invalid_bytes_become_valid_json():
    before, after = CALL.split("Bern")
    message = read(qwen(), [*pieces(before), (b"a\n\xff\xe2", 0), *pieces(after)])
    assert calls_of(message) == [("get_weather", {"city": "a\n\ufffd\ufffd"})]


def test_the_spelling_of_a_marker_is_text_where_the_format_wants_its_token():
    format, spelled = format_of("Qwen3.5-4B"), [(b"</", 0), (b"think>", 0)]
    message = read(format, [*pieces("a"), *spelled, *pieces("b</think>c")])
    assert (message.reasoning, message.content) == ("a</think>b", "c")


def test_ids_are_the_models_own_if_they_can_be_sent_back():
    parser = AnswerParser(format_of("Mistral-Small-3.2-24B-Instruct-2506"))
    for given in ("abcDEF123", "abcDEF123", "7"):
        parser.feed(pieces(f'[TOOL_CALLS]get_weather[CALL_ID]{given}[ARGS]{{"city": "Bern"}}'))
    ids = [call.id for call in parser.finish()[1].calls]
    assert ids[0] == "abcDEF123" and len(set(ids)) == 3
    assert all(re.fullmatch("[A-Za-z0-9]{9}", one) for one in ids)


@pytest.mark.parametrize("layout", ["{}", "<think>{}", CALL[: CALL.index("Bern")] + "{}"], ids=range(3))
def test_the_work_for_a_token_does_not_grow(monkeypatch, layout):
    format, sizes, parse = qwen(), [], library.Parser.parse
    monkeypatch.setattr(library.Parser, "parse", lambda *given: sizes.append(len(given[1])) or parse(*given))
    parser, parsed = AnswerParser(format), []
    parser.feed(pieces(layout[:-2]))
    for _ in range(4):
        sizes.clear()
        parser.feed([(b"a < ", 0)] * 1000)
        parsed.append(sum(sizes))
    assert max(parsed[1:]) <= 1.2 * parsed[0] < 1000 * 400


def test_no_output_harms_the_process():
    script = Path(__file__).with_name("hostile_answers.py")
    subprocess.run([sys.executable, script], check=True, timeout=300)
