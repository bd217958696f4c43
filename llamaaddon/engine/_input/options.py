"""From a request's options to its sampler."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from llamaaddon._core.arguments import flag
from llamaaddon._core.grammar import Sampler
from llamaaddon.engine._input.requests import Item
from llamaaddon.types import SamplerConfig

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
    sampler: Sampler,
    base: SamplerConfig,
    options: Mapping[str, Any],
    prompt: Sequence[Item],
    end_tokens: frozenset[int],
) -> None:
    """Apply `options` over `base`. An error names the option as the request spelled it."""
    config: dict[str, Any] = {
        **base,
        **{key: options[name] for name, key in _SAMPLER_KEYS.items() if name in options},
    }
    if _PENALTIES & config.keys():
        config["repeatPenaltyTokens"] = [item for item in prompt if isinstance(item, int)]
        if config.get("repeatPenaltyMaxTokens") == -1:
            config["repeatPenaltyMaxTokens"] = 2**31 - 1
    biases = options.get("logit_bias", {})
    if not isinstance(biases, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not be a {type(biases).__name__}")
    if flag(options.get("ignore_eos", False), "ignore_eos"):
        biases = {**biases, **dict.fromkeys(end_tokens, -math.inf)}
    config.update(tokenBiasKeys=list(biases), tokenBiasValues=list(biases.values()))
    try:
        sampler.applyConfig(cast("SamplerConfig", config))
    except (TypeError, ValueError) as error:
        raise type(error)(
            re.sub(r"\w+", lambda word: _OPTION_NAMES.get(word[0], word[0]), str(error))
        ) from None


def strings(value: object, name: str) -> list[str]:
    """A list of strings, given as one string or as any iterable of them."""
    items = [value] if isinstance(value, (str, bytes)) or not hasattr(value, "__iter__") else list(value)
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"{name} must be text, not {type(item).__name__}")
    return cast("list[str]", items)
