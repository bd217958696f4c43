"""Keeps a schema's enums to their own tokens, as `choices.py` does for choices and for the same reason."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterator

from llamaaddon._grammars.guidance_vocabulary import Vocabulary
from llamaaddon.errors import GrammarError

_REMEMBERED = 1024


class Words:
    """Every fixed string of a schema, as it is written between quotes, over one vocabulary."""

    def __init__(self, words: list[bytes], vocabulary: Vocabulary) -> None:
        self._words, self._vocabulary = words, vocabulary
        self._known: dict[tuple[bytes, int], list[int]] = {}

    def begin_with(self, text: bytes) -> bool:
        index = bisect.bisect_left(self._words, text)
        return index < len(self._words) and self._words[index].startswith(text)

    def strays(self, written: bytes, mask: bytes) -> list[int]:
        """The allowed tokens that lead only to misspelt words. `written` is the text since the last quote."""
        key = written, hash(mask)
        if (strays := self._known.get(key)) is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            strays = self._known[key] = self._find(written, mask)
        return strays

    def _find(self, written: bytes, mask: bytes) -> list[int]:
        inside = {}
        for token in _tokens(mask):
            text, quote, _ = (written + self._vocabulary.pieces[token]).partition(b'"')
            first = next(self._after(text), None)
            if token in self._vocabulary.ends or first is None or (quote and first != text):
                return []  # more than a fixed string can stand here
            if not quote:
                inside[token] = text
        strays = []
        for token, text in inside.items():
            own = (self._first_token(word[len(written) :]) for word in self._after(text))
            if token not in (firsts := set(own)) and not firsts.isdisjoint(inside):
                strays.append(token)
        return strays if len(strays) < len(inside) else []

    def _after(self, text: bytes) -> Iterator[bytes]:
        words = map(self._words.__getitem__, range(bisect.bisect_left(self._words, text), len(self._words)))
        return itertools.takewhile(lambda word: word.startswith(text), words)

    def _first_token(self, text: bytes) -> int | None:
        with contextlib.suppress(GrammarError):
            return self._vocabulary.spell(text)[0]
        return None


def _tokens(mask: bytes) -> Iterator[int]:
    for index in itertools.compress(range(len(mask)), mask):
        yield from (8 * index + bit for bit in range(8) if mask[index] >> bit & 1)
