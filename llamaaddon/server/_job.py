"""The generations behind one request: starting them, and handing their pieces to a protocol's writer."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from llamaaddon.engine import Generation, ReasoningDelta, Result, TextDelta, ToolCallDelta, Usage
from llamaaddon.server._errors import Json, Refusal
from llamaaddon.server._service import Model

Delta: TypeAlias = TextDelta | ReasoningDelta | ToolCallDelta

_DELTAS = (TextDelta, ReasoningDelta, ToolCallDelta)
_MOST_AT_ONCE = 256  # deltas, so that catching up with a slow reader holds up nobody
_SILENCE = 15  # seconds, after which proxies and clients get a sign of life


class Writer(Protocol):
    """One protocol's form of an answer: `whole`, or as a stream with the other four."""

    def whole(self, deltas: list[Delta], results: list[Result], usage: Usage) -> Json: ...
    def opening(self) -> bytes: ...
    def piece(self, delta: Delta) -> bytes: ...
    def closing(self, results: list[Result], usage: Usage) -> bytes: ...
    def failure(self, refusal: Refusal) -> bytes: ...


class Job:
    """Each generation has `n` candidates, which are numbered on through all of them."""

    def __init__(
        self, model: Model, generations: Sequence[Generation], writer: Writer, streams: bool, n: int = 1
    ) -> None:
        self.writer, self.streams = writer, streams
        self._model, self._generations, self._n = model, generations, n
        self._readers = [generation.events() for generation in generations]  # dropping one would cancel
        self._started: float | None = time.monotonic()  # until the first token
        self._deltas: list[Delta] = []
        self._pumps: list[asyncio.Task[None]] = []

    async def accepted(self) -> None:
        for generation in self._generations:
            await generation.accepted()

    async def aclose(self) -> None:
        for pump in self._pumps:
            # Only the first failure has been reported. asyncio would log the others.
            if not pump.cancel() and not pump.cancelled() and (error := pump.exception()):
                error.__traceback__ = None  # as in `refusal_for`
        for generation in self._generations:
            await generation.aclose()

    async def whole(self) -> Json:
        for number, generation in enumerate(self._generations):
            async for delta in self._read(number):
                self._deltas.append(delta)
                if len(self._deltas) == 1:  # the rest can be read at the end, without waking for each
                    await generation
            await generation
        if self._deltas and self._deltas[0].logprobs is not None:  # these take a while to spell out
            return await asyncio.to_thread(self._whole)
        return self._whole()

    def _whole(self) -> Json:
        return self.writer.whole(_joined(self._deltas), *self._outcome())

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Whatever is ready together is one piece of text, and one write."""
        loop, deltas, piece = asyncio.get_running_loop(), self._deltas, self.writer.piece
        news = asyncio.Event()
        for number in range(len(self._generations)):
            self._pumps.append(pump := loop.create_task(self._pump(number, news.set)))
            pump.add_done_callback(lambda _: news.set())
        heart = loop.create_task(_beat(news.set))
        try:
            yield self.writer.opening()
            while True:
                await news.wait()
                news.clear()
                ended = [pump for pump in self._pumps if pump.done()]
                if not deltas and len(ended) < len(self._pumps):
                    yield b":\n\n"
                while deltas:
                    ready = deltas[:_MOST_AT_ONCE]
                    del deltas[:_MOST_AT_ONCE]
                    yield b"".join(map(piece, _joined(ready)))
                    if len(ready) == _MOST_AT_ONCE:
                        await asyncio.sleep(0)
                for pump in ended:
                    pump.result()
                if len(ended) == len(self._pumps):
                    break
        finally:
            heart.cancel()
        yield self.writer.closing(*self._outcome())

    async def _pump(self, number: int, announce: Callable[[], None]) -> None:
        """It does not pause while events are ready, so the writer finds them all when it wakes."""
        async for delta in self._read(number):
            self._deltas.append(delta)
            announce()

    async def _read(self, number: int) -> AsyncIterator[Delta]:
        async for event in self._readers[number]:
            if isinstance(event, _DELTAS):
                if self._started is not None:
                    self._model.first_tokens.add(time.monotonic() - self._started)
                    self._started = None
                shift = number * self._n
                yield dataclasses.replace(event, candidate=event.candidate + shift) if shift else event

    def _outcome(self) -> tuple[list[Result], Usage]:
        results = [generation.result for generation in self._generations]
        counts = zip(*(vars(result.usage).values() for result in results), strict=True)
        return [each for result in results for each in result.candidates], Usage(*map(sum, counts))


async def _beat(announce: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(_SILENCE)
        announce()


def _joined(deltas: list[Delta]) -> list[Delta]:
    """Neighbours that continue the same text of the same candidate become one."""
    if len(deltas) < 2:
        return deltas
    in_order = sorted(deltas, key=lambda delta: delta.candidate)
    runs = itertools.groupby(in_order, lambda each: (each.candidate, type(each), getattr(each, "index", 0)))
    return [_one(list(run)) for _, run in runs]


def _one(run: list[Any]) -> Delta:
    first: Delta = run[0]
    rest = (
        _chained(delta.tokens for delta in run),
        first.candidate,
        None if first.logprobs is None else _chained(delta.logprobs for delta in run),
        None if first.top_logprobs is None else _chained(delta.top_logprobs for delta in run),
    )
    if isinstance(first, ToolCallDelta):
        return ToolCallDelta(first.index, first.id, first.name, "".join(d.arguments for d in run), *rest)
    return type(first)("".join(delta.text for delta in run), *rest)


def _chained(lists: Iterable[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))
