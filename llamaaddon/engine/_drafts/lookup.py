"""Drafts from the text so far, and from the caller's other conversations."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

from llamaaddon.engine._cache.index import Query
from llamaaddon.engine._drafts.drafter import Acceptance, Bar, Drafter, Stream, outcomes
from llamaaddon.engine._requests import Item, Span

_BREAK = chr(sys.maxunicode)  # a picture, or the end of a conversation
# The hit rate to expect, for each length of the occurrence. Equal neighbours learn together.
_EXPECTED = (0.15, 0.35, 0.5, 0.7, 0.7, 0.8, 0.8, 0.8, 0.8, 0.92)


class Lookup(Drafter):
    """Expects a text to go on as it did after the longest earlier occurrence of its end.

    Looking is free, so it learns its hit rates also from the drafts that were not worth a try.
    """

    def __init__(self, others: Callable[[Query], Iterable[Sequence[Item]]] = lambda _: ()) -> None:
        self._others = others
        self._texts: WeakKeyDictionary[Stream, _Text] = WeakKeyDictionary()

    def chances(self, stream: Stream, most: int) -> list[float]:
        if (text := self._texts.get(stream)) is None:
            text = self._texts[stream] = _Text(() if stream.must_repeat else self._others(stream.query))
        text.catch_up(stream.query.tokens)
        text.look(most)
        return list(accumulate([rate.value for rate in text.rates], mul))

    def propose(self, limits: Mapping[Stream, int], bar: Bar | None) -> dict[Stream, list[int]]:
        return {stream: self._texts[stream].drafted[:limit] for stream, limit in limits.items()}


class _Text:
    def __init__(self, others: Iterable[Sequence[Item]]) -> None:
        self._letters = "".join(_spelled(other) + _BREAK for other in others)
        self._length = 0  # of the stream's own tokens, which come last
        rates = {expected: Acceptance(expected) for expected in _EXPECTED}
        self._by_length = [rates[expected] for expected in _EXPECTED]
        self.drafted: list[int] = []
        self.rates: list[Acceptance] = []  # of each of those

    def catch_up(self, tokens: list[Item]) -> None:
        written, self._length = tokens[self._length :], len(tokens)
        for is_hit, rate in zip(outcomes(self.drafted, written), self.rates, strict=False):
            rate.note(is_hit)
        self._letters += _spelled(written)

    def look(self, most: int) -> None:
        text, length, end = self._letters, 0, len(self._letters) - 1
        while length < min(len(_EXPECTED), end) and (found := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = found + length
        following = text[end : end + most] if length else ""
        repeated = (following * most)[:most]  # a text that has caught up with itself is going round
        self.drafted = list(map(ord, repeated.partition(_BREAK)[0]))
        self.rates = (self._by_length[length - 1 :] + self._by_length[-1:] * most)[: len(self.drafted)]


def _spelled(items: Sequence[Item]) -> str:
    """A character for each token, so that `rfind` does the searching."""
    return "".join([_BREAK if isinstance(item, Span) else chr(item) for item in items])
