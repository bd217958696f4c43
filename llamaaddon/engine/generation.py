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
from llamaaddon.engine._ticket import Ticket
from llamaaddon.engine.results import Event, Result, TextDelta
from llamaaddon.errors import DisposedError

R = TypeVar("R")


def _wake(loop: asyncio.AbstractEventLoop, futures: list[asyncio.Future[None]]) -> None:
    try:  # noqa: SIM105 (this runs for each token)
        loop.call_soon_threadsafe(resolve, *futures)
    except RuntimeError:  # the loop has closed
        pass


class _Pending(Generic[R]):
    """A ticket that is submitted when it is first waited for. `threads` prepare it, if that is slow."""

    def __init__(self, ticket: Ticket[R], threads: Executor) -> None:
        self.ticket, self._threads = ticket, threads

    async def result(self) -> R:
        await self.wait(None)
        return self.ticket.result()

    async def wait(self, index: int | None) -> None:
        """Until the request has ended, or has an event with this index. Leaving early cancels it."""
        ticket = self.ticket
        try:
            if ticket.arrive():
                await self._submit()
            while not ticket.has(index):
                future = (loop := asyncio.get_running_loop()).create_future()
                if ticket.watch(index, (MethodType(_wake, loop), future)):
                    await future
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
            ticket.cancel()
            raise

    async def _submit(self) -> None:
        if self.ticket.is_slow:
            return self._prepare_on_a_thread()
        self.ticket.submit(start=False)
        try:
            await asyncio.sleep(0)  # lets requests that start together share their first batch
        finally:
            self.ticket.runner.start()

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

    async def __anext__(self) -> Any:
        while True:
            await self._pending.wait(self._next)
            if (event := self._pending.ticket.event(self._next)) is None:
                raise StopAsyncIteration
            self._next += 1
            if not self._only_text:
                return event
            if isinstance(event, TextDelta) and event.text:
                return event.text

    async def aclose(self) -> None:
        self._pending.ticket.cancel()

    def __del__(self) -> None:
        if self._pending.ticket.arrival is not None:
            self._pending.ticket.cancel()


class Generation(Coroutine[Any, Any, Result]):
    """Await it for the `Result`, or iterate over it for the text as it comes. Either starts the work.

    Cancelling the task, a timeout, `break` and `aclose()` all stop the request and free its sequence.
    """

    def __init__(self, ticket: _Pending[Result]) -> None:
        self._pending = ticket

    @property
    def result(self) -> Result:
        """The result, once the stream has ended."""
        return self._pending.ticket.result_of_stream()

    def events(self) -> AsyncIterator[Event]:
        """Every event from the first on: `PromptProgress`, then `TextDelta`. More kinds may be added."""
        return _Reader(self._pending, only_text=False)

    def __aiter__(self) -> AsyncIterator[str]:
        return vars(self).pop("_pieces", None) or _Reader(self._pending, only_text=True)

    def __anext__(self) -> Awaitable[str]:
        return self._pieces.__anext__()

    async def aclose(self) -> None:
        """Cancel the request, if it has not ended."""
        self._pending.ticket.cancel()

    def __await__(self) -> Generator[Any, None, Result]:
        return self._pending.result().__await__()

    @cached_property
    def _pieces(self) -> AsyncIterator[str]:
        return _Reader(self._pending, only_text=True)

    # With the rest of the coroutine protocol, `asyncio.create_task` takes it too.

    @cached_property
    def _coroutine(self) -> Coroutine[Any, Any, Result]:
        return self._pending.result()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()
