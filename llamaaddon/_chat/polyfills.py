"""Polyfills: other ways to say the same conversation, for a template that refuses or drops part of it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from llamaaddon._chat.messages import REASONING, Message, joined, reported

Polyfill: TypeAlias = Callable[[list[Message]], list[Message]]

INSTRUCTING = ("system", "developer")
_BLANK = {"role": "assistant", "content": " "}  # some templates refuse an empty one


def _developer_as_system(messages: list[Message]) -> list[Message]:
    return [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]


def _names_in_content(messages: list[Message]) -> list[Message]:
    return [
        _without(one, "name") | {"content": f"{one['name']}: {one['content']}".removesuffix(" ")}
        if one.get("name") and one["role"] != "tool"
        else one
        for one in messages
    ]


def _one_opening_instruction(messages: list[Message]) -> list[Message]:
    opening = list(itertools.takewhile(lambda one: one["role"] in INSTRUCTING, messages))
    if len(opening) < 2:
        return messages
    return [opening[0] | {"content": joined(*(one["content"] for one in opening))}, *messages[len(opening) :]]


def _instructions_from_user(messages: list[Message], spared: int = 0) -> list[Message]:
    """Each joins the user's message beside it, or becomes one."""
    done = messages[:spared]
    for is_ours, group in itertools.groupby(
        messages[spared:], lambda one: one["role"] in (*INSTRUCTING, "user")
    ):
        run = list(group)
        if is_ours and any(one["role"] != "user" for one in run):
            run = [_merged(run) | {"role": "user"}]
        done += run
    return done


def _later_instructions_from_user(messages: list[Message]) -> list[Message]:
    opening = itertools.takewhile(lambda one: one["role"] in INSTRUCTING, messages)
    return _instructions_from_user(messages, len(list(opening)))


def _blanks_for_silence(messages: list[Message]) -> list[Message]:
    """An answer can be empty, as when a limit cut it short."""
    said = ("content", "tool_calls", REASONING)
    return [
        one | _BLANK if one["role"] == "assistant" and not any(map(one.get, said)) else one
        for one in messages
    ]


def _stray_results_from_user(messages: list[Message]) -> list[Message]:
    """A result whose call is gone, as when a client has shortened the history."""
    done, is_awaited = [], False
    for one in messages:
        is_awaited = is_awaited if one["role"] == "tool" else "tool_calls" in one
        if one["role"] == "tool" and not is_awaited:
            one = {"role": "user", "content": reported(one.get("name"), one["content"])}
        done.append(one)
    return done


def _opening_question(messages: list[Message]) -> list[Message]:
    """An empty one, before an assistant that speaks first."""
    at = len(list(itertools.takewhile(lambda one: one["role"] in INSTRUCTING, messages)))
    is_lacking = at < len(messages) and messages[at]["role"] == "assistant"
    return [*messages[:at], {"role": "user", "content": ""}, *messages[at:]] if is_lacking else messages


def _answers_after_calls(messages: list[Message]) -> list[Message]:
    """A blank one, where the user speaks before the assistant has finished."""
    done = messages[:1]
    for last, one in itertools.pairwise(messages):
        if (last["role"] == "tool" or "tool_calls" in last) and one["role"] not in ("assistant", "tool"):
            done.append(_BLANK)
        done.append(one)
    return done


def alternating(messages: list[Message]) -> list[Message]:
    """What one side says in a row becomes one message."""
    done: list[Message] = []
    for role, group in itertools.groupby(messages, lambda one: "tool_calls" not in one and one["role"]):
        run = list(group)
        done += [_merged(run)] if role in ("user", "assistant") and run[1:] else run
    return done


def _named_results(messages: list[Message]) -> list[Message]:
    names: dict[str, str] = {}
    done = []
    for one in messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in one.get("tool_calls", ())}
        name = one["role"] == "tool" and names.get(str(one.get("tool_call_id")))
        done.append({"name": name} | one if name else one)
    return done


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each is followed by its result."""
    done, at = [], 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            done.append(message)
            continue
        start = at
        while at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        turns = [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls]
        turns[0][0] = message | {"tool_calls": calls[:1]}
        for place, result in enumerate(messages[start:at]):
            turns[places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
        done += itertools.chain.from_iterable(turns)
    return done


def remarks_into_reasoning(messages: list[Message]) -> list[Message]:
    return [
        one | {"content": "", REASONING: joined(one[REASONING], one["content"])}
        if _has_remark(one) and one.get(REASONING)
        else one
        for one in messages
    ]


def _remarks_before_calls(messages: list[Message]) -> list[Message]:
    done = []
    for one in messages:
        if _has_remark(one):
            done += [{"role": one["role"], "content": one["content"]}, one | {"content": ""}]
        else:
            done.append(one)
    return done


def _remarks_after_results(messages: list[Message]) -> list[Message]:
    """For a template that lets the assistant speak once a turn: in its answer, or else before its calls."""
    done = []
    for _, group in itertools.groupby(messages, lambda one: one["role"] in ("assistant", "tool")):
        turn = list(group)
        if remarks := [one["content"] for one in turn if _has_remark(one)]:
            turn = [one | {"content": ""} if _has_remark(one) else one for one in turn]
            if turn[-1]["role"] == "assistant" and "tool_calls" not in turn[-1]:
                turn[-1] = turn[-1] | {"content": joined(*remarks, turn[-1]["content"])}
            else:
                turn.insert(0, {"role": "assistant", "content": joined(*remarks)})
        done += turn
    return done


def applied(polyfills: Sequence[Polyfill], messages: list[Message]) -> list[Message]:
    return functools.reduce(lambda done, polyfill: polyfill(done), polyfills, messages)


def _merged(run: list[Message]) -> Message:
    merged = {key: item for one in run for key, item in one.items()}
    texts = (key for key in ("content", REASONING) if key in merged)
    return merged | {key: joined(*(one.get(key, "") for one in run)) for key in texts}


def _has_remark(message: Message) -> bool:
    return bool(message["content"]) and "tool_calls" in message


def _without(message: Message, name: str) -> Message:
    return {key: item for key, item in message.items() if key != name}


# The mildest come first, and several apply in this order. Each leaves alone what it is not about.
POLYFILLS: list[Polyfill] = [
    _names_in_content,
    _developer_as_system,
    _one_opening_instruction,
    _later_instructions_from_user,
    _instructions_from_user,
    _blanks_for_silence,
    _stray_results_from_user,
    _opening_question,
    _answers_after_calls,
    alternating,
    _named_results,
    _remarks_before_calls,
    _remarks_after_results,
    _one_call_a_message,
]
