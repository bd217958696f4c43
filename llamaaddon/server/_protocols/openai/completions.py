"""Completions: continuing texts, with no template."""

from __future__ import annotations

import dataclasses
from typing import Any

from llamaaddon.engine import Result, TextDelta, Usage
from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields, mismatch
from llamaaddon.server._job import Delta, Job, Outcome
from llamaaddon.server._protocols import options
from llamaaddon.server._protocols.openai import fields
from llamaaddon.server._protocols.openai.chunks import Chunks
from llamaaddon.server._protocols.openai.echoes import Echo, columns_of, echoes_of
from llamaaddon.server._service import Call

_DEFAULT_LENGTH = 16  # as at OpenAI


async def answer(call: Call) -> Job:
    body, prompts = call.body, _prompts(call.body)
    n = body.integer("n", 1, options.MOST_CHOICES) or 1
    if len(prompts) * n > options.MOST_CHOICES:
        raise body.refusal("prompt", f"and n ask for {len(prompts) * n} answers, past {options.MOST_CHOICES}")
    if body.get("best_of", int) not in (None, 1, n):
        raise body.refusal("best_of", "is not supported: ask for n answers with logprobs, and choose")
    if isinstance(asked := body.given.get("logprobs"), bool):  # as in a chat
        top_logprobs = 0 if asked else None
    else:
        top_logprobs = options.top_logprobs(body, "logprobs", len(prompts) * n)
    chosen = {
        "max_tokens": _DEFAULT_LENGTH,
        **fields.generating(call),
        **fields.output_format(body, "response_format", body.child("response_format")),
        "n": n,
        "top_logprobs": top_logprobs,
        "suffix": body.get("suffix", str) or None,
    }
    body.blame("suffix", "suffix")
    is_echoed = body.get("echo", bool)
    if is_echoed and chosen["suffix"] and top_logprobs is not None:
        raise body.refusal("suffix", "cannot be combined with both echo and logprobs")
    engine = await call.lease("generative")
    chosen["lora"] = call.model.served.lora
    if is_echoed:
        echoes = await echoes_of(engine, prompts, chosen)
    else:
        echoes = [Echo("", len(prompt) if isinstance(prompt, str) else 0) for prompt in prompts]
    writer = _Writer(call, echoes, n, top_logprobs is not None)
    return Job(call, [engine.complete(each, **chosen) for each in prompts], writer, n)


def _prompts(body: Fields) -> list[Any]:
    body.blame("prompt")
    given = body.given.get("prompt")
    if given is None or given == []:
        raise body.refusal("prompt", "is required")
    prompts = given if isinstance(given, list) and type(given[0]) is not int else [given]
    for prompt in prompts[: options.MOST_CHOICES]:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} == {int})):
            raise mismatch("prompt", "text, a list of token ids, or a list of those", prompt)
    return prompts


class _Writer(Chunks):
    def __init__(self, call: Call, echoes: list[Echo], n: int, has_logprobs: bool) -> None:
        super().__init__(call, "cmpl-", "text_completion", "text_completion")
        self._echoes, self._has_logprobs = [echo for echo in echoes for _ in range(n)], has_logprobs
        self._offsets = [echo.length for echo in self._echoes]  # of each choice's next token
        self._cached = sum(echo.cached for echo in echoes) if echoes[0].columns else None

    def whole(self, deltas: list[Delta], outcome: Outcome) -> Json:
        texts = {delta.candidate: delta for delta in deltas}
        choices = []
        for index, (result, echo) in enumerate(zip(outcome.results, self._echoes, strict=True)):
            logprobs = self._logprobs(texts.get(index) or TextDelta("", [], index))
            if logprobs and echo.columns:
                parts = echo.columns, logprobs, self._ending(index, result) or {}
                logprobs = {key: [each for part in parts for each in part.get(key, ())] for key in logprobs}
            choices.append(_choice(index, echo.text + result.text, logprobs, result.finish_reason))
        return self._document(choices, outcome)

    def opening(self, usage: Usage) -> bytes:
        echoes = (_choice(index, echo.text, echo.columns) for index, echo in enumerate(self._echoes))
        return b"".join(self._chunk(choice) for choice in echoes if choice["text"] or choice["logprobs"])

    def piece(self, delta: Delta) -> bytes:
        assert isinstance(delta, TextDelta)
        return self._chunk(_choice(delta.candidate, delta.text, self._logprobs(delta)))

    def closing(self, outcome: Outcome) -> bytes:
        results = enumerate(outcome.results)
        endings = [_choice(at, "", self._ending(at, each), each.finish_reason) for at, each in results]
        return self._done(endings, outcome)

    def _document(self, choices: list[Json], outcome: Outcome) -> Json:
        """Scoring has put the prompts in the cache, where the answers then found them."""
        if self._cached is not None:
            outcome = outcome._replace(usage=dataclasses.replace(outcome.usage, cached_tokens=self._cached))
        return super()._document(choices, outcome)

    def _ending(self, index: int, result: Result) -> Json | None:
        """Evaluations ask for one token and discard the last entry, so even an empty answer has one."""
        return self._echoes[index].end if result.finish_reason == "stop" and not result.tokens else None

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self._has_logprobs:
            return None
        columns, self._offsets[delta.candidate] = columns_of(
            self._engine, delta, self._offsets[delta.candidate]
        )
        return columns


def _choice(index: int, text: str, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
