"""Tools, calls and results as plain text, for a template that has no place for them."""

from __future__ import annotations

import itertools
import json
from typing import Any

from llamaaddon._chat.messages import Message, joined, reported

CALL_TAG = "<tool_call>"

# SmolLM2-1.7B repeats its calls for ever unless it is told to answer, and told so after the results.
_ROLE = "You are a helpful assistant."
_OFFER = "You can use these tools:\n<tools>{}</tools>"
_HOW_TO_CALL = (
    "If a tool is needed, reply with a JSON list of calls and nothing else:\n"
    f'{CALL_TAG}[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>\n'
    "Otherwise, or once you have the results, answer in plain words."
)
_AFTER_RESULTS = "Now answer my question in plain words, or call another tool if you need one."


def with_offer(messages: list[Message], tools: list[Message], explains: bool) -> list[Message]:
    """Describes the tools in the system message, and if it `explains`, how to call them."""
    offer = joined(_OFFER.format(_json([tool["function"] for tool in tools])), _HOW_TO_CALL * explains)
    if messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": joined(messages[0]["content"], offer)}, *messages[1:]]
    return [{"role": "system", "content": f"{_ROLE} {offer}"}, *messages]


def spelled_out(messages: list[Message]) -> list[Message]:
    """Calls become the assistant's text, and each run of results one message of the user's."""
    done: list[Message] = []
    names: dict[str, str] = {}  # by the id of the call
    for are_results, run in itertools.groupby(map(dict, messages), lambda message: message["role"] == "tool"):
        others: Message = {}
        lines = []
        for message in run:
            if are_results:
                name = names.get(str(message.pop("tool_call_id", "")), message.pop("name", ""))
                lines.append(reported(name, message["content"]))
                others |= message
                continue
            if calls := message.pop("tool_calls", None):
                names |= {str(call.get("id")): call["function"]["name"] for call in calls}
                written = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
                message["content"] += f"{CALL_TAG}{_json(written)}</tool_call>"
            done.append(message)
        if lines:
            done.append(others | {"role": "user", "content": joined("\n".join(lines), _AFTER_RESULTS)})
    return done


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
