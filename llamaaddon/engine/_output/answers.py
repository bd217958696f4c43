"""One generated text: from sampled tokens to its pieces and its `Result`."""

from __future__ import annotations

import copy
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from llamaaddon.engine._input.requests import Generate
from llamaaddon.engine._output.outputs import Decoded
from llamaaddon.engine._output.text import TextStream
from llamaaddon.engine.results import Result, TextDelta
from llamaaddon.errors import DecodeError, GrammarError

NOT_NUMBERS = "the model's logits are not numbers: its file or adapter is damaged"


class Answer(Decoded):
    def __init__(self, request: Generate, forces: bool = True) -> None:
        """Unless it `forces`, even a token that the constraint leaves no choice about is sampled."""
        super().__init__(request.prompt, request.adapter)
        self.request = request
        self.room = request.limit  # tokens that may still be generated
        self.tokens: list[int] = []
        self.matcher = request.constraint.position.matcher if request.constraint else None
        self._unseen = request.vocabulary.controls_in(request.stops)
        self.halts = bytes({stop.encode()[-1] for stop in request.stops})
        # A forced token has no row of logits, to read its probability from or to show to a processor.
        self._forces = forces and not request.logprobs and request.processor is None
        self._text = TextStream(request.stops, list(self._unseen.values()))
        self._opens_text = request.constraint.spaced if request.constraint else request.prompt.is_answered
        self._ratings: list[tuple[float, dict[int, float]]] = []
        self._pieces: list[TextDelta] = []
        self._shown = 0  # how many of the tokens are in a piece
        if request.limit == 0:  # only counts the prompt, and needs no sequence
            self._finish("length")

    def fork(self) -> Answer:
        """The same text so far, to be continued in another way."""
        other = copy.copy(self)
        other.request, other._text, other.events = self.request.fork(0), self._text.fork(), []
        other.matcher = other.request.constraint.position.matcher if other.request.constraint else None
        other.tokens, other._ratings, other._pieces = self.tokens[:], self._ratings[:], self._pieces[:]
        return other

    def count(self) -> int:
        return len(self.tokens)

    def progress(self, done: int) -> None:
        completes = self.read < done == self.prompt_size
        super().progress(done)
        if completes:
            self.events += self._pieces  # what a constraint forced meanwhile

    def processed(self, row: NDArray[np.float32]) -> NDArray[np.float32]:
        """A copy of the row, as the caller's function leaves it."""
        if self.request.processor is None:
            return row
        changed = row.copy()
        try:
            returned = self.request.processor(self.prompt.ids + self.tokens, changed)
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, (StopIteration, StopAsyncIteration)):
                raise
            raise RuntimeError(f"logits_processor raised {error!r}") from error  # these would end a reader
        if isinstance(returned, np.ndarray):
            changed[:] = returned
        return changed

    def sample(self, row: NDArray[np.float32]) -> list[int]:
        """For a request with a processor, whose tokens the context cannot sample itself."""
        token: int = self.request.sampler.sample(self.processed(row))
        if token >= 0:
            self.request.sampler.rate(row, token)
        return [token]

    def take(self, sampled: list[int]) -> list[int]:
        """Add sampled tokens, then whatever the constraint leaves no choice about. Returns what was added."""
        request, before = self.request, len(self.tokens)
        if request.logprobs:
            self._ratings += request.sampler.take_ratings()
        for token in sampled:
            if token < 0 or token in request.vocabulary.end_tokens:
                self._end(token)
            else:
                self._append(token)
            if self.outcome is not None:
                return self.tokens[before:]
        for token in self.matcher.forced() if self.matcher and self._forces else ():
            if self.outcome is not None or self.room == 0 or token in request.banned:
                break
            request.sampler.remember(token)
            self._append(token)
        if self.room == 0 and self.outcome is None:
            self._finish(
                "stop" if request.constraint and request.constraint.position.must_end() else "length"
            )
        return self.tokens[before:]

    def _end(self, token: int) -> None:
        """At an end token, or at -1, which says that every token was ruled out."""
        request, constraint = self.request, self.request.constraint
        if token < 0 and not (constraint or request.banned or request.processor):
            raise DecodeError(NOT_NUMBERS, -3)
        if token < 0 and not (constraint and constraint.position.may_end()):
            others = "logits_processor" if request.processor else "logit_bias"
            raise GrammarError(f"no token can come next: the constraint and {others} rule out them all")
        self._finish("stop")

    def _append(self, token: int) -> None:
        model, opens, self._opens_text = self.request.vocabulary.model, self._opens_text, False
        # Some tokenizers open every text with a space that is not part of it; that is left out.
        if self.request.constraint:  # a grammar matches control tokens by their spelling, so they show
            data = model.getTokenBytes(token, True)[1 if opens else 0 :]
        else:
            data = model.detokenizeBytes([token]) if opens else model.getTokenBytes(token)
        self.tokens.append(token)
        self.room -= 1
        if text := self._text.add(data, "" if data else self._unseen.get(token, "")):
            self._show(text)
        if self._text.stopped:
            self._finish("stop", "a stop string")
        elif self.matcher and self.matcher.finished():
            self._finish("stop")

    def _show(self, text: str) -> None:
        self._pieces.append(
            piece := TextDelta(text, self.tokens[self._shown :], 0, *self._rated(self._shown))
        )
        self._shown = len(self.tokens)
        if self.read == self.prompt_size:
            self.events.append(piece)

    def _rated(self, start: int) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        """The log-probabilities and the rivals of the tokens from `start` on, where they were asked for."""
        if not self.request.logprobs:
            return None, None
        ratings = self._ratings[start : len(self.tokens)]
        return [own for own, _ in ratings], [
            rest for _, rest in ratings
        ] if self.request.lists_rivals else None

    def _finish(self, reason: Literal["stop", "length"], cut_by: str | None = None) -> None:
        tokens, request = self.tokens, self.request
        if (rest := self._text.finish()) or self._shown < len(tokens):
            self._show(rest)
        if self.read < self.prompt_size:  # the constraint forced it all, so the prompt is never read
            self.events += self._pieces
        if reason == "length":
            cut_by = "the token limit (max_tokens or the context size)"
        self.outcome = Result(
            "".join(piece.text for piece in self._pieces),
            tokens,
            reason,
            self.usage,
            *self._rated(0),
            dropped=list(self.prompt.dropped),
            _reader=request.constraint.reader(cut_by) if request.constraint else None,
        )
