"""The event loop's side of a request: awaiting it, streaming it, and cancelling it when nobody listens."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Coroutine, Generator
from concurrent.futures import Executor
from functools import cached_property
from types import MethodType
from typing import Any, Generic, TypeVar

from llamaaddon.binding.worker import resolve
from llamaaddon.engine._ticket import QUEUED, Ticket
from llamaaddon.engine.results import Event, Result, TextDelta, Usage
from llamaaddon.errors import DisposedError

R = TypeVar("R")


def _wake(loop: asyncio.AbstractEventLoop, futures: list[asyncio.Future[None]]) -> None:
    try:  # noqa: SIM105 (this runs for each token)
        loop.call_soon_threadsafe(resolve, *futures)
    except RuntimeError:  # the loop has closed
        pass


class _Pending(Generic[R]):
    """A ticket that is submitted when it is first waited for. `threads` prepare it."""

    def __init__(self, ticket: Ticket[R], threads: Executor) -> None:
        self.ticket, self._threads = ticket, threads
        self.is_attended = False  # someone awaits it or reads it

    async def result(self) -> R:
        await self.wait(None)
        return self.ticket.result()

    async def wait(self, index: int | None) -> None:
        """Until the request has ended, or has an event with this index. Leaving early cancels it."""
        ticket = self.ticket
        try:
            if ticket.arrive():
                # Requests that start together are all expected before the first is ready.
                await asyncio.sleep(0)
                self._prepare_on_a_thread()
            while not ticket.has(index):
                future = (loop := asyncio.get_running_loop()).create_future()
                if ticket.watch(index, (MethodType(_wake, loop), future)):
                    await future
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
            ticket.cancel()
            raise

    def _prepare_on_a_thread(self) -> None:
        """A part at a time, so that other requests get their turn."""

        def prepare() -> None:
            if self.ticket.submit():
                self._prepare_on_a_thread()

        try:
            self._threads.submit(contextvars.copy_context().run, prepare)
        except RuntimeError:  # the threads have been shut down
            self.ticket.fail(DisposedError("the Engine has been closed, or the interpreter is ending"))


class _Reader(AsyncIterator[Any]):
    """The iterator of one `async for`. `break` drops it, which cancels the request there and then."""

    def __init__(self, pending: _Pending[Result], only_text: bool) -> None:
        self._pending, self._only_text, self._next = pending, only_text, 0
        if only_text:
            pending.ticket.refuse_unless_it_streams()
        pending.is_attended = True

    async def __anext__(self) -> Any:
        while True:
            await self._pending.wait(self._next)
            if (event := self._pending.ticket.event(self._next)) is None:
                raise StopAsyncIteration
            self._next += 1
            if not self._only_text:
                return event
            if isinstance(event, TextDelta) and event.text and event.candidate == 0:
                return event.text

    async def aclose(self) -> None:
        self._pending.ticket.cancel()

    def __del__(self) -> None:
        if self._pending.ticket.arrival is not None:
            self._pending.ticket.cancel()


class _Guard:
    """Cancels a request that nobody attends to, when whoever holds this is dropped."""

    def __init__(self, pending: _Pending[Result]) -> None:
        self._pending = pending

    def __del__(self) -> None:
        if not self._pending.is_attended:
            self._pending.ticket.cancel()


class Request(Coroutine[Any, Any, R]):
    """Await it for the result, or hand it to `asyncio.create_task`. The work starts then."""

    def __init__(self, ticket: _Pending[R]) -> None:
        self._pending = ticket

    @property
    def usage(self) -> Usage:
        """The tokens so far, also after a cancel or a failure. All are 0 until the prompt is prepared."""
        return self._pending.ticket.usage

    async def aclose(self) -> None:
        """Cancel the request, if it has not ended."""
        self._pending.ticket.cancel()

    def __await__(self) -> Generator[Any, None, R]:
        self._pending.is_attended = True
        return self._pending.result().__await__()

    @cached_property
    def _coroutine(self) -> Coroutine[Any, Any, R]:
        return self._pending.result()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()


class Generation(Request[Result]):
    """Await it for the `Result`, or iterate over it for the text as it comes. Either starts the work.

    Cancelling the task, a timeout, `break` and `aclose()` all stop the request and free its sequence.
    """

    _guard: _Guard | None = None

    @property
    def result(self) -> Result:
        """The result, once the stream has ended."""
        return self._pending.ticket.result_of_stream()

    async def accepted(self) -> None:
        """Start the work, and wait only until it is queued. Raises what is wrong with the request, so a
        server can still choose its status. Dropping the `Generation` unread then cancels it."""
        self._guard = self._guard or _Guard(self._pending)
        await self._pending.wait(QUEUED)
        self._pending.ticket.raise_if_refused()

    def events(self) -> AsyncIterator[Event]:
        """Every event from the first on: `PromptProgress`, then the deltas. More kinds may be added."""
        return _Reader(self._pending, only_text=False)

    def __aiter__(self) -> AsyncIterator[str]:
        return vars(self).pop("_pieces", None) or _Reader(self._pending, only_text=True)

    def __anext__(self) -> Awaitable[str]:
        return self._pieces.__anext__()

    @cached_property
    def _pieces(self) -> AsyncIterator[str]:
        return _Reader(self._pending, only_text=True)
