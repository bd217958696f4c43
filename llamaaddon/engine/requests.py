"""What each kind of request does with its logits. The runner's thread calls these."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Hashable
from typing import Any, Generic, Literal, TypeVar

from llamaaddon._addon import AddonSampler
from llamaaddon.engine._input.constraints import Constraint
from llamaaddon.engine._input.prompts import Prompt, Vocabulary
from llamaaddon.engine._loop.scheduler import Task
from llamaaddon.engine._output.text import TextStream
from llamaaddon.engine.results import Result, Score, Usage
from llamaaddon.errors import DecodeError, GrammarError

R = TypeVar("R")


class Request(Task, Generic[R]):
    """A task with an outcome that another thread waits for."""

    def __init__(self, prompt: Prompt, adapter: Hashable) -> None:
        super().__init__(prompt.tokens, adapter, prompt.source)
        self.sampler: AddonSampler | None = None
        self.cached = 0
        self.cancelled = False
        self.outcome: R | BaseException | None = None
        self.pieces: list[str] = []
        # Futures to resolve when the request ends, and also at its next piece if it `streams`.
        self.waiters: deque[asyncio.Future[None]] = deque()
        self.streams = False

    def usage(self, completion_tokens: int) -> Usage:
        return Usage(len(self.source) or self.prompt_length, self.cached, completion_tokens)


class Scoring(Request[Score]):
    def __init__(self, prompt: Prompt, adapter: Hashable, continuation: list[int]) -> None:
        super().__init__(prompt, adapter)
        self.tokens += continuation[:-1]
        self.scores = True
        self.continuation = continuation
        self._found: list[tuple[float, bool]] = []

    def take(self, position: int, scores: list[tuple[float, bool]]) -> None:
        """Record the scores of the tokens that follow `position`."""
        self._found[position + 1 - self.prompt_length :] = scores
        if len(self._found) == len(self.continuation):
            logprobs, greedy = [score for score, _ in self._found], all(best for _, best in self._found)
            self.outcome = Score(self.continuation, logprobs, greedy, self.usage(len(logprobs)))


class Generating(Request[Result]):
    sampler: AddonSampler

    def __init__(
        self,
        prompt: Prompt,
        adapter: Hashable,
        vocabulary: Vocabulary,
        sampler: AddonSampler,
        constraint: Constraint | None,
        banned: set[int],
        text: TextStream,
        limit: int,
        logprobs: bool,
    ) -> None:
        super().__init__(prompt, adapter)
        self.sampler = sampler
        self.room = limit  # tokens that may still be generated
        self.logprobs: list[float] | None = [] if logprobs else None
        self.matcher: Any = constraint and constraint.state._matcher
        self._banned = banned
        self._vocabulary = vocabulary
        self._constraint = constraint
        self._text = text
        self._opens_text = constraint.spaced if constraint else prompt.is_answered
        if limit == 0:  # only counts the prompt, and needs no sequence
            self._finish("length")

    def take(self, sampled: list[int]) -> None:
        """Add sampled tokens, then whatever the constraint leaves no choice about."""
        constraint = self._constraint
        for token in sampled:
            if token in self._vocabulary.end_tokens or (token < 0 and constraint and constraint.may_end()):
                return self._finish("stop")
            if token < 0 and not (constraint or self._banned):
                raise DecodeError("the model's logits are not numbers: its file or adapter is damaged", -3)
            if token < 0:
                raise GrammarError("no token can come next: the constraint and logit_bias rule out them all")
            self._append(token)
            if self.outcome is not None:
                return None
        # A forced token has no row of logits to read its probability from.
        for token in self.matcher.forced() if self.matcher and self.logprobs is None else ():
            if self.outcome is not None or self.room == 0 or token in self._banned:
                break
            self.sampler._remember(token)
            self._append(token)
        if self.outcome is None and self.room == 0:
            self._finish("stop" if constraint and constraint.must_end() else "length")
        return None

    def _append(self, token: int) -> None:
        data = self._spell(token)
        self.tokens.append(token)
        self.room -= 1
        if piece := self._text.add(data):
            self.pieces.append(piece)
        if self._text.stopped:
            self._finish("stop", "a stop string")
        elif self.matcher and self.matcher.finished():
            self._finish("stop")

    def _spell(self, token: int) -> bytes:
        """Some tokenizers begin every text with a space that is not part of it; that is left out."""
        model, opens, self._opens_text = self._vocabulary.model, self._opens_text, False
        if self._constraint:  # a grammar matches control tokens by their spelling, so under one they show
            return model.getTokenBytes(token, True)[1 if opens else 0 :]
        return model.detokenizeBytes([token]) if opens else model.getTokenBytes(token)

    def _finish(self, reason: Literal["stop", "length"], cut_by: str | None = None) -> None:
        if rest := self._text.finish():
            self.pieces.append(rest)
        if reason == "length":
            cut_by = "the token limit (max_tokens or the context size)"
        tokens = self.tokens[self.prompt_length :]
        self.outcome = Result(
            "".join(self.pieces),
            tokens,
            reason,
            self.usage(len(tokens)),
            None if self.logprobs is None else self.logprobs[: len(tokens)],
        )._read_with(self._constraint.reader(cut_by) if self._constraint else str)
