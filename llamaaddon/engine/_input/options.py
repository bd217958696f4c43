"""A request's options: checking them when the call is made, and making its sampler from them."""

from __future__ import annotations

import inspect
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

from llamaaddon._core.arguments import blamed, blaming, flag, integer
from llamaaddon._core.context import Sampler
from llamaaddon.engine._input.foreign import request_options
from llamaaddon.engine._requests import Item, Scope
from llamaaddon.engine.options import LogitsProcessor
from llamaaddon.types import SamplerConfig

MOST_CANDIDATES = 256
_MOST_STRINGS = 1024
_LONGEST_NAME = 4096
_ALL_STOPS = 16384
_MOST_TOP_LOGPROBS = 1000
_RANDOM_SEED = 2**32 - 1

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
_OPENAIS = ("repeatPenaltyPresencePenalty", "repeatPenaltyFrequencyPenalty")
_NO_CHANCE = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "xtc_probability": 0}

DEFAULTS: SamplerConfig = {
    "temperature": 0.8,
    "topK": 40,
    "topP": 0.95,
    "minP": 0.05,
    "xtcThreshold": 0.1,
    "dryRepeatPenaltySequenceBreakers": ("\n", ":", '"', "*"),
}


class Options:
    """Quick to make, and unaffected by what the caller then does with its lists and dicts."""

    def __init__(self, given: Mapping[str, Any], vocabulary_size: int, known: type) -> None:
        self.given = options = request_options(given, known)
        self.max_tokens = self._integer("max_tokens", 0, 2**63 - 1)
        self.n = self._integer("n", 1, MOST_CANDIDATES)
        self.beams = self._integer("beams", 1, MOST_CANDIDATES)
        seed = self._integer("seed", 0, _RANDOM_SEED)
        self.seed = None if seed == _RANDOM_SEED else seed
        self.top_logprobs = self._integer("top_logprobs", 0, _MOST_TOP_LOGPROBS)
        self.logprobs = flag(options.get("logprobs", False), "logprobs") or self.top_logprobs is not None
        self.ignores_ends = flag(options.get("ignore_eos", False), "ignore_eos")
        self.scope = scope(options.get("cache_salt"), options.get("user"))
        self.processor = _processor(options.get("logits_processor"))

        self.stops = strings(options.get("stop", ()), "stop", _MOST_STRINGS)
        if "" in self.stops:
            raise ValueError("a stop string must not be empty")
        integer(sum(map(len, self.stops)), "the number of characters in all stop strings", 0, _ALL_STOPS)
        if isinstance(breakers := options.get("dry_breakers"), (list, tuple)):
            options["dry_breakers"] = strings(breakers, "dry_breakers", _MOST_STRINGS)

        biases = options.get("logit_bias", {})
        if not isinstance(biases, Mapping):
            raise TypeError(f"logit_bias must map token ids to numbers, not be a {type(biases).__name__}")
        with blaming("logit_bias"):
            integer(len(biases), "the number of tokens in logit_bias", 0, vocabulary_size)
        self.biases = dict(biases)
        if self.beams:
            self._suit_beams(self.beams)

    def _integer(self, name: str, low: int, high: int) -> int | None:
        return integer(self.given[name], name, low, high) if name in self.given else None

    def _suit_beams(self, beams: int) -> None:
        for name, off in _NO_CHANCE.items():
            if self.given.setdefault(name, off) != off:
                raise ValueError(f"beams searches instead of sampling, so it takes no {name}")
        if (self.n or 0) > beams:
            raise ValueError(f"n is {self.n}, but {beams} beams find at most {beams} candidates")

    @property
    def acts_on_tokens(self) -> bool:
        """Whether it has an option that would mean nothing if choices were weighed whole."""
        return bool(self.beams or self.processor or self.biases or self.ignores_ends)

    def chooser(self, sampler: Sampler) -> Sampler:
        """It draws by the probabilities themselves, unless the request says how to sharpen them."""
        config = {_SAMPLER_KEYS[name]: self.given[name] for name in _NO_CHANCE if name in self.given}
        sampler.applyConfig(cast("SamplerConfig", {"temperature": 1, "xtcThreshold": 0.1} | config))
        return sampler

    def configure(
        self, sampler: Sampler, base: SamplerConfig, prompt: Sequence[Item], end_tokens: Collection[int]
    ) -> set[int]:
        """Apply the options over `base`. Returns the tokens that are banned."""
        given = self.given
        config: dict[str, Any] = {
            **base,
            **{key: given[name] for name, key in _SAMPLER_KEYS.items() if name in given},
        }
        # Without a window, OpenAI's two count the whole answer and nothing else.
        over_answer = [0, 0] if "penalty_window" in given else [config.pop(key, 0) for key in _OPENAIS]
        if {"repeatPenalty", *_OPENAIS} & config.keys():
            config["repeatPenaltyTokens"] = [item for item in prompt if isinstance(item, int)]
            if config.get("repeatPenaltyMaxTokens") == -1:
                config["repeatPenaltyMaxTokens"] = 2**31 - 1
        banned = [*sampler.suppressed_tokens(), *(end_tokens if self.ignores_ends else ())]
        biases = self.biases | dict.fromkeys(banned, -math.inf)
        config.update(tokenBiasKeys=list(biases), tokenBiasValues=list(biases.values()))
        try:
            sampler.applyConfig(cast("SamplerConfig", config))
            sampler.penalise_answer(*over_answer)
        except (TypeError, ValueError) as error:  # name the option as the request spelled it
            message = re.sub(r"\w+", lambda word: _OPTION_NAMES.get(word[0], word[0]), str(error))
            renamed = (TypeError if isinstance(error, TypeError) else ValueError)(message)
            key = next((word for word in re.findall(r"\w+", str(error)) if word in _OPTION_NAMES), None)
            raise (blamed(renamed, _OPTION_NAMES[key]) if key else renamed) from None
        if self.logprobs:
            sampler.keep_logprobs(self.top_logprobs or 0)
        return {token for token, bias in biases.items() if bias == -math.inf}


def scope(salt: str | None, caller: str | None) -> Scope:
    """A caller's shares nothing with others, until a chat finds out where its system prompt ends."""
    for name, value in ("cache_salt", salt), ("user", caller):
        if not isinstance(value, (str, type(None))):
            raise TypeError(f"{name} must be a str, not {type(value).__name__}")
        with blaming(name):
            integer(len(value or ""), f"the length of {name}", 0, _LONGEST_NAME)
    return Scope(salt) if caller is None else Scope(salt, caller, 0)


def _processor(value: object) -> LogitsProcessor | None:
    if value is not None and (not callable(value) or inspect.iscoroutinefunction(value)):
        raise TypeError(f"logits_processor must be a plain function of tokens and logits, not {value!r:.60}")
    return value


def strings(value: object, name: str, most: int = 1_000_000) -> list[str]:
    """A list of strings of our own, from one string or any iterable of them."""
    is_one = isinstance(value, (str, bytes)) or not hasattr(value, "__iter__")
    items = [value] if is_one else list(itertools.islice(cast("Sequence[object]", value), most + 1))
    if len(items) > most:
        raise ValueError(f"{name} may have at most {most:,} items")
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise TypeError(f"{name} must be text, not {type(item).__name__}")
        if not item.isascii() and re.search("[\ud800-\udfff]", item):
            raise ValueError(f"{name}[{index}] is not valid Unicode: it has a lone surrogate")
    return cast("list[str]", items)
