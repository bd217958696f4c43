"""Embedding and reranking: many texts packed into each batch, and one pooled output read for each."""

from __future__ import annotations

import asyncio
import functools
import re
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaaddon.binding.context import AddonContext
from llamaaddon.errors import ContextFullError

if TYPE_CHECKING:
    from llamaaddon.models.segments import SegmentEmbeddings

TEXTS_PER_BATCH = 64
_MOST_BATCHES_AT_ONCE = 32  # what is still tokenized after a cancel
_WORDPIECE = 3


class _Input(NamedTuple):
    tokens: list[int]
    second_segment: int  # the index at which a document starts


class Encoder:
    def __init__(self, context: AddonContext, limit: int, segments: SegmentEmbeddings | None) -> None:
        self._context = context
        self._model = model = context._model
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

    async def embed(self, texts: list[str], truncate: bool) -> NDArray[np.float32]:
        vectors = await self._encode(self._open, texts, self._close, truncate, "text")
        vectors = vectors.reshape(len(texts), self._model.getEmbeddingVectorSize())
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    async def rank(self, query: str, documents: list[str], truncate: bool) -> NDArray[np.float32]:
        head, tail = await asyncio.to_thread(self._around_document, query)
        scores = await self._encode(head, documents, tail, truncate, "the query with document")
        return scores[:, 0] if documents else scores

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

    async def _encode(
        self, head: list[int], texts: list[str], tail: list[int], truncate: bool, name: str
    ) -> NDArray[np.float32]:
        def frame(number: int, text: str) -> _Input:
            body, room = self._tokenize(text), self._limit - len(head) - len(tail)
            if len(body) > room and not (truncate and room > 0):
                raise ContextFullError(
                    f"{name} {number} has {len(head) + len(body) + len(tail)} tokens, and the limit is "
                    f"{self._limit}" + ("" if truncate else "; pass truncate=True to cut it")
                )
            if not (head or body or tail):
                raise ValueError(f"{name} {number} is empty")
            return _Input([*head, *body[:room], *tail], len(head))

        ready: asyncio.Queue[list[_Input] | None] = asyncio.Queue()
        tokenizing = asyncio.ensure_future(_read_ahead(self._batches(map(frame, count(), texts)), ready))
        outputs: list[NDArray[np.float32]] = []
        try:
            # One at a time, so that other callers get their turn. A refused text need not wait for its own.
            while (batch := await ready.get()) and not (tokenizing.done() and tokenizing.exception()):
                outputs += await self._context._run(functools.partial(self._evaluate, batch))
            await tokenizing
        finally:
            if not tokenizing.cancel() and not tokenizing.cancelled():
                tokenizing.exception()  # so that asyncio does not log one that came second
        return np.array(outputs, np.float32)

    def _batches(self, inputs: Iterable[_Input]) -> Iterator[list[_Input]]:
        batch: list[_Input] = []
        room = size = self._context.getBatchSize()
        for item in inputs:
            if len(item.tokens) > room or len(batch) == TEXTS_PER_BATCH:
                yield batch
                batch, room = [], size
            batch.append(item)
            room -= len(item.tokens)
        if batch:
            yield batch

    def _evaluate(self, batch: list[_Input]) -> list[NDArray[np.float32]]:
        context = self._context
        context.initBatch(sum(len(item.tokens) for item in batch))
        for sequence, (tokens, split) in enumerate(batch):
            if self._segments is None:
                context.addToBatch(sequence, 0, tokens, ())
            else:
                rows = self._segments.rows(tokens[:split], 0), self._segments.rows(tokens[split:], 1)
                context.addEmbeddingsToBatch(sequence, 0, np.concatenate(rows), ())
        version = context._decode()
        try:
            return [context.getSequenceEmbedding(sequence) for sequence in range(len(batch))]
        finally:
            context._undo_decode(version)  # a causal embedder would remember the texts


async def _read_ahead(batches: Iterator[list[_Input]], ready: asyncio.Queue[list[_Input] | None]) -> None:
    """Tokenize on another thread while the first batches are computed. None marks the end."""
    try:
        wanted = 2
        while some := await asyncio.to_thread(list, islice(batches, wanted)):
            for batch in some:
                ready.put_nowait(batch)
            if len(some) < wanted:
                break
            wanted = min(2 * wanted, _MOST_BATCHES_AT_ONCE)
    finally:
        ready.put_nowait(None)


def _present(token: int) -> list[int]:
    return [token] if token >= 0 else []
