"""Completions: continuing texts, with no template."""

from __future__ import annotations

from typing import Any

from llamaaddon.engine import Result, TextDelta, Usage
from llamaaddon.server._errors import Json
from llamaaddon.server._fields import Fields, mismatch
from llamaaddon.server._job import Delta, Job
from llamaaddon.server._routes import options
from llamaaddon.server._routes.chunks import Chunks
from llamaaddon.server._routes.logprobs import logprobs_of
from llamaaddon.server._service import Model, Service

_DEFAULT_LENGTH = 16  # as at OpenAI


async def answer(service: Service, body: Fields) -> Job:
    model, prompts = service.chosen(body, "generative"), _prompts(body)
    n = body.integer("n", 1, options.MOST_CHOICES) or 1
    if len(prompts) * n > options.MOST_CHOICES:
        raise body.refusal("prompt", f"and n ask for {len(prompts) * n} answers, past {options.MOST_CHOICES}")
    if body.get("best_of", int) not in (None, 1, n):
        raise body.refusal("best_of", "is not supported: ask for n answers with logprobs, and choose")
    if isinstance(asked := body.given.get("logprobs"), bool):  # as in a chat
        top_logprobs = 0 if asked else None
    else:
        top_logprobs = options.top_logprobs(body, "logprobs", len(prompts) * n)
    echoes = [""] * len(prompts)
    if body.get("echo", bool):
        if top_logprobs is not None:
            raise body.refusal("echo", "is not supported together with logprobs")
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise body.refusal("echo", "needs the prompt as text")
        echoes = prompts
    chosen = {
        "max_tokens": _DEFAULT_LENGTH,
        **options.sampling(service, body),
        **options.output_format(body.child("response_format")),
        "n": n,
        "top_logprobs": top_logprobs,
        "suffix": body.get("suffix", str) or None,
    }
    starts = [len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts for _ in range(n)]
    writer = _Writer(
        model, body, [echo for echo in echoes for _ in range(n)], starts, top_logprobs is not None
    )
    return Job(model, [model.engine.complete(each, **chosen) for each in prompts], writer, writer.streams, n)


def _prompts(body: Fields) -> list[Any]:
    given = body.given.get("prompt")
    if given is None or given == []:
        raise body.refusal("prompt", "is required")
    prompts = given if isinstance(given, list) and type(given[0]) is not int else [given]
    for prompt in prompts[: options.MOST_CHOICES]:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} == {int})):
            raise mismatch("prompt", "text, a list of token ids, or a list of those", prompt)
    return prompts


class _Writer(Chunks):
    def __init__(
        self, model: Model, body: Fields, echoes: list[str], starts: list[int], has_logprobs: bool
    ) -> None:
        """For each choice, the text that it begins with, and the offset of its first token."""
        super().__init__(model, body, "cmpl", "text_completion", "text_completion")
        self._model, self._echoes, self._offsets, self._has_logprobs = model, echoes, starts, has_logprobs

    def whole(self, deltas: list[Delta], results: list[Result], usage: Usage) -> Json:
        texts = {delta.candidate: delta for delta in deltas}
        choices = []
        for index, result in enumerate(results):
            logprobs = self._logprobs(texts.get(index) or TextDelta("", [], index))
            choices.append(_choice(index, self._echoes[index] + result.text, logprobs, result.finish_reason))
        return self._document(choices, usage)

    def opening(self) -> bytes:
        return b"".join(self._chunk(_choice(index, echo)) for index, echo in enumerate(self._echoes) if echo)

    def piece(self, delta: Delta) -> bytes:
        assert isinstance(delta, TextDelta)
        return self._chunk(_choice(delta.candidate, delta.text, self._logprobs(delta)))

    def closing(self, results: list[Result], usage: Usage) -> bytes:
        endings = (_choice(index, "", None, result.finish_reason) for index, result in enumerate(results))
        return b"".join(map(self._chunk, endings)) + self._done(usage)

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self._has_logprobs:
            return None
        entries, offsets = logprobs_of(self._model, delta), []
        for entry in entries:
            offsets.append(self._offsets[delta.candidate])
            self._offsets[delta.candidate] += _characters_begun(entry["bytes"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*entry["top_logprobs"], entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _characters_begun(utf8: list[int]) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def _choice(index: int, text: str, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
