"""What each kind of request makes of the model's work. The worker's thread calls these."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from llamaaddon.engine._input.requests import Generate, Pool, Rate
from llamaaddon.engine._output.text import TextStream
from llamaaddon.engine.results import Event, PromptProgress, Result, Score, TextDelta, Usage
from llamaaddon.errors import DecodeError, GrammarError


class Output:
    def __init__(self) -> None:
        self.events: list[Event] = []  # until they are delivered
        self.outcome: Any = None  # the result or the exception, once there is one
        self.cached = 0

    def progress(self, done: int) -> None:
        """This many of the prompt's cells are filled."""


class Vectors(Output):
    def __init__(self, request: Pool) -> None:
        super().__init__()
        self._width = request.width
        self._rows = np.empty((request.size, request.width) if request.width else request.size, np.float32)
        self._filled = 0
        self.outcome = None if request.size else self._rows

    def take(self, row: NDArray[np.float32]) -> None:
        self._rows[self._filled] = row / max(float(np.linalg.norm(row)), 1e-12) if self._width else row[0]
        self._filled += 1
        if self._filled == len(self._rows):
            self.outcome = self._rows


class Scores(Output):
    def __init__(self, request: Rate) -> None:
        super().__init__()
        self.continuation = request.continuation
        self._prompt_size = request.prompt.size
        self._found: list[tuple[float, bool]] = []

    def take(self, first: int, scores: list[tuple[float, bool]]) -> None:
        """Record the scores of the continuation's tokens from `first` on."""
        self._found[first:] = scores
        if len(self._found) == len(self.continuation):
            logprobs, greedy = [score for score, _ in self._found], all(best for _, best in self._found)
            usage = Usage(self._prompt_size, self.cached, len(logprobs))
            self.outcome = Score(self.continuation, logprobs, greedy, usage)


class Answer(Output):
    def __init__(self, request: Generate) -> None:
        super().__init__()
        self.room = request.limit  # tokens that may still be generated
        self.logprobs: list[float] | None = [] if request.logprobs else None
        self.matcher = request.constraint.position.matcher if request.constraint else None
        self._request = request
        self._text = TextStream(request.stops)
        self._opens_text = request.constraint.spaced if request.constraint else request.prompt.is_answered
        self._prompt_size, self._read = request.prompt.size, -1
        self._tokens: list[int] = []
        self._pieces: list[TextDelta] = []
        self._shown = 0  # how many of the tokens are in a piece
        if request.limit == 0:  # only counts the prompt, and needs no sequence
            self._finish("length")

    def progress(self, done: int) -> None:
        if done > self._read:
            self._read = done
            self.events.append(PromptProgress(done, self._prompt_size, self.cached))
            if done == self._prompt_size:
                self.events += self._pieces  # what a constraint forced meanwhile

    def take(self, sampled: list[int]) -> list[int]:
        """Add sampled tokens, then whatever the constraint leaves no choice about. Returns what was added."""
        request, before = self._request, len(self._tokens)
        for token in sampled:
            if token < 0 or token in request.vocabulary.end_tokens:
                self._end(token)
            else:
                self._append(token)
            if self.outcome is not None:
                return self._tokens[before:]
        # A forced token has no row of logits to read its probability from.
        for token in self.matcher.forced() if self.matcher and self.logprobs is None else ():
            if self.outcome is not None or self.room == 0 or token in request.banned:
                break
            request.sampler.remember(token)
            self._append(token)
        if self.room == 0 and self.outcome is None:
            self._finish(
                "stop" if request.constraint and request.constraint.position.must_end() else "length"
            )
        return self._tokens[before:]

    def _end(self, token: int) -> None:
        """At an end token, or at -1, which says that every token was ruled out."""
        constraint = self._request.constraint
        if token < 0 and not (constraint or self._request.banned):
            raise DecodeError("the model's logits are not numbers: its file or adapter is damaged", -3)
        if token < 0 and not (constraint and constraint.position.may_end()):
            raise GrammarError("no token can come next: the constraint and logit_bias rule out them all")
        self._finish("stop")

    def _append(self, token: int) -> None:
        model, opens, self._opens_text = self._request.vocabulary.model, self._opens_text, False
        # Some tokenizers open every text with a space that is not part of it; that is left out.
        if self._request.constraint:  # a grammar matches control tokens by their spelling, so they show
            data = model.getTokenBytes(token, True)[1 if opens else 0 :]
        else:
            data = model.detokenizeBytes([token]) if opens else model.getTokenBytes(token)
        self._tokens.append(token)
        self.room -= 1
        if text := self._text.add(data):
            self._show(text)
        if self._text.stopped:
            self._finish("stop", "a stop string")
        elif self.matcher and self.matcher.finished():
            self._finish("stop")

    def _show(self, text: str) -> None:
        self._pieces.append(piece := TextDelta(text, self._tokens[self._shown :]))
        self._shown = len(self._tokens)
        if self._read == self._prompt_size:
            self.events.append(piece)

    def _finish(self, reason: Literal["stop", "length"], cut_by: str | None = None) -> None:
        tokens, constraint = self._tokens, self._request.constraint
        if (rest := self._text.finish()) or self._shown < len(tokens):
            self._show(rest)
        if self._read < self._prompt_size:  # the constraint forced it all, so the prompt is never read
            self.events += self._pieces
        if reason == "length":
            cut_by = "the token limit (max_tokens or the context size)"
        self.outcome = Result(
            "".join(piece.text for piece in self._pieces),
            tokens,
            reason,
            Usage(self._prompt_size, self.cached, len(tokens)),
            None if self.logprobs is None else self.logprobs[: len(tokens)],
        )._read_with(constraint.reader(cut_by) if constraint else str)
