"""A list of texts, each spelt only in its own tokens.

Were any spelling allowed, a model that wants to say "A rose" would pick "A", and be led on to "Animal".
"""

from __future__ import annotations

import bisect
import copy
import ctypes
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING

from llamaaddon.errors import GrammarError

if TYPE_CHECKING:
    from llamaaddon._grammars.guidance_vocabulary import Vocabulary

MAX_CHOICES = 100_000
MAX_CHARACTERS = 2_000_000


class Choices:
    """Takes the place of a `guidance.Language`."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise GrammarError(f"the choices are longer in all than the limit of {MAX_CHARACTERS} characters")
        self._texts = texts

    @property
    def after_a_space(self) -> Choices:
        spaced = copy.copy(self)
        spaced._texts = tuple(text and f" {text}" for text in self._texts)
        return spaced

    def start(self, vocabulary: Vocabulary) -> ChoiceMatcher:
        return ChoiceMatcher(vocabulary, vocabulary.spell_each(self._texts))


class ChoiceMatcher:
    """As `guidance.Matcher`. The position is the sorted spellings that begin with the tokens so far."""

    def __init__(self, vocabulary: Vocabulary, spellings: list[tuple[int, ...]]) -> None:
        self._vocabulary, self._spellings = vocabulary, spellings
        self._at = self._before = (0, 0, len(spellings))  # tokens read, the first spelling, one past the last

    def copy(self) -> ChoiceMatcher:
        return copy.copy(self)

    def fill(self, address: int, size: int) -> None:
        ctypes.memmove(address, self._vocabulary.mask_of(self._next()), min(size, self._vocabulary.mask_size))

    def allows(self, token: int) -> bool:
        depth, first, _ = self._at
        if token in self._vocabulary.ends:
            return len(self._spellings[first]) == depth
        return self._edge(token) < self._edge(token + 1)

    def accept(self, token: int) -> None:
        if not self.allows(token):
            raise GrammarError(f"the choices do not allow token {token} here")
        self._before = self._at
        if token not in self._vocabulary.ends:
            self._at = (self._at[0] + 1, self._edge(token), self._edge(token + 1))

    def undo(self) -> None:
        self._at = self._before

    def forced(self) -> list[int]:
        depth, first, end = self._at
        low, high = self._spellings[first], self._spellings[end - 1]
        shared = next((at for at in range(depth, len(low)) if low[at] != high[at]), len(low))
        return list(low[depth:shared])

    def finished(self) -> bool:
        depth, _, end = self._at
        return len(self._spellings[end - 1]) == depth

    def _edge(self, token: int) -> int:
        """The first spelling that goes on with this token or a higher one."""
        depth, first, end = self._at
        following = operator.itemgetter(slice(depth, depth + 1))
        return bisect.bisect_left(self._spellings, (token,), first, end, key=following)

    def _next(self) -> Iterator[int]:
        depth, first, end = self._at
        if len(self._spellings[first]) == depth:
            yield from self._vocabulary.ends
        previous = -1
        for spelling in self._spellings[self._edge(0) : end]:
            if spelling[depth] != previous:
                yield (previous := spelling[depth])
