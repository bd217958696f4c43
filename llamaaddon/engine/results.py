"""What requests send while they run, and what they return."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from llamaaddon.errors import GrammarError


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """Sent when a request gets its turn, and after each batch that reads a part of its prompt."""

    done: int
    """The tokens that have been read, or came from the cache. It rises to `total`."""
    total: int
    cached: int


@dataclass(frozen=True, slots=True)
class TextDelta:
    """A piece of `Result.text`. The tokens of all kinds of delta join to `Result.tokens`."""

    text: str
    """Whole characters. It is empty only in the last piece."""
    tokens: list[int]
    """Those generated since the last delta, with control tokens and others that show no text."""
    candidate: int = 0
    """With `n`, the index of the answer that it belongs to."""
    logprobs: list[float] | None = None
    """Those of `tokens`, if they were asked for."""
    top_logprobs: list[dict[int, float]] | None = None


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """A piece of `Result.reasoning`. The other fields are as in `TextDelta`."""

    text: str
    tokens: list[int]
    candidate: int = 0
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a call. The last fields are as in `TextDelta`."""

    index: int
    """Of the call, among those of this answer."""
    id: str
    name: str
    arguments: str
    """The pieces of one call join to its arguments as JSON, unless the call is cut short."""
    tokens: list[int]
    candidate: int = 0
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


Event: TypeAlias = PromptProgress | TextDelta | ReasoningDelta | ToolCallDelta


@dataclass(frozen=True)
class ToolCall:
    """A call of one of the tools that were offered."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class RenderedPrompt:
    """What the model would read."""

    text: str
    tokens: list[int]
    """With -1 for each of an image's embeddings."""
    dropped: list[int]
    """As `Result.dropped`."""


@dataclass(frozen=True)
class Usage:
    """Token counts. `cached_tokens` is the part of the prompt that did not have to be evaluated."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Result:
    """A finished generation."""

    text: str
    """Without the stop string, and without a character that the token limit cut in half."""
    tokens: list[int]
    """What was generated, without the token that ended it."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    """It is "length" when `max_tokens` or the context ran out."""
    usage: Usage
    logprobs: list[float] | None = None
    """With `logprobs=True`, each token's log-probability under the model, before any sampling option."""
    top_logprobs: list[dict[int, float]] | None = None
    """With `top_logprobs`, for each token the same of the likeliest token ids in its place, best first."""
    dropped: list[int] = field(default_factory=list)
    """With `overflow="drop_oldest"`, the indexes of the messages that the model did not see."""
    reasoning: str = ""
    """What the model thought before it answered. It is no part of `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    unfinished_call: str | None = None
    """The raw text of a last call that was cut short, or that cannot be read. It is not in `tool_calls`."""
    stop: str | None = None
    """The stop string that ended it, if one did."""
    violation: str | None = None
    """With `strict=False`, how the finished text breaks its JSON Schema. `value` then raises that."""
    # These are no fields, so that `dataclasses.asdict` gives plain data, yet `replace` keeps them.
    _reader: InitVar[Callable[[str], Any] | None] = None
    _candidates: InitVar[list[Result] | None] = None

    def __post_init__(self, _reader: Callable[[str], Any] | None, _candidates: list[Result] | None) -> None:
        vars(self).update(_reader=_reader, _candidates=_candidates)

    @property
    def candidates(self) -> list[Result]:
        """The `n` samples, or what `beams` found, best first. This is the first, with the usage of all."""
        return list(vars(self)["_candidates"] or [self])

    @property
    def message(self) -> dict[str, Any]:
        """The answer as OpenAI's assistant message, ready to append to the history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": json.dumps(call.arguments, ensure_ascii=False),
                    },
                }
                for call in self.tool_calls
            ]
        return message

    @cached_property
    def value(self) -> Any:
        """The parsed JSON or the validated Pydantic model under `schema=`; otherwise the text.

        Raises `GrammarError` if constrained output was cut short, or has a `violation`.
        """
        if self.violation:
            raise GrammarError(self.violation)
        return (vars(self)["_reader"] or str)(self.text)


@dataclass(frozen=True)
class Transcript(Result):
    """The last answer of a `run`, with the usage of all its steps."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    """Those that were given, then each answer and each tool's result."""


@dataclass(frozen=True)
class Score:
    """How likely a model finds a continuation."""

    tokens: list[int]
    """The continuation's tokens."""
    logprobs: list[float]
    """The natural logarithm of each one's probability."""
    is_greedy: bool
    """Whether every one was the model's first choice."""
    usage: Usage
    top_logprobs: list[dict[int, float]] | None = None
    """As `Result.top_logprobs`."""


@dataclass(frozen=True)
class Stats:
    """An Engine's requests at one moment, and its totals since it was made. A call is one request."""

    running: int = 0
    waiting: int = 0
    """For a sequence, or for their prompt to be prepared."""
    finished: int = 0
    failed: int = 0
    cancelled: int = 0
    refused: int = 0
    """With `OverloadedError`."""
    cache_hits: int = 0
    """The requests that took a part of their prompt from the cache."""
    prompt_tokens: int = 0
    """Of the requests that have had a turn, like the other totals."""
    cached_tokens: int = 0
    completion_tokens: int = 0
    cells_used: int = 0
    """The tokens that the context holds, of running requests and of cached ones."""
    cells_total: int = 0
    parked_bytes: int = 0
    """Of conversations and checkpoints in RAM, which `cache_ram` bounds."""
    preemptions: int = 0
    """How often a request was made to wait again, because the cells ran out."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """Of those that were drafted."""
