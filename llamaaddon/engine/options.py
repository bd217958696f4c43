"""The options of a request, and the sampler that they describe."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, cast

from llamaaddon._addon import AddonGrammar, AddonModelLora, AddonSampler
from llamaaddon.types import SamplerConfig, StrPath

Lora: TypeAlias = "StrPath | AddonModelLora | tuple[StrPath | AddonModelLora, float]"


class RequestOptions(TypedDict, total=False):
    """The options of `Engine.chat` and `Engine.complete`. None means "left out"."""

    max_tokens: int | None
    """By default, generation runs until it stops or the context is full."""
    stop: str | Sequence[str] | None
    """Texts that end the output, and are not part of it."""
    ignore_eos: bool | None
    """Never choose a token that ends generation."""
    logprobs: bool | None
    """Fill in `Result.logprobs`."""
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
    """Above 1, makes recent tokens less likely."""
    presence_penalty: float | None
    """Subtracted from the logit of each recent token."""
    frequency_penalty: float | None
    """Subtracted for each time that it occurs."""
    penalty_window: int | None
    """How many tokens count as recent, the prompt's included; 64 by default, -1 for all."""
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
    grammar: StrPath | AddonGrammar | None
    """GBNF text, a `Path` to read, or an `AddonGrammar`."""
    schema: Mapping[str, Any] | type | None
    """A JSON Schema or a Pydantic model."""
    regex: str | None
    """A pattern that the whole output matches."""
    choices: Sequence[str] | None
    """The output is exactly one of these."""


_SAMPLER_KEYS = {
    "temperature": "temperature",
    "top_k": "topK",
    "top_p": "topP",
    "min_p": "minP",
    "seed": "seed",
    "repeat_penalty": "repeatPenalty",
    "presence_penalty": "repeatPenaltyPresencePenalty",
    "frequency_penalty": "repeatPenaltyFrequencyPenalty",
    "penalty_window": "repeatPenaltyMaxTokens",
    "dry_strength": "dryRepeatPenaltyStrength",
    "dry_base": "dryRepeatPenaltyBase",
    "dry_allowed_length": "dryRepeatPenaltyAllowedLength",
    "dry_window": "dryRepeatPenaltyLastTokens",
    "dry_breakers": "dryRepeatPenaltySequenceBreakers",
    "xtc_probability": "xtcProbability",
    "xtc_threshold": "xtcThreshold",
}
_OPTION_NAMES = {key: option for option, key in _SAMPLER_KEYS.items()} | {
    "tokenBiasKeys": "logit_bias",
    "tokenBiasValues": "logit_bias",
}
_PENALTIES = {"repeatPenalty", "repeatPenaltyPresencePenalty", "repeatPenaltyFrequencyPenalty"}

DEFAULTS: SamplerConfig = {
    "temperature": 0.8,
    "topK": 40,
    "topP": 0.95,
    "minP": 0.05,
    "xtcThreshold": 0.1,
    "dryRepeatPenaltySequenceBreakers": ("\n", ":", '"', "*"),
}


def configure(
    sampler: AddonSampler,
    base: SamplerConfig,
    options: Mapping[str, Any],
    prompt: Sequence[int],
    end_tokens: frozenset[int],
) -> None:
    """Apply `options` over `base`. An error names the option as the request spelled it."""
    config: dict[str, Any] = {
        **base,
        **{key: options[name] for name, key in _SAMPLER_KEYS.items() if name in options},
    }
    if _PENALTIES & config.keys():
        config["repeatPenaltyTokens"] = prompt
        if config.get("repeatPenaltyMaxTokens") == -1:
            config["repeatPenaltyMaxTokens"] = 2**31 - 1
    biases = options.get("logit_bias", {})
    if not isinstance(biases, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not be a {type(biases).__name__}")
    if flag(options, "ignore_eos"):
        biases = {**biases, **dict.fromkeys(end_tokens, -math.inf)}
    config.update(tokenBiasKeys=list(biases), tokenBiasValues=list(biases.values()))
    try:
        sampler.applyConfig(cast("SamplerConfig", config))
    except (TypeError, ValueError) as error:
        raise type(error)(
            re.sub(r"\w+", lambda word: _OPTION_NAMES.get(word[0], word[0]), str(error))
        ) from None


def flag(options: Mapping[str, Any], name: str) -> bool:
    value = options.get(name, False)
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def strings(value: object, name: str) -> list[str]:
    """A list of strings, given as one string or as any iterable of them."""
    items = [value] if isinstance(value, (str, bytes)) or not hasattr(value, "__iter__") else list(value)
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"{name} must be text, not {type(item).__name__}")
    return cast("list[str]", items)
