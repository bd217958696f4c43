"""Tokenizes a prompt in which it is known which spellings are markers and which are text."""

from __future__ import annotations

import functools
import itertools
import re
import string
from collections.abc import Sequence

from llamaaddon._chat.markers import any_of
from llamaaddon._core.model import Model, tokens_with
from llamaaddon._core.tokenizer import spaces_only_the_start
from llamaaddon._host.cancellation import stop_if_cancelled

_UNKNOWN, _CONTROL, _USER_DEFINED, _STRIPS_LEFT, _STRIPS_RIGHT = 1, 8, 16, 128, 256  # token attributes


class Tokenizer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.controls, self.user_defined = (
            {
                spelling: token
                for token in tokens_with(model, kind)
                if (spelling := model.getTokenString(token))
            }
            for kind in (_CONTROL | _UNKNOWN, _USER_DEFINED)
        )
        self._spaces_only_the_start = spaces_only_the_start(model)
        self._markers = self.user_defined | self.controls
        self._spellings = {token: spelling for spelling, token in self.controls.items()}

    def tokenize(
        self, parts: Sequence[str], user_defined: Sequence[str], known: dict[str, list[int]]
    ) -> tuple[list[int], list[int]]:
        """The fields of `Rendered`. `parts` are text, a marker, text and so on.

        `known` remembers the tokens of the texts. An image's tag becomes the complement of its index.
        """
        markers = [self._markers[each] if each in self._markers else ~int(each[-4:]) for each in parts[1::2]]
        attributes = [0, *(self._model.getTokenAttributes(each) if each >= 0 else 0 for each in markers), 0]
        tokens: list[int] = []
        boundaries = []
        for index, text in enumerate(parts[::2]):
            if attributes[index] & _STRIPS_RIGHT:
                text = text.lstrip(string.whitespace)
            if attributes[index + 1] & _STRIPS_LEFT:
                text = text.rstrip(string.whitespace)
            goes_on = index > 0 and self._spaces_only_the_start
            if (key := f"{goes_on:d}{text}") not in known:
                known[key] = self._plain(text, tuple(user_defined), goes_on)
            if text and not text.isspace():
                boundaries.append(len(tokens))
            tokens += known[key]
            tokens += markers[index : index + 1]
        return tokens, boundaries

    def as_text(self, text: str) -> list[int]:
        """With no control token, whatever it spells."""
        return self.tokenize([text], (), {})[0]

    def _plain(self, text: str, avoided: tuple[str, ...], goes_on: bool) -> list[int]:
        """llama.cpp finds a user-defined token in any text, so the text is cut inside each spelling."""
        cuts = [found.start() + 1 for found in _starts(avoided).finditer(text)] if avoided else []
        tokens: list[int] = []
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            stop_if_cancelled()
            tokens += self._going_on(text[start:end]) if start or goes_on else self._tokens(text[:end])
        # Its merges can also arrive at a control token.
        merged = {self._spellings[token] for token in self._spellings.keys() & tokens} - set(avoided)
        return self._plain(text, (*avoided, *sorted(merged)), goes_on) if merged else tokens

    def _tokens(self, text: str) -> list[int]:
        tokens: list[int] = self._model.tokenize(text, False).tolist()
        return tokens

    def _going_on(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        if head := self._spaced_line_break:
            whole = self._tokens("\n" + text)
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self._tokens(text)

    @functools.cached_property
    def _spaced_line_break(self) -> list[int]:
        tokens = self._tokens("\n")
        return tokens if tokens and self._model.getTokenBytes(tokens[0]).startswith(b" ") else []


@functools.lru_cache(maxsize=32)
def _starts(spellings: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"(?={any_of(spellings)})")
