"""Guessing a lone stream's next tokens, so that one step can confirm several."""

from __future__ import annotations

import math
from typing import Protocol

from llamaaddon._core.context import Context, Part
from llamaaddon._core.model import Model
from llamaaddon._core.sampler import Sampler
from llamaaddon.engine._loop.prefix_cache import common_length

LONGEST_DRAFT = 15


class Drafter(Protocol):
    cost: float  # what one more guess adds to a step, in ordinary steps

    def guess(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` tokens that may follow. Calls for one request pass the same, growing list."""


class NgramDrafter:
    """Expects the text to go on as it did when its last few tokens occurred before."""

    cost = 0.3
    _SIZE = 3

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def guess(self, tokens: list[int], count: int) -> list[int]:
        if tokens is not self._tokens:
            self._tokens, self._ends, self._indexed = tokens, {}, self._SIZE
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - self._SIZE : end])] = end
            self._indexed = end + 1
        end = self._ends.get(tuple(tokens[-self._SIZE :]), 0)
        # The longer the two places have agreed, the longer they are likely to.
        reach = count + self._SIZE
        agreed = common_length(tokens[max(end - reach, 0) : end][::-1], tokens[-reach:][::-1])
        return tokens[end : end + min(count, agreed - self._SIZE + 1)] if end else []


class ModelDrafter:
    """Expects what a smaller model with the same vocabulary finds likeliest."""

    _CATCH_UP = 64  # tokens of a prompt in one step, so that the stream does not stall

    def __init__(self, context: Context, target: Model) -> None:
        model = context.model
        self.cost = NgramDrafter.cost + min(model.getTotalSize() / target.getTotalSize(), 0.4)
        self._context = context
        self._sampler = Sampler(model)
        self._shared_size = min(model.getVocabularySize(), target.getVocabularySize())
        self._held: list[int] = []

    def guess(self, tokens: list[int], count: int) -> list[int]:
        kept = min(common_length(self._held, tokens), len(tokens) - 1)
        self._context.removeTokenCellsFromSequence(0, kept, -1)
        del self._held[kept:]
        unread = tokens[kept : kept + self._CATCH_UP]
        guesses: list[int] = []
        while len(guesses) < count and max(unread) < self._shared_size:
            [sampled] = self._context.evaluate([Part(0, len(self._held), unread, 1, self._sampler)])
            self._held += unread
            if len(self._held) < len(tokens) or isinstance(sampled, Exception) or sampled[0] < 0:
                break
            guesses += sampled
            unread = sampled
        return [token for token in guesses if token < self._shared_size]


class Speculator:
    """Drafts as far ahead as a request's recent hit rate pays for, which may be not at all."""

    _REST = 20  # steps between tries while it does not pay

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._tokens: list[int] = []
        self._hits = self._misses = 0.0
        self._rested = 0

    def draft(self, tokens: list[int], limit: int) -> list[int]:
        if tokens is not self._tokens:
            self._tokens, self._hits, self._misses = tokens, 0, 0
        rate = (self._hits + 1.5) / (self._hits + self._misses + 2)  # hopeful, while there is no evidence
        self._rested += 1
        count = int(math.log(self._drafter.cost) / math.log(rate)) or int(self._rested > self._REST)
        count = min(count, limit, LONGEST_DRAFT)
        return self._drafter.guess(tokens, count) if count > 0 else []

    def observe(self, drafted: int, accepted: int) -> None:
        self._hits = 0.8 * self._hits + accepted
        self._misses = 0.8 * self._misses + (accepted < drafted)
        if accepted < drafted:
            self._rested = 0
