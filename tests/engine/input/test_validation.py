"""Finished output is checked against what could not be enforced while it was generated."""

import pickle

import pytest
from chains import dictating, speaking

from llamaaddon import GrammarError


def coded(strict=True, **rules):
    parameters = {"properties": {"code": {"type": "string", **rules}}, "required": ["code"]}
    return [{"name": "go", "strict": strict, "parameters": parameters}]


def going(code):
    return dictating(f'<tool_call>\n{{"name": "go", "arguments": {{"code": "{code}"}}}}\n</tool_call>')


def test_a_call_of_a_strict_tool_keeps_to_its_schema_or_is_an_error(qwen, chain_path):
    assert qwen.chat("Hi", tools=coded(pattern="^[A-Z]+$"), **going("AB")).tool_calls[0].arguments == {
        "code": "AB"
    }
    assert qwen.chat("Hi", tools=coded(False, pattern="^[A-Z]+$"), **going("ab")).tool_calls
    with pytest.raises(GrammarError, match=r"strict tool go.* 'pattern' at \$\.code"):
        qwen.chat("Hi", tools=coded(pattern="^[A-Z]+$"), **going("ab"))
    written = (
        "</think><tool_call>\n<function=go>\n<parameter=code>\nc\n</parameter>\n</function>\n</tool_call>"
    )
    with speaking(chain_path, "Qwen3.5-4B") as engine, pytest.raises(GrammarError, match="'enum'"):
        engine.chat("Hi", tools=coded(enum=["a", "b"]), **dictating(written))


@pytest.mark.parametrize("family", ["Qwen-Qwen3-0.6B", "microsoft-Phi-3.5-mini-instruct"])
def test_a_tool_may_list_the_items_of_a_tuple_as_older_drafts_do(chain_path, family):
    pair = {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]}
    tools = [{"name": "go", "strict": True, "parameters": {"properties": {"a": pair}, "required": ["a"]}}]
    call = '{"name": "go", "arguments": {"a": ["x", 1]}}'
    written = f"<tool_call>\n{call}\n</tool_call>" if "Qwen" in family else f"[{call}]"
    with speaking(chain_path, family) as engine:
        assert engine.chat("Hi", tools=tools, **dictating(written)).tool_calls[0].arguments == {"a": ["x", 1]}


def test_each_candidate_has_its_own_verdict(qwen):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    options = {"reasoning": False, "temperature": 1000, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}
    result = pickle.loads(pickle.dumps(qwen.chat("Hi", schema=schema, strict=False, n=16, **options)))
    assert len({each.text for each in result.candidates}) == 4
    for each in result.candidates:
        if each.text in ("[1, 2]", "[2, 1]"):
            assert sorted(each.value) == [1, 2] and each.violation is None
        else:
            with pytest.raises(GrammarError, match="uniqueItems"):
                _ = each.value


def test_a_pattern_that_would_never_finish_is_stopped_and_holds_nobody_up(qwen, monkeypatch):
    monkeypatch.setattr("llamaaddon.engine._input.validation._SECONDS", 1)
    stream = qwen.chat("Hi", tools=coded(pattern="^(?=(a+)+$)"), stream=True, **going("a" * 60 + "!"))
    assert qwen.chat("Hi", **dictating("Yes.")).text == "Yes."
    with pytest.raises(GrammarError, match="validator ran past its time limit"):
        list(stream)
