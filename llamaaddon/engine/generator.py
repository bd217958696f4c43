"""Turns a call of `chat`, `complete` or `score` into a request that is ready to run."""

from __future__ import annotations

import asyncio
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from llamaaddon import _addon
from llamaaddon._host.options import merge_options
from llamaaddon.binding.model import AddonModel, AddonModelLora
from llamaaddon.engine._input import constraints
from llamaaddon.engine._input.prompts import Prompt, Vocabulary
from llamaaddon.engine._loop.runner import Adapter, Runner
from llamaaddon.engine._output.text import TextStream
from llamaaddon.engine.generation import Generation, Ticket
from llamaaddon.engine.options import DEFAULTS, Lora, RequestOptions, configure, flag, strings
from llamaaddon.engine.requests import Generating, Request, Scoring
from llamaaddon.engine.results import Score
from llamaaddon.errors import ContextFullError
from llamaaddon.types import Integers, SamplerConfig

if TYPE_CHECKING:
    from llamaaddon.engine._input.chat import ChatTemplate

R = TypeVar("R")

_QUICK_TO_TOKENIZE = 2000  # characters; a millisecond or so


class Generator:
    def __init__(self, model: AddonModel, runner: Runner, limit: int, template: ChatTemplate | str) -> None:
        """`template` is the reason why there is none, if there is none."""
        self._model = model
        self._runner = runner
        self._limit = limit
        self._template = template
        self._vocabulary = Vocabulary(model)
        self._defaults: SamplerConfig = {**DEFAULTS, **model.getSamplingDefaults()}
        self._loras: dict[str, AddonModelLora] = {}
        self._arrivals = itertools.count()

    def chat(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Generation:
        template, vocabulary = self._template, self._vocabulary
        if isinstance(template, str):
            raise ValueError(template)
        size = sum(len(message["content"] or "") + 50 for message in messages if "content" in message)
        return self._generate(
            lambda: vocabulary.as_prompt(vocabulary.framed(template.tokenize(messages, variables)), True),
            size,
            options,
        )

    def complete(self, prompt: str | Integers, options: Mapping[str, Any]) -> Generation:
        given = prompt if isinstance(prompt, str) else self._vocabulary.tokens(prompt, "the prompt")
        return self._generate(lambda: self._vocabulary.prompt(given), len(given), options)

    async def score(self, context: str | Integers, continuation: str | Integers, lora: Lora | None) -> Score:
        def build(adapter: Adapter | None) -> Request[Score]:
            prompt = self._vocabulary.prompt(context, "the context")
            tokens = self._vocabulary.continuation(context, continuation)
            if not tokens:
                raise ValueError("the continuation is empty")
            self._check_fit("the text", max(len(prompt.tokens) + len(tokens), len(prompt.source)), 0)
            return Scoring(prompt, adapter, tokens)

        return await self._ticket(build, lora, is_slow=True).result()

    def _generate(self, make_prompt: Callable[[], Prompt], size: int, given: Mapping[str, Any]) -> Generation:
        options = merge_options(None, given, RequestOptions)
        kind = constraints.chosen(options)
        most = _addon._checked_integer(options.get("max_tokens", self._limit), "max_tokens", 0, 2**63 - 1)
        text, logprobs = TextStream(strings(options.get("stop", ()), "stop")), flag(options, "logprobs")

        def build(adapter: Adapter | None) -> Generating:
            vocabulary, prompt = self._vocabulary, make_prompt()
            self._check_fit("the prompt", len(prompt.source or prompt.tokens), 0 if prompt.source else 1)
            constraint = constraints.Constraint(vocabulary, prompt, kind, options[kind]) if kind else None
            sampler = _addon.AddonSampler(self._model)
            base: SamplerConfig = {
                **self._defaults,
                "grammarEvaluationState": constraint.state if constraint else None,
            }
            configure(sampler, base, options, prompt.tokens, vocabulary.end_tokens)
            banned = {token for token, bias in options.get("logit_bias", {}).items() if bias == -math.inf}
            limit = min(most, self._limit - len(prompt.tokens))
            return Generating(prompt, adapter, vocabulary, sampler, constraint, banned, text, limit, logprobs)

        is_slow = size > _QUICK_TO_TOKENIZE or kind is not None or "dry_strength" in options
        return Generation(self._ticket(build, options.get("lora"), is_slow))

    def _ticket(
        self, build: Callable[[Adapter | None], Request[R]], lora: Lora | None, is_slow: bool
    ) -> Ticket[R]:
        async def prepare() -> Request[R]:
            self._model._check_process()
            arrival = next(self._arrivals)
            adapter = None if lora is None else await self._adapter(lora)
            request = await asyncio.to_thread(build, adapter) if is_slow else build(adapter)
            request.arrival = arrival
            return request

        return Ticket(self._runner, prepare)

    def _check_fit(self, what: str, size: int, spare: int) -> None:
        if size + spare > self._limit:
            raise ContextFullError(
                f"{what} has {size} tokens, but context_size is {self._limit}"
                + " and must leave room for an answer" * spare
            )

    async def _adapter(self, lora: Lora) -> Adapter:
        source, scale = lora if isinstance(lora, tuple) else (lora, 1.0)
        if isinstance(scale, bool) or not isinstance(scale, (int, float)) or not math.isfinite(scale):
            raise ValueError(f"an adapter's scale must be a finite number, not {scale!r}")
        if not isinstance(source, _addon.AddonModelLora):
            path = os.path.realpath(_addon._path(source, "lora"))
            source = self._loras.get(path) or AddonModelLora(self._model, path)
            if source.disposed:
                await self._model.loadLora(source)
            source = self._loras.setdefault(path, source)
        elif source.disposed or source._model is not self._model:
            await self._model.loadLora(source)  # or raises why it cannot be used
        return Adapter(source, scale)
