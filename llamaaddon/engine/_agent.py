"""The steps of `run`, for either face to carry out: it asks the model, and calls the functions."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llamaaddon._chat import Messages, checked_messages, is_pillows
from llamaaddon._core import arguments
from llamaaddon._host.logger import logger
from llamaaddon.engine._input.foreign import request_options
from llamaaddon.engine._input.tools import Toolbox, kept_tools
from llamaaddon.engine.options import ChatOptions
from llamaaddon.engine.results import Result, ToolCall, Transcript, Usage
from llamaaddon.errors import ToolError

_AGAIN = "This call of yours is not valid, so it was not made:\n{}\nCorrect it, and call the tool again."


class Agent:
    """Making one is quick. `check` blocks, and comes before the first step."""

    def __init__(self, messages: Messages, max_steps: int, options: Mapping[str, Any]) -> None:
        self.messages = [dict(message) for message in checked_messages(messages)]
        self._steps = arguments.integer(max_steps, "max_steps", 1, 2**31 - 1)
        self._options = request_options(options, ChatOptions)
        self._options["tools"] = kept_tools(self._options.get("tools", ()))
        self._replies: list[Result] = []
        if several := {"n", "beams", "continue_final_message"} & self._options.keys():
            raise ValueError(
                f"run carries on one conversation by whole messages, so it takes no {min(several)}"
            )

    def check(self) -> None:
        self._toolbox = Toolbox(self._options["tools"], self._options.get("tool_choice"))
        for name, tool in self._toolbox.tools.items():
            if tool.function is None:
                raise ValueError(f"run needs functions to call, and the tool {name} is only a definition")

    def steps(self) -> Iterator[dict[str, Any]]:
        """The options of each chat. Its reply must be given to `take` before the next."""
        options = self._options
        for _ in range(self._steps):
            yield options
            reply = self._replies[-1]
            if _is_garbled(reply):
                self.messages.append({"role": "user", "content": _AGAIN.format(reply.unfinished_call)})
            elif not reply.tool_calls:
                break
            if reply.tool_calls:  # a call that is required would never let it answer
                options = options | {"tool_choice": "auto"}

    def take(self, reply: Result) -> list[ToolCall]:
        self._replies.append(reply)
        self.messages.append(reply.message)
        return reply.tool_calls

    def function_for(self, call: ToolCall) -> Callable[[], Any]:
        """It validates the arguments, and calls. What it returns may be awaitable."""
        return lambda: self._toolbox.tools[call.name].bind(call.arguments)()

    def report(self, call: ToolCall, outcome: object) -> None:
        """Give the model what the function returned, or the exception that it raised."""
        from pydantic_core import to_json

        if is_pillows(outcome):  # bytes, a path or an array may be meant as data
            parts = [{"type": "image", "image": outcome}]
            self.messages.append({"role": "tool", "tool_call_id": call.id, "content": parts})
            return
        if isinstance(outcome, Exception):
            text = _failure(call, outcome)
        elif isinstance(outcome, str):
            text = outcome
        else:
            try:
                text = to_json(outcome, fallback=str).decode()
            except ValueError:
                text = str(outcome)
        content = text.encode(errors="replace").decode()
        self.messages.append({"role": "tool", "tool_call_id": call.id, "content": content})

    def transcript(self) -> Transcript:
        last = self._replies[-1]
        usages = [dataclasses.astuple(reply.usage) for reply in self._replies]
        fields = {field.name: getattr(last, field.name) for field in dataclasses.fields(last)}
        fields |= {"usage": Usage(*map(sum, zip(*usages, strict=True))), "_reader": vars(last)["_reader"]}
        fields |= {"finish_reason": "tool_calls"} if _is_garbled(last) else {}
        return Transcript(**fields, messages=self.messages)

    @contextlib.contextmanager
    def keeping_messages(self) -> Iterator[None]:
        """Functions may have had their effects by the time that a chat fails."""
        try:
            yield
        except Exception as error:
            vars(error)["messages"] = self.messages
            raise


def _is_garbled(reply: Result) -> bool:
    """Whether it has a call that cannot be read, though no limit cut it short."""
    return reply.unfinished_call is not None and reply.finish_reason != "length"


def _failure(call: ToolCall, error: Exception) -> str:
    """An exception's text may hold secrets, which the model could pass on to whoever talks to it."""
    if isinstance(error, ToolError):
        return f"Error: {error}"
    logger.error("the tool %s failed", call.name, exc_info=error)
    return f"Error: {type(error).__name__}"
