"""The conversations on which a template is tried. What must reach the prompt is a `sample_` word."""

from __future__ import annotations

from llamaaddon._chat.messages import REASONING, Message


def _said(role: str, word: str) -> Message:
    return {"role": role, "content": f"sample_{word}"}


def _call(word: str) -> Message:
    function = {"name": "sample_function", "arguments": {"place": f"sample_{word}"}}
    return {"id": f"call_id_of_{word}", "type": "function", "function": function}


QUESTION, NEXT, ANSWER = _said("user", "question"), _said("user", "sequel"), _said("assistant", "answer")
SYSTEM, _RULE, _DEVELOPER = (
    _said("system", "system"),
    _said("system", "rule"),
    _said("developer", "developer"),
)
THOUGHT: Message = {REASONING: "sample_thought"}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_call("argument")]}
REMARK = CALL | {"content": "sample_remark"}
_UNNAMED = _said("tool", "result") | {"tool_call_id": "call_id_of_argument"}
RESULT = _UNNAMED | {"name": "sample_function"}
_TWO_CALLS = CALL | {"tool_calls": [_call("argument"), _call("second")]}
_OTHER_RESULT = RESULT | {"content": "sample_outcome", "tool_call_id": "call_id_of_second"}

_SCHEMA = {"type": "object", "properties": {"place": {"type": "string", "description": "-"}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": "sample_function", "description": "-", "parameters": _SCHEMA}}
]

_AWKWARD = [
    [SYSTEM, QUESTION],
    [_DEVELOPER, QUESTION],
    [QUESTION | {"name": "sample_asker"}, ANSWER | {"name": "sample_helper"}, NEXT],
    [SYSTEM | {"name": "sample_author"}, QUESTION],
    [SYSTEM, _DEVELOPER, QUESTION],
    [SYSTEM, _RULE, QUESTION],
    [SYSTEM, QUESTION, ANSWER, _RULE, NEXT],
    [QUESTION, ANSWER, _DEVELOPER, NEXT],
    [QUESTION, ANSWER, NEXT, _RULE],
    [QUESTION, NEXT],
    [QUESTION, ANSWER, _said("assistant", "addition"), NEXT],
]
_AWKWARD_CALLS = [
    [QUESTION, CALL, _UNNAMED],
    [QUESTION, REMARK, RESULT, ANSWER, NEXT],
    [QUESTION, REMARK, RESULT],
    [QUESTION, REMARK | THOUGHT, RESULT],
    [QUESTION, _TWO_CALLS, RESULT, _OTHER_RESULT],
    [CALL, RESULT],
]
# Mistral's templates put the system message in the last one, and only if that is the user's.
ENDINGS = {"assistant": [SYSTEM, QUESTION, ANSWER], "tool": [SYSTEM, QUESTION, CALL, RESULT]}


def awkward(has_calls: bool, ending: str | None) -> list[list[Message]]:
    """What some templates refuse, or drop a part of."""
    return _AWKWARD + _AWKWARD_CALLS * has_calls + ([ENDINGS[ending]] if ending else [])
