"""Where drafts of a stream's next tokens come from, and how often they have been accepted."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import cast

from llamaaddon._core.context import Context, Part, Sampler
from llamaaddon._core.model import Model
from llamaaddon.engine._requests import Item, Span, common_length


class _Acceptance:
    """Of recent drafted tokens. Until there have been a few, it stays near what was expected."""

    def __init__(self, expected: float) -> None:
        self.value = self._expected = expected
        self._hits = self._tries = 0.0

    def note(self, hits: int, tries: int = 1) -> None:
        self._hits, self._tries = 0.96 * self._hits + hits, 0.96 * self._tries + tries
        self.value = (self._hits + 3 * self._expected) / (self._tries + 3)


class Drafter(ABC):
    """Follows one stream, whose list of tokens grows between calls."""

    def __init__(self, tokens: list[Item]) -> None:
        self._tokens = tokens
        self._drafted: list[int] = []  # at the tokens from `_length` on
        self._rates: Sequence[_Acceptance] = ()  # of each of those
        self._length = len(tokens)
        self.patience = 0  # steps for which it still gets a look at each, since a draft was worth a try

    def chances(self, most: int) -> list[float]:
        """For each token that it could draft now, the chance that it and all before it are right."""
        for token, drafted, rate in zip(
            self._tokens[self._length :], self._drafted, self._rates, strict=False
        ):
            rate.note(token == drafted)
            if token != drafted:
                break
        self._look(most)
        self._length, chance = len(self._tokens), 1.0
        return [chance := chance * rate.value for rate in self._rates]

    def propose(self, count: int) -> list[int]:
        return self._drafted[:count]

    @abstractmethod
    def _look(self, most: int) -> None:
        """Set `_rates` and `_drafted` for the tokens as they are now."""


class PromptLookup(Drafter):
    """Expects the text to go on as it did after the longest earlier occurrence of its end.

    Looking is free, so it learns its hit rates also from the drafts that were not worth a try.
    """

    # The hit rate to expect, for each length of the occurrence. Equal neighbours learn together.
    _EXPECTED = (0.15, 0.35, 0.5, 0.7, 0.7, 0.8, 0.8, 0.8, 0.8, 0.92)

    def __init__(self, tokens: list[Item]) -> None:
        super().__init__(tokens)
        self._text = ""  # a character for each token, so that `rfind` does the searching
        rates = {expected: _Acceptance(expected) for expected in self._EXPECTED}
        self._by_length = [rates[expected] for expected in self._EXPECTED]

    def _look(self, most: int) -> None:
        tokens, longest = self._tokens, len(self._by_length)
        self._text += "".join([chr(hash(item) % sys.maxunicode) for item in tokens[len(self._text) :]])
        text, length, end = self._text, 0, len(tokens) - 1
        while length < min(longest, end) and (found := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = found + length
        following = tokens[end : end + most] if length else []
        repeated = (following * most)[:most]  # a text that has caught up with itself is going round
        self._drafted = cast("list[int]", list(takewhile(int.__instancecheck__, repeated)))
        rates = self._by_length[length - 1 :] + self._by_length[-1:] * most
        self._rates = rates[: len(self._drafted)]


class DraftModel:
    """A smaller model with the same vocabulary. It has room for one text."""

    _CATCH_UP = 64  # tokens of a prompt in one step, so that the stream does not stall

    def __init__(self, context: Context, target: Model) -> None:
        self._context = context
        self._sampler = Sampler(context.model)
        self._shared_size = min(context.model.getVocabularySize(), target.getVocabularySize())
        self._held: list[int] = []

    def likeliest(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` tokens that follow; none until it has read all that there are."""
        kept = min(common_length(self._held, tokens), len(tokens) - 1)
        self._context.removeTokenCellsFromSequence(0, kept, -1)
        del self._held[kept:]
        unread = tokens[kept : kept + self._CATCH_UP]
        draft: list[int] = []
        while len(draft) < count and max(unread) < self._shared_size:
            [sampled] = self._context.evaluate([Part(0, len(self._held), unread, 1, self._sampler)])
            self._held += unread
            if len(self._held) < len(tokens) or isinstance(sampled, Exception) or sampled[0] < 0:
                break
            draft += sampled
            unread = sampled
        return list(takewhile(self._shared_size.__gt__, draft))


class ModelDrafter(Drafter):
    """Expects what a draft model finds likeliest. That takes time, so it drafts only when asked to."""

    def __init__(self, tokens: list[Item], model: DraftModel) -> None:
        super().__init__(tokens)
        self._model, self._rate = model, _Acceptance(0.75)
        self._is_text = Span not in map(type, tokens)

    def _look(self, most: int) -> None:
        if not self._drafted:
            self._rate.note(0, 0)  # old misses fade, so that it gets another try
        self._drafted, self._rates = [], [self._rate] * most * self._is_text

    def propose(self, count: int) -> list[int]:
        self._drafted = self._model.likeliest(cast("list[int]", self._tokens), count)
        return self._drafted
