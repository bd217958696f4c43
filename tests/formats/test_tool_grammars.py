"""Positions in the grammars that llama.cpp writes for tools."""

import datetime
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from format_support import allows, format_of, pieces, read, specials, tool
from tiny_swa import END

import llamaaddon
from llamaaddon._core import formats
from llamaaddon._core.context import Sampler
from llamaaddon._core.grammar import Position
from llamaaddon._formats.steering import Steering
from llamaaddon.engine._input.tools import Toolbox

QWEN = "Qwen-Qwen2.5-7B-Instruct"


def after(model, format, *parts):
    return formats.replayed(model, formats.tool_grammar(format), [END], parts)


def sampled(model, position, favourite):
    """The token that is drawn when all are unlikely but one."""
    sampler, row = Sampler(model), np.linspace(-20, -10, model.getVocabularySize(), dtype=np.float32)
    sampler.applyConfig(temperature=0, grammarEvaluationState=position)
    row[favourite] = 0
    return sampler._sample_row(row)


def test_a_replay_that_the_grammar_refuses_gives_no_position(vocabulary):
    format = format_of(QWEN)
    assert after(vocabulary, format, b"<tool_call>\n{")
    for parts in ([b"<tool_call>x"], [b"<tool_call>\0"], [specials()["<think>"]]):
        assert after(vocabulary, format, *parts) is None
    with pytest.raises(llamaaddon.GrammarError, match="no token 99999"):
        after(vocabulary, format, 99999)


def test_a_named_token_is_found_though_its_first_byte_is_refused(vocabulary):
    format = format_of("google-gemma-4-31B-it")
    position = after(vocabulary, format, specials()["<|tool_call>"], b"call:get_weather{city:")
    assert not allows(position, ord("<"))
    # The likeliest tokens are all refused, so the sampler has to walk the tree.
    likeliest = [0 if not allows(position, token) else -9 for token in range(vocabulary.getVocabularySize())]
    sampler, row = Sampler(vocabulary), np.array(likeliest, np.float32)
    row[specials()['<|"|>']] = -1
    sampler.applyConfig(temperature=0, grammarEvaluationState=position)
    assert sampler._sample_row(row) == specials()['<|"|>']


@pytest.mark.parametrize(
    "grammar", [llamaaddon.AddonGrammar('root ::= "ab"'), llamaaddon.AddonGrammar.fromRegex("ab")]
)
def test_a_detour_is_allowed_once_and_leaves_the_position(vocabulary, grammar):
    think = specials()["<think>"]
    for first, second in ((think, ord("a")), (ord("a"), ord("b"))):
        position = Position(vocabulary, grammar, [END])
        formats.allow_detour(position, think)
        assert [sampled(vocabulary, position, first), sampled(vocabulary, position, think)] == [first, second]


def test_bounds_that_would_be_huge_and_patterns_are_left_to_validation(vocabulary):
    wide = {"type": "string", "maxLength": 10**9, "minLength": 10**8, "pattern": "^(a*)*(?=b)$"}
    format = format_of(
        QWEN, tools=[tool("f", ["pattern"], pattern=wide, few={"type": "string", "maxLength": 2})]
    )
    begun = b'<tool_call>\n{"name": "f", "arguments": {"pattern": "z", "few": "'
    assert after(vocabulary, format, begun + b'ab"')
    assert after(vocabulary, format, begun + b"abc") is None


@pytest.mark.parametrize(
    "schema",
    [True, {"type": "integer", "maximum": 10**30}, {"enum": list(range(9000))}, {"anyOf": [True]}],
    ids=range(4),
)
def test_what_llama_cpp_would_refuse_or_be_slow_on_is_left_to_validation(vocabulary, schema):
    box = Toolbox([{"name": "f", "parameters": {"properties": {"a": schema}}}])
    begun = b'<tool_call>\n{"name": "f", "arguments": {"a": -1}}'
    assert after(vocabulary, format_of(QWEN, tools=box.definitions), begun)


def test_a_schema_that_only_refers_to_itself_is_refused():
    looped = tool("f", ["a"], a={"$ref": "#/$defs/n"})
    looped["function"]["parameters"]["$defs"] = {"n": {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}}
    with pytest.raises(ValueError, match=r"left recursion|cycl|recurs"):
        formats.tool_grammar(format_of(QWEN, tools=[looped]))


class Leg(pydantic.BaseModel):
    day: datetime.date | None = None
    mode: Literal["bus", "ship"]


def plan(legs: Annotated[list[Leg], pydantic.Field(max_length=2)], cheap: bool, pair: tuple[bool, bool]):
    """Plan a trip."""


@pytest.mark.parametrize(
    ("name", "begun"), [(QWEN, ""), ("Qwen3-Coder", ""), ("openai-gpt-oss-120b", " to=functions.")]
)
def test_random_logits_under_the_grammar_make_a_valid_call(vocabulary, name, begun):
    box = Toolbox([plan], "plan")
    format = format_of(name, tools=box.definitions, tool_choice=box.choice)
    first = Steering(format).first
    position, sampler = after(vocabulary, format, *first.replay), Sampler(vocabulary)
    sampler.applyConfig(temperature=0, grammarEvaluationState=position)
    assert position._replay(begun.encode())
    made, seeded = pieces(first.force + begun), np.random.default_rng(0)
    while not vocabulary.isEogToken(made[-1][1]):
        row = seeded.normal(size=vocabulary.getVocabularySize()).astype(np.float32)
        row[END] = 9
        token = sampler._sample_row(row)
        made.append((vocabulary.getTokenBytes(token, True), token))
    [call] = read(format, made[:-1]).calls
    assert box.tools["plan"].bind(call.arguments).keywords.keys() == {"legs", "cheap", "pair"}
