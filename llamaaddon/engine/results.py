"""What requests return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal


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
