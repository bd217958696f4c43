"""The options of a request."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from llamaaddon._core.grammar import AddonGrammar
from llamaaddon._core.model import Lora as AddonModelLora
from llamaaddon.types import StrPath

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

LogitsProcessor: TypeAlias = "Callable[[list[int], NDArray[np.float32]], object]"
Lora: TypeAlias = "StrPath | AddonModelLora | tuple[StrPath | AddonModelLora, float]"


class RequestOptions(TypedDict, total=False):
    """The options of `Engine.chat` and `Engine.complete`. None means "left out"."""

    max_tokens: int | None
    """By default, generation runs until it stops or the context is full."""
    stop: str | Sequence[str] | None
    """Texts that end the output, and are not part of it. They may spell control tokens."""
    n: int | None
    """How many independent answers to sample, for `Result.candidates`."""
    beams: int | None
    """Search for the likeliest answers with this many beams, instead of sampling."""
    ignore_eos: bool | None
    """Never choose a token that ends generation."""
    logprobs: bool | None
    """Fill in `Result.logprobs`."""
    top_logprobs: int | None
    """Also fill in `Result.top_logprobs`, with this many tokens at each place."""
    logits_processor: LogitsProcessor | None
    """Called with the prompt's and the answer's tokens, and the next token's logits to change in place."""
    temperature: float | None
    """0 always takes the likeliest token. Default: the model's, else 0.8."""
    top_k: int | None
    """0 is off. Default: the model's, else 40."""
    top_p: float | None
    """1 is off. Default: the model's, else 0.95."""
    min_p: float | None
    """0 is off. Default: the model's, else 0.05."""
    seed: int | None
    """32 bits; random by default."""
    logit_bias: Mapping[int, float] | None
    """Added to the logits of these token ids; `-inf` bans one."""
    repeat_penalty: float | None
    """Above 1, makes the last 64 tokens less likely, the prompt's included."""
    presence_penalty: float | None
    """Subtracted from the logit of each token that the answer has."""
    frequency_penalty: float | None
    """Subtracted for each time that it occurs."""
    penalty_window: int | None
    """Makes those three count this many last tokens instead, the prompt's included; -1 for all."""
    dry_strength: float | None
    """Above 0, penalises continuing a run that the output already contains."""
    dry_base: float | None
    """How fast that penalty grows with the run's length; 1.75 by default."""
    dry_allowed_length: int | None
    """The longest run that is free; 2 by default."""
    dry_window: int | None
    """How far back to look; -1, the default, is everything."""
    dry_breakers: Sequence[str] | None
    """Texts that end a run; by default newline, colon, double quote and asterisk."""
    xtc_probability: float | None
    """The chance, at each token, of dropping the most predictable choices."""
    xtc_threshold: float | None
    """The probability from which a choice counts as predictable; 0.1 by default."""
    lora: Lora | None
    """An adapter file, loaded on first use, or an adapter of `Engine.model`; or either with a scale."""
    cache_salt: str | None
    """It shares no cached prompt with a request that has another salt, or none."""
    user: str | None
    """Who is asking. With other callers it shares only a leading system prompt and tools."""
    grammar: StrPath | AddonGrammar | None
    """GBNF text, a `Path` to read, or an `AddonGrammar`."""
    schema: Any
    """A JSON Schema, or any type that Pydantic accepts."""
    strict: bool | None
    """False lets `schema` have rules that cannot be enforced while generating; `Result.value` checks them."""
    regex: str | None
    """A pattern that the whole output matches."""
    choices: Sequence[str] | None
    """The output is exactly one of these. Up to 64 are weighed whole, as by `classify`."""


class ChatOptions(RequestOptions, total=False):
    """What `Engine.chat`, `render` and `run` take besides."""

    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    """Functions, Pydantic models or OpenAI's dicts, which the model may call."""
    tool_choice: str | Mapping[str, Any] | None
    """It is "auto" by default; or "required", "none", or the tool to call."""
    parallel_tool_calls: bool | None
    """False allows one call in an answer at most."""
    reasoning: bool | int | None
    """Switches thinking on or off, or gives it a budget of tokens. By default the template decides."""
    continue_final_message: bool | None
    """Go on from the end of the last message, instead of answering it."""
    overflow: Literal["error", "drop_oldest"] | None
    """Whether a conversation that does not fit raises `ContextFullError`, or loses its oldest turns."""
