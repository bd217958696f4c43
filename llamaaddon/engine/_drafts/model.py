"""Drafts from a smaller model with the same vocabulary."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core import model as models
from llamaaddon._core.context import Context, Part
from llamaaddon._host.logger import logger
from llamaaddon.engine._drafts.drafter import Stream
from llamaaddon.engine._drafts.predictor import Logits, Predictor
from llamaaddon.engine._requests import Scope, Span, common_length

BATCH_SIZE = 128  # and so the most tokens of prompts that are read in a step, or the streams would stall
_ROOM_TO_DRAFT = 16


@dataclass(eq=False)
class _Seat:
    """A sequence of the draft model's context. It keeps its text for the conversation's next turn."""

    id: int
    scope: Scope | None = None
    held: list[int] = field(default_factory=list)
    state: NDArray[np.uint8] | None = None  # of a recurrent model, from before its last draft
    state_length: int = 0


class DraftModel(Predictor):
    def __init__(self, context: Context, sequences: int, target: models.Model) -> None:
        share = context.model.getModelSize() / target.getModelSize()
        super().__init__(context, target.getVocabularySize(), share)
        self._size = context.model.getVocabularySize()
        self._is_recurrent = models.memory_kind(context.model).recurrent
        self._longest = min(context.getContextSize(), context.position_limit)  # 0 once it has failed
        self._seats = [_Seat(number) for number in range(sequences)]
        self._seated: weakref.WeakKeyDictionary[Stream, _Seat] = weakref.WeakKeyDictionary()
        self._texts: weakref.WeakKeyDictionary[Stream, tuple[list[int], int]] = weakref.WeakKeyDictionary()

    def chances(self, stream: Stream, most: int) -> list[float]:
        """None for a text that it has no room for, so that the prompt may draft."""
        needed = len(stream.query.tokens) + _ROOM_TO_DRAFT
        taken = sum(len(other.query.tokens) + _ROOM_TO_DRAFT for other in self._seated)
        has_room = stream in self._seated or taken + needed <= self._context.getContextSize()
        return super().chances(stream, most if has_room and needed <= self._longest else 0)

    def _next_logits(self, drafts: Mapping[Stream, list[int]]) -> list[Logits | None]:
        context, is_first = self._context, not any(drafts.values())
        parts = {
            stream: self._catch_up(stream, drafts) if is_first else self._part(stream, draft[-1:], True)
            for stream, draft in drafts.items()
        }
        try:
            if wanted := sorted(filter(None, parts.values())):
                context.evaluate(wanted)
        except Exception as error:
            if context.disposed:
                raise
            logger.warning("the draft model failed, and is no longer used: %s", error)
            self._longest = 0
            return [None] * len(parts)
        for stream, part in parts.items():
            if part and part.rows and is_first and self._is_recurrent:
                seat = self._seated[stream]
                seat.state, seat.state_length = context.save(seat.id, True, seat.state), len(seat.held)
        return [context.last_logits(part.sequence) if part and part.rows else None for part in parts.values()]

    def _catch_up(self, stream: Stream, streams: Collection[Stream]) -> Part | None:
        """What it has not read of the stream's tokens, if there is room. Pictures are left out."""
        text, count = self._texts.get(stream, ([], 0))
        text += [item for item in stream.query.tokens[count:] if not isinstance(item, Span)]
        self._texts[stream] = text, len(stream.query.tokens)
        seat = self._seated.get(stream) or self._seat(stream, text, streams)
        self._rewind(seat, min(common_length(seat.held, text), len(text) - 1))
        needed = len(text) - len(seat.held) + _ROOM_TO_DRAFT * len(streams)
        idle = [each for each in self._seats if each not in map(self._seated.get, streams)]
        while sum(len(each.held) for each in self._seats) + needed > self._context.getContextSize():
            if not idle:  # `chances` keeps it out until there is room
                self._rewind(self._seated.pop(stream), 0)
                return None
            self._rewind(idle.pop(), 0)
        end = len(seat.held) + BATCH_SIZE // len(streams)
        return self._part(stream, text[len(seat.held) : end], end >= len(text))

    def _part(self, stream: Stream, tokens: list[int], has_logits: bool) -> Part:
        seat = self._seated[stream]
        seat.held += tokens
        known = [token if token < self._size else 0 for token in tokens]  # the padding may differ
        return Part(seat.id, len(seat.held) - len(tokens), known, int(has_logits))

    def _seat(self, stream: Stream, text: list[int], streams: Collection[Stream]) -> _Seat:
        """One that no stream of this step has: if it can be, a free one with much of the text."""
        owners, scope = {seat: owner for owner, seat in self._seated.items()}, stream.query.scope

        def reusable(seat: _Seat) -> int:
            return common_length(seat.held, text) if seat.scope == scope and not stream.must_repeat else 0

        seat = max(
            (seat for seat in self._seats if owners.get(seat) not in streams),
            key=lambda seat: (seat not in owners, 2 * reusable(seat) - len(seat.held)),
        )
        if seat in owners:
            del self._seated[owners[seat]]
        self._rewind(seat, reusable(seat))
        self._seated[stream], seat.scope = seat, scope
        return seat

    def _rewind(self, seat: _Seat, length: int) -> None:
        """To this many tokens, or fewer."""
        if length < seat.state_length:
            seat.state_length = 0
        if length < len(seat.held) and not self._context.trim(seat.id, length):
            is_loaded = (
                seat.state is not None and seat.state_length and self._context.load(seat.id, seat.state, True)
            )
            self._context.trim(seat.id, length := seat.state_length if is_loaded else 0)
        del seat.held[length:]
