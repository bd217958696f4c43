"""One generated text: from sampled tokens to its pieces and its `Result`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sized
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core.arguments import blamed
from llamaaddon._core.context import Sampler
from llamaaddon._core.grammar import Position
from llamaaddon.engine._output.outputs import Decoded
from llamaaddon.engine._output.text import TextStream
from llamaaddon.engine._requests import Generate
from llamaaddon.engine.results import ReasoningDelta, Result, TextDelta, ToolCallDelta
from llamaaddon.errors import DecodeError, GrammarError

if TYPE_CHECKING:
    from llamaaddon._grammars.choices import ChoiceMatcher
    from llamaaddon._grammars.guidance import Matcher

NOT_NUMBERS = "the model's logits are not numbers: its file or adapter is damaged"
UNDECIDED = object()  # the outcome of an answer while its choices are weighed


class Answer(Decoded):
    def __init__(self, request: Generate, forces: bool = True) -> None:
        """Unless it `forces`, even a token that the constraint leaves no choice about is sampled."""
        super().__init__(request.prompt, request.adapter)
        self.request = request
        self.room = request.limit  # tokens that may still be generated
        self.tokens: list[int] = []
        self._unseen = request.unseen
        self._halts = bytes({stop.encode()[-1] for stop in request.stops})
        # A forced token has no row of logits, to read its probability from or to show to a processor.
        self._forces = forces and not request.logprobs and request.processor is None
        # Where one choice must be ended by the model, a search is fair only if all are.
        self.ends_itself = forces or not (request.constraint and request.constraint.is_nested)
        self._text = TextStream(request.stops, list(self._unseen.values()))
        self._opens_text = request.prompt.is_answered
        self._position: Position | None = None  # in whatever binds the next token
        self._is_bound = False  # by the request's own constraint
        self.matcher: Matcher | ChoiceMatcher | None = None
        self._take_constraint()
        self._logprobs: list[tuple[float, dict[int, float]]] = []
        self._pieces: list[TextDelta | ReasoningDelta | ToolCallDelta] = []
        self._shown = 0  # how many of the tokens are in a piece
        if request.limit == 0:  # only counts the prompt, and needs no sequence
            self._finish("length")

    def _take_constraint(self) -> None:
        if constraint := self.request.constraint:
            self._position, self.matcher, self._is_bound = (
                constraint.position,
                constraint.position.matcher,
                True,
            )
            self._opens_text = constraint.spaced
            self.request.sampler.constrain(self._position)

    def fork(self) -> Answer:
        """The same text so far, to be continued in another way."""
        other = copy.copy(self)
        other.request, other._text, other.events = self.request.fork(0), self._text.fork(), []
        other.tokens, other._logprobs, other._pieces = self.tokens[:], self._logprobs[:], self._pieces[:]
        other._take_constraint()
        other._opens_text = self._opens_text
        return other

    @property
    def sampler(self) -> Sampler | None:
        return None if self.request.processor else self.request.sampler

    @property
    def unattended(self) -> int:
        return self.room if self.sampler else 1

    @property
    def halts(self) -> bytes:
        return self._halts

    @property
    def is_calling(self) -> bool:
        """Whether it has begun to call a tool, or has no choice but to."""
        return False

    def reason_as(self, other: Answer) -> int:
        """Begin with the reasoning of another answer to this prompt. Returns how many tokens that is."""
        return 0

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
        if isinstance(returned, np.ndarray) or (isinstance(returned, Sized) and len(returned) == len(row)):
            changed[:] = np.asarray(returned)
        return changed

    def sample(self, row: NDArray[np.float32]) -> list[int]:
        """While there is no `sampler` for the context to do it with."""
        token: int = self.request.sampler.sample(self.processed(row))
        if token >= 0:
            self.request.sampler.record_logprobs(row, token)
        return [token]

    def take(self, sampled: list[int]) -> list[int]:
        """Add sampled tokens, then whatever the constraint leaves no choice about. Returns what was added."""
        request, before = self.request, len(self.tokens)
        if request.logprobs:
            self._logprobs += request.sampler.take_logprobs()
        for token in sampled:
            is_opener = token in request.openers and not self._is_bound
            if token < 0 or token in request.vocabulary.end_tokens or is_opener:
                self._end(token)
            else:
                self._append(token)
            if self.outcome is not None:
                return self.tokens[before:]
        self._force()
        if self.room == 0 and self.outcome is None:
            self._finish("stop" if self._position and self._position.must_end() else "length")
        return self.tokens[before:]

    def choose(self, chances: Mapping[str, float]) -> None:
        """Go on from `UNDECIDED`, with one of the choices."""
        choosing = self.request.choosing
        assert choosing
        texts = [*choosing.labels]
        row = np.full(self.request.vocabulary.model.getVocabularySize(), -np.inf, np.float32)
        row[: len(texts)] = [math.log(chances[text]) if chances[text] else -np.inf for text in texts]
        constraint = choosing.only(texts[choosing.sampler.sample(row)])
        self.request, self.outcome = self.request._replace(constraint=constraint, choosing=None), None
        self._take_constraint()

    def _is_at_choices(self) -> bool:
        choosing = self.request.choosing
        return choosing is not None and len(self.tokens) <= choosing.room

    def _force(self) -> None:
        if self._is_bound and self.outcome is None and self._is_at_choices():
            self.outcome = UNDECIDED
        for token in self.matcher.forced() if self.matcher and self._forces else ():
            if self.outcome is not None or self.room == 0 or token in self.request.banned:
                break
            self.request.sampler.remember(token)
            self._append(token)

    def _end(self, token: int) -> None:
        """At an end token, or at -1, which says that every token was ruled out."""
        request, position = self.request, self._position
        if token < 0 and not (position or request.banned or request.processor):
            raise DecodeError(NOT_NUMBERS, -3)
        if token < 0 and not (position and position.may_end()):
            others = "logits_processor" if request.processor else "logit_bias"
            message = f"no token can come next: the constraint and {others} rule out them all"
            raise blamed(GrammarError(message), others)
        self._finish("stop")

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self.room -= 1
        self._interpret(token)
        if self.outcome is not None:
            return
        if self._text.stopped:
            self._finish("stop", "a stop string")
        elif self.matcher and self.ends_itself and self.matcher.finished():
            self._finish("stop")

    def _interpret(self, token: int) -> None:
        data = self._spelling(token)
        self._say(data, "" if data else self._unseen.get(token, ""))

    def _spelling(self, token: int) -> bytes:
        """Some tokenizers open every text with a space that is not part of it; that is left out."""
        model, opens, self._opens_text = self.request.vocabulary.model, self._opens_text, False
        if self._is_bound:  # a grammar matches control tokens by their spelling, so they show
            return model.getTokenBytes(token, True)[1 if opens else 0 :]
        return model.detokenizeBytes([token]) if opens else model.getTokenBytes(token)

    def _say(self, data: bytes, unseen: str = "") -> None:
        if not self._text.stopped and (text := self._text.add(data, unseen)):
            self._show(TextDelta, text)

    def _show(self, kind: Callable[..., TextDelta | ReasoningDelta | ToolCallDelta], *fields: object) -> None:
        self._pieces.append(
            piece := kind(*fields, self.tokens[self._shown :], 0, *self._logprobs_from(self._shown))
        )
        self._shown = len(self.tokens)
        if self.read == self.prompt_size:
            self.events.append(piece)

    def _logprobs_from(self, start: int) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        """`logprobs` and `top_logprobs` of the tokens from `start` on, where they were asked for."""
        if not self.request.logprobs:
            return None, None
        entries = self._logprobs[start : len(self.tokens)]
        top = [top for _, top in entries] if self.request.top_logprobs else None
        return [logprob for logprob, _ in entries], top

    def _conclude(self, is_cut: bool) -> dict[str, Any]:
        """Says what is left to say. Returns further fields of the result."""
        return {}

    def _finish(self, reason: Literal["stop", "length"], cut_by: str | None = None) -> None:
        if reason == "length":
            cut_by = "the token limit (max_tokens or the context size)"
        constraint = self.request.constraint
        fields: dict[str, Any] = {
            "_reader": constraint.reader(cut_by) if constraint else None
        } | self._conclude(bool(cut_by))
        if (rest := self._text.finish()) or self._shown < len(self.tokens):
            self._show(TextDelta, rest)
        if self.read < self.prompt_size:  # the constraint forced it all, so the prompt is never read
            self.events += self._pieces
        self.outcome = Result(
            "".join(piece.text for piece in self._pieces if isinstance(piece, TextDelta)),
            self.tokens,
            "tool_calls" if reason == "stop" and fields.get("tool_calls") else reason,
            self.usage,
            *self._logprobs_from(0),
            dropped=list(self.prompt.dropped),
            stop=self._text.stop,
            **fields,
        )
