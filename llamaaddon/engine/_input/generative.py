"""Turns a call of `chat`, `complete` or `score` into a request."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from llamaaddon._core import arguments
from llamaaddon._core.grammar import Sampler
from llamaaddon._core.model import Lora, Model, belongs_to, load_lora
from llamaaddon._core.worker import worker_of
from llamaaddon.engine._input import chat, constraints
from llamaaddon.engine._input.options import DEFAULTS, configure, strings
from llamaaddon.engine._input.prompts import Vocabulary
from llamaaddon.engine._input.requests import Adapter, Generate, Preparation, Prompt, Rate
from llamaaddon.engine.options import RequestOptions
from llamaaddon.engine.results import Result, Score
from llamaaddon.errors import ContextFullError
from llamaaddon.types import Integers, SamplerConfig

_QUICK_TO_TOKENIZE = 2000  # characters; a millisecond or so


class Generative:
    def __init__(self, model: Model, limit: int, template: chat.ChatTemplate | str) -> None:
        """`template` is the reason why there is none, if there is none."""
        self._model = model
        self._limit = limit
        self._template = template
        self._vocabulary = Vocabulary(model)
        self._defaults: SamplerConfig = {**DEFAULTS, **model.getSamplingDefaults()}
        self._loras: dict[str, Lora] = {}

    def chat(
        self, given: chat.Messages, variables: Mapping[str, Any] | None, options: Mapping[str, Any]
    ) -> Preparation[Result]:
        template, vocabulary = self._template, self._vocabulary
        conversation = chat.Conversation(given, variables)
        if isinstance(template, str):
            raise ValueError(template)
        return self.generate(
            lambda: vocabulary.as_prompt(vocabulary.framed(template.tokenize(conversation)), True),
            _QUICK_TO_TOKENIZE + 1,
            options,
        )

    def complete(self, prompt: str | Integers, options: Mapping[str, Any]) -> Preparation[Result]:
        given = prompt if isinstance(prompt, str) else self._vocabulary.tokens(prompt, "the prompt")
        return self.generate(lambda: self._vocabulary.prompt(given), len(given), options)

    def score(
        self, context: str | Integers, continuation: str | Integers, lora: object
    ) -> Preparation[Score]:
        def build() -> Rate:
            adapter, prompt = self._adapter(lora), self._vocabulary.prompt(context, "the context")
            tokens = self._vocabulary.continuation(context, continuation)
            if not tokens:
                raise ValueError("the continuation is empty")
            self._check_fit("the text", max(len(prompt.tokens) + len(tokens), len(prompt.source)), 0)
            return Rate(prompt, adapter, tokens)

        return Preparation(build, is_slow=True)

    def generate(
        self, make_prompt: Callable[[], Prompt], size: int, given: Mapping[str, Any]
    ) -> Preparation[Result]:
        """`size` is roughly how many characters `make_prompt` will tokenize."""
        options = arguments.merge_options(None, given, RequestOptions)
        wish = constraints.chosen(options)
        most = arguments.integer(options.get("max_tokens", self._limit), "max_tokens", 0, 2**63 - 1)
        logprobs = arguments.flag(options.get("logprobs", False), "logprobs")
        if "" in (stops := strings(options.get("stop", ()), "stop")):
            raise ValueError("a stop string must not be empty")

        def build() -> Generate:
            adapter, vocabulary, prompt = self._adapter(options.get("lora")), self._vocabulary, make_prompt()
            self._check_fit("the prompt", prompt.size, 0 if prompt.source else 1)
            constraint = constraints.Constraint(vocabulary, prompt, wish) if wish else None
            sampler = Sampler(self._model)
            base = self._defaults | {"grammarEvaluationState": constraint.position if constraint else None}
            configure(sampler, base, options, prompt.tokens, vocabulary.end_tokens)
            banned = {token for token, bias in options.get("logit_bias", {}).items() if bias == -math.inf}
            limit = min(most, self._limit - (1 if prompt.source else prompt.size))
            return Generate(prompt, adapter, vocabulary, sampler, constraint, banned, stops, limit, logprobs)

        is_slow = size > _QUICK_TO_TOKENIZE or wish is not None or "dry_strength" in options
        return Preparation(build, is_slow or ("lora" in options and not self._known(options["lora"])))

    def _check_fit(self, what: str, size: int, spare: int) -> None:
        if size + spare > self._limit:
            raise ContextFullError(
                f"{what} has {size} tokens, but context_size is {self._limit}"
                + " and must leave room for an answer" * spare
            )

    def _adapter(self, lora: object) -> Adapter | None:
        if lora is None:
            return None
        source, scale = lora if isinstance(lora, tuple) else (lora, 1.0)
        if isinstance(scale, bool) or not isinstance(scale, (int, float)) or not math.isfinite(scale):
            raise ValueError(f"an adapter's scale must be a finite number, not {scale!r}")
        if (loaded := self._known(source)) is None:
            loaded = worker_of(self._model).call(
                lambda: self._known(source) or self._load(source), [self._model]
            )
        return Adapter(loaded, scale)

    def _known(self, lora: object) -> Lora | None:
        source = lora[0] if isinstance(lora, tuple) and lora else lora
        if isinstance(source, Lora):
            return source if belongs_to(source, self._model) and not source.disposed else None
        return self._loras.get(os.path.realpath(source)) if isinstance(source, (str, os.PathLike)) else None

    def _load(self, source: object) -> Lora:
        if isinstance(source, Lora):
            load_lora(self._model, source)  # or raises why it cannot be used
            return source
        path = os.path.realpath(arguments.path(source, "lora"))
        self._loras[path] = self._load(Lora(self._model, path))
        return self._loras[path]
