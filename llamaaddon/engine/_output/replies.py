"""An answer that may have reasoning and tool calls: keeps them apart, and steers the sampler through them."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaaddon._chat import CALL_TAG
from llamaaddon._core.context import Sampler
from llamaaddon._core.formats import advance, allow_detour, replayed
from llamaaddon._formats.answer import AnswerParser, Call, CallText, Delta
from llamaaddon._formats.quotes import Quotes
from llamaaddon._formats.steering import Order, Steering
from llamaaddon.engine._output.answers import UNDECIDED, Answer
from llamaaddon.engine._output.plain_calls import Announcements, PlainCalls
from llamaaddon.engine._requests import Generate, ReplyStyle, refuse_calls
from llamaaddon.engine.results import ReasoningDelta, ToolCall, ToolCallDelta


def answer_to(request: Generate) -> Answer:
    return Reply(request, request.style) if request.style else Answer(request)


class Reply(Answer):
    """Tokens go to the format's parser, until the request's constraint takes over the rest of the answer.

    With `plain_tools` that constraint is the list of calls, and takes over when the content announces one.
    """

    def __init__(self, request: Generate, style: ReplyStyle) -> None:
        self._style, format = style, style.format
        self._parser = AnswerParser(format, style.continues) if format else None
        self._plain: PlainCalls | None = None
        self._calls: list[Call] = []
        self._unfinished: list[str] = []
        self._has_called = style.requires_call or bool(format and format.requires_call)
        self._script: deque[int] = deque()  # tokens that an order forces, before it takes effect
        self._order: Order | None = None
        self._detour: int | None = None
        self._quotes = Quotes(format) if format else None
        self._is_single = bool(format and not format.is_parallel)
        self._is_over = False  # it has begun one call too many
        watches = style.plain_tools and not style.requires_call
        self._watch = Announcements(style.plain_tools) if watches else None
        is_bound = request.constraint is not None and not watches
        self._steering = Steering(format, style.budget, is_bound, style.continues) if format else None
        super().__init__(request)
        self._opens_text = request.prompt.is_answered
        self._obey(
            self._steering.first if self._steering else Order(bind="answer" if is_bound else "nothing")
        )

    @property
    def sampler(self) -> Sampler | None:
        return None if self._script else super().sampler

    @property
    def halts(self) -> bytes:
        return super().halts + (self._steering.halts if self._steering else b"") + b'[{"' * bool(self._watch)

    @property
    def unattended(self) -> int:
        if self._watch and self._parser:  # which may show an announcement late
            return 1
        return min(super().unattended, self._steering.room if self._steering else sys.maxsize)

    @property
    def is_calling(self) -> bool:
        return self._has_called or bool(self._unfinished)

    def reason_as(self, other: Answer) -> int:
        added = self.take([])  # with what is forced on it, which may set it apart
        while (at := len(self.tokens)) < len(other.tokens) and other.tokens[at - len(added) : at] == added:
            token, is_reasoning = other.tokens[at], self._steering and self._steering.is_reasoning
            if self.outcome is not None or self._script or not (is_reasoning or token == self._detour):
                break
            self.request.sampler.remember(token)
            self._logprobs += other._logprobs[at : at + 1]
            added = self.take([token])
        return len(self.tokens)

    def sample(self, row: NDArray[np.float32]) -> list[int]:
        if not self._script:
            return super().sample(row)
        self.request.sampler.remember(token := self._script[0])
        self.request.sampler.record_logprobs(row, token)
        return [token]

    def _obey(self, order: Order) -> None:
        force = order.force
        if order.bind == "answer" and self._style.plain_tools and order.detour is None:
            force += CALL_TAG
        self._order, self._position, self.matcher, self._is_bound = order, None, None, False
        self._script += self.request.vocabulary.unspaced(force, "a marker", special=True) if force else ()
        self.request.sampler.constrain(None)

    def _force(self) -> None:
        while self._script and self.room and not self.request.logprobs:  # else each needs its row of logits
            self.request.sampler.remember(self._script[0])
            self._append(self._script[0])
        if self._order and not self._script:
            order, self._order = self._order, None
            self._carry_out(order)
        super()._force()

    def _carry_out(self, order: Order) -> None:
        request, (format, grammar) = self.request, (self._style.format, self._style.grammar)
        ends = request.vocabulary.end_tokens
        if self._parser and self._quotes and format:
            self._quotes.note_forced(order.force)
            self._pass(self._parser.feed(format.split(order.force)))
        # The grammar of a required call lets anything come before it.
        openers = () if order.may_end and not (format and format.requires_call) else request.openers
        request.sampler.forbid([*(() if order.may_end else ends), *openers])
        if order.bind == "tools" and grammar:
            self._position = replayed(request.vocabulary.model, grammar, ends, order.replay)
        elif order.bind == "answer" and request.constraint:
            self._position, self._detour = request.constraint.position, order.detour
            if order.detour is not None:
                allow_detour(self._position, order.detour)
            else:
                begun = b"".join(part for part in order.replay if isinstance(part, bytes)).decode(
                    errors="ignore"
                )
                self._bind(begun if self._replay(begun) else "")
        request.sampler.constrain(self._position)

    def _replay(self, text: str) -> bool:
        """Move the constraint past text that came with the token before it, if it allows that."""
        assert self.request.constraint
        tokens = self.request.vocabulary.unspaced(text, "the answer") if text else []
        return advance(self.request.constraint.position, tokens)

    def _bind(self, begun: str) -> None:
        """From here on all is the constraint's, exactly as it is written."""
        assert self.request.constraint
        self._close_parser(is_cut=False, keeps_content=bool(self._watch))
        self._steering = self._watch = None
        if self._style.plain_tools:
            self._plain, self._has_called = PlainCalls(), True
        self._take_constraint()
        self._opens_text &= not begun
        self.request = self.request._replace(choosing=None) if begun else self.request
        self._say(begun.encode())

    def _append(self, token: int) -> None:
        if self._detour in (None, token) or not self._is_at_choices():
            return super()._append(token)
        # The token says only that the model will not reason. It must not decide among the choices.
        self._detour, self.outcome = None, UNDECIDED
        del self._logprobs[len(self.tokens) :]
        self._bind("")

    def _interpret(self, token: int) -> None:
        if self._script:
            self._script.popleft()
            return
        if self._detour is not None:
            detour, self._detour = self._detour, None
            if token != detour:
                self._bind("")
        if not (self._parser and self._steering and self._quotes and self._style.format):
            return super()._interpret(token)
        piece = self._spelling(token)
        if not self._steering.is_reasoning and token in self._unseen:
            self._say(b"", self._unseen[token])
        if not piece:
            control = self.request.vocabulary.model.getTokenBytes(token, True)
            piece = control if self._style.format.spells(control.decode(errors="replace")) else b""
        if self._position is None:  # a grammar goes by the spelling, and the parser has to agree with it
            piece = self._quotes.unquoted(piece, token)
        was_reasoning, order = self._steering.is_reasoning, self._steering.take(piece, token)
        pieces = self._quotes.sift((piece, token), was_reasoning, self._steering.is_reasoning)
        self._pass(self._parser.feed(pieces))
        if self._is_over:
            self._finish("stop")
        elif order and self._steering:
            self._obey(order)

    def _pass(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if isinstance(delta, CallText) and delta.number and self._is_single:
                self._is_over = True
            elif isinstance(delta, CallText):
                self._has_called = True
                self._show(ToolCallDelta, *delta)
            elif delta.part == "content":
                self._say(delta.text.encode())
            elif delta.text:
                self._show(ReasoningDelta, delta.text)

    def _say(self, data: bytes, unseen: str = "") -> None:
        if self._plain:
            self._pass(self._plain.feed(data))
        elif not self._watch:
            super()._say(data, unseen)
        else:
            prose, beginnings = self._watch.add(data)
            super()._say(prose.encode(), unseen)
            if beginnings and not self._text.stopped:
                self._bind(next(filter(self._replay, beginnings), ""))

    def _close_parser(self, is_cut: bool, keeps_content: bool = True) -> None:
        parser, self._parser = self._parser, None
        if parser and self._quotes:
            deltas = parser.feed(self._quotes.release(as_calls=not is_cut))
            last, message = parser.finish(is_cut)
            most = 1 if self._is_single else sys.maxsize
            self._calls = [call for call in message.calls if call.number < most]
            self._unfinished = [call.raw for call in message.broken if call.number < most]
            self._pass(
                each
                for each in deltas + last
                if keeps_content or isinstance(each, CallText) or each.part != "content"
            )

    def _conclude(self, is_cut: bool) -> dict[str, Any]:
        self._close_parser(is_cut)
        super()._say(self._watch.held.encode() if self._watch else b"")
        calls, unfinished = self._calls, "\n".join(self._unfinished) or None
        if self._plain:
            calls, unfinished = self._plain.calls, self._plain.unfinished
        fields = {
            "reasoning": "".join(piece.text for piece in self._pieces if isinstance(piece, ReasoningDelta)),
            "tool_calls": [ToolCall(call.id, call.name, call.arguments) for call in calls],
            "unfinished_call": unfinished,
        }
        if self._style.lacks_value:
            return fields | {"_reader": refuse_calls}
        return fields | ({"_reader": None} if self._style.plain_tools else {})
