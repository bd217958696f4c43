"""The generations behind one request: starting them, and handing their pieces to a protocol's writer."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from llamaaddon.engine import Event, ReasoningDelta, Result, TextDelta, ToolCallDelta, Usage
from llamaaddon.errors import GrammarError
from llamaaddon.server._errors import Json, Refusal
from llamaaddon.server._service import Call

Delta: TypeAlias = TextDelta | ReasoningDelta | ToolCallDelta

_DELTAS = (TextDelta, ReasoningDelta, ToolCallDelta)
_MOST_AT_ONCE = 256  # deltas, so that catching up with a slow reader holds up nobody
_SILENCE = 15  # seconds, after which proxies and clients get a sign of life


class Answer(Protocol):
    """What a `Job` uses of a `Generation`."""

    @property
    def usage(self) -> Usage: ...
    @property
    def result(self) -> Result: ...
    def events(self) -> AsyncIterator[Event]: ...
    async def accepted(self) -> None: ...
    async def aclose(self) -> None: ...
    def __await__(self) -> Generator[Any, None, object]: ...


class Outcome(NamedTuple):
    results: list[Result]
    usage: Usage
    prompt_seconds: float  # until the first token
    answer_seconds: float  # from then on


class Writer(ABC):
    """One protocol's form of an answer: `whole`, or with the other methods if it `streams`."""

    streams: bool
    late_errors: tuple[type[Exception], ...] = ()  # refusals that its clients expect inside the stream

    @abstractmethod
    def whole(self, deltas: list[Delta], outcome: Outcome) -> Json: ...
    @abstractmethod
    def opening(self, usage: Usage) -> bytes: ...
    @abstractmethod
    def piece(self, delta: Delta) -> bytes: ...
    @abstractmethod
    def sign_of_life(self) -> bytes: ...
    @abstractmethod
    def closing(self, outcome: Outcome) -> bytes: ...
    @abstractmethod
    def failure(self, refusal: Refusal) -> bytes: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def total(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*(vars(usage).values() for usage in usages), strict=True)))


class Job:
    """Each answer has `n` candidates, which are numbered on through all of them."""

    def __init__(self, call: Call, answers: Sequence[Answer], writer: Writer, n: int = 1) -> None:
        self.writer, self._call, self._answers, self._n = writer, call, answers, n
        self._readers = [answer.events() for answer in answers]  # dropping one would cancel
        self._first_token: float | None = None
        self._deltas: list[Delta] = []
        self._pumps: list[asyncio.Task[None]] = []

    async def accepted(self) -> None:
        """One after another, so that the first compiles a constraint for all."""
        for answer in self._answers:
            try:
                await answer.accepted()
            except self.writer.late_errors:
                if not self.writer.streams:
                    raise

    async def aclose(self) -> None:
        for pump in self._pumps:
            # Only the first failure has been reported. asyncio would log the others.
            if not pump.cancel() and not pump.cancelled() and (error := pump.exception()):
                error.__traceback__ = None  # as in `refusal_for`
        for answer in self._answers:
            await answer.aclose()

    async def whole(self) -> Json:
        for number, answer in enumerate(self._answers):
            async for event in self._readers[number]:
                if self._take(event, number) and len(self._deltas) == 1:
                    await answer  # the rest can be read at the end, without waking for each
            await answer
        outcome = self._outcome()
        if self._deltas and self._deltas[0].logprobs is not None:  # these take a while to spell out
            return await asyncio.to_thread(self._whole, outcome)
        return self._whole(outcome)

    def _whole(self, outcome: Outcome) -> Json:
        return self.writer.whole(_joined(self._deltas), outcome)

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Whatever is ready together is one piece of text, and one write."""
        loop, deltas, piece = asyncio.get_running_loop(), self._deltas, self.writer.piece
        news, beat = asyncio.Event(), asyncio.Event()
        yield self.writer.opening(total(answer.usage for answer in self._answers))
        for number in range(len(self._answers)):
            self._pumps.append(pump := loop.create_task(self._pump(number, news.set)))
            pump.add_done_callback(lambda _: news.set())
        heart = loop.create_task(_beat(beat, news))
        try:
            while True:
                await news.wait()
                news.clear()
                ended = [pump for pump in self._pumps if pump.done()]
                if beat.is_set():
                    beat.clear()
                    yield self.writer.sign_of_life()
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
        yield self.writer.closing(self._outcome())

    async def _pump(self, number: int, announce: Callable[[], None]) -> None:
        """It does not pause while events are ready, so the writer finds them all when it wakes."""
        async for event in self._readers[number]:
            if self._take(event, number):
                announce()

    def _take(self, event: Event, number: int) -> bool:
        if not isinstance(event, _DELTAS):
            return False
        if self._first_token is None:
            self._first_token = time.monotonic()
            self._call.note_first_token()
        if shift := number * self._n:
            event = dataclasses.replace(event, candidate=event.candidate + shift)
        self._deltas.append(event)
        return True

    def _outcome(self) -> Outcome:
        results, now = [answer.result for answer in self._answers], time.monotonic()
        first = self._first_token or now
        candidates = [each for result in results for each in result.candidates]
        if violations := [each.violation for each in candidates if each.violation]:
            error = GrammarError(violations[0])
            vars(error)["argument"] = "schema"
            raise error
        return Outcome(
            candidates, total(each.usage for each in results), first - self._call.ready, now - first
        )


async def _beat(*events: asyncio.Event) -> None:
    while True:
        await asyncio.sleep(_SILENCE)
        for event in events:
            event.set()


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
