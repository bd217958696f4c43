"""What requests send while they run, and what they return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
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

    def _read_with(self, reader: Callable[[str], Any]) -> Result:
        """The reader is no field, so that `dataclasses.asdict` gives plain data."""
        vars(self)["_reader"] = reader
        return self

    @cached_property
    def value(self) -> Any:
        """The parsed JSON or the validated Pydantic model under `schema=`; otherwise the text.

        Raises `GrammarError` if constrained output was cut short.
        """
        return vars(self).get("_reader", str)(self.text)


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
