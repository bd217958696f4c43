"""Turns a call of `embed` or `rank` into a request."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core.model import Model
from llamaaddon.engine._input.options import strings
from llamaaddon.engine._input.requests import Pool, Preparation, Span, Text
from llamaaddon.errors import ContextFullError

if TYPE_CHECKING:
    from llamaaddon.models.segments import SegmentEmbeddings

_WORDPIECE = 3


class Pooled:
    def __init__(self, model: Model, limit: int, segments: SegmentEmbeddings | None) -> None:
        self._model = model
        self._limit = limit
        self._segments = segments
        self._pair_template = model.getMetadata().get("tokenizer.chat_template.rerank")
        if model.getVocabularyType() == _WORDPIECE:
            self._open, self._close = _present(model.tokenBos()), _present(model.sepToken())
            self._between = self._close
        else:
            self._open = _present(model.tokenBos()) if model.shouldPrependBosToken() else []
            self._close = _present(model.tokenEos()) if model.shouldAppendEosToken() else []
            self._between = self._close + _present(model.sepToken())

    def embed(self, given: str | Iterable[str], truncate: bool) -> Preparation[NDArray[np.float32]]:
        texts, width = strings(given, "each text"), self._model.getEmbeddingVectorSize()
        return Preparation(lambda: self._pool(self._open, self._close, texts, truncate, "text", width), True)

    def rank(self, query: str, given: Iterable[str], truncate: bool) -> Preparation[NDArray[np.float32]]:
        if not isinstance(query, str):
            raise TypeError(f"query must be a str, not {type(query).__name__}")
        texts, name = strings(given, "each document"), "the query with document"
        return Preparation(
            lambda: self._pool(*self._around_document(query), texts, truncate, name, None), True
        )

    def _around_document(self, query: str) -> tuple[list[int], list[int]]:
        if self._pair_template is None:
            return [*self._open, *self._tokenize(query), *self._between], self._close
        sides: tuple[list[int], list[int]] = [], []
        for tokens, side in zip(sides, self._pair_template.split("{document}", 1), strict=False):
            for part in re.split(r"(\{query\})", side):
                tokens += self._tokenize(query) if part == "{query}" else self._tokenize(part, True)
        return sides

    def _tokenize(self, text: str, special: bool = False) -> list[int]:
        tokens: list[int] = self._model.tokenize(text, special).tolist()
        return tokens

    def _pool(
        self, head: list[int], tail: list[int], texts: list[str], truncate: bool, name: str, width: int | None
    ) -> Pool:
        def frame(number: int, text: str) -> Text:
            body, room = self._tokenize(text), self._limit - len(head) - len(tail)
            if len(body) > room and not (truncate and room > 0):
                raise ContextFullError(
                    f"{name} {number} has {len(head) + len(body) + len(tail)} tokens, and the limit is "
                    f"{self._limit}" + ("" if truncate else "; pass truncate=True to cut it")
                )
            if not (head or body or tail):
                raise ValueError(f"{name} {number} is empty")
            return self._pair(head, body[:room] + tail)

        return Pool(map(frame, itertools.count(), texts), len(texts), width)

    def _pair(self, first: list[int], second: list[int]) -> Text:
        if (segments := self._segments) is None:
            return first + second
        key, size = (tuple(first), tuple(second)), len(first) + len(second)
        return Span(key, size, size, lambda: np.concatenate([*map(segments.rows, key, (0, 1))]))


def _present(token: int) -> list[int]:
    return [token] if token >= 0 else []
