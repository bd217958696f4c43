"""What requests send while they run, and what they return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """Sent when a request gets its turn, and after each batch that reads a part of its prompt."""

    done: int
    """The tokens that have been read, or came from the cache. It rises to `total`."""
    total: int
    cached: int


@dataclass(frozen=True, slots=True)
class TextDelta:
    """A piece of the output. The pieces join to `Result.text`, and their tokens to `Result.tokens`."""

    text: str
    """Whole characters. It is empty only in the last piece."""
    tokens: list[int]
    """Those generated since the last piece, with control tokens and others that show no text."""
    candidate: int = 0
    """With `n`, the index of the answer that it belongs to."""


Event: TypeAlias = PromptProgress | TextDelta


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
    finish_reason: Literal["stop", "length"]
    """It is "length" when `max_tokens` or the context ran out."""
    usage: Usage
    logprobs: list[float] | None = None
    """With `logprobs=True`, each token's log-probability under the model, before any sampling option."""
    top_logprobs: list[dict[int, float]] | None = None
    """With `top_logprobs`, for each token the same of the likeliest token ids in its place, best first."""
    dropped: list[int] = field(default_factory=list)
    """With `overflow="drop_oldest"`, the indexes of the messages that the model did not see."""
    # These are no fields, so that `dataclasses.asdict` gives plain data, yet `replace` keeps them.
    _reader: InitVar[Callable[[str], Any] | None] = None
    _candidates: InitVar[list[Result] | None] = None

    def __post_init__(self, _reader: Callable[[str], Any] | None, _candidates: list[Result] | None) -> None:
        vars(self).update(_reader=_reader, _candidates=_candidates)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle lacks the newer fields."""
        vars(self).update(vars(Result("", [], "stop", Usage(0, 0, 0))) | state)

    @property
    def candidates(self) -> list[Result]:
        """The `n` samples, or what `beams` found, best first. This is the first, with the usage of all."""
        return list(vars(self)["_candidates"] or [self])

    @cached_property
    def value(self) -> Any:
        """The parsed JSON or the validated Pydantic model under `schema=`; otherwise the text.

        Raises `GrammarError` if constrained output was cut short.
        """
        return (vars(self)["_reader"] or str)(self.text)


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
