"""An answer as lines of JSON, or as the last of them alone, and Ollama's errors."""

from __future__ import annotations

import time
from abc import abstractmethod
from datetime import datetime, timezone

from pydantic_core import to_json

from llamaaddon.engine import ReasoningDelta, Result, ToolCallDelta, Usage
from llamaaddon.server._errors import Json, Refusal
from llamaaddon.server._job import Delta, Outcome, Writer
from llamaaddon.server._protocols.conversations import Chat
from llamaaddon.server._protocols.logprobs import logprobs_of
from llamaaddon.server._protocols.ollama import contexts
from llamaaddon.server._service import Call


def error(refusal: Refusal) -> Json:
    return {"error": refusal.with_its_field()}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def durations(call: Call) -> Json:
    spans = {"total_duration": time.monotonic() - call.began, "load_duration": call.ready - call.began}
    return {name: _nanoseconds(seconds) for name, seconds in spans.items()}


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by them."""
    return max(round(seconds * 1e9), 1)


class Lines(Writer):
    def __init__(self, call: Call, chat: Chat | None = None) -> None:
        self._call, self._chat = call, chat
        self.streams = call.body.get("stream", bool) is not False
        self._head = {
            "model": call.body.get("model", str) or call.model.name,
            "created_at": timestamp(time.time()),
        }

    @abstractmethod
    def _saying(self, text: str = "", thought: str = "", result: Result | None = None) -> Json:
        """With `result`, also what is known only at the end."""

    def without_an_answer(self, reason: str) -> Json:
        return {**self._head, **self._saying(), "done": True, "done_reason": reason}

    def whole(self, deltas: list[Delta], outcome: Outcome) -> Json:
        [result] = outcome.results
        entries = [entry for delta in deltas for entry in logprobs_of(self._call.engine, delta)]
        said = self._saying(result.text, result.reasoning, result)
        return self._last(said | ({"logprobs": entries} if entries else {}), outcome)

    def opening(self, usage: Usage) -> bytes:
        return b""

    def piece(self, delta: Delta) -> bytes:
        if isinstance(delta, ToolCallDelta) or not (delta.text or delta.logprobs):
            return b""
        said = (
            self._saying(thought=delta.text)
            if isinstance(delta, ReasoningDelta)
            else self._saying(delta.text)
        )
        if delta.logprobs:
            said["logprobs"] = logprobs_of(self._call.engine, delta)
        return self._line(said)

    def sign_of_life(self) -> bytes:
        return self._line(self._saying())

    def closing(self, outcome: Outcome) -> bytes:
        """Calls come whole, in a line before the last."""
        [result] = outcome.results
        calls, said = b"", self._saying(result=result)
        if result.tool_calls:
            calls, said = self._line(said), self._saying()
        return calls + to_json(self._last(said, outcome)) + b"\n"

    def failure(self, refusal: Refusal) -> bytes:
        return to_json(error(refusal)) + b"\n"

    def _line(self, said: Json) -> bytes:
        return to_json({**self._head, **said, "done": False}) + b"\n"

    def _last(self, said: Json, outcome: Outcome) -> Json:
        [result] = outcome.results
        notes = {
            "dropped_messages": self._chat and self._chat.dropped(result),
            "unfinished_call": result.unfinished_call,
        }
        return {
            **self._head,
            **said,
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            **durations(self._call),
            "prompt_eval_count": outcome.usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(outcome.prompt_seconds),
            "eval_count": outcome.usage.completion_tokens,
            "eval_duration": _nanoseconds(outcome.answer_seconds),
            **{name: note for name, note in notes.items() if note},
        }


class ChatLines(Lines):
    def _saying(self, text: str = "", thought: str = "", result: Result | None = None) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if thought:
            message["thinking"] = thought
        if result and result.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
                for index, call in enumerate(result.tool_calls)
            ]
        return {"message": message}


class GenerateLines(Lines):
    def __init__(self, call: Call, chat: Chat | None = None, history: list[Json] | None = None) -> None:
        super().__init__(call, chat)
        self._history = history

    def _saying(self, text: str = "", thought: str = "", result: Result | None = None) -> Json:
        said: Json = {"response": text, "thinking": thought} if thought else {"response": text}
        if result and self._history:
            said["context"] = contexts.packed([*self._history, result.message])
        return said
