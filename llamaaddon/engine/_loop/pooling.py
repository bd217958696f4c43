"""The steps of an embedder or a reranker: the texts of many calls in each batch."""

from __future__ import annotations

from collections import deque

from llamaaddon._core.context import Context
from llamaaddon.engine._loop.runner import Call, Listener, Runner
from llamaaddon.engine._loop.scheduler import Packer
from llamaaddon.engine._output.outputs import Vectors
from llamaaddon.engine._requests import Pool, Span, Text, cells_of

TEXTS_PER_BATCH = 64
_FULL_BATCH = 4096  # cells; a longer text has a batch to itself


class _Call(Call):
    output: Vectors

    def __init__(self, request: Pool, listener: Listener) -> None:
        self.output, self.listener = Vectors(request), listener
        self.unread = request.texts
        self.ready: deque[Text] = deque()


class Pooling(Runner[_Call]):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._batch_size = min(context.getBatchSize(), _FULL_BATCH)
        self._packer = Packer[_Call](self._batch_size, TEXTS_PER_BATCH)

    def call_for(self, request: Pool, arrival: int, listener: Listener) -> _Call:
        return _Call(request, listener)

    def submit(self, call: _Call) -> bool:
        """Tokenizes about a batch's worth on the caller's thread, while earlier ones are computed."""
        cells = 0
        while cells <= self._batch_size and (text := next(call.unread, None)):
            call.ready.append(text)
            cells += cells_of(text)
        call.output.prompt_size += cells
        super().submit(call)
        return cells > self._batch_size

    def _add(self, call: _Call) -> None:
        self._packer.waiting[call] = call.ready

    def _remove(self, call: _Call) -> None:
        self._packer.waiting.pop(call, None)

    def _calls(self) -> list[_Call]:
        return [*self._in_batch, *self._packer.waiting]

    def _turn(self) -> bool:
        if not (batch := self._packer.plan()):
            return False
        calls = [call for call, _ in batch]
        self._begin_batch(calls)
        for call in calls:
            call.output.has_begun = True
        try:
            inputs = [text.rows() if isinstance(text, Span) else text for _, text in batch]
            rows = self._context.pool(inputs)
        except Exception as error:
            self._fail(calls, error)
            return True
        for call, row in zip(calls, rows, strict=True):
            call.output.take(row)
            self._report(call)
        return True
