"""`grammar=`, `schema=`, `regex=` and `choices=` through the Engine."""

import asyncio
import dataclasses
import itertools
import json
import math
import pickle
import re
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
from engines import GREEDY, spy_on_steps

from llamaaddon import AddonGrammar, AddonSampler, Engine, GrammarError
from llamaaddon.engine._input.constraints import chosen, compiled
from llamaaddon.engine._input.prompts import Vocabulary

JSON_GRAMMAR = Path(__file__).parents[3] / "examples/json.gbnf"


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    age: int = pydantic.Field(ge=18, le=65)
    role: Literal["administrator", "visitor"]
    nickname: str | None = pydantic.Field(pattern="^[a-z]{2,5}$")


async def test_all_kinds_mix_in_one_batch(smol):
    choices = ["a.b", "c|d (é)", "[e]\n\\"]
    warm = {"temperature": 1, "seed": 5}
    person, date, choice, verdict, free = await asyncio.gather(
        smol.complete("A person as JSON:", schema=Person, **warm),
        smol.complete("Today is", regex=r"\d{4}-\d\d-\d\d", **warm),
        smol.complete("Pick:", choices=choices, **warm),
        smol.complete("Is it?", grammar=AddonGrammar('root ::= "yes" | "no"'), **warm),
        smol.complete("The capital of France is", max_tokens=1, **GREEDY),
    )
    assert person.value == Person.model_validate_json(person.text)
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", date.value)
    assert choice.value in choices
    assert verdict.value in ("yes", "no")
    assert free.value == " Paris"
    assert {result.finish_reason for result in (person, date, choice, verdict)} == {"stop"}


async def test_a_streamed_schema_stops_when_complete_and_forced_tokens_share_steps(smol, monkeypatch):
    schema = Person.model_json_schema() | {"additionalProperties": False}
    steps = spy_on_steps(smol, monkeypatch)
    stream = smol.complete("A person as JSON:", schema=schema, **GREEDY)
    text = "".join([piece async for piece in stream])
    assert text.endswith("}")
    assert stream.result.value == json.loads(text)
    jsonschema.validate(stream.result.value, schema)
    assert len(steps) < 0.75 * len(stream.result.tokens)


async def test_forcing_tokens_gives_the_text_of_sampling_each(tiny):
    forced, stepped = [
        await tiny.complete("a", schema=Person, max_tokens=150, logprobs=logprobs, **GREEDY)
        for logprobs in (False, True)
    ]
    assert forced.text == stepped.text
    assert len(stepped.logprobs) == len(stepped.tokens)


async def test_every_choice_can_come_out_also_one_that_begins_another(tiny):
    choices = ["", "a", "ab", "+"]
    options = {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0}
    results = await asyncio.gather(
        *(tiny.complete("x", choices=choices, seed=n, **options) for n in range(60))
    )
    assert {result.value for result in results} == set(choices)


@pytest.mark.parametrize("limit", [0, 2, 9])
@pytest.mark.parametrize(
    "constraint", [{"schema": Person}, {"regex": "[a-z]{40}"}, {"grammar": "root ::= .{40}"}]
)
async def test_the_value_of_cut_output_raises_and_says_so(tiny, constraint, limit):
    result = await tiny.complete("a", max_tokens=limit, **constraint)
    assert (result.finish_reason, len(result.tokens)) == ("length", limit)
    with pytest.raises(GrammarError, match="max_tokens"):
        _ = result.value


async def test_a_grammar_file_gives_json_even_when_the_prompt_asks_for_prose(smol):
    prose = await smol.chat("Say hello.", grammar=JSON_GRAMMAR, max_tokens=6, **GREEDY)
    assert re.match(r'{\s*["}]', prose.text)
    result = await smol.complete('{"n": 1}\n{"n": 2}\n{"n": 3}\n', grammar=JSON_GRAMMAR, **GREEDY)
    assert result.finish_reason == "stop"
    assert isinstance(json.loads(result.text), dict)


async def test_a_finished_constraint_ends_even_with_ignore_eos(tiny):
    result = await tiny.complete("a", grammar='root ::= "ok"', ignore_eos=True)
    assert (result.value, result.finish_reason) == ("ok", "stop")


@pytest.mark.parametrize(
    ("constraint", "error", "message"),
    [
        ({"grammar": 'root ::= root "a" | "b"'}, GrammarError, "left recursion"),
        ({"schema": {"type": "array", "uniqueItems": True}}, GrammarError, "uniqueItems"),
        ({"regex": "("}, GrammarError, "regex|pattern"),
        ({"choices": []}, ValueError, "at least one"),
        ({"choices": ["a", "b\ud800"]}, ValueError, r"choices\[1\] .*lone surrogate"),
        ({"choices": map(str, itertools.count())}, ValueError, "at most 100,000"),
        ({"choices": ["a" * 1000] * 2001}, GrammarError, "limit of 2000000"),
        ({"choices": "yes"}, ValueError, "list"),
        ({"grammar": 3}, TypeError, "not int"),
    ],
)
async def test_bad_constraints_are_refused_by_name(tiny, constraint, error, message):
    with pytest.raises(error, match=message):
        await tiny.complete("a", **constraint)


@pytest.mark.parametrize("logprobs", [False, True])
async def test_a_banned_token_is_not_forced(tiny, logprobs):
    with pytest.raises(GrammarError, match="logit_bias"):
        await tiny.complete("Say", choices=["yes"], logit_bias={ord("e"): -math.inf}, logprobs=logprobs)


async def test_a_grammar_that_is_complete_at_the_limit_was_not_cut_short(tiny):
    complete = await tiny.complete("Say", grammar='root ::= "ab"', max_tokens=2)
    assert (complete.finish_reason, complete.value) == ("stop", "ab")
    assert (await tiny.complete("Say", grammar='root ::= "a" "c"?', max_tokens=1)).finish_reason == "length"


async def test_a_choice_or_an_enum_is_the_models_real_answer():
    question, kinds = "Is a rose an Animal, Plant or Mineral?", ["Animal", "Plant", "Mineral"]
    async with Engine("hf:HuggingFaceTB/SmolLM2-360M-Instruct", context_size=256) as llm:
        for constraint in (
            {"choices": kinds},
            {"choices": kinds, "logprobs": True},
            {"schema": {"enum": kinds}},
        ):
            result = await llm.chat(question, temperature=0, **constraint)
            assert result.value == "Plant"
            assert result.logprobs is None or len(result.logprobs) == len(result.tokens)


async def test_choices_and_schemas_are_read_when_the_call_is_made(tiny):
    choices, schema, calls = [], {}, []
    for word in "abc":
        choices[:], schema["const"] = [word], word
        calls += [tiny.complete("x", choices=choices), tiny.complete("x", schema=schema)]
    assert [result.value for result in await asyncio.gather(*calls)] == [*"aabbcc"]


async def test_the_value_checks_what_was_left_out_also_after_pickling(tiny):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    passing = await tiny.complete("x", schema=schema | {"contains": {"const": 1}}, strict=False)
    failing = await tiny.complete("x", schema=schema | {"uniqueItems": True}, strict=False)
    typed = await tiny.complete("x", schema=tuple[Literal[1], Literal["a"]])
    passing, failing, typed = pickle.loads(pickle.dumps([passing, failing, typed]))
    assert (passing.value, failing.text, typed.value) == ([1, 1], "[1, 1]", (1, "a"))
    with pytest.raises(GrammarError, match="uniqueItems"):
        _ = failing.value


@pytest.mark.parametrize(
    "options", [{"choices": ["ab", "ac"]}, {"regex": "a[bc]"}, {"grammar": 'root ::= "a" [bc]'}]
)
async def test_a_copy_goes_its_own_way_from_the_same_position(tiny, options):
    vocabulary = Vocabulary(tiny.model)
    first = compiled(vocabulary, vocabulary.prompt("x"), chosen(options))
    AddonSampler.acceptGrammarEvaluationStateToken(first.position, ord("a"))
    second = first.copy()
    AddonSampler.acceptGrammarEvaluationStateToken(second.position, ord("b"))
    assert (first.position.may_end(), second.position.must_end()) == (False, True)
    AddonSampler.acceptGrammarEvaluationStateToken(first.position, ord("c"))


async def test_a_result_is_plain_data(tiny):
    result = await tiny.complete("Say", schema={"const": 7})
    data = json.loads(json.dumps(dataclasses.asdict(result)))
    assert list(data)[:5] == ["text", "tokens", "finish_reason", "usage", "logprobs"]
    assert ([name for name in data if name.startswith("_")], result.value) == ([], 7)
